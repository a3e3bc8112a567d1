"""Samples with few targets, or of different lengths."""

import pytest

from tests.support import reference
from tests.support.compare import assert_same_run
from tests.support.models import write_samples
from tests.support.runs import run_all

UNEVEN = [
    {"input_ids": list(range(row, row + 9)), "labels": [-100] * (9 - count) + list(range(row + 9 - count, row + 9))}
    for row, count in enumerate([8, 1, 0, 3, 8, 8, 2, 5])
]
SPLITS = {"dp2-m4": {"ranks": 2, "tp": 1, "micro_batch_size": 1}, "m2": {"ranks": 1, "micro_batch_size": 4}}
WORDS = ["", "enable_clear_every_step_cache", "disable_p2p_cache_shape"]


@pytest.fixture(scope="module")
def results(tmp_path_factory, base):
    folder = tmp_path_factory.mktemp("batches")
    uneven = base(data=write_samples(folder / "uneven.jsonl", UNEVEN), global_batch_size=8, max_steps=2, shuffle=False)
    samples = [{"input_ids": list(range(n))} for n in (8, 3, 12, 5, 2, 6, 4, 2)]
    varying = {
        **uneven,
        "data": write_samples(folder / "varying.jsonl", samples),
        "seq_len": 16,
        "global_batch_size": 4,
    }
    runs = {"whole": {**uneven, "ranks": 1}, **{name: uneven | split for name, split in SPLITS.items()}}
    runs["varying"] = {**varying, "ranks": 1}
    for pp in (2, 4):
        for word in WORDS:
            runs[pp, word] = {**varying, "ranks": pp, "pp": pp, "micro_batch_size": 1, "pipeline_parallel_config": word}
    return run_all(folder, runs)


@pytest.mark.parametrize("split", SPLITS)
def test_the_loss_is_the_mean_over_all_targets_however_they_fall(results, models, split):
    expected = reference.loss_of(reference.load(models["gpt2"]), UNEVEN).item()
    assert results[split].metrics[0]["loss"] == pytest.approx(expected, abs=1e-12)
    assert_same_run(results[split], results["whole"])


@pytest.mark.parametrize("pp", [2, 4])
@pytest.mark.parametrize(
    ("word", "lengths", "handshakes"),
    [
        (WORDS[0], [[16] * 4] * 2, [1, 0]),
        (WORDS[1], [[12] * 4, [6] * 4], [1, 1]),
        (WORDS[2], [[8, 3, 12, 5], [2, 6, 4, 2]], [4, 4]),
    ],
)
def test_lengths_that_vary_cross_stages_whole(results, pp, word, lengths, handshakes):
    result = results[pp, word]
    assert_same_run(result, results["varying"])
    assert list(result.ranks[0]["lengths"].values()) == lengths
    assert [len(result.calls(step=step, why="announce the activation's shape")) for step in (1, 2)] == handshakes
