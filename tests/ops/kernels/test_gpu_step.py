"""cuDNN's attention, aligned products and the count of launches, through the doubles. Nothing here uses a GPU."""

import json
import shutil
import sys

import numpy as np
import pytest

from mpar.golden.compare import compare
from tests.support import launch
from tests.support.models import CONFIGS, write_model, write_samples
from tests.support.runs import run_all

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="the shim needs g++ on Linux"
)

# Heads that cuDNN takes, and widths that are aligned. The vocabulary is still prime.
GPT2 = CONFIGS["gpt2"] | {"n_layer": 2, "n_embd": 16, "n_head": 2, "n_inner": 32}
MISTRAL = CONFIGS["mistral"] | {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
MISTRAL |= {"hidden_size": 16, "head_dim": 8, "intermediate_size": 32}
GPU = {"device": "cuda", "fused_kernels": True, "dtype": "bfloat16"}
RUN = {"data": "synthetic", "seq_len": 16, "global_batch_size": 2, "max_steps": 2}
LAYOUTS = {
    "gpt2": {"ranks": 1},
    "gpt2 tp": {"ranks": 2, "tp": 2},
    "gpt2 tp in 16 bits": {"ranks": 2, "tp": 2, "tp_reduce_16bit": True},
    "gpt2 ring": {"ranks": 2, "cp": 2},
    "mistral": {"ranks": 1},
    "mistral ring": {"ranks": 2, "cp": 2},
    "mistral ulysses": {"ranks": 2, "cp": 2, "cp_mode": "ulysses"},
}
FEATURES = {"dropout": {"dropout": 0.1}, "packed": {"pack_documents": True}}


def random_rows(count, shortest, longest):
    rng = np.random.default_rng(0)
    return [{"input_ids": rng.integers(0, 20, n).tolist()} for n in rng.integers(shortest, longest + 1, count)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("gpu-step")


@pytest.fixture(scope="module")
def results(folder):
    configs = {"gpt2": GPT2, "mistral": MISTRAL, "twelve": GPT2 | {"n_layer": 12}}
    models = {name: RUN | {"model": write_model(folder / name, config)} for name, config in configs.items()}
    runs = {}
    for name in ("gpt2", "mistral"):
        on_cpu = {"ranks": 1, "device": "cpu", "dtype": "float64", "golden": folder / f"{name} pack"}
        runs[f"{name} pack"] = models[name] | on_cpu
    for name, layout in LAYOUTS.items():
        runs[name] = models[name.split()[0]] | GPU | layout | {"golden": folder / f"{name} found"}
    runs["twelve"] = models["twelve"] | GPU | {"ranks": 1}
    runs["twelve tp"] = models["twelve"] | GPU | {"ranks": 2, "tp": 2}
    runs["mistral alone"] = models["mistral"] | GPU | {"ranks": 1}
    documents = write_samples(folder / "documents.jsonl", random_rows(40, 2, 12))
    for name, features in FEATURES.items():
        data = {"data": documents} if "pack_documents" in features else {}
        runs[f"twelve, {name}"] = runs["twelve"] | features | data
        runs[f"{name} pack"] = runs["mistral pack"] | features | data | {"golden": folder / f"{name} pack"}
        runs[f"{name} ring"] = runs["mistral ring"] | features | data | {"golden": folder / f"{name} ring found"}
    return run_all(folder / "runs", runs, env=launch.WITH_DOUBLES)


@pytest.mark.parametrize("name", [*LAYOUTS, "dropout ring", "packed ring"])
def test_every_tensor_is_within_the_tolerances_measured_on_the_cpu(folder, results, name):
    verdict = compare(folder / f"{name.split()[0]} pack", folder / f"{name} found", strict=True)
    assert verdict.ok, verdict.text()
    assert not any(rank["notices"] for rank in results[name].ranks)


@pytest.mark.parametrize(("name", "launches"), [("twelve", 396), ("twelve, dropout", 508), ("twelve, packed", 428)])
def test_twelve_layers_of_gpt2_take_a_fixed_count_of_launches(results, name, launches):
    (seen,) = results[name].ranks
    assert seen["launches"][2] == launches and not seen["notices"]
    assert seen["synchronisations"][2] == 2


@pytest.mark.parametrize("name", ["twelve", "twelve tp", "mistral alone"])
def test_a_prime_vocabulary_leaves_no_product_unaligned(results, name):
    assert not any(rank["unaligned"][2] for rank in results[name].ranks)


def test_the_option_halves_the_bytes_of_tps_sums(results):
    for why in ("sum the partial products", "sum the input's gradient"):
        wide, narrow = (results[name].calls(why=why) for name in ("gpt2 tp", "gpt2 tp in 16 bits"))
        assert wide and [call["nbytes"] for call in wide] == [2 * call["nbytes"] for call in narrow]


def printed(tmp_path, config, *flags, env=None, status=0, before=""):
    (tmp_path / "config.json").write_text(json.dumps(config))
    source = f"import sys, runpy\n{before}\nrunpy.run_module('mpar.train', run_name='__main__')"
    words = launch.flags(**RUN | GPU, model=tmp_path / "config.json", output_dir=tmp_path / "out", save_steps=0)
    done = launch.script(None, tmp_path, source, *words, *flags, env=launch.WITH_DOUBLES | (env or {}), status=status)
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("config", "flags", "cudnn", "words"),
    [
        (GPT2, [], "absent", "mpar's own attention (cuDNN could not be loaded: No module named 'cudnn')"),
        (GPT2, [], "refuse", "cuDNN answers: No execution plans"),
        (MISTRAL, [], "one too wide", "cuDNN's attention failed its comparison with the plain one"),
        (GPT2 | {"n_head": 4}, [], "", "a multiple of 8, not 4"),
    ],
)
def test_a_run_says_once_why_it_does_without_cudnn(tmp_path, config, flags, cudnn, words):
    output = printed(tmp_path, config, *flags, env={"DOUBLE_CUDNN": cudnn})
    assert output.count(words) == 1 and "done" in output
    (header,) = (line for line in output.splitlines() if line.startswith("device"))
    assert words in header and "attention by cuDNN" not in header


def test_a_run_says_when_its_bits_will_not_repeat(tmp_path):
    output = printed(tmp_path, GPT2, before="import mpar.ops.kernels.cudnn_ops as c; c.MOST_SCORE_BYTES = 0")
    assert output.count("will not repeat") == 1 and "mpar's own" not in output


def test_a_card_with_no_repeatable_backward_keeps_cudnn(tmp_path):
    output = printed(tmp_path, GPT2, env={"DOUBLE_CUDNN": "in any order"})
    assert output.count("will not repeat") == 1 and "mpar's own" not in output


def test_blackwell_gets_no_dropout_mask_from_mpar(tmp_path):
    blackwell = {"DOUBLE_SM": "100"}
    assert "given dropout masks" in printed(tmp_path, GPT2, "--dropout", 0.1, env=blackwell)
    assert "attention by cuDNN" in printed(tmp_path, GPT2, "--output_dir", tmp_path / "plain", env=blackwell)


LOW_SCORES = """
import cupy, numpy as np
from mpar.arrays import dtype_named, to_host
from mpar.ops.attention import Heads
from mpar.ops.kernels.cuda import gpu_ops
from mpar.ops.mask import Tokens, visible_keys

ops = gpu_ops(dtype := dtype_named("bfloat16"), dtype)
for keys, first_query in [(128, 128), (64, 0), (64, 64)]:  # the last is a ring's later hop
    q, k = (cupy.asarray(np.full((1, length, 8), value, dtype)) for length, value in [(64, 4), (keys, -4)])
    mask = visible_keys(Tokens(first_query + np.arange(64)), Tokens(np.arange(keys)), 1, cupy)
    arguments = (q, k, k, Heads(1, 1, 8), mask, 1.0, None)
    grads = tuple(cupy.empty(x.shape, dtype) for x in (q, k, k))
    ops.attend_backward(*arguments, *ops.attend(*arguments), q, grads)
    print(all(np.isfinite(to_host(grad)).all() for grad in grads), len(ops.declined))
"""


def test_only_the_bands_on_which_cudnns_backward_overflows_take_mpars_own(tmp_path):
    done = launch.script(None, tmp_path, LOW_SCORES, env=launch.WITH_DOUBLES)
    assert done.stdout.splitlines() == ["True 0", "True 0", "True 1"]


def test_only_a_float32_run_is_told_about_bfloat16(tmp_path):
    assert "--bf16" not in printed(tmp_path, GPT2, "--output_dir", tmp_path / "narrow")
    assert printed(tmp_path, GPT2, "--dtype", "float32").count("With --bf16") == 1
