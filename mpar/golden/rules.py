"""The update rules, in float64. They are written apart from the engine's, so that a guess at a cause can change them.

A rule is asked for one kind of tensor at a time: one of its states, or `param` for the new weights. With the value
goes a bound on the rounding of that one update, which is the tolerance wherever a reference has measured none.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mpar.arrays import Array
from mpar.golden.tolerance import MARGINS, distance
from mpar.layout.blocks import Shape
from mpar.layout.params import ParamSpec, Part
from mpar.ops import Ops
from mpar.optim import MatrixRule, Step
from mpar.optim.matrices import update_part
from mpar.optim.muon import orthogonalised, size_factor
from mpar.optim.rule import Rule, apply_rule

FLOAT32 = 2.0**-24  # its unit roundoff
SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)  # many kernels flush smaller numbers to zero


class Unjudged(Exception):
    """Something that mpar cannot see or reproduce, in words. It is never a fault."""


class Expected(NamedTuple):
    """What a tensor should be, and how far from that rounding may have taken it."""

    values: Array
    tolerance: float = 0.0

    def fits(self, found: Array) -> bool:
        return distance(found, self.values) <= self.tolerance


@dataclass(frozen=True)
class Setting:
    """How one weight is updated in one step."""

    rule: Callable[["Update", str], Expected]
    rate: float = 0.0
    decay: float = 0.0
    number: int = 1  # of this update, for the bias correction
    beta1: float = 0.0  # or the momentum
    beta2: float = 0.0
    epsilon: float = 0.0
    epsilon_place: str = "last"  # or "uncorrected", before the bias correction; or "inside", under the root
    is_coupled: bool = False  # the decay is added to the gradient, as Adam has it and AdamW has not
    parts: Sequence[tuple[ParamSpec, Part]] = ()  # the matrices in it, for a rule that takes them one by one
    is_muon: bool = False
    group: Mapping[str, Any] = field(default_factory=dict)  # a PyTorch optimizer's further settings

    @property
    def kept(self) -> float:
        """The share of a weight that the decay leaves."""
        return 1.0 if self.is_coupled else 1 - self.rate * self.decay

    def muons_factor(self, shape: Shape) -> float:
        matches_adam = self.group.get("adjust_lr_fn") == "match_rms_adamw"
        return 0.2 * math.sqrt(max(shape)) if matches_adam else size_factor(shape)


class Update(NamedTuple):
    """One weight's inputs to its rule. The last three take a kind, such as `param` or `exp_avg`."""

    name: str
    setting: Setting
    grad: Callable[[], Array]  # after the clip
    before: Callable[[str], Array]
    own: Callable[[str], Array | None]  # the candidate's result, if it has given that
    roundoff: Callable[[str], float]  # of the type that the candidate keeps it in

    def after(self, kind: str) -> Array:
        own = self.own(kind)
        return self.setting.rule(self, kind).values if own is None else own

    def gradient(self) -> tuple[Array, Array]:
        """With the sizes of its terms, which its rounding goes by."""
        grad = self.grad() * (-1 if self.setting.group.get("maximize") else 1)
        decay = self.setting.decay * self.before("param") if self.setting.is_coupled else 0.0
        return grad + decay, abs(grad) + abs(decay)


def rounding(roundoff: float, *terms: Array) -> float:
    """Of one sum of these terms, in a type with that roundoff. Scripts in float64 still have numbers in float32."""
    margin = MARGINS["float32" if roundoff <= FLOAT32 else "bfloat16"]
    return margin * max(roundoff, FLOAT32) * sum(map(distance, terms))


def _slip(beta: float) -> float:
    """Many kernels take beta in float32 and then form 1 - beta."""
    return (abs(float(np.float32(beta)) - beta) + FLOAT32) / max(1 - beta, FLOAT32)


