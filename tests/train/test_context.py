"""Context parallelism: what it sends, when, and shares that are uneven or empty."""

import numpy as np
import pytest

from mpar.golden.compare import compare
from mpar.layout.sequence import part_of, positions_in, sequence_runs
from tests.support.compare import assert_same_run
from tests.support.models import CONFIGS, write_samples
from tests.support.runs import run_all

LLAMA, MODES = CONFIGS["llama"], ("ring", "ulysses")
SYNTHETIC = {"data": "synthetic", "max_steps": 2, "global_batch_size": 4, "micro_batch_size": 2}
AWKWARD = {
    "one token": ("gpt2", {"seq_len": 1}, {"ranks": 3, "cp": 3}),
    "fewer tokens than ranks": (
        "mixtral",
        {"seq_len": 3, "router_aux_loss_coef": 0.1},
        {"ranks": 8, "cp": 4, "tp": 2, "sequence_parallel": True},
    ),
    "more than one tile": ("llama", {"seq_len": 79}, {"ranks": 2, "cp": 2}),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory, base):
    folder, runs = tmp_path_factory.mktemp("context"), {}
    only_first = [{"input_ids": list(range(9)), "labels": [-100, 1, *[-100] * 7]}] * 4
    data = {"data": write_samples(folder / "first.jsonl", only_first)}
    cases = AWKWARD | {"no targets": ("gpt2", data, {"ranks": 3, "cp": 3})}
    for name, (model, options, layout) in cases.items():
        common = base(model, **SYNTHETIC, dropout=0.1) | options
        runs[name] = common | {"ranks": 1, "golden": folder / name}
        for mode in MODES:
            runs[name, mode] = common | layout | {"cp_mode": mode, "golden": folder / f"{name} {mode}"}
    for mode in MODES:
        runs[mode] = base("llama", **SYNTHETIC, seq_len=12, ranks=3, cp=3, cp_mode=mode, dtype="bfloat16")
    return folder, run_all(folder, runs)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", [*AWKWARD, "no targets"])
def test_awkward_shares_match_one_rank_down_to_each_activation(results, name, mode):
    folder, runs = results
    assert_same_run(runs[name, mode], runs[name])
    verdict = compare(folder / name, folder / f"{name} {mode}")
    assert verdict.ok and not verdict.absent, verdict.text()


def sent(result, rank, *reasons):
    """Bytes for one layer and one micro-batch."""
    calls = [call for why in reasons for call in result.calls(rank, why=why, group="cp")]
    return sum(call["nbytes"] for call in calls) / LLAMA["num_hidden_layers"] / 2


@pytest.mark.parametrize("rank", range(3))
def test_the_bytes_are_those_of_the_formulas(results, rank):
    ring, ulysses, c = results[1]["ring"], results[1]["ulysses"], 3
    per_head = 2 * (12 // c) * LLAMA["head_dim"] * 2  # sequences x tokens x dim x bytes
    keys, queries = LLAMA["num_key_value_heads"] * per_head, LLAMA["num_attention_heads"] * per_head
    assert sent(ring, rank, "pass keys and values round the ring") == 2 * keys * (c - 1)
    backward = ("pass keys and values round the ring again", "pass the keys' and values' gradients on")
    assert sent(ring, rank, *backward) == 2 * keys * (c - 1) + 2 * (2 * keys) * c
    each_way = 2 * (keys + queries) * (c - 1) / c
    assert sent(ulysses, rank, "trade tokens for heads", "trade the output's heads for tokens") == each_way
    backward = ("trade the gradient's tokens for heads", "trade the gradient's heads for tokens")
    assert sent(ulysses, rank, *backward) == each_way


@pytest.mark.parametrize("zigzag", [False, True])
@pytest.mark.parametrize("length", [1, 5, 12, 31])
def test_the_shares_tile_the_sequence(length, zigzag):
    shares = [positions_in(sequence_runs(length, 3, rank, zigzag=zigzag)) for rank in range(3)]
    assert sorted(np.concatenate(shares)) == list(range(length))
    assert all((np.diff(share) > 0).all() for share in shares)


def test_zigzag_gives_every_rank_the_same_number_of_visible_keys():
    work = {int((positions_in(sequence_runs(24, 4, rank, zigzag=True)) + 1).sum()) for rank in range(4)}
    assert work == {24 * 25 // 2 // 4}


def test_a_part_of_some_runs_has_as_many_runs():
    assert part_of((range(2, 4), range(8, 11)), range(1, 4)) == (range(3, 4), range(8, 10))
    assert [len(run) for run in part_of((range(2, 4), range(8, 11)), range(3, 5))] == [0, 2]
