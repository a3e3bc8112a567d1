"""mpar's own model as a recording's reference. It knows what the architecture and the loss should be."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from mpar.arrays import Array
from mpar.errors import UsageError, some
from mpar.golden.memory import BYTES_FOR_PASSES, lack_of_memory
from mpar.golden.passes import Computed, Passes, Rows, Settings, with_lost_samples
from mpar.golden.recipe import Recipe
from mpar.golden.recording import names
from mpar.golden.recording.losses import passes_of, predicts_next_tokens
from mpar.golden.recording.reader import Recording
from mpar.golden.recording.slopes import TOKEN_LOSS, Factor, Read, Slopes
from mpar.golden.recording.store import Json
from mpar.golden.replay import ModelReference, Replay
from mpar.golden.rules import Unjudged
from mpar.golden.tolerance import distance
from mpar.models.families import model_from_config
from mpar.nn import IGNORE, Model


class OwnModel(Slopes, ModelReference):
    """mpar takes each step again. It knows the architecture's mathematics, but no other model, and no dropout.

    If the targets' weights were not measured, they are those of one mean, or else with `by_pass` of a mean of means.
    """

    model: Model
    name, words = "mpar's", "mpar's own model, in float64"

    def __init__(self, recording: Recording, dtype: str, named: Model | None, by_pass: bool = False) -> None:
        super().__init__(recording, dtype)
        if not recording.has_one_model:
            raise Unjudged("no one module of the script is the whole model")
        self.by_pass, (self.model, self.names) = by_pass, _model_and_names(recording, named)
        if lack := lack_of_memory(self.model.size, BYTES_FOR_PASSES):
            raise Unjudged(f"to take its steps again needs {lack}")
        if any(each["is_random"] for step in recording.steps.values() for each in step.passes):
            raise Unjudged("its forward pass draws random numbers, as dropout does")
        self.passes = {number: passes_of(step, recording.store) for number, step in recording.steps.items()}
        for rows in (each.rows for passes in self.passes.values() for each in passes):
            if rows.inputs.shape[1] > self.model.positions:
                raise Unjudged(f"its samples are longer than the model's {self.model.positions} positions")
            if max(rows.inputs.max(), rows.targets.max()) >= self.model.vocab:
                raise Unjudged(f"it has token ids beyond the model's vocabulary of {self.model.vocab}")
        first = recording.steps[1]
        links = self.names.of_ours[self.model.tied] if self.model.tied else []
        self.tied = links[0].theirs if links and links[0].theirs in first.trained else None
        smoothing = max((call["smoothing"] for call in first.passes[0]["losses"]), default=0.0)
        self.own = Recipe(balance=self._balance(first.passes[0]["numbers"]), smoothing=smoothing)

        self.token_losses = {
            number: np.concatenate([each.token_losses.ravel() for each in passes])
            for number, passes in self.passes.items()
            if all(each.token_losses is not None for each in passes) and not self.model.own_layers
        }
        if named and 1 in self.token_losses:
            self._choose_the_rotary_order()
        self.has_models_loss = "loss" in first.passes[0]["used_outputs"]
        if self.model.experts and not self.has_models_loss:
            self._find_its_balance()
        if self.own.balance:
            self.conventions.append(
                "its balance loss pools each micro-batch's layers and tokens, as transformers' does"
            )
        if lacking := [name for name in self.names.our_shapes if not self.names.of_ours[name]]:
            self.conventions.append(f"it has no {some(lacking, 1)}, which mpar has taken as zeros")

    def _balance(self, given: Json) -> float:
        if not self.model.experts or "router_aux_loss_coef" in given:  # as TRL gives it
            return float(given.get("router_aux_loss_coef", 0.0)) * bool(self.model.experts)
        if given.get("output_router_logits"):
            return float(self.model.config.get("router_aux_loss_coef", 0.0))
        return self.model.asked_balance or 0.0

    def _choose_the_rotary_order(self) -> None:
        """A config does not say which channels are turned together. Either way is the same model."""
        shape = getattr(self.model, "shape", None)
        if shape and shape.rope:
            misses = {}
            for self.names.paired in (0, shape.head_dim):
                misses[self.names.paired] = distance(self.slopes(self.own, 1)(TOKEN_LOSS), self.token_losses[1])
            self.names.paired = min(misses, key=misses.__getitem__)
            self.conventions += ["its rotary embedding turns neighbouring channels"] * bool(self.names.paired)

    def _find_its_balance(self) -> None:
        """A script that adds up its own loss may weigh that term as it likes. The gradients are linear in it."""
        step, factor = self.recording.steps[1], self.meant(1)[0].value
        without, whole = (self.slopes(self.own.changed(balance=weight), 1) for weight in (0.0, 1.0))
        keys = [key for key in self.keys(1) if key != TOKEN_LOSS]
        dot = sum(np.vdot(step.wide(key) / factor - without(key), whole(key) - without(key)) for key in keys)
        weight = dot / (sum(distance(whole(key), without(key)) ** 2 for key in keys) or math.inf)
        self.own = self.own.changed(balance=float(f"{weight:.2g}") if weight > 1e-6 else 0.0)
        self.conventions += [f"its own code weighs the balance loss by {weight:.2g}"] * bool(self.own.balance)

    def counts(self, step: int) -> list[int]:
        """Of the targets in each pass."""
        return [max(int((each.rows.targets != IGNORE).sum()), 1) for each in self.passes[step]]

    def batch(self, recipe: Recipe, step: int) -> list[Rows]:
        passes, counts, batch = self.passes[step], self.counts(step), []
        share = (self.weighings[step].total or 1.0) / len(passes)  # of each in the balance loss
        for (rank, rows, *_), count in zip(passes, counts, strict=True):
            if rows.weights is None:
                weights = np.full(len(rows.inputs), share / count if self.by_pass else 1 / sum(counts))
            else:
                weights = rows.weights / len(self.recording.steps[step].replicas)
            is_counted = recipe.only_rank in (None, rank)
            batch.append(rows._replace(weights=weights * is_counted, pooled=share * is_counted * bool(recipe.balance)))
        return with_lost_samples(batch, recipe)

    def _passes(self, recipe: Recipe, step: int, dtype: str = "float64") -> Passes:
        recorded, links = self.recording.steps[step], self.names.of_ours
        trained = set(recorded.trained)
        frozen = [name for name in self.names.our_shapes if not any(link.theirs in trained for link in links[name])]
        scale = recorded.by_rank[0]["loss_scale"] if dtype == "float16" else 1.0
        how = Settings(dtype, grad_scale=scale, frozen=frozenset(frozen), keeps=frozenset([TOKEN_LOSS]))
        weights = partial(self.names.ours, read_theirs=lambda name: recorded.read(f"before/{name}"))
        return Passes(self.model, weights, self.batch(recipe, step), recipe, how)

    def _as_theirs(self, computed: Computed, key: str) -> Array:
        if key == TOKEN_LOSS:
            return computed.read(key)
        return self.names.theirs(key.removeprefix("grad/"), lambda name: computed.read(f"grad/{name}"))

    def slopes(self, recipe: Recipe, step: int) -> Read:
        return partial(self._as_theirs, self._passes(recipe, step).compute())

    def rounded(self, step: int) -> Iterator[Read]:
        for at_a_time in (None, 1):
            yield partial(self._as_theirs, self._passes(self.own, step, self.dtype).compute(at_a_time))

    def gradients_of(self, replay: Replay, parts: Sequence[Rows]) -> Iterator[Computed]:
        for computed in self._passes(replay.recipe, replay.number).one_at_a_time(parts):
            yield Computed(partial(self._as_theirs, computed), ())

    def keys(self, step: int) -> list[str]:
        return [TOKEN_LOSS] * (step in self.token_losses) + super().keys(step)

    def meant(self, step: int) -> list[Factor]:
        weighing = self.weighings[step]
        return (
            self.of_a_mean(step, weighing.total or 1.0) if weighing.total or not weighing.is_measured else [Factor(1)]
        )

    def excuse(self, step: int, key: str) -> str | None:
        recorded, passes = self.recording.steps[step], self.passes[step]
        if key != TOKEN_LOSS and step in self.token_losses:
            miss = distance(self.exact(self.own, step)(TOKEN_LOSS), self.token_losses[step])
            if miss <= self.figures(step)[TOKEN_LOSS]["tolerance"]:
                return None  # it has the forward pass right
        if not self.recording.has_order:
            return "its precision and the order in which it uses its weights were not seen"
        if recorded.tapes[0].get("excuse", "").startswith("DDP") or recorded.sent:
            return "its gradients are compressed on their way"
        if changed := recorded.changed("before", "old"):
            return f"its forward pass may change {some(changed, 2)}"
        if any(len(set(team) & set(recorded.replicas)) > 1 for team in self.recording.partners.values()):
            return "its ranks may hold pieces of one sequence, and not samples of their own"
        if not all(predicts_next_tokens(each.rows) for each in passes):
            return "its targets are not each the next token of [batch, seq], so mpar may have misread its inputs"
        return None


def _model_and_names(recording: Recording, named: Model | None) -> tuple[Model, names.Names]:
    if named:
        weights = recording.weights if recording.has_order else names.in_likely_order(recording.weights)
        try:
            return named, names.by_name(named, recording.shapes) or names.by_order(named, weights)
        except Unjudged as mismatch:
            if not recording.has_order:
                raise
            raise UsageError(f"--model is not the script's model: {mismatch}") from None
    if not recording.config:
        raise Unjudged("its model is not one of transformers'; if mpar can build it, --model names its config or file")
    try:
        model = model_from_config(recording.config, "its config")
    except UsageError as lack:
        raise Unjudged(str(lack)) from None
    found = names.by_name(model, recording.shapes)
    if not found or model.family.architecture not in recording.first["classes"]:
        raise Unjudged(f"its model is not just transformers' {model.family.architecture}")
    return model, found
