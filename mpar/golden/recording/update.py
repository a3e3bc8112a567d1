"""Did a recorded step's clip and update do what the script's settings say? Both are judged from its own gradients."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mpar.arrays import Array
from mpar.errors import some
from mpar.golden import muon
from mpar.golden.clip_norms import ways_to_count
from mpar.golden.gradient_causes import SMALLEST_LOSS_SCALE
from mpar.golden.recording.reader import Json, Setting, Step, Unjudged
from mpar.golden.tolerance import MARGINS, distance
from mpar.layout.blocks import Shape
from mpar.optim.muon import COEFFICIENTS, ITERATIONS, size_factor
from mpar.optim.zero import CLIP_EPSILON, clip_factor

FLOAT32 = 2.0**-24
SUM_ROUNDOFFS = 64  # of a norm, whose terms PyTorch adds in float32
SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)  # many kernels flush smaller numbers to zero


class Check(NamedTuple):
    key: str
    expected: Array
    tolerance: float


def _rounding(roundoff: float, *terms: Array) -> float:
    """Of one sum of these terms, in a type with that roundoff. Scripts in float64 still have numbers in float32."""
    margin = MARGINS["float32" if roundoff <= FLOAT32 else "bfloat16"]
    return margin * max(roundoff, FLOAT32) * sum(map(distance, terms))


class Clip:
    """The step's last clip, as the script asked for it."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.calls = [
            call for record in step.by_rank for call in record["clips"] if call["passes"] == len(record["passes"])
        ]
        self.calls = [call for call in self.calls if call["limit"] < math.inf]  # the others only take the norm
        settings: set[tuple[float, float | None, float]]
        settings = {(call["limit"], call["norm_type"], call["scale"]) for call in self.calls}
        if len(settings) > 1:
            raise Unjudged("it clips by several limits")
        self.limit, self.norm_type, self.scale = settings.pop() if settings else (math.inf, 2.0, 1.0)
        if self.limit >= SMALLEST_LOSS_SCALE and self.scale > 1:  # it has scaled the limit too
            self.limit, self.scale = self.limit / self.scale, 1.0
        self.names = list(
            dict.fromkeys(name for call in self.calls for name in call["names"] if step.has(f"grad/{name}"))
        )
        self.squares = {name: distance(step.read(f"grad/{name}")) ** 2 for name in self.names}

    def norm(self) -> float:
        if self.norm_type == 2:
            return math.sqrt(sum(self.squares.values()))
        each = [np.linalg.norm(self.step.read(f"grad/{name}").ravel(), self.norm_type) for name in self.names]
        return float(np.linalg.norm(each, self.norm_type))

    def checks(self, norms: Mapping[str, float] | None = None) -> Iterator[Check]:
        whole = self.norm() if self.norm_type and not norms else 0.0
        for name in (name for name in self.names if self.step.has(f"clipped/{name}")):
            grad, key = self.step.read(f"grad/{name}"), f"clipped/{name}"
            if self.norm_type is None:
                expected = grad.clip(-self.limit, self.limit)
            else:
                expected = grad * clip_factor(norms[name] if norms else whole, self.limit, CLIP_EPSILON)
            sums = SUM_ROUNDOFFS * FLOAT32 * max(1.0, math.sqrt(max(map(math.prod, self.step.shapes.values())) / 2**12))
            yield Check(key, expected, _rounding(self.step.roundoff(key), expected) + sums * distance(expected))

    def cause(self, tied: str | None) -> dict[str, str]:
        whole = math.sqrt(sum(self.squares.values()))
        if self.scale > 1 and self._fits(dict.fromkeys(self.names, whole * self.scale)):
            words = f"it clips its gradients while they are still {self.scale:g} times too large; call unscale_ first"
            return {"clip_before_unscale": words}
        used = [name for name in self.names if self.squares[name] and self.step.has(f"clipped/{name}")]
        factors = {name: distance(self.step.read(f"clipped/{name}")) / math.sqrt(self.squares[name]) for name in used}
        for words, norms in self._other_ways(tied):
            guessed = {name: clip_factor(norms[name], self.limit, CLIP_EPSILON) for name in used}
            if all(math.isclose(guessed[name], factors[name], rel_tol=0.05) for name in used) and self._fits(norms):
                return {"clip_norm": f"{words}; the whole gradient's norm is {whole:.3g}"}
        own_norms = sorted({call["norm"] for call in self.calls if call["norm"] is not None})
        if own_norms and not any(math.isclose(norm, whole, rel_tol=0.02) for norm in own_norms):
            seen = some((f"{norm:.3g}" for norm in own_norms), 4)
            return {"clip_norm": f"its clip went by a norm of {seen}; the whole gradient's is {whole:.3g}"}
        return {}

    def _other_ways(self, tied: str | None) -> Iterator[tuple[str, Mapping[str, float]]]:
        by_call: dict[str, float] = {}
        for call in self.calls:
            by_call |= dict.fromkeys(call["names"], math.sqrt(sum(self.squares.get(n, 0) for n in call["names"])))
        yield "each of its calls of the clip takes only its own tensors' norm", by_call
        for what, norms in ways_to_count(self.step.shapes, self.names, tied, ()):
            found = norms(self.squares)
            yield f"it clipped {'by ' if len(set(found.values())) == 1 else ''}{what}", found

    def _fits(self, norms: Mapping[str, float]) -> bool:
        return all(
            distance(self.step.read(key), expected) <= tolerance for key, expected, tolerance in self.checks(norms)
        )


