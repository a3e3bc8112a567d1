"""The guesses that depend on what the tensors show, in the order of the links."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from mpar.arrays import SIGNIFICANT_BITS, dtype_named
from mpar.errors import some
from mpar.golden.causes.clip_norms import apart, counting, ways_to_count
from mpar.golden.causes.search import Evidence, Guess
from mpar.golden.form import OF_PASSES, link_of
from mpar.golden.keys import kind_of
from mpar.golden.recipe import ClipEach
from mpar.golden.replay import ModelReference
from mpar.golden.rules import Setting, adam
from mpar.golden.tolerance import distance
from mpar.job.fit import divisors
from mpar.models.families import HuggingFaceModel
from mpar.nn import IGNORE

LOSS_SCALES = [2**power for power in range(7, 25)]
ROTARY_BASES = (1e4, 5e4, 1e5, 5e5, 1e6, 5e6, 1e7, 1e3)
NEARLY_NOTHING = 0.05  # of the largest sample's weight

# The forward pass.


class _Frozen(dict[str, Any]):
    """A part of a config that can be in a recipe."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(repr(self))


def other_config(evidence: Evidence) -> Iterator[Guess]:
    model = evidence.case.reference.model
    if not isinstance(model, HuggingFaceModel):
        return

    def guess(cause: str, words: str, key: str, value: object) -> Guess:
        return Guess(words, {"config": {key: value}}, cause=cause)

    for epsilon in (1e-5, 1e-6, 1e-7, 1e-8, 1e-12):
        yield guess("norm_epsilon", f"its norms have an epsilon of {epsilon:g}", model.family.eps_key, epsilon)
    if model.config.get("sliding_window"):
        yield guess("attention_window", "its attention has no sliding window", "sliding_window", None)
    if key := {"gpt2": "activation_function", "gpt_neox": "hidden_act"}.get(model.shape.family):
        for name, form in (("gelu", "exact"), ("gelu_new", "tanh")):
            words = f"its GELU has the {form} form; if that is meant, set the config's {key} to {name}"
            yield guess("activation", words, key, name)
    if rope := model.shape.rope:
        table = "rope_scaling" if model.config.get("rope_scaling") else "rope_parameters"

        def with_base(base: float) -> dict[str, Any]:
            return {"config": {table: _Frozen({**(model.config.get(table) or {}), "rope_theta": base})}}

        say = f"its rotary base is {{:.4g}}, where {evidence.case.reference.name} is {rope['rope_theta']:g}".format
        for base in ROTARY_BASES:
            yield Guess(say(base), with_base(base), cause="rotary_base")
        for each in evidence.solved(rope["rope_theta"], with_base, say):
            yield each._replace(cause="rotary_base")


# The gradients.


def gradient_scale(evidence: Evidence) -> Iterator[Guess]:
    case, near = evidence.case, 0.0
    for key in evidence.differing:
        if kind_of(key) in ("grad", "grad_norm") and not near:
            near = distance(evidence.step.read(key)) / (distance(evidence.replay.expected(key).values) or math.inf)
    say = f"its gradients are {{:.4g}} times {case.reference.name}".format
    for guess in evidence.solved(1.0, lambda scale: {"scale": scale}, say, near):
        if not guess.is_fitted:
            continue
        ratio = guess.changes["scale"]
        count = round(max(ratio, 1 / ratio))
        words = f"its gradients are {count} times too {'large' if ratio > 1 else 'small'}"
        if case.samples % count == 0:  # it may count ranks or micro-batches
            too_large = ": a sum over ranks or micro-batches, where a mean belongs"
            words += too_large if ratio > 1 else ": divided once too often by ranks or micro-batches"
        elif count in LOSS_SCALES:
            words += ", which is a power of two, as a loss scale is"
        if count > 1:
            yield Guess(words, {"scale": count if ratio > 1 else 1 / count})
        yield guess


def _kept_in_16_bits(evidence: Evidence, kind: str) -> str | None:
    """The narrower type that holds every one of the candidate's values of this kind."""
    step = evidence.step
    for dtype in ("bfloat16", "float16"):
        arrays = (step.read(key) for key in step.keys if kind_of(key) == kind)
        if all(np.array_equal(array, array.astype(dtype_named(dtype)).astype(array.dtype)) for array in arrays):
            return dtype
    return None


