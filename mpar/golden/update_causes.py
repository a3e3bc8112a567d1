"""Hypotheses about a pack's clip and update."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from mpar.errors import some
from mpar.golden.clip_norms import ways_to_count
from mpar.golden.evidence import Evidence, Guess
from mpar.golden.gradient_causes import SMALLEST_LOSS_SCALE, kept_in_16_bits, may_be_in_backward
from mpar.golden.recipe import ClipEach
from mpar.golden.replay import PackCase
from mpar.golden.tolerance import distance
from mpar.job.fit import divisors
from mpar.optim.zero import clip_factor

LARGEST_LOSS_SCALE = 2**24


def _pack_of(evidence: Evidence) -> PackCase:
    assert isinstance(evidence.case, PackCase)
    return evidence.case


def _may_be_in_update(evidence: Evidence, *others: str) -> bool:
    return evidence.may_be_in(*_pack_of(evidence).groups.kinds, "param", *others)


def _squares(evidence: Evidence) -> Mapping[str, float]:
    return _pack_of(evidence).replay(evidence.own, evidence.step).squares


def clip_norm(evidence: Evidence) -> Iterator[Guess]:
    if not _may_be_in_update(evidence, "grad_norm"):
        return
    own, case, squares = evidence.own, _pack_of(evidence), _squares(evidence)
    norm = math.sqrt(sum(squares.values()))
    clip = clip_factor(norm, own.limit, own.clip_epsilon)
    yield Guess("clip_norm", "it did not clip", {"limit": 0.0})
    yield Guess(
        "clip_epsilon", "its clip has no epsilon; if that is meant, use --clip_epsilon 0", {"clip_epsilon": 0.0}
    )

    used, ratio = None, None  # the norm that it went by, and its clip over the pack's
    if evidence.kinds - {"grad_norm"} and (log := evidence.solve(lambda log: {"clip_ratio": math.exp(log)}, 0.0, 0.1)):
        ratio = math.exp(log)
        used = own.limit / (clip * ratio) - own.clip_epsilon
    if "grad_norm" in evidence.kinds:
        used = float(evidence.found.read("grad_norm"))
    for what, norms in ways_to_count(case.shapes, case.names, case.tied, own.decayed):
        found = norms(squares)
        first, is_one = found[case.names[0]], len(set(found.values())) == 1
        if not is_one:
            yield Guess("clip_norm", f"it clipped {what}", {"norms": norms})
        elif used and abs(first / used - 1) < 0.05:
            words = f"it clipped by a norm of {first:.3g}, which is {what}; the whole gradient's is {norm:.3g}"
            yield Guess("clip_norm", words, {"norms": norms})
    if ratio:
        for digits in (1, 2):
            limit = float(f"{clip * ratio * norm:.{digits}g}")
            yield Guess("clip_norm", f"it clipped to a norm of {limit:g}, not {own.limit:g}", {"limit": limit})
    if used:
        words = f"it clipped by a norm of {used:.4g}; the whole gradient's is {norm:.4g}"
        yield Guess("clip_norm", words, {"norms": partial(_times_the_norm, used / norm)}, is_fitted=True)


def _times_the_norm(factor: float, squares: Mapping[str, float]) -> Mapping[str, float]:
    return dict.fromkeys(squares, factor * math.sqrt(sum(squares.values())))


def clip_before_unscale(evidence: Evidence) -> Iterator[Guess]:
    """The candidate may record its gradients with the scale or without it."""
    scale = SMALLEST_LOSS_SCALE
    while evidence.own.limit and scale <= LARGEST_LOSS_SCALE and "act" not in evidence.kinds:
        words = f"it clips its gradients while they are still {scale} times too large, and only then unscales them"
        if "grad" in evidence.kinds:
            yield Guess("clip_before_unscale", words, {"scale": scale, "clip_ratio": 1 / scale})
        else:
            yield Guess("clip_before_unscale", words, {"norms": partial(_times_the_norm, scale)})
        scale *= 2


def recorded_after_the_clip(evidence: Evidence) -> Iterator[Guess]:
    if "grad" in evidence.kinds and evidence.own.limit and may_be_in_backward(evidence):
        words = "its gradients were recorded after the clip; record them before it"
        yield Guess("recorded_after_clip", words, {"shown_clipped": True})


def clip_for_each_micro_batch(evidence: Evidence) -> Iterator[Guess]:
    case, own = _pack_of(evidence), evidence.own
    batch = case.pack.options["global_batch_size"]
    if not case.model or not own.limit or not (may_be_in_backward(evidence) or evidence.kinds - {"act", "param"}):
        return
    for size in divisors(batch)[:-1] if "act" not in evidence.kinds else ():
        words = f"it clips after each micro-batch of {size} sample(s), and not once for the step"
        ways = [ClipEach(size, own.limit, is_running) for is_running in (True, False)]
        ways.append(ClipEach(size, own.limit * size / batch, is_running=False))  # before the mean is taken
        for changes in ({"clip_each": way, "mean": mean} for way in ways for mean in dict.fromkeys((own.mean, size))):
            for more in ({}, {"shown_clipped": True}, {"limit": 0.0}):
                yield Guess("clip_each_micro_batch", words, changes | more)


def learning_rate(evidence: Evidence) -> Iterator[Guess]:
    case, own, step = _pack_of(evidence), evidence.own, evidence.step
    if not evidence.may_be_in("param"):
        return
    rate, peak = case.rate(step), case.options.learning_rate or case.rate(1)

    def say(found: float) -> str:
        steps = range(1, len(case.pack.manifest["steps"]) + 1)
        other = [f", which is step {n}'s" for n in steps if math.isclose(case.rate(n), found, rel_tol=1e-3)]
        return f"its rate is {found:.4g}{other[0] if other else ''}, where the pack's is {rate:.4g}"

    everything = frozenset(case.names)
    for names, words in (
        (everything, f"{say(peak)}: it has no schedule"),
        (
            everything - own.decayed,
            f"the tensors that do not decay keep the rate {peak:.4g}: the schedule passes them by",
        ),
        (everything & own.decayed, f"the tensors that decay keep the rate {peak:.4g}: the schedule passes them by"),
    ):
        yield Guess("learning_rate", words, {"unscheduled": names, "steady_rate": peak})
    if rate:
        yield from evidence.solved("learning_rate", rate, lambda found: {"rate_ratio": found / rate}, say)
        yield from evidence.solved(
            "learning_rate", rate, lambda found: {"step_ratios": (*own.step_ratios, (step, found / rate))}, say
        )


def adam(evidence: Evidence) -> Iterator[Guess]:
    own = evidence.own
    if evidence.may_be_in("exp_avg", "param"):
        yield from _beta(evidence, "beta1", own.beta1)
    if evidence.may_be_in("exp_avg_sq", "param"):
        yield from _beta(evidence, "beta2", own.beta2)
    if not evidence.may_be_in("param"):
        return
    for place, words in (("uncorrected", "before the bias correction"), ("inside", "under the root")):
        yield Guess("epsilon_place", f"its Adam adds the epsilon {words}", {"epsilon_place": place})
    much_smaller = f"its Adam has a much smaller epsilon than the pack's {own.epsilon:g}"
    yield Guess("adam_epsilon", much_smaller, {"epsilon": 1e-30})
    say = f"its Adam has an epsilon of {{:.3g}}, where the pack's is {own.epsilon:g}".format
    for guess in evidence.solved("adam_epsilon", own.epsilon, lambda epsilon: {"epsilon": epsilon}, say):
        yield guess
        # A smaller gradient moves the weights just as a larger epsilon does. Only the moments tell them apart.
        ratio = own.epsilon / guess.changes["epsilon"]
        words = f"its clipped gradients are {ratio:.3g} times the pack's"
        yield Guess("clip_norm", words, {"clip_ratio": ratio}, guess.is_fitted)
    for power in range(2, 13):
        yield Guess("adam_epsilon", much_smaller, {"epsilon": own.epsilon / 10**power})
    yield Guess("bias_correction", "its Adam has no bias correction", {"extra_updates": math.inf})
    yield Guess("bias_correction", "its Adam counts one update too many", {"extra_updates": 1})
    if before := _pack_of(evidence).pack.manifest.get("start", {}).get("adam_updates"):
        yield Guess("bias_correction", "its Adam counts its updates from 1 again", {"extra_updates": -before})


def _beta(evidence: Evidence, name: str, own: float) -> Iterator[Guess]:
    def say(rest: float) -> str:
        return f"its {name} is {1 - rest:.6g}, where the pack's is {own:g}"

    yield from evidence.solved(f"adam_{name}", 1 - own, lambda rest: {name: 1 - min(rest, 1.0)}, say)


def lost_state(evidence: Evidence) -> Iterator[Guess]:
    case = _pack_of(evidence)
    first = 1 if "start" in case.pack.manifest else 2
    for step in range(first, evidence.step + 1) if _may_be_in_update(evidence) else ():
        words = f"its optimizer's state is zero again at step {step}, as when a resume loses it"
        for count_is_lost in (True, False):
            yield Guess("state_lost", words, {"state_lost_at": step, "count_is_lost": count_is_lost})


def narrow_state(evidence: Evidence) -> Iterator[Guess]:
    kinds = _pack_of(evidence).groups.kinds if _may_be_in_update(evidence) else []
    if rounded := [(kind, dtype) for kind in kinds for dtype in kept_in_16_bits(evidence, kind)]:
        words = f"it keeps {' and '.join(kind for kind, _ in rounded)} in {rounded[0][1]}"
        yield Guess("state_precision", words, {"rounded": (*evidence.own.rounded, *rounded)})


def weight_decay(evidence: Evidence) -> Iterator[Guess]:
    own, case = evidence.own, _pack_of(evidence)
    if _may_be_in_update(evidence):
        words = "it adds the decay to the gradient, as Adam does and AdamW does not"
        yield Guess("weight_decay", words, {"decay_is_coupled": True})
    if not evidence.may_be_in("param"):
        return
    everything = frozenset(case.names)
    yield Guess("weight_decay", "it decays nothing", {"decay": 0.0})
    for rate, words in (
        (case.options.learning_rate, "does not follow the schedule"),
        (1.0, "is not multiplied by the rate"),
    ):
        yield Guess("weight_decay", f"its decay {words}", {"decay_rate": rate})
    for flag, words in (
        ("all", "it decays gains and biases too"),
        ("matrices", "it decays the matrices alone"),
        ("linear", "it does not decay the embeddings"),
    ):
        decayed = case.decayed_under(flag)
        yield Guess("weight_decay", f"{words}; if that is meant, use --decay_tensors {flag}", {"decayed": decayed})
    wrong = [key.removeprefix("param/") for key in evidence.differing if key.startswith("param/")]
    phrases = []
    if extra := [name for name in wrong if name not in own.decayed]:
        phrases.append(f"it decays {some(extra, 3)}")
    if spared := [name for name in wrong if name in own.decayed]:
        phrases.append(f"it does not decay {some(spared, 3)}")
    yield Guess("weight_decay", " and ".join(phrases), {"decayed": own.decayed ^ set(wrong)})
    for decayed, which in ((own.decayed, ""), (everything, ", on every tensor")):
        say = f"its weight decay is {{:.3g}}{which}, where the pack's is {own.decay:g}".format
        yield from evidence.solved("weight_decay", own.decay or 0.01, partial(_decaying, decayed), say)


def _decaying(decayed: frozenset[str], decay: float) -> dict[str, Any]:
    return {"decay": decay, "decayed": decayed}


def not_updated(evidence: Evidence) -> Iterator[Guess]:
    case, found = _pack_of(evidence), evidence.found
    keys = {f"param/{name}": name for name in case.names}
    names = [
        keys[key]
        for key in evidence.differing
        if key in keys and distance(found.read(key), case.read(0, key)) <= found.figures[key]["tolerance"]
    ]
    if names:
        frozen = frozenset(names)
        words = "it never updates " + ("any weight" if len(names) == len(case.names) else some(names, 3))

        def without_them(squares: Mapping[str, float]) -> Mapping[str, float]:
            return dict.fromkeys(squares, math.sqrt(sum(v for name, v in squares.items() if name not in frozen)))

        yield Guess("not_updated", words, {"frozen": frozen})
        yield Guess("not_updated", words, {"frozen": frozen, "norms": without_them})


def rounded_weights(evidence: Evidence) -> Iterator[Guess]:
    if evidence.case.model and (evidence.step == 1 or evidence.case.is_chained(evidence.step)):
        for dtype in ("bfloat16", "float16"):
            words = f"it starts from weights rounded to {dtype}, as when master weights are copied from 16-bit ones"
            yield Guess("rounded_weights", words, {"start_dtype": dtype})
