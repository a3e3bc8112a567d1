"""Loss, gradients and five steps of AdamW against transformers and PyTorch."""

from itertools import cycle
from types import SimpleNamespace

import pytest

from tests.support import reference
from tests.support.compare import assert_same_run
from tests.support.models import CONFIGS, ragged_samples, write_samples
from tests.support.runs import run_all

# transformers keeps Llama's norms, softmax and rotary angles in float32.
TOLERANCES = {name: 1e-9 if name.startswith("gpt2") else 1e-5 for name in CONFIGS if name != "gpt2-deep"}
SAMPLES = ragged_samples(20, longest=70)  # longer than one tile of queries
SCHEDULES = ["cosine", "linear", "cosine", "constant_with_warmup", "linear"]


@pytest.fixture(scope="module")
def options(tmp_path_factory, base):
    data = write_samples(tmp_path_factory.mktemp("long") / "long.jsonl", SAMPLES)
    common = {"data": data, "seq_len": 70, "global_batch_size": 4, "shuffle": False, "warmup_steps": 2}
    return {m: base(m, **common, lr_scheduler_type=s) for m, s in zip(TOLERANCES, cycle(SCHEDULES))}


@pytest.fixture(scope="module")
def results(tmp_path_factory, options):
    ours = {
        m: {**o, "ranks": 2, "tp": 2, "lr_scheduler_type": o["lr_scheduler_type"].split("_")[0]}
        for m, o in options.items()
    }
    return run_all(tmp_path_factory.mktemp("runs"), ours)


@pytest.mark.parametrize("model", TOLERANCES)
def test_five_steps_match(results, options, models, model):
    assert max(len(sample["input_ids"]) for sample in SAMPLES) > 64
    metrics, tensors = reference.train(models[model], [SAMPLES[i : i + 4] for i in range(0, 20, 4)], options[model])
    assert_same_run(results[model], SimpleNamespace(metrics=metrics, tensors=tensors), TOLERANCES[model])
