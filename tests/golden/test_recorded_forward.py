"""The script's own forward pass judges any model and any loss, with no config."""

import json
import shutil

import numpy as np
import pytest
import torch

from mpar.golden.recording.compare import compare_recording
from mpar.golden.recording.store import Store
from tests.golden.recorded import record, run
from tests.support.tiers import cases

MODELS = ["convolution", "function", "lstm", "attention", "experts", "lora", "checkpoint", "reentrant_checkpoint"]
MODELS += ["complex", "generator", "harmless_detach", "gradient_penalty", "preference", "rewards", "no_module"]
MODELS += ["autocast", "bfloat16", "forward", "plain divided_late", "teacher", "sparse"]
MODELS += ["own_sums", "traced"]


@pytest.mark.parametrize("kind", cases(MODELS, long=MODELS[8:]))
def test_any_honest_model_and_loss_passes(tmp_path, kind):
    if kind == "traced" and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no tracer")
    verdict = compare_recording(record(tmp_path / "out", f"any_model.py {kind}"))
    assert verdict.ok and verdict.checked == ["gradients", "update"] and verdict.step == 3, verdict.text()
    assert "own forward pass" in verdict.reference and "blind to    the architecture" in verdict.text()
    assert verdict.resolution[1] < (0.2 if kind in ("autocast", "bfloat16") else 1e-4) or verdict.unresolved


@pytest.mark.parametrize("kind", ["function", "detach"])
def test_a_custom_backward_that_is_one_percent_off_fails(tmp_path, kind):
    verdict = compare_recording(record(tmp_path / "out", f"any_model.py {kind} wrong_backward"))
    assert verdict.first_difference == "grad/middle.bias" and "custom backward" in verdict.explanation, verdict.text()


@pytest.mark.parametrize(
    ("kind", "doubt", "words"),
    [
        ("detach", "detach", "middle.bias"),
        ("straight_through", "gradients", "has round, which has no slope"),
        ("numpy", "gradients", "its tape gives a loss of nan"),
        ("noise", "gradients", "changes its gradients after backward"),
        ("damped", "gradients", "changes its gradients after backward"),
        ("wiped", "gradients", "clears some of its gradients"),
        ("preference by_a_count", "loss_scale", "0.02703 times the slope"),
        ("plain huge", "huge_weights", "middle.weight"),
        ("plain forgotten", "no_optimizer", "first.weight"),
        ("plain still", "never_moves", "no update has moved"),
        ("plain undivided", "loss_scale", "2 times those of a mean"),
    ],
)
def test_what_may_be_meant_is_a_doubt_and_can_be_waived(tmp_path, kind, doubt, words):
    verdict = compare_recording(record(tmp_path / "out", f"any_model.py {kind}"))
    assert (verdict.verdict, verdict.doubts) == ("incomplete", [doubt]) and words in verdict.text(), verdict.text()
    waived = compare_recording(tmp_path / "out", allow=[doubt])
    assert waived.ok and f"waived      {doubt}" in waived.text()


@pytest.mark.parametrize(
    ("fault", "cause"), [("no_zero_grad", "no_zero_grad"), ("one_class", "gradient_scale"), ("nan", "not_finite")]
)
def test_faults_that_need_no_reference_fail_even_with_none(tmp_path, fault, cause, monkeypatch):
    folder = record(tmp_path / "out", f"any_model.py plain {fault}")
    monkeypatch.setattr("mpar.golden.memory.host_limits", lambda: {"host": 2**30})
    verdict = compare_recording(folder, allow=["gradients"])
    assert (verdict.verdict, verdict.cause) == ("fail", cause) and "of memory" in verdict.text(), verdict.text()


def test_a_factor_that_the_script_was_not_seen_to_apply_fails(tmp_path):
    verdict = compare_recording(record(tmp_path / "out", "any_model.py preference halved"))
    assert verdict.cause == "gradient_scale", verdict.text()


def test_a_recording_of_format_2_opens_and_its_tapes_play(fixtures, tmp_path):
    shutil.unpack_archive(fixtures / "recording-v2.tar.gz", tmp_path)
    verdict = compare_recording(tmp_path)
    assert verdict.ok and verdict.coverage["grad"] == (9, 9) and "replicas" in verdict.checked, verdict.text()