def narrow_sums(evidence: Evidence) -> Iterator[Guess]:
    """Either the sums are 16-bit numbers; or, after a forward pass that agrees, each is off by just that rounding."""
    if evidence.kinds & OF_PASSES != {"grad"}:
        return
    step, dtype = evidence.step, _kept_in_16_bits(evidence, "grad")
    if not dtype and evidence.agrees_in("loss", "token_loss", "act"):
        errors = []
        for key in step.keys:
            if kind_of(key) == "grad" and step.size(key) > 16:
                values, tolerance = evidence.replay.expected(key)
                if tolerance < 2.0**-14 * distance(values):
                    errors.append(distance(step.read(key), values) / distance(values))
        for narrow in ("bfloat16", "float16"):
            if errors and all(0.2 < error * 2.0 ** SIGNIFICANT_BITS[narrow] < 1.5 for error in errors):
                dtype = narrow
    if dtype:
        yield Guess(f"its gradients are summed or sent in {dtype}", {"rounded": {"grad": dtype}})


def mean_of_means(evidence: Evidence) -> Iterator[Guess]:
    batch = evidence.case.samples
    for size in divisors(batch):
        words = f"its loss is a mean of means, over micro-batches or ranks of {size} sample(s)"
        if size == batch:
            words = "its loss is one mean over all the targets"
        yield Guess(f"{words}; if that is meant, use --loss_group_size {size}", {"mean": size})


def lost_samples(evidence: Evidence) -> Iterator[Guess]:
    """A gradient is a sum over the samples, so least squares gives each one's weight in the candidate's."""
    reference, own, step = evidence.case.reference, evidence.own, evidence.step
    keys = evidence.smallest(key for key in evidence.differing if kind_of(key) == "grad")
    if not keys or not isinstance(reference, ModelReference):
        return
    samples = [part for rows in reference.batch(own, step.number) for part in rows.parts(1)]
    sources = (each.read for each in reference.gradients_of(evidence.replay, samples))
    terms = [np.concatenate([read(key).ravel() for key in keys]) for read in sources]
    found = np.concatenate([step.wide(key).ravel() for key in keys])
    weights = abs(np.linalg.lstsq(np.stack(terms).T, found, rcond=None)[0])
    has_targets = np.array([(sample.targets != IGNORE).any() for sample in samples])
    lost = np.flatnonzero(has_targets & (weights < NEARLY_NOTHING * weights.max())).tolist()
    words = f"sample(s) {some(lost, 8)} of {len(samples)} add nothing to its gradients, as when a micro-batch is lost"
    if lost:
        yield Guess(words, {"lost": frozenset(lost), "counts_lost": False})
        for mean in dict.fromkeys([own.mean, *divisors(len(samples))]):
            for scale in (1.0, len(samples) / (len(samples) - len(lost))):
                yield Guess(words, {"lost": frozenset(lost), "mean": mean, "scale": scale})


def tied_gradient(evidence: Evidence) -> Iterator[Guess]:
    tied = evidence.case.reference.tied
    others_agree = all(key == f"grad/{tied}" for key in evidence.differing if kind_of(key) in OF_PASSES)
    if tied and (others_agree or evidence.case.is_chained(evidence.step.number)):
        for kept, lost in (("embedding", "head"), ("head", "embedding")):
            words = f"the gradient of {tied} has only the {kept}'s term, and lacks the {lost}'s"
            for in_norm in (False, True):
                yield Guess(words, {"tied": kept, "counts_lost_term": in_norm})


def balance_loss(evidence: Evidence) -> Iterator[Guess]:
    reference, own = evidence.case.reference, evidence.own.balance

    def say(weight: float) -> str:
        return f"its balance loss weighs {weight:.4g}" + (f", {weight / own:.4g} times {reference.name}" if own else "")

    if reference.model and reference.model.experts:
        yield Guess("it has no balance loss", {"balance": 0.0})
        yield from evidence.solved(own, lambda weight: {"balance": weight}, say)


# The clip.


def _times_the_norm(factor: float, squares: Mapping[str, float]) -> Mapping[str, float]:
    return dict.fromkeys(squares, factor * math.sqrt(sum(squares.values())))


