import json
import pickle
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from mpar import Split, UsageError
from mpar.checkpoint.__main__ import main
from mpar.cli import run_command
from mpar.golden.compare import compare
from mpar.interop import open_tensors
from tests.conftest import FIXTURES

CASES = sorted(path.name for path in (FIXTURES / "paddle").iterdir())


def read(path, tp_map=None):
    source = open_tensors(path, tp_map)
    return {key: source.read(key) for key in source.tensors}


def dump(path, value, protocol=4):
    path.write_bytes(pickle.dumps(value, protocol))
    return path


@pytest.mark.parametrize("case", CASES)
def test_what_paddle_wrote_converts_to_the_right_values(tmp_path, case):
    assert run_command(main, ["convert", str(FIXTURES / "paddle" / case), str(tmp_path / "out.safetensors")]) == 0
    found, expected = load_file(tmp_path / "out.safetensors"), np.load(FIXTURES / "paddle" / case / "expected.npz")
    assert found.keys() == {key.removeprefix("model/") for key in expected}
    for key in expected:
        value = found[key.removeprefix("model/")]
        assert value.shape == expected[key].shape
        np.testing.assert_allclose(value.astype(float), expected[key], rtol=0, atol=1e-6 * case.startswith("sharding"))
    assert "bf16" not in case or any(value.dtype == "bfloat16" for value in found.values())


def test_protocol_2_and_tensors_cut_into_runs(tmp_path):
    folder = FIXTURES / "paddle/save_fp32"
    assert np.array_equal(
        read(folder / "model_state.protocol2.pdparams")["emb.weight"], np.load(folder / "expected.npz")["emb.weight"]
    )
    table = {"w": {"OriginShape": (2, 3), "slices": ["w@@.0", "w@@.1"]}}
    big = {"w@@.0": np.arange(4.0), "w@@.1": np.arange(4.0, 6), "UnpackBigParamInfor@@": table}
    assert {k: v.tolist() for k, v in read(dump(tmp_path / "big.pdparams", big, 2)).items()} == {
        "w": [[0, 1, 2], [3, 4, 5]]
    }


def test_a_pickle_that_names_another_callable_is_refused_and_does_not_run(tmp_path):
    class Writes:
        def __reduce__(self):
            return (eval, (f"open({str(tmp_path / 'ran')!r}, 'w')",))

    with pytest.raises(UsageError, match=r"names builtins\.eval"):
        read(dump(tmp_path / "a.pdparams", {"w": np.ones(2), "x": Writes()}))
    assert not (tmp_path / "ran").exists()
    with pytest.raises(UsageError, match="not of numbers"):
        read(dump(tmp_path / "b.pdparams", {"w": np.array([None])}))
    (loop := {}).update(again=loop)
    with pytest.raises(UsageError, match="nested more than"):
        read(dump(tmp_path / "c.pdparams", loop))


@pytest.mark.parametrize(
    ("case", "file", "message"),
    [
        ("sharding_v2_2proc", "optimizer.shard00.pdopt", "lacks the optimizer file of shard00"),
        ("sharding_v2_2proc", "optimizer.shard01.pdopt", "is a file missing|shard01 missing"),
        ("sharding_v1_2proc", "optimizer.shard01.pdopt", "shard01 missing"),
        ("sharding_v2_2proc", "model_state.pdparams", "its shape is unknown"),
        ("dcp_2proc_uneven", "1_0.distcp", "1_0.distcp is missing"),
    ],
)
def test_a_lost_file_is_noticed(tmp_path, case, file, message):
    shutil.copytree(FIXTURES / "paddle" / case, tmp_path / "copy", ignore=shutil.ignore_patterns(file))
    with pytest.raises(UsageError, match=message):
        read(tmp_path / "copy")


def test_a_truncated_file_and_a_lone_shard_are_refused(tmp_path):
    (tmp_path / "cut.pdparams").write_bytes((FIXTURES / "paddle/save_fp32/model_state.pdparams").read_bytes()[:-50])
    with pytest.raises(UsageError, match=r"cut\.pdparams is truncated"):
        read(tmp_path / "cut.pdparams")
    with pytest.raises(UsageError, match="name its folder"):
        read(FIXTURES / "paddle/sharding_v2_2proc/optimizer.shard00.pdopt")


def test_tp_split_files_need_a_map_and_stages_do_not_collide(tmp_path):
    whole = {f"layers.{pp}.{name}": np.arange(24.0).reshape(2, 12) + pp for pp in range(2) for name in ("qkv", "norm")}
    for pp, tp in np.ndindex(2, 2):
        qkv, norm = f"layers.{pp}.qkv", f"layers.{pp}.norm"
        weights = {qkv: Split(1, 3).split(whole[qkv], 2)[tp], norm: whole[norm]}
        dump(
            tmp_path / f"model_state.tp0{tp}_pp0{pp}.pdparams",
            weights | {"StructuredToParameterName@@": {qkv: "linear_0.w_0"}},
        )
        dump(tmp_path / f"optimizer.tp0{tp}_pp0{pp}.pdopt", {"linear_0.w_0_moment1_0": -weights[qkv]})
    with pytest.raises(UsageError, match="give a --tp_map"):
        read(tmp_path)
    for table, message in (
        ({"*.qkv": 1}, "says nothing of layers.0.norm"),
        ({"*": None}, "differs between the tp ranks"),
    ):
        (tmp_path / "map.json").write_text(json.dumps(table))
        with pytest.raises(UsageError, match=message):
            read(tmp_path, tmp_path / "map.json")
    (tmp_path / "map.json").write_text(json.dumps({"*.qkv": {"axis": 1, "fused": 3}, "*": None}))
    expected = whole | {f"layers.{pp}.qkv_moment1_0": -whole[f"layers.{pp}.qkv"] for pp in range(2)}
    assert {k: v.tolist() for k, v in read(tmp_path, tmp_path / "map.json").items()} == {
        k: v.tolist() for k, v in expected.items()
    }


def test_a_paddle_file_is_a_candidate(tmp_path):
    step = load_file(FIXTURES / "golden-v1/step-1.safetensors")
    weights = {
        key.removeprefix("param/"): value.astype(np.float32) for key, value in step.items() if key.startswith("param/")
    }
    verdict = compare(FIXTURES / "golden-v1", dump(tmp_path / "model_state.pdparams", weights))
    assert verdict.ok and len(verdict.tensors) == len(weights)
