"""`compare RECORDING` with mpar's own model, or against one process. tests/tools has the Trainer's and TRL's."""

import json
import shutil

import pytest

from mpar.errors import UsageError
from mpar.golden.__main__ import main
from mpar.golden.recording.compare import compare_recording
from mpar.models.loading import find_model
from mpar.terminal import run_command
from tests.golden.recorded import CONFIG, as_gpt, record
from tests.support.tiers import cases


def loop(folder, flags="", ranks=1):
    return record(folder, f"own_loop.py {flags}", ranks)


@pytest.fixture(scope="module")
def honest(tmp_path_factory):
    return loop(tmp_path_factory.mktemp("honest") / "recording")


def test_a_gpt_with_its_own_names_and_no_biases_is_judged_whole(honest, capsys):
    assert main(["compare", str(honest), "--model", str(CONFIG), "--json"]) == 0
    verdict = json.loads(capsys.readouterr().out)
    assert (verdict["verdict"], verdict["steps"], verdict["doubts"]) == ("pass", [1, 2, 3], [])
    kinds = {kind: count for kind, (count, _) in verdict["coverage"].items()}
    assert kinds == {"token_loss": 1, **dict.fromkeys(("grad", "clipped", "exp_avg", "exp_avg_sq", "param"), 15)}
    assert ["bias" in words for words in verdict["conventions"]] == [True]
    limits = [found["relative_tolerance"] for key, found in verdict["tensors"].items() if key.startswith("grad/")]
    assert verdict["resolution"] == [sorted(limits)[7], max(limits)]
    assert as_gpt(honest).text().startswith("PASS: checked forward, gradients, clip, update;")


def test_a_link_that_is_unchecked_gives_status_3_until_it_is_waived(honest, capsys, monkeypatch):
    monkeypatch.setattr("mpar.golden.memory.host_limits", lambda: {"host": 2**30})
    assert main(["compare", str(honest)]) == 3
    said = capsys.readouterr().out
    assert said.startswith("INCOMPLETE: checked clip, update;") and said.endswith("--allow gradients\n")
    assert main(["compare", str(honest), "--json"]) == 3
    verdict = json.loads(capsys.readouterr().out)
    assert (verdict["ok"], verdict["verdict"], verdict["doubts"]) == (False, "incomplete", ["gradients"])
    assert main(["compare", str(honest), "--allow", "detach"]) == 3
    assert main(["compare", str(honest), "--allow", "detach", "gradients"]) == 0
    assert run_command(main, ["compare", str(honest), "--allow", "gradient"]) == 2
    assert "did you mean gradients" in capsys.readouterr().err


HONEST = {
    "--fsdp": 2,
    "--optimizer sgd": 1,
    "--optimizer own_adam": 2,
    "--optimizer zero": 2,
    "--optimizer muon": 1,
    "--precision bfloat16": 1,
    "--precision float16": 1,
    "--precision float16 --optimizer fused": 1,
}


@pytest.mark.parametrize("flags", cases(HONEST, long=list(HONEST)[3:]))
def test_honest_scripts_pass_by_either_reference(tmp_path, flags):
    if "muon" in flags and not hasattr(pytest.importorskip("torch").optim, "Muon"):
        pytest.skip("this PyTorch has no Muon")
    folder = loop(tmp_path / "recording", flags, HONEST[flags])
    for verdict, reference in ((as_gpt(folder), "mpar's own model"), (compare_recording(folder), "the script's own")):
        assert verdict.ok and verdict.step == 3 and verdict.reference.startswith(reference), verdict.text()
        assert verdict.dtype == (flags.split()[1] if "--precision" in flags else "float32")


# The ranks, the cause, and some of its words.
FAULTS = {
    "--fault no_zero_grad": (1, "no_zero_grad", "no zero_grad"),
    "--fault tied_gradient": (1, "tied_gradient", "lacks the head's"),
    "--fault lost_micro_batch": (1, "lost_micro_batch", "1 of its 2 micro-batches"),
    "--share 1": (1, "gradient_scale", "2 times too large"),
    "--fault clip_each_micro_batch": (1, "clip_each_micro_batch", "after micro-batch 1 of 2"),
    "--fault state_lost": (1, "state_lost", "zero again at step 2"),
    "--fault no_sync": (2, "unreduced_gradient", "its own gradient"),
    "--fault clip_before_unscale --precision float16": (1, "clip_before_unscale", "1024 times"),
    "--fault sees_ahead --penalty": (1, None, "not quite the one that --model names"),
    "--share 0.25 --precision bfloat16": (1, "gradient_scale", "2 times too small"),
    "--share 1 --fsdp": (2, "gradient_scale", "2 times too large"),
    "--fault no_sync --optimizer signs": (2, "unreduced_gradient", "its own gradient"),
    "--fault early_clip --optimizer own_adam": (2, "unreduced_gradient", "clips before the reduction"),
}