def clip_before_unscale(evidence: Evidence) -> Iterator[Guess]:
    """The candidate may record its gradients with the scale or without it."""
    for scale in LOSS_SCALES if evidence.step.clip.limit else ():
        words = f"it clips its gradients while they are still {scale} times too large, and only then unscales them"
        if "grad" in evidence.kinds:
            yield Guess(words, {"scale": scale, "clip_ratio": 1 / scale})
        else:
            yield Guess(words, {"norms": partial(_times_the_norm, scale)})


def clip_norm(evidence: Evidence) -> Iterator[Guess]:
    case, clip, squares = evidence.case, evidence.step.clip, evidence.replay.squares
    names, norm = list(squares), math.sqrt(sum(squares.values()))
    if not names or not clip.norm_type:
        return
    used, limit = None, None  # the norm that it went by, or the limit
    if evidence.kinds - {"grad_norm"} and (log := evidence.solve(lambda log: {"clip_ratio": math.exp(log)}, 0.0, 0.1)):
        factor = evidence.replay.clip(names[0]) * math.exp(log)
        used, limit = clip.limit / factor - clip.epsilon, factor * norm
    if "grad_norm" in evidence.kinds:
        used = float(evidence.step.read("grad_norm"))
    by_call = {name: number for number, call in enumerate(clip.calls) for name in call}
    ways = [("by each call's own tensors alone", apart(by_call))] if by_call else []
    for what, norms in [*ways, *ways_to_count(case.shapes, names, case.reference.tied, case.decayed)]:
        found = norms(squares)
        first, is_one = found[names[0]], len(set(found.values())) == 1
        if not is_one:
            yield Guess(f"it clipped {what}", {"norms": norms})
        elif used and abs(first / used - 1) < 0.05:
            words = f"it clipped by a norm of {first:.3g}, which is {what}; the whole gradient's is {norm:.3g}"
            yield Guess(words, {"norms": norms})
    for digits in (1, 2) if limit else ():
        rounded = float(f"{limit:.{digits}g}")
        yield Guess(f"it clipped to a norm of {rounded:g}, not {clip.limit:g}", {"limit": rounded})
    if used:
        words = f"it clipped by a norm of {used:.4g}; the whole gradient's is {norm:.4g}"
        yield Guess(words, {"norms": partial(_times_the_norm, used / norm)}, is_fitted=True)
        if "grad_norm" in evidence.kinds and evidence.agrees_in("grad"):  # it may be off by another factor in each step
            yield Guess(words, {"takes_own_norm": True}, is_fitted=True)


def clip_for_each_micro_batch(evidence: Evidence) -> Iterator[Guess]:
    batch, limit = evidence.case.samples, evidence.step.clip.limit
    for size in divisors(batch)[:-1] if limit else ():
        words = f"it clips after each micro-batch of {size} sample(s), and not once for the step"
        ways = [ClipEach(size, limit, is_running) for is_running in (True, False)]
        ways.append(ClipEach(size, limit * size / batch, is_running=False))  # before the mean is taken
        for way in ways:
            for mean in dict.fromkeys((evidence.own.mean, size)):
                for more in ({}, {"shown_clipped": True}, {"limit": 0.0}):
                    yield Guess(words, {"clip_each": way, "mean": mean, **more})


# The update.


def not_updated(evidence: Evidence) -> Iterator[Guess]:
    step, names = evidence.step, []
    for name in step.settings:
        if (key := f"param/{name}") in evidence.differing:
            is_still = distance(step.read(key), evidence.replay.start(key)) <= evidence.replay.expected(key).tolerance
            names += [name] * is_still
    words = "it never updates " + ("any weight" if len(names) == len(step.settings) else some(names, 3))
    if names:
        yield Guess(words, {"frozen": frozenset(names)})
        yield Guess(words, {"frozen": frozenset(names), "norms": counting(names, 0)})


def learning_rate(evidence: Evidence) -> Iterator[Guess]:
    case, number = evidence.case, evidence.step.number
    rate, peak = case.rates[number], case.peak_rate

    def say(found: float) -> str:
        other = [f", which is step {n}'s" for n in case.rates if math.isclose(case.rates[n], found, rel_tol=1e-3)]
        return f"its rate is {found:.4g}{other[0] if other else ''}, where {case.owner} is {rate:.4g}"

    everything, passed_by = frozenset(case.shapes), f"keep the rate {peak:.4g}: the schedule passes them by"
    yield Guess(f"{say(peak)}: it has no schedule", {"unscheduled": everything})
    yield Guess(f"the tensors that do not decay {passed_by}", {"unscheduled": everything - case.decayed})
    yield Guess(f"the tensors that decay {passed_by}", {"unscheduled": case.decayed})
    if rate:
        yield from evidence.solved(rate, lambda found: {"rate_ratio": found / rate}, say)
        yield from evidence.solved(rate, lambda found: {"step_ratios": {number: found / rate}}, say)