def _slip(beta: float) -> float:
    """Many kernels take beta in float32 and then form 1 - beta."""
    return (abs(float(np.float32(beta)) - beta) + FLOAT32) / (1 - beta)


def _gradient(step: Step, name: str, group: Json, is_decay_coupled: bool) -> tuple[Array, Array]:
    """With the sizes of its terms, which its rounding goes by."""
    grad = step.read(f"used/{name}") * (-1 if group.get("maximize") else 1)
    decay = group["weight_decay"] * step.read(f"old/{name}") if is_decay_coupled else 0.0
    return grad + decay, abs(grad) + abs(decay)


def _adam(step: Step, name: str, setting: Setting) -> Iterator[Check]:
    group, number = setting.group, setting.updates + 1
    is_decoupled = "torch.optim.adamw.AdamW" in setting.classes or group.get("decoupled_weight_decay")
    (grad, size), (beta1, beta2) = _gradient(step, name, group, not is_decoupled), group["betas"]
    for kind, beta, term, bound in (("exp_avg", beta1, grad, size), ("exp_avg_sq", beta2, grad * grad, size * size)):
        before, key = step.read(f"before_{kind}/{name}"), f"{kind}/{name}"
        tolerance = _rounding(step.roundoff(key), before, (1 - beta) * bound)
        tolerance += _slip(beta) * (1 - beta) * distance(bound)
        yield Check(key, beta * before + (1 - beta) * term, tolerance + SMALLEST_NORMAL * math.sqrt(grad.size))
    del grad, size
    square = step.read(f"exp_avg_sq/{name}")
    if group["amsgrad"]:
        square = np.maximum(square, step.read(f"before_max_exp_avg_sq/{name}"))
    change = step.read(f"exp_avg/{name}") * (group["lr"] / (1 - beta1**number))
    change /= np.sqrt(square / (1 - beta2**number)) + group["eps"]
    weights = step.read(f"old/{name}") * (1 - group["lr"] * group["weight_decay"] * bool(is_decoupled))
    tolerance = _rounding(step.roundoff(f"param/{name}"), weights, change)
    tolerance += (_slip(beta1) + _slip(beta2)) * distance(change)
    yield Check(f"param/{name}", weights - change, tolerance)


def _sgd(step: Step, name: str, setting: Setting) -> Iterator[Check]:
    group, key = setting.group, f"momentum_buffer/{name}"
    grad, size = _gradient(step, name, group, is_decay_coupled=True)
    if momentum := group["momentum"]:
        before = step.read(f"before_{key}")
        buffer = momentum * before + (1 - group["dampening"]) * grad if step.has(f"before_{key}") else grad
        yield Check(key, buffer, _rounding(step.roundoff(key), before, size))
        grad, size = grad + momentum * buffer if group["nesterov"] else buffer, size + abs(before)
    weights = step.read(f"old/{name}")
    tolerance = _rounding(step.roundoff(f"param/{name}"), weights, group["lr"] * size)
    yield Check(f"param/{name}", weights - group["lr"] * grad, tolerance)


