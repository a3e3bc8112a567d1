"""Naming the cause of a difference. Each hypothesis is a function in `HYPOTHESES`, which yields what is worth a replay.

A cause is stated only if its replay explains every tensor of the candidate, and no other cause does as well.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from mpar.errors import some
from mpar.golden.clip_norms import ways_to_count
from mpar.golden.evidence import Evidence
from mpar.golden.tolerance import distance
from mpar.job.fit import divisors
from mpar.models.families import HuggingFaceModel
from mpar.optim.zero import clip_factor


class Guess(NamedTuple):
    cause: str
    words: str
    changes: Mapping[str, Any]  # to the pack's recipe
    is_fitted: bool = False  # with a free number that is not a round one, which could explain other causes too


def _solved(
    case: Evidence,
    cause: str,
    own: float,
    changes_for: Callable[[float], Mapping[str, Any]],
    say: Callable[[float], str],
) -> Iterator[Guess]:
    """Guesses at one positive number: as people would set it, and as it is fitted."""
    log = case.solve(lambda log: changes_for(math.exp(log)), math.log(own), math.log(own) + 0.1)
    if log is not None:
        value = math.exp(log)
        for digits in (1, 2):
            rounded = float(f"{value:.{digits}g}")
            yield Guess(cause, say(rounded), changes_for(rounded))
        if say(value) != say(own):  # a number too near the pack's to be told from it only fits the rounding
            yield Guess(cause, say(value), changes_for(value), is_fitted=True)


def gradient_scale(case: Evidence) -> Iterator[Guess]:
    def say(scale: float) -> str:
        return f"its gradients are {scale:.4g} times the pack's"

    if "act" in case.kinds and len(case.steps) == 1:
        return
    yield Guess("gradient_scale", "its gradients are all zero", {"scale": 0.0})
    for guess in _solved(case, "gradient_scale", 1.0, lambda scale: {"scale": scale}, say):
        if not guess.is_fitted:
            continue
        scale = guess.changes["scale"]
        if (count := round(scale)) > 1:
            words = (
                f"its gradients are {count} times too large: a sum over ranks or micro-batches, where a mean belongs"
            )
            yield Guess(guess.cause, words, {"scale": count})
        if (count := round(1 / scale)) > 1:
            words = f"its gradients are {count} times too small: divided once too often by ranks or micro-batches"
            yield Guess(guess.cause, words, {"scale": 1 / count})
        yield guess


def mean_of_means(case: Evidence) -> Iterator[Guess]:
    batch = case.replayer.pack.options["global_batch_size"]
    if not case.replayer.model or ("act" in case.kinds and len(case.steps) == 1):
        return
    for size in divisors(batch):
        if size == (case.own.loss_group or batch):
            continue
        words = f"its loss is a mean of means, over micro-batches or ranks of {size} sample(s)"
        if size == batch:
            words = "its loss is one mean over all the targets"
        yield Guess("mean_of_means", f"{words}; if that is meant, use --loss_group_size {size}", {"loss_group": size})


def tied_gradient(case: Evidence) -> Iterator[Guess]:
    has_head = "act/lm_head" in case.replayer.pack.keys  # from which the head's term is worked out
    if case.replayer.tied and has_head and case.may_be_in("grad", "grad_norm", *case.update_kinds):
        for kept, lost in (("embedding", "head"), ("head", "embedding")):
            words = f"the gradient of {case.replayer.tied} has only the {kept}'s term, and lacks the {lost}'s"
            for in_norm in (False, True):
                yield Guess("tied_gradient", words, {"tied": kept, "counts_lost_term": in_norm})


def balance_loss(case: Evidence) -> Iterator[Guess]:
    model, own = case.replayer.model, case.own.balance
    if not model or not model.experts or ("act" in case.kinds and len(case.steps) == 1):
        return

    def say(weight: float) -> str:
        return f"its balance loss weighs {weight:.4g}" + (f", {weight / own:.4g} times the pack's" if own else "")

    yield Guess("balance_loss", "it has no balance loss", {"balance": 0.0})
    yield from _solved(case, "balance_loss", own or 0.01, lambda weight: {"balance": weight}, say)


def norm_epsilon(case: Evidence) -> Iterator[Guess]:
    model = case.replayer.model
    key = model.eps_key if model else None
    activations_agree = "act" not in case.kinds and any(name.startswith("act/") for name in case.found)
    if key and not activations_agree:
        for epsilon in (1e-5, 1e-6, 1e-7, 1e-8, 1e-12):
            yield Guess("norm_epsilon", f"its norms have an epsilon of {epsilon:g}", {"config": ((key, epsilon),)})


def attention_window(case: Evidence) -> Iterator[Guess]:
    model = case.replayer.model
    if isinstance(model, HuggingFaceModel) and model.config.get("sliding_window"):
        yield Guess("attention_window", "its attention has no sliding window", {"config": (("sliding_window", None),)})


def clip_norm(case: Evidence) -> Iterator[Guess]:
    if not case.may_be_in("grad_norm", *case.update_kinds):
        return
    own, replayer = case.own, case.replayer
    squares = {name: distance(case.expected(f"grad/{name}")) ** 2 for name in replayer.names}
    norm = math.sqrt(sum(squares.values()))
    clip = clip_factor(norm, own.limit, own.clip_epsilon)
    yield Guess("clip_norm", "it did not clip", {"limit": 0.0})
    yield Guess(
        "clip_epsilon", "its clip has no epsilon; if that is meant, use --clip_epsilon 0", {"clip_epsilon": 0.0}
    )

    used, ratio = None, None  # the norm that it went by, and its clip over the pack's
    if case.kinds & set(case.update_kinds) and (log := case.solve(lambda log: {"clip_ratio": math.exp(log)}, 0.0, 0.1)):
        ratio = math.exp(log)
        used = own.limit / (clip * ratio) - own.clip_epsilon
    if "grad_norm" in case.kinds:
        used = float(case.found["grad_norm"])
    for what, norms in ways_to_count(replayer):
        found = norms(squares)
        first, is_one = found[replayer.names[0]], len(set(found.values())) == 1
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
        factor = used / norm

        def scaled(squares: Mapping[str, float]) -> Mapping[str, float]:
            return dict.fromkeys(squares, factor * math.sqrt(sum(squares.values())))

        yield Guess("clip_norm", words, {"norms": scaled}, is_fitted=True)


def learning_rate(case: Evidence) -> Iterator[Guess]:
    rate = case.replayer.rate(case.step)
    if not rate or not case.may_be_in("param"):
        return

    def say(found: float) -> str:
        steps = range(1, len(case.replayer.pack.manifest["steps"]) + 1)
        other = [f", which is step {n}'s" for n in steps if math.isclose(case.replayer.rate(n), found, rel_tol=1e-3)]
        return f"its rate is {found:.4g}{other[0] if other else ''}, where the pack's is {rate:.4g}"

    yield from _solved(case, "learning_rate", rate, lambda found: {"rate_ratio": found / rate}, say)


def adam(case: Evidence) -> Iterator[Guess]:
    own = case.own
    if case.may_be_in("exp_avg", "param"):
        yield from _beta(case, "beta1", own.beta1)
    if case.may_be_in("exp_avg_sq", "param"):
        yield from _beta(case, "beta2", own.beta2)
    if case.may_be_in("param"):
        say = f"its Adam has an epsilon of {{:.3g}}, where the pack's is {own.epsilon:g}".format
        for guess in _solved(case, "adam_epsilon", own.epsilon, lambda epsilon: {"epsilon": epsilon}, say):
            yield guess
            # A smaller gradient moves the weights just as a larger epsilon does. Only the moments tell them apart.
            ratio = own.epsilon / guess.changes["epsilon"]
            words = f"its clipped gradients are {ratio:.3g} times the pack's"
            yield Guess("clip_norm", words, {"clip_ratio": ratio}, guess.is_fitted)
        yield Guess("bias_correction", "its Adam has no bias correction", {"extra_updates": math.inf})
        yield Guess("bias_correction", "its Adam counts one update too many", {"extra_updates": 1})
        if before := case.replayer.pack.manifest.get("start", {}).get("adam_updates"):
            yield Guess("bias_correction", "its Adam counts its updates from 1 again", {"extra_updates": -before})


def _beta(case: Evidence, name: str, own: float) -> Iterator[Guess]:
    def say(rest: float) -> str:
        return f"its {name} is {1 - rest:.6g}, where the pack's is {own:g}"

    yield from _solved(case, f"adam_{name}", 1 - own, lambda rest: {name: 1 - min(rest, 1.0)}, say)


def weight_decay(case: Evidence) -> Iterator[Guess]:
    own, replayer = case.own, case.replayer
    if case.may_be_in(*case.update_kinds):
        yield Guess(
            "weight_decay",
            "it adds the decay to the gradient, as Adam does and AdamW does not",
            {"decay_is_coupled": True},
        )
    if not case.may_be_in("param"):
        return
    everything = frozenset(replayer.names)
    yield Guess("weight_decay", "it decays nothing", {"decay": 0.0})
    for flag, words in (
        ("all", "it decays gains and biases too"),
        ("matrices", "it decays the matrices alone"),
        ("linear", "it does not decay the embeddings"),
    ):
        decayed = replayer.decayed_under(flag)
        yield Guess("weight_decay", f"{words}; if that is meant, use --decay_tensors {flag}", {"decayed": decayed})
    wrong = [key.removeprefix("param/") for key in case.differing if key.startswith("param/")]
    phrases = []
    if extra := [name for name in wrong if name not in own.decayed]:
        phrases.append(f"it decays {some(extra, 3)}")
    if spared := [name for name in wrong if name in own.decayed]:
        phrases.append(f"it does not decay {some(spared, 3)}")
    yield Guess("weight_decay", " and ".join(phrases), {"decayed": own.decayed ^ set(wrong)})
    for decayed, which in ((own.decayed, ""), (everything, ", on every tensor")):
        say = f"its weight decay is {{:.3g}}{which}, where the pack's is {own.decay:g}".format
        yield from _solved(case, "weight_decay", own.decay or 0.01, partial(_decaying, decayed), say)


def _decaying(decayed: frozenset[str], decay: float) -> dict[str, Any]:
    return {"decay": decay, "decayed": decayed}


def not_updated(case: Evidence) -> Iterator[Guess]:
    frozen = frozenset(
        key.removeprefix("param/")
        for key in case.differing
        if key.startswith("param/")
        and key.removeprefix("param/") in case.replayer.names
        and distance(case.found[key], case.replayer.read(case.steps[0] - 1, key)) <= case.tolerances[key]
    )
    if frozen:
        names = [name for name in case.replayer.names if name in frozen]
        words = "it never updates " + ("any weight" if len(names) == len(case.replayer.names) else some(names, 3))

        def without_them(squares: Mapping[str, float]) -> Mapping[str, float]:
            return dict.fromkeys(squares, math.sqrt(sum(v for name, v in squares.items() if name not in frozen)))

        yield Guess("not_updated", words, {"frozen": frozen})
        yield Guess("not_updated", words, {"frozen": frozen, "norms": without_them})


def rounded_weights(case: Evidence) -> Iterator[Guess]:
    if case.replayer.model and case.steps[0] == 1:
        for dtype in ("bfloat16", "float16"):
            words = f"it starts from weights rounded to {dtype}, as when master weights are copied from 16-bit ones"
            yield Guess("rounded_weights", words, {"start_dtype": dtype})


# The cheap ones come first. The others run forward and backward again.
HYPOTHESES = [not_updated, learning_rate, weight_decay, clip_norm, adam, gradient_scale, tied_gradient]
COSTLY_HYPOTHESES = [mean_of_means, balance_loss, norm_epsilon, attention_window, rounded_weights]


def explanations(case: Evidence) -> list[Guess]:
    """The best guess for each cause that explains the candidate. A fitted one counts only if no other kind does."""
    found: dict[str, Guess] = {}
    for hypotheses in (HYPOTHESES, COSTLY_HYPOTHESES):
        for guess in (guess for hypothesis in hypotheses for guess in hypothesis(case)):
            is_better = guess.cause not in found or found[guess.cause].is_fitted > guess.is_fitted
            if is_better and case.is_explained_by(**guess.changes):
                found[guess.cause] = guess
        if plain := [guess for guess in found.values() if not guess.is_fitted]:
            return plain
    return list(found.values())
