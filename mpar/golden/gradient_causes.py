"""Hypotheses about forward and backward."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mpar.arrays import SIGNIFICANT_BITS, dtype_named
from mpar.errors import some
from mpar.golden.evidence import OF_PASSES, CaseWithBatches, Evidence, Guess
from mpar.golden.keys import kind_of
from mpar.golden.tolerance import distance
from mpar.job.fit import divisors
from mpar.models.families import HuggingFaceModel
from mpar.nn import IGNORE

SMALLEST_LOSS_SCALE = 128
ROTARY_BASES = (1e4, 5e4, 1e5, 5e5, 1e6, 5e6, 1e7, 1e3)
NEARLY_NOTHING = 0.05  # of the largest sample's weight


def may_be_in_backward(evidence: Evidence) -> bool:
    """The activations agree, and the gradients are not known to."""
    if evidence.case.is_chained(evidence.step):
        return True
    return not evidence.kinds & {"act", "token_loss"} and not evidence.agrees_in("grad")


def gradient_scale(evidence: Evidence) -> Iterator[Guess]:
    def say(scale: float) -> str:
        return f"its gradients are {scale:.4g} times {evidence.case.reference}"

    if not may_be_in_backward(evidence):
        return
    yield Guess("gradient_scale", "its gradients are all zero", {"scale": 0.0})
    found = evidence.found
    scaled = [key for key in evidence.differing if kind_of(key) in ("grad", "grad_norm")]
    first = next((key for key in scaled if found.figures[key]["norm"]), None)
    near = distance(found.read(first)) / found.figures[first]["norm"] if first else None
    for guess in evidence.solved("gradient_scale", 1.0, lambda scale: {"scale": scale}, say, near):
        if not guess.is_fitted:
            continue
        ratio = guess.changes["scale"]
        count, size = (round(ratio), "large") if ratio > 1 else (round(1 / ratio), "small")
        words = f"its gradients are {count} times too {size}"
        may_count_ranks = evidence.case.samples(evidence.step) % max(count, 1) == 0  # or micro-batches
        if may_count_ranks:
            words += {
                "large": ": a sum over ranks or micro-batches, where a mean belongs",
                "small": ": divided once too often by ranks or micro-batches",
            }[size]
        elif count >= SMALLEST_LOSS_SCALE and count.bit_count() == 1:
            words += ", which is a power of two, as a loss scale is"
        if count > 1:
            yield Guess(guess.cause, words, {"scale": count if ratio > 1 else 1 / count})
        yield guess


def carried_over(evidence: Evidence) -> Iterator[Guess]:
    if evidence.step > 1 and may_be_in_backward(evidence):
        for form in ("clipped", "raw"):
            yield Guess(
                "no_zero_grad", "each step's gradients are added to the last one's: no zero_grad", {"carried": form}
            )


def kept_in_16_bits(evidence: Evidence, kind: str) -> Iterator[str]:
    """The narrower type that holds every one of the candidate's values of this kind."""
    keys = [key for key in evidence.found.sizes if kind_of(key) == kind]
    for dtype in ("bfloat16", "float16") if kind in evidence.kinds else ():
        arrays = (evidence.found.read(key) for key in keys)
        with np.errstate(all="ignore"):
            if all(np.array_equal(array, array.astype(dtype_named(dtype)).astype(array.dtype)) for array in arrays):
                yield dtype
                return


def narrow_sums(evidence: Evidence) -> Iterator[Guess]:
    """Either the sums are 16-bit numbers; or, after a forward pass that agrees, each is off by just that rounding."""
    if "grad" not in evidence.kinds or evidence.kinds & (OF_PASSES - {"grad"}):
        return
    dtypes = list(kept_in_16_bits(evidence, "grad"))
    if not dtypes and any(evidence.agrees_in(kind) for kind in ("loss", "token_loss", "act")):
        found, replayed = evidence.found, evidence.case.replay(evidence.own, evidence.step)
        keys = [key for key in found.sizes if kind_of(key) == "grad" and found.sizes[key] > 16]
        keys = [key for key in keys if found.figures[key]["tolerance"] < 2.0**-14 * found.figures[key]["norm"]]
        errors = [distance(found.read(k), next(replayed.alternatives(k))) / found.figures[k]["norm"] for k in keys]
        for dtype in ("bfloat16", "float16"):
            if errors and all(0.2 < error * 2.0 ** SIGNIFICANT_BITS[dtype] < 1.5 for error in errors):
                dtypes.append(dtype)
    for dtype in dtypes:
        words = f"its gradients are summed or sent in {dtype}"
        yield Guess("gradient_precision", words, {"rounded": (*evidence.own.rounded, ("grad", dtype))})


def mean_of_means(evidence: Evidence) -> Iterator[Guess]:
    """For a pack. A recording's conventions are tried before it is failed."""
    if not evidence.case.model or not may_be_in_backward(evidence):
        return
    batch = evidence.case.samples(evidence.step)
    for size in divisors(batch):
        if size == (evidence.own.mean or batch):
            continue
        words = f"its loss is a mean of means, over micro-batches or ranks of {size} sample(s)"
        if size == batch:
            words = "its loss is one mean over all the targets"
        yield Guess("mean_of_means", f"{words}; if that is meant, use --loss_group_size {size}", {"mean": size})


