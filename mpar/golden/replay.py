"""What a stack with a given fault would have computed from a pack. All of it is in float64."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mpar.arrays import Array, dtype_named
from mpar.files.pack import Pack
from mpar.files.tensors import TensorFile
from mpar.golden.keys import kind_of
from mpar.golden.rerun import initial_moments, pack_options, recorded_groups, runnable_groups, start_of, trainer_for
from mpar.layout.blocks import Shard
from mpar.layout.params import ParamSpec, Part, tensor_shapes
from mpar.models.families import model_from_config
from mpar.nn import MicroBatch, Model
from mpar.ops import Ops
from mpar.optim import MatrixRule, Step
from mpar.optim.groups import RUNS_ADAMW
from mpar.optim.matrices import update_part
from mpar.optim.rule import MOMENTS, apply_rule
from mpar.optim.zero import CLIP_EPSILON, clip_factor
from mpar.trainer import Observer, Trainer

Values = dict[str, Array]  # by the pack's keys
Squares = Mapping[str, float]  # each gradient's squared norm, by its weight's name
MOST_TO_RERUN = 2**23  # parameters, for replays of several steps


@dataclass(frozen=True)
class Recipe:
    """How a step is taken. A hypothesis changes some part of the pack's own."""

    start_dtype: str | None  # that the initial weights are rounded to
    # Forward and backward.
    loss_group: int | None
    balance: float
    config: tuple[tuple[str, Any], ...]  # changes to the model's
    scale: float
    tied: str  # the terms of a tied table's gradient: "both", "embedding" or "head"
    # The clip.
    norms: Callable[[Squares], Mapping[str, float]] | None  # that each tensor is clipped by, if not the whole norm
    counts_lost_term: bool  # the norm has the tied term that the gradient lacks
    limit: float
    clip_epsilon: float
    clip_ratio: float
    # The update.
    rate_ratio: float
    beta1: float
    beta2: float
    epsilon: float
    decay: float
    decayed: frozenset[str]
    decay_is_coupled: bool  # added to the gradient, as Adam has it
    frozen: frozenset[str]
    extra_updates: float  # added to the count in the bias correction


class _Keeper(Observer):
    """On one rank and one micro-batch, every activation is whole."""

    def __init__(self) -> None:
        self.values: Values = {}

    def see(self, batch: MicroBatch, activation: Shard) -> None:
        self.values[activation.name] = activation.data.copy()

    def gradients_ready(self, trainer: Trainer, batches: Sequence[MicroBatch]) -> None:
        for shard in trainer.optimizer.shards("grad", "grad/"):
            self.values.setdefault(shard.name, np.zeros(shard.shape))[shard.box.slices] = shard.data