@pytest.mark.parametrize("flags", cases(FAULTS, long=list(FAULTS)[7:]))
def test_a_planted_fault_is_caught_and_named(tmp_path, flags):
    ranks, cause, words = FAULTS[flags]
    verdict = as_gpt(loop(tmp_path / "recording", flags, ranks))
    assert (verdict.verdict, verdict.cause) == ("fail", cause) and words in verdict.explanation, verdict.text()
    assert not any("optimizer averages" in words for words in verdict.conventions)


DOUBTS = {
    "own_loop.py --uneven": ("mean_of_means", "unequal numbers of targets"),
    "own_loop.py --optimizer own_adam --fault epsilon_place": ("update", "before the bias correction"),
    "habits.py edited_gradient": ("edits", "between the clip and the update"),
    "own_loop.py --optimizer signs": ("update", "no formula for __main__.Signs"),
    "habits.py early_clip": ("clip", "before backward"),
    "habits.py own_decay": ("edits", "between a forward pass and its update"),
}


@pytest.mark.parametrize("command", cases(DOUBTS, long=list(DOUBTS)[3:]))
def test_what_mpar_cannot_vouch_for_is_a_doubt(tmp_path, command):
    verdict, (doubt, words) = as_gpt(record(tmp_path / "recording", command)), DOUBTS[command]
    assert (verdict.verdict, verdict.doubts) == ("incomplete", [doubt]) and words in verdict.text(), verdict.text()


# Whether mpar's own model can still judge the gradients.
HABITS = dict.fromkeys(
    ("mask", "own_clip", "one_norm", "sum", "time_first", "freeze", "one_backward", "evaluation", "warm_up"), True
)
HABITS |= dict.fromkeys(("weight_penalty", "logit_penalty", "z_loss", "hooks", "token_weights"), False)


@pytest.mark.parametrize("habit", cases(HABITS, long=[habit for habit in HABITS if habit not in ("mask", "hooks")]))
def test_other_honest_habits_pass(tmp_path, habit):
    verdict = as_gpt(record(tmp_path / "recording", f"habits.py {habit}"))
    assert verdict.ok and verdict.checked[:2] == ["forward", "gradients"], verdict.text()
    assert verdict.reference.startswith("mpar's own model") == HABITS[habit], verdict.text()


@pytest.mark.long
@pytest.mark.parametrize(("habit", "key"), [("unfreeze", "grad/places.weight"), ("cleared", "used/words.weight")])
def test_a_fault_does_not_hide_behind_a_habit(tmp_path, habit, key):
    assert as_gpt(record(tmp_path / "recording", f"habits.py {habit}")).first_difference == key


@pytest.mark.long
def test_mpars_model_names_a_fault_that_the_scripts_own_forward_pass_has_confirmed(tmp_path):
    verdict = as_gpt(record(tmp_path / "recording", "habits.py lost_sample"))
    assert verdict.cause == "lost_micro_batch" and "own forward" in verdict.reference, verdict.text()


LLAMA = {
    "shifted_twice": ("incomplete", ["shifted_labels"]),
    "untied": ("incomplete", ["lost_tie"]),
    "preference": ("pass", []),
    "dropout": ("pass", []),
    "lost_rope": ("fail", []),
}


@pytest.mark.parametrize("habit", cases(LLAMA, long=list(LLAMA)[2:]))
def test_a_transformers_model_needs_no_config(tmp_path, habit):
    verdict = compare_recording(record(tmp_path / "recording", f"llama_loop.py {habit}"))
    assert (verdict.verdict, verdict.doubts) == LLAMA[habit], verdict.text()