def weight_decay(evidence: Evidence) -> Iterator[Guess]:
    case = evidence.case
    yield Guess("its decay does not follow the schedule", {"decay_rate": case.peak_rate})
    words = {
        "all": "it decays gains and biases too",
        "matrices": "it decays the matrices alone",
        "linear": "it does not decay the embeddings",
    }
    for flag, decayed in case.other_decayed.items():
        yield Guess(f"{words[flag]}; if that is meant, use --decay_tensors {flag}", {"decayed": decayed})
    wrong = [key.removeprefix("param/") for key in evidence.differing if key.startswith("param/")]
    phrases = []
    if extra := [name for name in wrong if name not in case.decayed]:
        phrases.append(f"it decays {some(extra, 3)}")
    if spared := [name for name in wrong if name in case.decayed]:
        phrases.append(f"it does not decay {some(spared, 3)}")
    yield Guess(" and ".join(phrases), {"decayed": case.decayed ^ set(wrong)})
    for decayed, which in ((case.decayed, ""), (frozenset(case.shapes), ", on every tensor")):
        say = f"its weight decay is {{:.3g}}{which}, where {case.owner} is {case.decay:g}".format
        yield from evidence.solved(case.decay, partial(_decaying, decayed), say)


def _decaying(decayed: frozenset[str], decay: float) -> dict[str, Any]:
    return {"decay": decay, "decayed": decayed}


def _adams(evidence: Evidence) -> list[Setting]:
    """The first setting of that rule, if any weight has it."""
    return [setting for setting in evidence.step.settings.values() if setting.rule is adam][:1]


def beta(evidence: Evidence, name: str) -> Iterator[Guess]:
    def say(rest: float) -> str:
        return f"its {name} is {1 - rest:.6g}, where {evidence.case.owner} is {own:g}"

    for setting in _adams(evidence):
        own = getattr(setting, name)
        yield from evidence.solved(1 - own, lambda rest: {"settings": {name: 1 - min(rest, 1.0)}}, say)


def epsilon(evidence: Evidence) -> Iterator[Guess]:
    def changes(value: float) -> dict[str, Any]:
        return {"settings": {"epsilon": value}}

    for setting in _adams(evidence):
        own, owner = setting.epsilon, evidence.case.owner
        much_smaller = f"its Adam has a much smaller epsilon than {owner} {own:g}"
        yield Guess(much_smaller, changes(1e-30))
        say = f"its Adam has an epsilon of {{:.3g}}, where {owner} is {own:g}".format
        for guess in evidence.solved(own, changes, say):
            yield guess
            # A smaller gradient moves the weights just as a larger epsilon does. Only the moments tell them apart.
            ratio = own / guess.changes["settings"]["epsilon"]
            words = f"its clipped gradients are {ratio:.3g} times {owner}"
            yield Guess(words, {"clip_ratio": ratio}, guess.is_fitted, "clip_norm")
        for power in range(2, 13):
            yield Guess(much_smaller, changes(own / 10**power))


def count_restarted(evidence: Evidence) -> Iterator[Guess]:
    for setting in _adams(evidence):
        if (earlier := setting.number - evidence.step.number) > 0:
            yield Guess("its Adam counts its updates from 1 again", {"extra_updates": -earlier})


def lost_state(evidence: Evidence) -> Iterator[Guess]:
    for step in range(1, evidence.step.number + 1):
        words = f"its optimizer's state is zero again at step {step}, as when a resume loses it"
        for count_is_lost in (True, False):
            yield Guess(words, {"state_lost_at": step, "count_is_lost": count_is_lost})


def narrow_state(evidence: Evidence) -> Iterator[Guess]:
    kinds = sorted(kind for kind in evidence.kinds - {"param"} if link_of(kind) == "update")
    if rounded := {kind: dtype for kind in kinds if (dtype := _kept_in_16_bits(evidence, kind))}:
        yield Guess(f"it keeps {' and '.join(rounded)} in {min(rounded.values())}", {"rounded": rounded})
