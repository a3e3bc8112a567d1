"""Loops that look alike, of which some are honest. None of those fails, and none of the others passes."""

import json

import pytest

from mpar.golden.recording.compare import compare_recording
from tests.golden.recorded import record, run
from tests.support.tiers import cases


def judged(tmp_path, command, ranks=1, **more):
    return compare_recording(record(tmp_path / "out", command, ranks), **more)


HONEST = ["terms honest", "accumulation", "gan", "two_models", "terms scale", "terms ctc", "rounds resumed"]
HONEST += ["terms two_heads", "terms distillation", "terms meta"]


@pytest.mark.parametrize("loop", cases(HONEST, long=HONEST[4:]))
def test_an_honest_loop_passes_with_no_doubt(tmp_path, loop):
    verdict = judged(tmp_path, f"loops.py {loop}")
    assert verdict.ok and "gradients" in verdict.checked and verdict.step == 3, verdict.text()


DOUBTS = {
    "terms after_scale": ("loss_scale", "counts for 1/256"),
    "terms no_grad": ("detach", "a number with no slope"),
    "accumulation running": ("loss_scale", "more than once"),
    "accumulation validation": ("stray_backward", "eval mode"),
    "rounds": ("state_lost", "a new optimizer"),
    "terms item": ("detach", "a number with no slope"),
    "terms tensor": ("detach", "a number with no slope"),
    "terms argmax": ("detach", "a number with no slope"),
    "terms loose_weight": ("no_optimizer", "unnamed.4"),
    "terms frozen": ("carried_over", "are frozen"),
    "terms late_clip": ("clip", "after the update"),
    "accumulation saliency": ("stray_backward", "an input's gradient"),
    "accumulation last_undivided": ("no_backward", "gets no backward"),
    "accumulation first_only": ("loss_scale", "2 of those passes get no backward"),
    "accumulation twice": ("loss_scale", "divides twice by its 3"),
    "accumulation late_too": ("loss_scale", "divides twice by its 3"),
    "accumulation undivided": ("loss_scale", "does not divide"),
    "accumulation soft": ("loss_scale", "does not divide"),
    "adversarial": ("gradients", "depends on a gradient"),
    "gan leak": ("carried_over", "an earlier backward has left"),
}


@pytest.mark.parametrize("loop", cases(DOUBTS, long=list(DOUBTS)[5:]))
def test_a_loop_that_may_be_wrong_is_a_doubt_and_can_be_waived(tmp_path, loop):
    verdict, (doubt, words) = judged(tmp_path, f"loops.py {loop}"), DOUBTS[loop]
    assert (verdict.verdict, verdict.doubts) == ("incomplete", [doubt]) and words in verdict.text(), verdict.text()
    assert compare_recording(tmp_path / "out", allow=[doubt]).ok


@pytest.mark.long
@pytest.mark.parametrize("loop", ["masters", "graph", "split_backward"])
def test_a_loop_whose_gradients_cannot_be_judged_is_accused_of_nothing(tmp_path, loop):
    verdict = judged(tmp_path, f"loops.py {loop}")
    assert verdict.verdict == "incomplete" and "update" in verdict.checked, verdict.text()


@pytest.mark.long
def test_a_generator_is_judged_by_a_pass_from_before_its_critics_update(tmp_path):
    verdict = judged(tmp_path, "loops.py gan wrong_backward")
    assert verdict.step == 2 and verdict.first_difference.startswith("grad/"), verdict.text()


@pytest.mark.long
def test_a_clip_for_each_layer_is_a_doubt(tmp_path):
    assert judged(tmp_path, "loops.py rounds split_clip", allow=["state_lost"]).doubts == ["split_clip"]


@pytest.mark.long
def test_a_clip_for_each_tensor_fails_unless_it_is_waived(tmp_path):
    verdict = judged(tmp_path, "own_loop.py --fault clip_each_tensor")
    assert (verdict.verdict, verdict.cause) == ("fail", "clip_norm") and "split_clip" in verdict.text(), verdict.text()
    assert compare_recording(tmp_path / "out", allow=["split_clip"]).ok


@pytest.mark.long
def test_pytorchs_rounding_of_a_long_norm_is_taken_as_it_was_and_widens_no_tolerance(tmp_path):
    verdict = compare_recording(record(tmp_path / "out", "any_model.py long", steps=1))
    assert verdict.ok and verdict.tensors["clipped/table"]["relative_tolerance"] < 1e-4, verdict.text()
    document = json.loads((tmp_path / "out/rank-0.json").read_text())
    document["steps"][0]["clips"][0]["limit"] *= 1.0002
    (tmp_path / "out/rank-0.json").write_text(json.dumps(document))
    assert compare_recording(tmp_path / "out").first_difference.startswith("clipped/")


REPLICAS = {
    "2 diloco": ["unreduced_gradient", "edits"],
    "2 ddp float16": ["gradient_precision"],
    "2 averaged_later": ["unreduced_gradient"],
    "2 ddp no_sync diloco": ["unreduced_gradient", "edits"],
    "2 ddp low_rank": ["gradients"],
    "4 ddp islands diloco": ["unreduced_gradient", "edits"],
}


@pytest.mark.parametrize("job", cases(REPLICAS, long=list(REPLICAS)[1:4], exhaustive=list(REPLICAS)[4:]))
def test_ranks_that_drift_or_compress_on_purpose_are_a_doubt(tmp_path, job):
    verdict = judged(tmp_path, f"replicas.py {job[2:]}", int(job[0]))
    assert (verdict.verdict, verdict.doubts) == ("incomplete", REPLICAS[job]), verdict.text()
    assert "gradients" in verdict.checked + verdict.doubts
    assert compare_recording(tmp_path / "out", allow=verdict.doubts).ok


LOOKALIKES = {
    "partly": ("grad/2.weight", "unreduced_gradient"),
    "diloco wrong_backward": ("grad/0.weight@1", None),
    "ddp float16 wrong_backward": ("grad/0.weight", None),
}


@pytest.mark.parametrize("job", cases(LOOKALIKES, long=LOOKALIKES))
def test_no_waiver_hides_a_fault_of_such_ranks(tmp_path, job):
    verdict = judged(tmp_path, f"replicas.py {job}", 2, allow=["unreduced_gradient", "gradient_precision", "edits"])
    assert (verdict.first_difference, verdict.cause) == LOOKALIKES[job], verdict.text()


@pytest.mark.long
def test_a_ddp_that_never_reduces_fails_unless_it_is_waived(tmp_path):
    verdict = judged(tmp_path, "replicas.py ddp no_sync", 2)
    assert verdict.cause == "unreduced_gradient" and "--allow unreduced_gradient" in verdict.text(), verdict.text()
    assert compare_recording(tmp_path / "out", allow=["unreduced_gradient"]).ok


@pytest.mark.long
def test_a_rank_that_runs_out_of_batches_under_join_ends_with_the_others(tmp_path):
    assert "recorded 2 step(s)" in run(tmp_path / "out", "replicas.py ddp join", ranks=2)
    verdict = compare_recording(tmp_path / "out")
    assert verdict.ok and verdict.steps == [1, 2], verdict.text()