@pytest.mark.long
def test_a_rotary_embedding_in_pairs_is_a_convention(tmp_path):
    folder = record(tmp_path / "recording", "llama_loop.py rope_in_pairs")
    verdict = compare_recording(folder, model=find_model(str(tmp_path / "config/config.json"), weights=False).model)
    assert verdict.ok and "forward" in verdict.checked and "neighbouring" in verdict.conventions[0], verdict.text()


@pytest.mark.long
def test_another_gelu_in_the_config_is_named(honest, tmp_path):
    (tmp_path / "gpt.json").write_text(CONFIG.read_text().replace('"gelu"', '"gelu_new"'))
    verdict = compare_recording(honest, model=find_model(str(tmp_path / "gpt.json"), weights=False).model)
    assert verdict.cause == "activation", verdict.text()


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "cause"),
    [("", None), ("divided_twice", "gradient_scale"), ("clip_each_micro_batch", "clip_each_micro_batch")],
)
def test_an_accelerate_loop_names_its_own_family(tmp_path, fault, cause):
    folder = record(tmp_path / "recording", f"accelerate_loop.py {fault}", ranks=2)
    verdict = compare_recording(folder, allow=["mean_of_means"])
    assert (verdict.ok, verdict.cause) == (not fault, cause) and "own model" in verdict.reference, verdict.text()


@pytest.mark.long
def test_a_recurrent_model_with_a_penalty_is_judged_against_one_process(tmp_path):
    one = loop(tmp_path / "one", "--model recurrent --penalty")

    def against_one(name, flags):
        return compare_recording(loop(tmp_path / name, f"--model recurrent --penalty {flags}", ranks=2), one)

    verdict = against_one("honest", "")
    assert verdict.ok and verdict.coverage["grad"] == (7, 7) and "one process" in verdict.reference, verdict.text()
    assert against_one("faulty", "--share 0.525").cause == "gradient_scale"
    with pytest.raises(UsageError, match="different weights"):
        against_one("weights", "--seed 1")
    with pytest.raises(UsageError, match="different samples in step 1"):
        against_one("samples", "--data_seed 1")


OWN_RULES = {"signs": "tail", "own_muon": "muon_shards"}


@pytest.mark.parametrize("rule", cases(OWN_RULES, long=["own_muon"]))
def test_a_scripts_own_rule_is_judged_against_one_process(tmp_path, rule):
    one = loop(tmp_path / "one", f"--optimizer {rule}")
    verdict = compare_recording(loop(tmp_path / "honest", f"--optimizer {rule}", ranks=2), one)
    assert verdict.ok and "update" in verdict.checked, verdict.text()
    verdict = compare_recording(loop(tmp_path / "faulty", f"--optimizer {rule} --fault {OWN_RULES[rule]}", 2), one)
    assert verdict.first_difference.startswith("param/"), verdict.text()


def test_a_recording_whose_keys_a_tool_has_sorted_gets_the_same_verdict(honest, tmp_path):
    path = shutil.copytree(honest, tmp_path / "sorted") / "rank-0.json"
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True), "utf-16")
    assert as_gpt(path.parent).ok


def test_a_damaged_recording_gets_one_error(honest, tmp_path):
    def damaged(name, change):
        folder = shutil.copytree(honest, tmp_path / name)
        document = json.loads((folder / "rank-0.json").read_text())
        change(
            document, folder / f"tensors/{document['steps'][0]['tensors']['grad/last.weight'][0]['file']}.safetensors"
        )
        (folder / "rank-0.json").write_text(json.dumps(document))
        return folder

    for words, change in {
        "checksum": lambda _, file: file.write_bytes(file.read_bytes()[:-1] + b"\x01"),
        "lacks": lambda _, file: file.unlink(),
        "rank-1.json": lambda document, _: document.update(ranks=2),
        "version": lambda document, _: document.update(format_version=3),
        "damaged": lambda document, _: document.pop("weights"),
        "passes": lambda document, _: document["steps"][0].pop("passes"),
        "tape": lambda document, _: document["steps"][1].pop("tape"),
        "clips": lambda document, _: document["steps"][1].pop("clips"),
    }.items():
        with pytest.raises(UsageError, match=words):
            as_gpt(damaged(str(len(list(tmp_path.iterdir()))), change))


def test_a_model_that_is_not_the_scripts_is_refused(honest):
    with pytest.raises(UsageError, match="not the script's model"):
        compare_recording(honest, model=find_model("tiny-llama", weights=False).model)
