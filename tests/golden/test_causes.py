"""Planted faults get the right cause or none, and honest runs raise no alarm."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from mpar.errors import UsageError
from mpar.files.pack import Pack
from mpar.golden import Reference
from mpar.golden.__main__ import main as golden_main
from mpar.golden.compare import compare
from mpar.golden.passes import Passes
from mpar.terminal import run_command
from tests.support import faulty_torch, launch, reference, tiers
from tests.support.models import CONFIGS

MODELS = {
    "llama": {**CONFIGS["llama-tied"], "rope_scaling": None},
    "gpt2": {**CONFIGS["gpt2"], "attn_pdrop": 0},
    "mistral": CONFIGS["mistral"],
    "faint": CONFIGS["llama"] | {"initializer_range": 1e-5, "attention_bias": False, "mlp_bias": False},
    "mixtral": CONFIGS["mixtral"] | {"num_hidden_layers": 2},
}


def write(folder, model, *flags, tolerances=("float32",)):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(MODELS[model]))
    words = ["--thorough", "--model", folder / "config.json", "--data", "synthetic", "--seq_len", 12, *flags]
    launch.python(None, "-m", "mpar.golden", "write", folder / "pack", *words, "--tolerances", *tolerances)
    return folder / "pack"


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    return write(tmp_path_factory.mktemp("thorough"), "llama", tolerances=("float32", "bfloat16", "float16"))


def in_layers(*layers):
    return lambda name, p: "embed" in name or any(f"layers.{layer}." in name for layer in layers)


NADAM = partial(torch.optim.NAdam, decoupled_weight_decay=True)  # which no hypothesis has
FAULTS = [
    ({"scale": 4}, "gradient_scale", "4 times too large"),
    ({"scale": 0.5}, "gradient_scale", "2 times too small"),
    ({"scale": 0}, "gradient_scale", "all zero"),
    ({"scale": 1.07}, "gradient_scale", "1.07 times"),
    ({"micro_batch": 2}, "mean_of_means", "of 2 sample"),
    ({"micro_batch": 1}, "mean_of_means", "of 1 sample"),
    ({"tied": "embedding"}, "tied_gradient", "lacks the head's"),
    ({"tied": "head"}, "tied_gradient", "lacks the embedding's"),
    ({"counts": in_layers(0, 1)}, "clip_norm", "that of layers 0 to 1 with the embedding alone"),
    ({"counts": lambda name, p: 1 + ("embed" in name)}, "clip_norm", "tied model.embed_tokens.weight counted twice"),
    ({"counts": lambda name, p: 4 if p.ndim == 1 else 1}, "clip_norm", "counted 4 times"),
    ({"limit": 0.25}, "clip_norm", "to a norm of 0.25, not 0.1"),
    ({"limit": 1e9}, "clip_norm", "did not clip"),
    ({"each_alone": True}, "clip_norm", "each tensor by its own norm"),
    ({"rate": lambda step: step.learning_rate * 1.1}, "learning_rate", "0.0033, where the pack's is 0.003"),
    ({"rate": lambda step: 0.003}, "learning_rate", "0.003, which is step 1's"),
    ({"decays": lambda name, p: True}, "weight_decay", "--decay_tensors all"),
    ({"decays": lambda name, p: p.ndim > 1 and "embed" not in name}, "weight_decay", "--decay_tensors linear"),
    ({"decays": lambda name, p: p.ndim > 1 or name == "model.norm.weight"}, "weight_decay", "decays model.norm.weight"),
    ({"decay": 0.01}, "weight_decay", "decay is 0.01"),
    ({"optimizer": torch.optim.Adam}, "weight_decay", "adds the decay to the gradient"),
    ({"betas": (0.95, 0.999)}, "adam_beta1", "beta1 is 0.95"),
    ({"betas": (0.9, 0.95)}, "adam_beta2", "beta2 is 0.95"),
    ({"eps": 1e-6}, "adam_epsilon", "1e-06"),
    ({"skips": lambda name: "layers.2.mlp" in name}, "not_updated", "model.layers.2.mlp.gate_proj.weight"),
    ({"config": {"rms_norm_eps": 1e-5}}, "norm_epsilon", "1e-05"),
    ({"rounds": torch.bfloat16}, "rounded_weights", "weights rounded to bfloat16"),
    ({"autocast": torch.bfloat16}, "precision", "--dtype bfloat16"),
    ({"no_zero_grad": True}, "no_zero_grad", "added to the last one's"),
    ({"accumulates": 2, "loses": 3}, "lost_micro_batch", "sample(s) 6, 7 of 8"),
    ({"micro_batch": 4, "loses": 0}, "lost_micro_batch", "sample(s) 0, 1, 2, 3 of 8"),
    ({"resumes_at": 2}, "state_lost", "zero again at step 2"),
    ({"unscales_late": 1024}, "clip_before_unscale", "still 1024 times too large"),
    ({"accumulates": 4, "clips_each": True}, "clip_each_micro_batch", "each micro-batch of 4"),
    ({"by_group": True}, "clip_norm", "the tensors that decay and the rest each"),
    ({"schedules": lambda p: p.ndim > 1}, "learning_rate", "do not decay keep the rate 0.003"),
    ({"rate": lambda step: step.learning_rate**2 / 0.003}, "learning_rate", "its rate is 0.001333"),
    ({"accumulates": 2, "sums": torch.bfloat16}, "gradient_precision", "summed or sent in bfloat16"),
    ({"moments": torch.bfloat16}, "state_precision", "exp_avg and exp_avg_sq in bfloat16"),
    ({"config": {"rope_parameters": {"rope_type": "default", "rope_theta": 110.0}}}, "rotary_base", "base is 110,"),
    ({"config": {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}}, "rotary_base", "base is 5e+05"),
    ({"z_loss": 1e-4}, "z_loss", "z-loss of 0.0001"),
    ({"smoothing": 0.1}, "label_smoothing", "smoothing of 0.1"),
    ({"records_late": True}, "recorded_after_clip", "recorded after the clip"),
    ({"steady_decay": True}, "weight_decay", "does not follow the schedule"),
    ({"early_epsilon": True}, "epsilon_place", "before the bias correction"),
    ({"eps": 1e-15}, "adam_epsilon", "much smaller epsilon"),
    ({"scale": 1024}, "gradient_scale", "as a loss scale is"),
]


# `make test` takes the first fault of each cause.
FIRSTS = {cause: words for _, cause, words in reversed(FAULTS)}.values()


@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [pytest.param(*case, id=case[2], marks=[] if case[2] in FIRSTS else [pytest.mark.long]) for case in FAULTS],
)
def test_a_planted_fault_is_named(pack, tmp_path, fault, cause, words):
    verdict = compare(pack, faulty_torch.run(pack, tmp_path, **fault))
    assert (verdict.ok, verdict.cause) == (False, cause) and words in verdict.explanation, verdict.text()


FEWER = [
    ({"scale": 4}, ("grad",), "gradient_scale"),
    ({"tied": "head"}, ("grad",), "tied_gradient"),
    ({"limit": 0.25}, ("param", "exp_avg", "exp_avg_sq"), "clip_norm"),
    ({"betas": (0.9, 0.95)}, ("param",), "adam_beta2"),
    ({"micro_batch": 2}, ("param",), "mean_of_means"),
]


@pytest.mark.long
@pytest.mark.parametrize(("fault", "kinds", "cause"), FEWER)
def test_fewer_tensors_still_give_the_cause(pack, tmp_path, fault, kinds, cause):
    verdict = compare(pack, faulty_torch.run(pack, tmp_path, kinds=kinds, **fault))
    assert verdict.cause == cause, verdict.text()


@pytest.mark.long
def test_no_number_is_fitted_to_one_steps_loss_and_norm(pack, tmp_path):
    """This clip first shows in the last step, where a label smoothing of 4e-05 would explain both."""
    verdict = compare(pack, faulty_torch.run(pack, tmp_path, kinds=("loss", "grad_norm"), by_group=True))
    assert (verdict.ok, verdict.step, verdict.causes) == (False, 3, []), verdict.text()


@pytest.mark.exhaustive
@pytest.mark.parametrize(("fault", "cause"), [case[:2] for case in FAULTS], ids=[words for _, _, words in FAULTS])
def test_fewer_tensors_never_give_a_wrong_cause(pack, tmp_path, fault, cause):
    for kinds in (("param", "exp_avg", "exp_avg_sq"), ("param",), ("grad",), ("loss", "grad_norm")):
        fewer = compare(pack, faulty_torch.run(pack, tmp_path / kinds[-1], kinds=kinds, **fault))
        assert fewer.cause in (cause, None), (kinds, fewer.text())


@pytest.mark.parametrize(
    "fault",
    [
        {"config": {"hidden_act": "gelu"}},
        {"optimizer": NADAM},
    ],
)
def test_a_fault_that_no_hypothesis_replays_gets_no_cause(pack, tmp_path, fault):
    verdict = compare(pack, faulty_torch.run(pack, tmp_path, **fault))
    assert not verdict.ok and verdict.cause is None and "looks like" in verdict.text(), verdict.text()


@pytest.mark.parametrize(
    ("fault", "causes"),
    [
        ({"scale": 2, "betas": (0.8, 0.999)}, ["gradient_scale", "adam_beta1"]),
        ({"micro_batch": 2, "decays": lambda name, p: True}, ["mean_of_means", "weight_decay"]),
        ({"betas": (0.9, 0.95), "rate": lambda step: 0.003}, ["adam_beta2", "learning_rate"]),
        ({"micro_batch": 2, "optimizer": NADAM}, ["mean_of_means"]),
    ],
)
def test_two_differences_are_found_one_after_the_other(pack, tmp_path, fault, causes):
    verdict = compare(pack, faulty_torch.run(pack, tmp_path, **fault))
    assert (verdict.cause, verdict.causes) == (causes[0], causes), verdict.text()
    assert ("something else differs too" in verdict.explanation) == (len(causes) == 1)


def test_the_verdict_comes_before_the_search_which_can_be_skipped(pack, tmp_path, capsys, monkeypatch):
    words, printed_first = ["compare", str(pack), str(faulty_torch.run(pack, tmp_path, scale=4))], []
    assert run_command(golden_main, words) == 1
    assert capsys.readouterr().out.splitlines()[-1].startswith("  cause       its gradients are 4 times too large")

    def interrupted(*_):
        printed_first.append(capsys.readouterr().out)
        raise KeyboardInterrupt

    monkeypatch.setattr("mpar.golden.compare.explain", interrupted)
    assert run_command(golden_main, words) == 1
    assert printed_first[0].startswith("FAIL: grad/") and "interrupted" in capsys.readouterr().out
    assert run_command(golden_main, [*words, "--no_cause"]) == 1 and len(printed_first) == 1


def test_work_that_would_not_fit_in_memory_is_not_begun(pack, tmp_path, monkeypatch):
    monkeypatch.setattr("mpar.golden.memory.host_limits", lambda: {"host": 2**30})
    monkeypatch.setattr(Passes, "__init__", None)
    assert "to run them needs about" in compare(pack, faulty_torch.run(pack, tmp_path / "a", micro_batch=2)).explanation
    assert compare(pack, faulty_torch.run(pack, tmp_path / "b", decay=0.01)).cause == "weight_decay"
    with pytest.raises(UsageError, match="to measure the tolerances of float64 needs"):
        compare(pack, tmp_path / "b", dtype="float64")


def test_a_hint_is_given_only_if_it_can_be_true(tmp_path):
    pack = write(tmp_path, "mistral", "--seq_len", 2, "--global_batch_size", 2)
    key = "grad/model.embed_tokens.weight"
    grad = Pack(pack).read(1, key)
    for values, wrong_hint in ((1024 * grad, "degree"), (grad * np.linspace(1, 2, grad.shape[1]) ** 2, "only rows")):
        np.savez(tmp_path / "a.npz", **{key: values})
        assert wrong_hint not in compare(pack, tmp_path / "a.npz", before_the_search=lambda _: False).looks_like


def test_another_gelu_is_named(tmp_path):
    pack = write(tmp_path, "gpt2")
    assert (
        compare(pack, faulty_torch.run(pack, tmp_path / "a", config={"activation_function": "gelu"})).cause
        == "activation"
    )


def second_step_from_uphill(pack):
    """The first update has moved each weight as far as rounding may, the way that the next step feels most.

    Returns the state after that update, and what PyTorch then makes of step 2 in float64.
    """
    golden, steps = Pack(pack), list(Reference(pack).steps(torch.tensor))
    figures = golden.manifest["tolerances"]["float32"]["steps"]["1"]
    first = {key: golden.read(1, key) for key in golden.keys if key.startswith(("param/", "exp_avg"))}
    model = reference.load(golden.init, torch.float64)
    optimizer = torch.optim.AdamW(Reference(pack).adamw_groups(model.parameters()))
    for name, weight in model.named_parameters():
        uphill, key = golden.read(2, f"grad/{name}"), f"param/{name}"
        first[key] = first[key] + 0.9 * figures[key]["tolerance"] * uphill / np.linalg.norm(uphill)
        weight.data = torch.tensor(first[key])
        optimizer.state[weight] = {kind: torch.tensor(first[f"{kind}/{name}"]) for kind in ("exp_avg", "exp_avg_sq")}
        optimizer.state[weight]["step"] = torch.tensor(1.0)
    loss = torch.nn.functional.cross_entropy(model(**steps[1].inputs).logits.flatten(0, 1), steps[1].labels.flatten())
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), golden.options["max_grad_norm"])
    for group in optimizer.param_groups:
        group["lr"] = steps[1].learning_rate
    optimizer.step()
    second = {"loss": loss.item()}
    for name, weight in model.named_parameters():
        second[f"param/{name}"] = weight.detach().numpy()
        second |= {f"{kind}/{name}": optimizer.state[weight][kind].numpy() for kind in ("exp_avg", "exp_avg_sq")}
    return first, second


def test_a_later_step_alone_is_taken_from_the_weights_that_it_implies(pack, tmp_path):
    _, second = second_step_from_uphill(pack)
    np.savez(tmp_path / "alone.npz", **second)
    verdict = compare(pack, tmp_path / "alone.npz", step=2)
    assert verdict.ok and verdict.restarted, verdict.text()
    np.savez(tmp_path / "alone.npz", loss=second["loss"])
    assert "give step 1's weights" in compare(pack, tmp_path / "alone.npz", step=2).text()


@pytest.mark.long
def test_the_first_step_that_fails_is_blamed_and_a_late_step_alone_is_enough(pack, tmp_path):
    verdict = compare(pack, faulty_torch.run(pack, tmp_path / "a", rate=lambda step: 0.003))
    assert (verdict.step, verdict.steps) == (2, [1, 2])
    assert compare(pack, faulty_torch.run(pack, tmp_path / "b", steps=[2], betas=(0.9, 0.95))).cause == "adam_beta2"
    (file,) = faulty_torch.run(pack, tmp_path / "c", steps=[2]).iterdir()
    assert compare(pack, file).cause == "wrong_step" and compare(pack, file, step=2).ok


@pytest.mark.long
def test_a_step_picked_from_a_folder_is_taken_from_the_candidates_own_weights(pack, tmp_path):
    state, second = second_step_from_uphill(pack)
    np.savez(tmp_path / "step-1.npz", **state)
    np.savez(tmp_path / "step-2.npz", loss=second["loss"])
    assert not compare(pack, tmp_path / "step-2.npz", step=2).ok
    verdict = compare(pack, tmp_path, step=2)
    assert verdict.ok and verdict.restarted and verdict.steps == [2], verdict.text()

    np.savez(tmp_path / "step-1.npz", **state, loss=0.0)  # a step that fails is no place to start from
    assert not compare(pack, tmp_path, step=2).ok


def test_a_number_that_reads_as_the_packs_own_is_no_cause(pack, tmp_path):
    golden = Pack(pack)
    grads = {key: golden.read(1, key) * (1 + 2e-5) for key in golden.keys if key.startswith("grad/")}
    np.savez(tmp_path / "near.npz", **grads, grad_norm=golden.read(1, "grad_norm") * (1 + 2e-5))
    verdict = compare(pack, tmp_path / "near.npz")
    assert not verdict.ok and verdict.cause is None and "looks like" in verdict.text(), verdict.text()


def test_another_balance_coefficient_is_solved_for(tmp_path):
    packs = [write(tmp_path / weight, "mixtral", "--router_aux_loss_coef", weight) for weight in ("0.01", "0.04")]
    verdict = compare(*packs, dtype="float32")
    assert verdict.cause == "balance_loss" and "0.04, 4 times the pack's" in verdict.explanation


def test_a_lost_window_is_named(tmp_path):
    pack = write(tmp_path, "mistral")
    verdict = compare(pack, faulty_torch.run(pack, tmp_path / "dump", config={"sliding_window": None}))
    assert verdict.cause == "attention_window", verdict.text()


def test_second_moments_that_are_flushed_to_zero_pass(tmp_path):
    pack = write(tmp_path, "faint")
    squares = {key: x for key, x in load_file(pack / "step-1.safetensors").items() if key.startswith("exp_avg_sq/")}
    flushed = {key: np.where(x < np.finfo(np.float32).tiny, 0, x).astype(np.float32) for key, x in squares.items()}
    assert any(np.count_nonzero(flushed[key]) < np.count_nonzero(x) / 2 for key, x in squares.items())
    save_file(flushed, tmp_path / "flushed.safetensors")
    assert compare(pack, tmp_path / "flushed.safetensors").ok


def test_honest_conventions_are_options(tmp_path):
    pack = write(tmp_path, "gpt2", "--loss_group_size", 2, "--decay_tensors", "linear", "--clip_epsilon", 0)
    decays = lambda name, p: p.ndim > 1 and ".h." in name  # noqa: E731
    verdict = compare(pack, faulty_torch.run(pack, tmp_path / "a", micro_batch=2, decays=decays, clip_epsilon=0))
    assert verdict.ok and verdict.steps == [1, 2, 3], verdict.text()
    assert "one mean over all" in compare(pack, faulty_torch.run(pack, tmp_path / "b", decays=decays)).explanation


def test_a_pass_lists_its_blind_spots(pack, fixtures, tmp_path):
    thorough = compare(pack, faulty_torch.run(pack, tmp_path / "all"))
    assert thorough.ok and [spot.split(",")[0] for spot in thorough.blind_spots] == ["packed documents", "dropout"]
    assert (
        "the candidate has no weights" in compare(pack, faulty_torch.run(pack, tmp_path / "g", kinds=["grad"])).text()
    )
    launch.python(None, "-m", "mpar.golden", "write", tmp_path / "plain", "--seq_len", 4, "--tolerances", "float64")
    said = " ".join(compare(tmp_path / "plain", tmp_path / "plain").json()["blind_spots"])
    assert all(words in said for words in ("mean of means", "which tensors decay", "ones and zeros", "one step"))


@pytest.mark.parametrize("model", ["llama", "gpt2"])
@pytest.mark.parametrize("seed", tiers.cases(range(7), long=[0], exhaustive=range(1, 7)))
def test_honest_runs_raise_no_alarm(tmp_path, model, seed):
    pack = write(tmp_path, model, "--seed", seed, tolerances=("float32", "bfloat16"))
    for dtype, settings in (
        ("float32", {}),
        ("float32", {"clip_epsilon": 0}),  # as optax clips
        ("bfloat16", {"autocast": torch.bfloat16}),
    ):
        verdict = compare(pack, faulty_torch.run(pack, tmp_path / "dump", **settings), dtype=dtype)
        assert verdict.ok and verdict.steps == [1, 2, 3], verdict.text()