def with_nodes_changed(folder, change):
    document, store = json.loads((folder / "rank-0.json").read_text()), Store(folder)
    for step in document["steps"]:
        text = change(store.get(step["tape"]["nodes"]).tobytes())
        step["tape"]["nodes"] = store.put(np.frombuffer(text, np.uint8))
    (folder / "rank-0.json").write_text(json.dumps(document))
    return compare_recording(folder)


def test_a_tape_that_does_not_reproduce_the_loss_accuses_nobody(tmp_path):
    folder = record(tmp_path / "out", "any_model.py plain")
    verdict = with_nodes_changed(folder, lambda text: text.replace(b"aten.tanh.", b"aten.exp."))
    assert verdict.doubts == ["gradients"] and "where the script had" in verdict.text(), verdict.text()
    verdict = with_nodes_changed(folder, lambda text: text.replace(b"aten.exp.", b"aten.save."))
    assert verdict.doubts == ["gradients"] and "not one of PyTorch's own operators" in verdict.text(), verdict.text()


LAYOUTS = ["2 tensor", "2 stages", "2 fsdp", "2 sequence", "2 context", "2 1f1b", "2 dtensor", "2 ddp"]
LAYOUTS += ["2 tensor evaluation", "2 fsdp evaluation", "2 fsdp bfloat16"]
LAYOUTS += ["4 tensor", "4 context", "4 stages", "4 dtensor"]


def judged(tmp_path, layout):
    ranks, command = layout.split(maxsplit=1)
    return compare_recording(record(tmp_path / "out", f"parallel.py {command}", int(ranks)))


@pytest.mark.parametrize("layout", cases(LAYOUTS, long=LAYOUTS[3:]))
def test_honest_parallelism_passes_with_dropout_on(tmp_path, layout):
    verdict = judged(tmp_path, layout)
    assert verdict.ok and "gradients" in verdict.checked and verdict.step == 3, verdict.text()


@pytest.mark.parametrize("kind", cases(["tensor", "stages"], long=["stages"]))
def test_beyond_the_recorders_memory_the_gradients_are_unchecked_and_nobody_is_accused(tmp_path, kind):
    run(tmp_path / "out", f"parallel.py {kind}", ranks=2, memory=1024)
    verdict = compare_recording(tmp_path / "out")
    assert (verdict.verdict, verdict.doubts) == ("incomplete", ["gradients"]), verdict.text()
    assert "that the recorder may use" in verdict.text() and "update" in verdict.checked


FAULTS = {
    "2 tensor extra_sum": ("grad/table.weight", None),
    "2 stages order": ("grad/1.weight@0", None),
    "2 tensor no_sum": ("grad/table.weight@1", None),
    "2 sequence no_sum": ("grad/norm.bias", None),
    "2 sequence unreduced": ("grad/norm.weight", "unreduced_gradient"),
    "2 context no_sum": ("grad/norm.bias", None),
    "2 context unreduced": ("grad/table.weight", "unreduced_gradient"),
    "2 stages clip": ("clipped/0.weight@0", "clip_norm"),
    "2 ddp drift": ("before/up.weight", "replicas"),  # by 2%, in bfloat16
    "2 ddp other_seeds": ("before/up.weight", "replicas"),
}


@pytest.mark.parametrize("layout", cases(FAULTS, long=list(FAULTS)[2:]))
def test_a_fault_of_hand_written_parallelism_fails(tmp_path, layout):
    verdict = judged(tmp_path, layout)
    assert (verdict.first_difference, verdict.cause) == FAULTS[layout], verdict.text()


DOUBTS = {"2 ddp same_batch": "same_batch", "2 fsdp same_batch": "same_batch", "2 tensor zero_bias": "shards"}
DOUBTS["2 tensor one_seed"] = "shards"


@pytest.mark.parametrize("layout", cases(DOUBTS, long=list(DOUBTS)[1:]))
def test_a_habit_of_the_ranks_is_a_doubt(tmp_path, layout):
    verdict = judged(tmp_path, layout)
    assert (verdict.verdict, verdict.doubts) == ("incomplete", [DOUBTS[layout]]), verdict.text()
