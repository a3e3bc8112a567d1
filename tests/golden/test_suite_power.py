"""What the suite catches: every silent error among the lessons, and for each case a fault that the others miss."""

import runpy
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.llama import modeling_llama

from mpar.golden import Reference, cases
from mpar.golden.compare import compare
from mpar.golden.suite.cases import CASES
from mpar.learn.catalogue import lessons
from tests.support import launch

pytestmark = pytest.mark.long

SILENT_ERRORS = {name: lesson for name, lesson in lessons().items() if lesson.path.parent.name == "bugs"}
# The lessons that one case alone catches. Any case catches the others, but for those in `UNFIT`.
ONLY_IN = {
    "accumulated-balance": "experts",
    "bias-before-sum": "row_biases",
    "expert-divisor": "experts",
    "mean-of-means": "unequal_targets",
    "padded-vocabulary": "odd_vocabulary",
    "recompute-dropout": "dropout",
    "ring-document-leak": "packed_documents",
    "stale-padding": "resume",
    "tied-clip-norm": "tied_clip",
    "tied-weights": "tied_clip",
}
UNFIT = {
    ("reduce-before-w", "tied_clip"),  # it hangs there, and so is not silent
    ("fused-concatenation", "shared_key_heads"),  # its loader cuts QKV into equal thirds
}


def agrees(pack, candidate):
    return compare(pack, candidate, before_the_search=lambda _: False).ok


def catching(suite, folder, ranks, pairs):
    """The pairs of a lesson and a case that fail. Each must pass on the same layout without its bug."""
    script = launch.ROOT / "tests/golden/scripts/lessons_on_the_suite.py"
    launch.python(ranks, script, suite, folder, *map(":".join, pairs), timeout=900)
    assert [pair for pair in pairs if not agrees(suite / pair[1], folder.joinpath("right", *pair))] == []
    return {pair for pair in pairs if not agrees(suite / pair[1], folder.joinpath("wrong", *pair))}


@pytest.mark.parametrize("ranks", sorted({lesson.ranks for lesson in SILENT_ERRORS.values()}))
def test_every_silent_error_among_the_lessons_is_caught(measured_suite, tmp_path, ranks):
    pairs = [(name, ONLY_IN.get(name, "adam_epsilon")) for name, each in SILENT_ERRORS.items() if each.ranks == ranks]
    assert catching(measured_suite, tmp_path, ranks, pairs) == set(pairs)


@pytest.mark.exhaustive
@pytest.mark.parametrize("lesson", SILENT_ERRORS)
def test_a_lesson_is_caught_by_its_own_case_alone_or_by_all(measured_suite, tmp_path, lesson):
    pairs = [(lesson, case) for case in CASES if (lesson, case) not in UNFIT]
    expected = {(lesson, ONLY_IN[lesson])} if lesson in ONLY_IN else set(pairs)
    assert catching(measured_suite, tmp_path, SILENT_ERRORS[lesson].ranks, pairs) == expected


def loading(change):
    load = AutoModelForCausalLM.from_pretrained

    def from_pretrained(*args, **kwargs):
        change(model := load(*args, **kwargs))
        return model

    return patch.object(AutoModelForCausalLM, "from_pretrained", from_pretrained)


def key_heads_tiled():
    return patch.object(modeling_llama, "repeat_kv", lambda x, times: x.repeat(1, times, 1, 1))


def window_dropped():
    return loading(lambda model: setattr(model.config, "sliding_window", None))


def frozen_weights_trained():
    rule_of = Reference.rule_of
    return patch.object(Reference, "rule_of", lambda pack, name: rule_of(pack, name) or "AdamW")


def muon_on_shards():
    whole = torch.optim._muon._zeropower_via_newtonschulz

    def by_shard(x, *settings):
        return torch.cat([whole(shard, *settings) for shard in x.chunk(2)])

    return patch.object(torch.optim._muon, "_zeropower_via_newtonschulz", by_shard)


def count_lost():
    state_of = Reference.state_of

    def without_its_count(*arguments):
        return {key: value * (key != "step") for key, value in state_of(*arguments).items()}

    return patch.object(Reference, "state_of", without_its_count)


def epsilon_not_passed():
    groups = Reference.adamw_groups
    return patch.object(Reference, "adamw_groups", lambda *args: [each | {"eps": 1e-8} for each in groups(*args)])


def clip_scales_up():
    def clip(weights, limit):
        grads = [weight.grad for weight in weights if weight.grad is not None]
        torch._foreach_mul_(grads, limit / (torch.nn.utils.get_total_norm(grads) + 1e-6))

    return patch.object(torch.nn.utils, "clip_grad_norm_", clip)


def muon_by_hand():
    """Honest, and in bfloat16, but with more roundings than PyTorch's."""

    def orthogonalised(matrix, coefficients, rounds, epsilon):
        (a, b, c), is_tall = coefficients, len(matrix) > len(matrix.T)
        x = (matrix.T if is_tall else matrix).bfloat16()
        x = x / (x.norm() + epsilon)
        for _ in range(rounds):
            gram = x @ x.T
            x = a * x + (b * gram + c * gram @ gram) @ x
        return x.T if is_tall else x

    return patch.object(torch.optim._muon, "_zeropower_via_newtonschulz", orthogonalised)


def recomputing(preserve_rng_state=False):
    settings = {"use_reentrant": False, "preserve_rng_state": preserve_rng_state}
    return loading(lambda model: model.gradient_checkpointing_enable(settings))


@pytest.mark.parametrize(
    ("fault", "failing"),
    [
        (key_heads_tiled, ["shared_key_heads"]),
        (window_dropped, ["sliding_window"]),
        (frozen_weights_trained, ["frozen_weights"]),
        (muon_on_shards, ["muon"]),
        (count_lost, ["resume"]),
        (epsilon_not_passed, ["adam_epsilon"]),
        (recomputing, ["dropout"]),
        pytest.param(clip_scales_up, ["adam_epsilon"], marks=pytest.mark.exhaustive),
        pytest.param(lambda: recomputing(preserve_rng_state=True), [], marks=pytest.mark.exhaustive),
        (muon_by_hand, []),
    ],
)
def test_a_fault_in_pytorch_fails_its_own_case_alone_and_an_honest_change_none(
    measured_suite, tmp_path, fault, failing
):
    train = runpy.run_path(str(launch.ROOT / "examples/referee_pytorch.py"))["train"]
    with fault():
        for pack, dump in cases(measured_suite, tmp_path):
            train(pack, dump)
    assert [name for name in CASES if not agrees(measured_suite / name, tmp_path / name)] == failing