def _average(update: Update, kind: str, beta: float, power: int = 1) -> Expected:
    (grad, size), before = update.gradient(), update.before(kind)
    term = (1 - beta) * size**power
    tolerance = rounding(update.roundoff(kind), before, term) + _slip(beta) * distance(term)
    return Expected(beta * before + (1 - beta) * grad**power, tolerance + SMALLEST_NORMAL * math.sqrt(grad.size))


def adam(update: Update, kind: str) -> Expected:
    setting = update.setting
    if kind == "exp_avg":
        return _average(update, kind, setting.beta1)
    if kind == "exp_avg_sq":
        return _average(update, kind, setting.beta2, power=2)
    weights, change = update.before("param") * setting.kept, adams_change(update)
    slip = (_slip(setting.beta1) + _slip(setting.beta2)) * distance(change)
    return Expected(weights - change, rounding(update.roundoff(kind), weights, change) + slip)


def adams_change(update: Update) -> Array:
    setting, square = update.setting, update.after("exp_avg_sq")
    if setting.group.get("amsgrad"):
        square = np.maximum(square, update.before("max_exp_avg_sq"))
    correction = 1 - setting.beta2**setting.number
    if setting.epsilon_place == "inside":
        size = np.sqrt(square / correction + setting.epsilon)
    elif setting.epsilon_place == "uncorrected":
        size = (np.sqrt(square) + setting.epsilon) / math.sqrt(correction)
    else:
        size = np.sqrt(square / correction) + setting.epsilon
    return update.after("exp_avg") / size * (setting.rate / (1 - setting.beta1**setting.number))


def sgd(update: Update, kind: str) -> Expected:
    setting, (grad, size) = update.setting, update.gradient()
    if setting.beta1:
        before = update.before("momentum_buffer")
        buffer = setting.beta1 * before + (1 - setting.group["dampening"]) * grad if before.any() else grad
        if kind != "param":
            return Expected(buffer, rounding(update.roundoff(kind), before, size))
        grad = grad + setting.beta1 * buffer if setting.group["nesterov"] else buffer
        size = size + abs(before)
    weights = update.before("param")
    return Expected(weights - setting.rate * grad, rounding(update.roundoff(kind), weights, setting.rate * size))


def muons_direction(update: Update) -> Array:
    """What is orthogonalised. Nesterov's look ahead follows from the momentum's move, with no need of a gradient."""
    setting, after = update.setting, update.after("momentum_buffer")
    looks_ahead = setting.group.get("nesterov", True)
    return after + looks_ahead * setting.beta1 * (after - update.before("momentum_buffer"))


def muon(update: Update, kind: str) -> Expected:
    setting = update.setting
    if kind != "param":
        return _average(update, kind, setting.beta1)
    weights, direction = update.before("param") * setting.kept, muons_direction(update)
    for spec, part in setting.parts:
        box = part.box.slices
        for matrix, toward in zip(spec.matrices_in(weights[box]), spec.matrices_in(direction[box]), strict=True):
            change = orthogonalised(toward.reshape(-1, toward.shape[-1]), Ops("float64"))
            matrix -= setting.rate * setting.muons_factor(change.shape) * change.reshape(matrix.shape)
    return Expected(weights, rounding(update.roundoff(kind), weights))


def users_rule(rule: Rule, update: Update, kind: str) -> Expected:
    """One of mpar.optim's kind, which runs as it does in the engine."""
    setting, grad = update.setting, update.gradient()[0]
    told = Step(Ops("float64"), setting.rate, 0.0 if setting.is_coupled else setting.decay, setting.number)
    weights = update.before("param").copy()
    state = {name: update.before(name).copy() for name in rule.state}
    if isinstance(rule, MatrixRule):
        for spec, part in setting.parts:
            box = part.box.slices
            update_part(rule, spec, weights[box], grad[box], {name: state[name][box] for name in state}, told)
    else:
        apply_rule(rule, weights, grad.ravel(), state, told)
    return Expected(state.get(kind, weights))


def no_rule(reason: str, update: Update, kind: str) -> Expected:
    raise Unjudged(reason)