def lost_samples(evidence: Evidence) -> Iterator[Guess]:
    """A gradient is a sum over the samples, so least squares gives each one's weight in the candidate's."""
    case, own = evidence.case, evidence.own
    keys = evidence.smallest([key for key in evidence.differing if kind_of(key) == "grad"])
    if not isinstance(case, CaseWithBatches) or not case.model or not keys or not may_be_in_backward(evidence):
        return
    samples = [part for rows in case.batch(own, evidence.step) for part in rows.parts(1)]
    found = np.concatenate([evidence.found.read(key).ravel() for key in keys]).astype(np.float64)
    weights = abs(np.linalg.lstsq(case.gradients_of(own, evidence.step, samples, keys).T, found, rcond=None)[0])
    has_targets = np.array([(sample.targets != IGNORE).any() for sample in samples])
    lost = np.flatnonzero(has_targets & (weights < NEARLY_NOTHING * weights.max())).tolist()
    if not lost:
        return
    words = f"sample(s) {some(lost, 8)} of {len(samples)} add nothing to its gradients, as when a micro-batch is lost"
    for mean in dict.fromkeys([own.mean, *case.means()]):
        changes = {"lost": frozenset(lost), "mean": mean}
        yield Guess("lost_micro_batch", words, changes)
        yield Guess("lost_micro_batch", words, changes | {"scale": len(samples) / (len(samples) - len(lost))})
        if mean == own.mean:
            yield Guess("lost_micro_batch", words, changes | {"counts_lost": False})


def tied_gradient(evidence: Evidence) -> Iterator[Guess]:
    tied = evidence.case.tied
    others_agree = all(key == f"grad/{tied}" for key in evidence.differing if kind_of(key) in OF_PASSES)
    if tied and evidence.case.model and (others_agree or evidence.case.is_chained(evidence.step)):
        for kept, lost in (("embedding", "head"), ("head", "embedding")) if may_be_in_backward(evidence) else ():
            words = f"the gradient of {tied} has only the {kept}'s term, and lacks the {lost}'s"
            for in_norm in (False, True):
                yield Guess("tied_gradient", words, {"tied": kept, "counts_lost_term": in_norm})


def balance_loss(evidence: Evidence) -> Iterator[Guess]:
    model, own = evidence.case.model, evidence.own.balance
    if not model or not model.experts or not may_be_in_backward(evidence):
        return

    def say(weight: float) -> str:
        return f"its balance loss weighs {weight:.4g}" + (f", {weight / own:.4g} times {reference}" if own else "")

    reference = evidence.case.reference
    yield Guess("balance_loss", "it has no balance loss", {"balance": 0.0})
    yield from evidence.solved("balance_loss", own or 0.01, lambda weight: {"balance": weight}, say)


def loss_terms(evidence: Evidence) -> Iterator[Guess]:
    """Each is linear in its number, so two replays give that. It shows from the first step on."""
    if not evidence.case.model or not may_be_in_backward(evidence) or evidence.step > min(evidence.case.found):
        return
    for cause, field, words in (
        ("z_loss", "z_loss", "its loss has a z-loss of {:.3g} x log(Z)^2"),
        ("label_smoothing", "smoothing", "its loss has a label smoothing of {:.3g}"),
    ):
        value = evidence.solve(lambda value, field=field: {field: value}, 0.0, 0.01)  # type: ignore[misc]
        if value and value > 0:
            for number, is_fitted in ((float(f"{value:.1g}"), False), (float(f"{value:.2g}"), False), (value, True)):
                yield Guess(cause, words.format(number), {field: number}, is_fitted)


def other_config(evidence: Evidence) -> Iterator[Guess]:
    model = evidence.case.model
    has_forward_right = any(evidence.agrees_in(kind) for kind in ("act", "token_loss"))
    if not isinstance(model, HuggingFaceModel) or has_forward_right or evidence.agrees_in("grad"):
        return

    def changed(**keys: Any) -> dict[str, Any]:
        return {"config": (*evidence.own.config, *keys.items())}

    for epsilon in (1e-5, 1e-6, 1e-7, 1e-8, 1e-12):
        words = f"its norms have an epsilon of {epsilon:g}"
        yield Guess("norm_epsilon", words, changed(**{model.family.eps_key: epsilon}))
    if model.config.get("sliding_window"):
        yield Guess("attention_window", "its attention has no sliding window", changed(sliding_window=None))
    if key := {"gpt2": "activation_function", "gpt_neox": "hidden_act"}.get(model.shape.family):
        for name, form in (("gelu", "exact"), ("gelu_new", "tanh")):
            words = f"its GELU has the {form} form; if that is meant, set the config's {key} to {name}"
            yield Guess("activation", words, changed(**{key: name}))
    if rope := model.shape.rope:

        def with_base(base: float) -> dict[str, Any]:
            table = next(
                (key for key in ("rope_scaling", "rope_parameters") if model.config.get(key)), "rope_parameters"
            )
            return changed(**{table: _Frozen({**(model.config.get(table) or {}), "rope_theta": base})})

        say = f"its rotary base is {{:.4g}}, where {evidence.case.reference} is {rope['rope_theta']:g}".format
        for base in ROTARY_BASES:
            yield Guess("rotary_base", say(base), with_base(base))
        yield from evidence.solved("rotary_base", rope["rope_theta"], with_base, say)


class _Frozen(dict[str, Any]):
    """A part of a config that can be in a recipe."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(repr(self))