class Replayer:
    """`model` is None for a user's own that has not been named. Then forward and backward cannot run again."""

    def __init__(self, pack: Pack, model: Model | None) -> None:
        self.pack, self.model, self.options = pack, model, pack_options(pack)
        self._initial = TensorFile(pack.init / "model.safetensors").read
        self.groups = runnable_groups(pack, model) if pack.optim and model else recorded_groups(pack)
        weights = [key.removeprefix("param/") for key in pack.keys if kind_of(key) == "param"]
        self.shapes = {name: pack.step(1).tensors[f"param/{name}"].shape for name in weights}
        self.names = [name for name in weights if not self.groups.is_frozen(name)]
        self._read: dict[tuple[int, str], Array] = {}
        self._trainers: dict[tuple[Any, ...], Trainer] = {}  # only the latest, which most replays can use again

    @property
    def lacking(self) -> list[str]:
        """The flags, if any, that must name a user's code before the pack's update can be made again."""
        needs_model = self.groups.file or any(isinstance(rule, MatrixRule) for rule in self.groups.rules)
        flags = ["--model"] if needs_model and not self.model else []
        return flags + ([f"--optim {self.groups.file}"] if self.groups.file and not self.pack.optim else [])

    def read(self, step: int, key: str) -> Array:
        """Step 0 is the state that the pack starts from."""
        if (step, key) not in self._read:
            kind, _, name = key.partition("/")
            if step:
                values = self.pack.read(step, key)
            else:
                values = self._initial(name) if kind == "param" else self._moments.get(key, np.zeros(self.shapes[name]))
            self._read[step, key] = values.astype(np.float64)
        return self._read[step, key]

    @cached_property
    def _moments(self) -> Values:
        return initial_moments(self.pack)

    def decayed_under(self, decay_tensors: str | None) -> frozenset[str]:
        """By a run's own rule. Without the model, the embedding is taken to be what comes before the first block."""
        if self.model:
            specs, embedding = list(self.model.specs), [spec.name for spec in self.model.specs_by_unit()[0]]
        else:
            specs = [ParamSpec((Part.whole(name, shape),)) for name, shape in self.shapes.items()]
            first_in_a_block = next((n for n, name in enumerate(self.shapes) if block_of(name) is not None), 1)
            embedding = list(self.shapes)[:first_in_a_block]
        decayed = [spec for spec in specs if spec.decays_under(decay_tensors, spec.name in embedding)]
        return frozenset(tensor_shapes(decayed))

    @property
    def is_small(self) -> bool:
        return self.model is not None and self.model.size <= MOST_TO_RERUN

    @property
    def tied(self) -> str | None:
        """The name of the table that the head shares, as far as the model is known, if it is trained."""
        return self.model.tied if self.model and self.model.tied in self.names else None

    @cached_property
    def own(self) -> Recipe:
        options = self.options
        return Recipe(
            start_dtype=None,
            loss_group=options.loss_group_size,
            balance=options.router_aux_loss_coef,
            config=(),
            scale=1.0,
            tied="both",
            norms=None,
            counts_lost_term=False,
            limit=options.max_grad_norm,
            clip_epsilon=CLIP_EPSILON if options.clip_epsilon is None else options.clip_epsilon,
            clip_ratio=1.0,
            rate_ratio=1.0,
            beta1=options.adam_beta1,
            beta2=options.adam_beta2,
            epsilon=options.adam_epsilon,
            decay=options.weight_decay,
            decayed=self.decayed_under(options.decay_tensors),
            decay_is_coupled=False,
            frozen=frozenset(),
            extra_updates=0,
        )

    def rate(self, step: int) -> float:
        return float(self.pack.manifest["steps"][str(step)]["learning_rate"])

    def step_of(self, recipe: Recipe, step: int, name: str) -> Step:
        """What a tensor's rule is told."""
        group = self.groups.of(name)
        decay = recipe.decay if name in recipe.decayed else 0.0
        if group.weight_decay is not None and name not in self._fixed:
            decay = group.weight_decay
        rate = self.rate(step) * recipe.rate_ratio * group.lr_scale
        return Step(Ops("float64"), rate, decay, start_of(self.pack)[1] + step)

    @cached_property
    def _fixed(self) -> set[str]:
        return set(tensor_shapes([spec for spec in self.model.specs if spec.is_fixed])) if self.model else set()

    @cached_property
    def parts_of(self) -> dict[str, list[tuple[ParamSpec, Part]]]:
        assert self.model
        found = defaultdict(list)
        for spec in self.model.specs:
            for part in spec.parts:
                found[part.name].append((spec, part))
        return found

    def replay(self, recipe: Recipe, steps: range, state: Values | None = None) -> Values:
        """The last step's tensors, from `state` or the pack's own before the first. Any it lacks are the pack's."""
        values = self._state_after(steps[0] - 1) | (state or {})
        if recipe.start_dtype:
            for key in (f"param/{name}" for name in self.shapes):
                values[key] = values[key].astype(dtype_named(recipe.start_dtype)).astype(np.float64)
        has_own_loss = recipe.loss_group == self.own.loss_group and recipe.balance == self.own.balance
        is_as_in_pack = has_own_loss and not recipe.config and not recipe.start_dtype and not state
        with np.errstate(all="ignore"):
            for step in steps:
                if step == steps[0] and is_as_in_pack:
                    values |= {f"grad/{name}": self.read(step, f"grad/{name}") for name in self.names}
                else:
                    values |= self._forward_and_backward(recipe, step, values)
                self._update(recipe, step, values)
        return values

    def weights_from(self, step: int, state: Values, given: Values) -> Values:
        """The weights after the pack's own update, but from the `given` moments or, failing those, gradients."""
        before = self._state_after(step - 1) | state
        values = before | {f"grad/{name}": self.read(step, f"grad/{name}") for name in self.names} | given
        values |= before  # the given moments are those after the step
        self._update(self.own, step, values)
        values |= given
        weights = {f"param/{name}": values[f"param/{name}"] for name in self.names}
        for name in self.names:
            if self.groups.of(name).rule is RUNS_ADAMW:
                mean, square = (values[f"{moment}/{name}"] for moment in MOMENTS)
                told = self.step_of(self.own, step, name)
                weights[f"param/{name}"] = _adams_step(self.own, told, before[f"param/{name}"], mean, square)
        return weights

    def _state_after(self, step: int) -> Values:
        keys = [*(f"param/{name}" for name in self.shapes), *self.groups.state_keys(self.names)]
        return {key: self.read(step, key) for key in keys}

    def _forward_and_backward(self, recipe: Recipe, step: int, state: Values) -> Values:
        trainer, keeper = self._trainer_for(recipe), _Keeper()
        for shard in trainer.optimizer.shards("master", "param/"):
            shard.fill_from(state[shard.name])
        trainer.progress.step = start_of(self.pack)[0] + step - 1
        trainer.progress.samples = (step - 1) * trainer.job.global_batch
        trainer.observers = [keeper]
        loss = trainer.step()["loss"]
        return keeper.values | {"loss": np.array(loss)}

    def _trainer_for(self, recipe: Recipe) -> Trainer:
        key = (recipe.config, recipe.loss_group, recipe.balance)
        if key not in self._trainers:
            assert self.model
            self._trainers.clear()
            model = self.model
            if recipe.config:
                model = model_from_config({**model.config, **dict(recipe.config)}, "the pack's config")
            batch = self.pack.options["global_batch_size"]
            changes = {"loss_group_size": recipe.loss_group, "router_aux_loss_coef": recipe.balance}
            self._trainers[key] = trainer_for(self.pack, model, "float64", batch, **changes)
        return self._trainers[key]

    def _update(self, recipe: Recipe, step: int, values: Values) -> None:
        def latest(key: str) -> Array:
            return values[key] if key in values else self.read(step, key)

        lost = 0.0
        if recipe.tied != "both":
            key, final_norm = f"grad/{self.tied}", self.pack.keys[self.pack.keys.index("act/lm_head") - 1]
            head = np.tensordot(latest("dact/lm_head"), latest(final_norm), ((0, 1), (0, 1)))
            terms = {"head": head, "embedding": values[key] - head}
            values[key] = terms.pop(recipe.tied)
            if recipe.counts_lost_term:
                lost = sum(float(np.vdot(term, term)) for term in terms.values())
        if recipe.scale != 1:
            for key in self.pack.keys:
                if kind_of(key) in ("loss", "dact", "grad"):
                    values[key] = recipe.scale * latest(key)

        squares = {name: float(np.vdot(values[f"grad/{name}"], values[f"grad/{name}"])) for name in self.names}
        whole = math.sqrt(sum(squares.values()) + lost)
        norms = recipe.norms(squares) if recipe.norms else dict.fromkeys(self.names, whole)
        values["grad_norm"] = np.array(norms[self.names[0]])
        for name in self.names:
            if name in recipe.frozen:
                values[f"grad/{name}"] = np.zeros(self.shapes[name])
                continue
            weight, told = values[f"param/{name}"], self.step_of(recipe, step, name)
            clip = clip_factor(norms[name], recipe.limit, recipe.clip_epsilon) * recipe.clip_ratio
            grad = values[f"grad/{name}"] * clip
            if recipe.decay_is_coupled:
                grad, told = grad + told.decay * weight, told._replace(decay=0.0)
            if self.groups.of(name).rule is not RUNS_ADAMW:
                values |= self._by_its_rule(name, values, grad, told)
                continue
            mean = recipe.beta1 * values[f"exp_avg/{name}"] + (1 - recipe.beta1) * grad
            square = recipe.beta2 * values[f"exp_avg_sq/{name}"] + (1 - recipe.beta2) * grad * grad
            values[f"param/{name}"] = _adams_step(recipe, told, weight, mean, square)
            values[f"exp_avg/{name}"], values[f"exp_avg_sq/{name}"] = mean, square

    def _by_its_rule(self, name: str, values: Values, grad: Array, told: Step) -> Values:
        """The new weights and state."""
        rule = self.groups.of(name).rule
        assert rule
        weight = values[f"param/{name}"].copy()
        state = {kind: values[f"{kind}/{name}"].copy() for kind in rule.state}
        if isinstance(rule, MatrixRule):
            for spec, part in self.parts_of[name]:
                box = part.box.slices
                update_part(rule, spec, weight[box], grad[box], {kind: state[kind][box] for kind in state}, told)
        else:
            apply_rule(rule, weight, grad.ravel(), state, told)
        return {f"param/{name}": weight} | {f"{kind}/{name}": array for kind, array in state.items()}


def _adams_step(recipe: Recipe, told: Step, weight: Array, mean: Array, square: Array) -> Array:
    """Written apart from the engine's, so that a hypothesis can change any part of it."""
    updates = told.number + recipe.extra_updates
    size = np.sqrt(square / (1 - recipe.beta2**updates)) + recipe.epsilon
    return weight * (1 - told.rate * told.decay) - told.rate * mean / (1 - recipe.beta1**updates) / size


def block_of(name: str) -> int | None:
    """The first number among the words of a weight's name."""
    return next((int(word) for word in name.split(".") if word.isdecimal()), None)