def _muons_factor(group: Json) -> Callable[[Shape], float]:
    return (lambda shape: 0.2 * math.sqrt(max(shape))) if group["adjust_lr_fn"] == "match_rms_adamw" else size_factor


def _muons_update(step: Step, name: str, group: Json) -> muon.Update:
    beta, grad, momentum = group["momentum"], step.read(f"used/{name}"), step.read(f"momentum_buffer/{name}")
    direction = beta * momentum + (1 - beta) * grad if group["nesterov"] else momentum
    before, rate = step.read(f"old/{name}"), group["lr"]
    change = (before * (1 - rate * group["weight_decay"]) - step.read(f"param/{name}")) / rate
    rounding = _rounding(step.roundoff(f"param/{name}"), before) / rate
    return muon.Update(name, direction, change, rounding, rounding)


def _muon(step: Step, name: str, setting: Setting) -> Iterator[Check]:
    group, key = setting.group, f"momentum_buffer/{name}"
    iteration = (tuple(group["ns_coefficients"]), group["ns_steps"], group["adjust_lr_fn"] or "original")
    if iteration not in ((COEFFICIENTS, ITERATIONS, "original"), (COEFFICIENTS, ITERATIONS, "match_rms_adamw")):
        raise Unjudged("its Muon has an iteration of its own")
    beta, before, grad = group["momentum"], step.read(f"before_{key}"), step.read(f"used/{name}")
    tolerance = _rounding(step.roundoff(key), before, grad) + _slip(beta) * (1 - beta) * distance(grad)
    yield Check(key, beta * before + (1 - beta) * grad, tolerance)
    weights = step.read(f"old/{name}") * (1 - group["lr"] * group["weight_decay"])
    tolerance = _rounding(step.roundoff(f"param/{name}"), weights)
    if group["lr"]:
        update, size = _muons_update(step, name, group), group["lr"] * _muons_factor(group)(weights.shape)
        true, error = muon.with_bfloat16_error(update.direction)
        weights -= size * true
        if muon.is_whole([update]):
            tolerance += muon.BFLOAT16_MARGIN * size * error
    yield Check(f"param/{name}", weights, tolerance)


RULES = {
    "torch.optim.adam.Adam": _adam,
    "torch.optim.sgd.SGD": _sgd,
    "torch.optim.Muon": _muon,
    "torch.optim._muon.Muon": _muon,
}


def is_pytorchs(setting: Setting) -> bool:
    return setting.classes[0].startswith("torch.optim.")


def has_formula(setting: Setting) -> bool:
    return any(kind in RULES for kind in setting.classes)


def update_checks(step: Step, name: str, previous: Step | None) -> Iterator[Check]:
    """An optimizer passes over a weight that has no gradient."""
    setting = step.settings[name]
    if not step.has(f"used/{name}"):
        return
    for key in (f"{kind}/{name}" for kind in ("exp_avg", "exp_avg_sq", "momentum_buffer")):
        if previous and previous.has(key) and previous.files(key) != step.files(f"before_{key}"):
            kept = previous.read(key)
            yield Check(f"before_{key}", kept, _rounding(step.roundoff(key), kept))
    yield from next(RULES[kind] for kind in setting.classes if kind in RULES)(step, name, setting)


def cause_in_update(step: Step, differing: Sequence[str]) -> dict[str, str]:
    if all(key.startswith("before_") and not step.read(key).any() for key in differing):
        return {"state_lost": f"its optimizer's state is zero again at step {step.number}, as when a resume loses it"}
    names = [key.removeprefix("param/") for key in differing]
    if all(name in step.settings and _muon in map(RULES.get, step.settings[name].classes) for name in names):
        updates = ([_muons_update(step, name, step.settings[name].group)] for name in names)
        return muon.cause_of(updates, _muons_factor(step.settings[names[0]].group))
    return {}
