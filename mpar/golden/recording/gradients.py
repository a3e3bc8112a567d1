"""A recording's gradients, and a reference for them: mpar's own replay, or another recording's."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np

from mpar.arrays import SIGNIFICANT_BITS, Array
from mpar.errors import UsageError, some
from mpar.golden.evidence import Case, CaseWithBatches, Found
from mpar.golden.gradient_causes import balance_loss, loss_terms
from mpar.golden.memory import BYTES_FOR_PASSES, Cache, lack_of_memory
from mpar.golden.passes import Computed, Passes, Rows, Settings, with_lost_samples
from mpar.golden.recipe import Recipe
from mpar.golden.recording import batches, names
from mpar.golden.recording.reader import Recording, Unjudged
from mpar.golden.tolerance import MARGINS, distance, tolerances_of
from mpar.models.families import HuggingFaceModel, model_from_config
from mpar.nn import Model
from mpar.optim.zero import CLIP_EPSILON, clip_factor

CACHE_BYTES = 2**28
TOKEN_LOSS = "token_loss"
NO_ORDER = "its precision and the order in which it uses its weights were not seen; try TORCH_COMPILE_DISABLE=1"


class RecordedCase(Case):
    """Each step starts from the recording's own weights. `found` has the steps that have been `opened` so far."""

    model: Model | None = None
    tied: str | None = None

    def __init__(self, recording: Recording, dtype: str) -> None:
        self.recording, self.dtype = recording, dtype
        self.own, self.found = Recipe(), {}
        self.conventions: list[str] = []
        self.is_reduced_late = False  # in its optimizer, so that the ranks' mean stands for the gradient

    @abstractmethod
    def computed(self, recipe: Recipe, step: int) -> Computed:
        """Under the script's own names."""

    @abstractmethod
    def figures(self, step: int) -> dict[str, dict[str, float]]:
        """By key, in the order of execution: the `norm`, the `size`, and the `error` that honest rounding gives."""

    def trained(self, step: int) -> list[str]:
        """Last first, as backward meets them."""
        recorded = self.recording.steps[step]
        trained = recorded.settings.keys() - recorded.frozen
        return [name for name in reversed(self.recording.weights) if name in trained]

    def read(self, step: int, key: str) -> Array:
        recorded = self.recording.steps[step]
        return (
            recorded.tensors.reduced(True).read(key)
            if self.is_reduced_late and recorded.has(key)
            else recorded.read(key)
        )

    def open(self, step: int) -> Found:
        if step not in self.found:
            figures, cache = self.figures(step), Cache(CACHE_BYTES // len(self.recording.steps))
            sizes = {key: int(found["size"]) for key, found in figures.items()}
            tolerances = tolerances_of(figures, 2.0 ** -SIGNIFICANT_BITS[self.dtype], MARGINS[self.dtype], {})
            if 2 * sum(each["tolerance"] >= each["norm"] > 0 for each in tolerances.values()) > len(tolerances):
                raise Unjudged(f"in this model {self.dtype} rounding is about as large as they are; record in float32")
            self.found[step] = Found(sizes, lambda key: cache.get(key, partial(self.read, step, key)), tolerances)
        return self.found[step]

    def replay(self, recipe: Recipe, step: int) -> "Replayed":
        return Replayed(self, recipe, step)

    def fits(self, recipe: Recipe) -> bool:
        """On the steps that are open, the latest first."""
        return not any(
            any(self.unexplained(recipe, step, list(found.sizes))) for step, found in reversed(self.found.items())
        )

    def adopt_conventions(self, step: int) -> None:
        """The reference's recipe does not fit this step. Take one that differs only by honest choices, if that does."""


@dataclass
class Replayed:
    case: RecordedCase
    recipe: Recipe
    step: int

    def alternatives(self, key: str) -> Iterator[Array]:
        recipe, computed = self.recipe, self.case.computed(self.recipe, self.step)
        if key == TOKEN_LOSS:
            yield computed.read(key)
            return
        grad = computed.read(key) * recipe.scale
        if recipe.limit:  # the script's own code has clipped it
            grad *= clip_factor(recipe.scale * math.sqrt(sum(computed.squares.values())), recipe.limit, CLIP_EPSILON)
        if recipe.carried and self.step > 1:
            kind = "used" if recipe.carried == "clipped" else "grad"
            grad += self.case.recording.steps[self.step - 1].read(key.replace("grad", kind, 1))
        yield grad

    def tolerance(self, key: str) -> float:
        return 0.0


class ModelCase(RecordedCase, CaseWithBatches):
    """mpar takes each step again, in float64."""

    model: Model
    reference = "mpar's"

    def __init__(self, recording: Recording, dtype: str, named: Model | None) -> None:
        super().__init__(recording, dtype)
        if not recording.has_one_model:
            raise Unjudged("no one module of the script is the whole model, as in a pipeline or if it calls forward()")
        self.model, self.names = _model_and_names(recording, named)
        if lack := lack_of_memory(self.model.size, BYTES_FOR_PASSES):
            raise Unjudged(f"to take its steps again needs {lack}")
        self.passes = {
            n: batches.passes_of(step, recording.store, self.model.vocab) for n, step in recording.steps.items()
        }
        if any(each.rows.inputs.shape[1] > self.model.positions for passes in self.passes.values() for each in passes):
            raise Unjudged(f"its samples are longer than the model's {self.model.positions} positions")
        links = self.names.of_ours[self.model.tied] if self.model.tied else []
        self.tied = links[0].theirs if links and links[0].theirs in self.trained(1) else None
        self.own = Recipe(mean="targets", balance=self._balance(), smoothing=self.passes[1][0].smoothing)
        self._computed = Cache(CACHE_BYTES, lambda _: 8 * self.model.size)
        self._own_words = self._words()

    def _balance(self) -> float:
        given = self.recording.steps[1].passes[0]["numbers"]
        if not self.model.experts or "router_aux_loss_coef" in given:  # as TRL gives it
            return float(given.get("router_aux_loss_coef", 0.0)) * bool(self.model.experts)
        if given.get("output_router_logits"):
            return float(self.model.config.get("router_aux_loss_coef", 0.0))
        return self.model.asked_balance or 0.0

    def _words(self) -> list[str]:
        words = []
        if self.own.balance:
            words.append("its balance loss pools each micro-batch's layers and tokens, as transformers' does")
        if self.own.smoothing:
            words.append(f"its loss has a label smoothing of {self.own.smoothing:g}")
        if not all(map(batches.predicts_next_tokens, self.passes.values())):
            words.append("its targets are not each the next token; mpar has taken them as they are")
        if lacking := [name for name in self.names.our_shapes if not self.names.of_ours[name]]:
            words.append(f"it has no {some(lacking, 1)}, which mpar has taken as zeros")
        self.conventions = list(words)
        return words

    def samples(self, step: int) -> int:
        return sum(len(each.rows.inputs) for each in self.passes[step])

    def means(self) -> list[int | str | None]:
        """Of those that weigh every step's rows alike, only the first."""
        distinct: dict[bytes, str] = {}
        for mean in (name + suffix for name in batches.MEANS for suffix in ("", batches.BY_TARGETS)):
            every = [rows for step in self.passes for rows in self.batch(replace(self.own, mean=mean), step)]
            distinct.setdefault(np.concatenate([[*rows.weights, rows.pooled] for rows in every]).tobytes(), mean)
        return list(distinct.values())

    def batch(self, recipe: Recipe, step: int) -> list[Rows]:
        return with_lost_samples(batches.weighed(self.passes[step], str(recipe.mean), bool(recipe.balance)), recipe)

    def _passes(self, recipe: Recipe, step: int, dtype: str = "float64") -> Passes:
        recorded, trained = self.recording.steps[step], set(self.trained(step))
        frozen = [
            name for name in self.names.our_shapes if not any(k.theirs in trained for k in self.names.of_ours[name])
        ]
        scale = recorded.by_rank[0]["loss_scale"] if dtype == "float16" else 1.0
        how = Settings(dtype, grad_scale=scale, frozen=frozenset(frozen), keeps=frozenset([TOKEN_LOSS]))
        stored = Cache(0)  # a fused weight serves several in a row

        def weights(name: str) -> Array:
            return self.names.ours(name, lambda theirs: stored.get(theirs, partial(recorded.read, f"before/{theirs}")))

        return Passes(self.model, weights, self.batch(recipe, step), recipe, how)

    def _as_theirs(self, read: Callable[[str], Array], key: str) -> Array:
        if key == TOKEN_LOSS:
            return read(key)
        return self.names.theirs(key.removeprefix("grad/"), lambda name: read(f"grad/{name}"))

    def computed(self, recipe: Recipe, step: int) -> Computed:
        def compute() -> Computed:
            return Computed(partial(self._as_theirs, self._passes(recipe, step).compute().read), self.trained(step))

        return self._computed.get((step, recipe.of_passes), compute)

    def gradients_of(self, recipe: Recipe, step: int, parts: Sequence[Rows], keys: Sequence[str]) -> Array:
        each = self._passes(recipe, step).one_at_a_time(parts)
        return np.stack([np.concatenate([self._as_theirs(g.__getitem__, key).ravel() for key in keys]) for g in each])

    def read(self, step: int, key: str) -> Array:
        if key == TOKEN_LOSS:
            return np.concatenate([each.token_losses.ravel() for each in self.passes[step]])
        return super().read(step, key)

    def figures(self, step: int) -> dict[str, dict[str, float]]:
        """As for a pack: the larger error of two runs in the script's precision, one of them a sample at a time."""
        has_losses = all(each.token_losses is not None for each in self.passes[step])
        keys = [
            *([TOKEN_LOSS] if has_losses and not self.model.own_layers else []),
            *(f"grad/{n}" for n in self.trained(step)),
        ]
        reference = self.computed(self.own, step)
        figures: dict[str, dict[str, float]] = {}
        for at_a_time in (None, 1):
            rounded = self._passes(self.own, step, self.dtype).compute(at_a_time)
            for key in keys:
                exact = reference.read(key)
                figures.setdefault(key, {"norm": distance(exact), "size": exact.size, "error": 0.0})
                error = distance(self._as_theirs(rounded.read, key), exact)
                if not math.isfinite(error):
                    raise Unjudged(f"mpar's own step overflows in {self.dtype}")
                figures[key]["error"] = max(figures[key]["error"], error)
            del rounded
        return figures

    def adopt_conventions(self, step: int) -> None:
        recipes = [replace(self.own, mean=mean) for mean in self.means()]
        self.own = min(recipes, key=partial(self._misfit, step))  # which a search for a cause then starts from
        fitting = next((recipe for recipe in chain(recipes, self._further(step)) if self.fits(recipe)), None)
        self.own = fitting or self.own
        if not fitting and (doubt := self._doubt(step)):
            raise Unjudged(doubt)
        name, words = str(self.own.mean).removesuffix(batches.BY_TARGETS), list(self._own_words)
        if fitting:
            words += filter(None, [batches.MEANS[name]])
            words += [f"its own code clips the gradients to a norm of {fitting.limit:g}"] * bool(fitting.limit)
            if fitting.balance != self._balance():
                words.append(f"its own code weighs the balance loss by {fitting.balance:g}")
            words += [f"its loss has a z-loss of {fitting.z_loss:g} x log(Z)^2"] * bool(fitting.z_loss)
            words += [f"its loss has a label smoothing of {fitting.smoothing:g}"] * bool(fitting.smoothing)
        self.conventions = list(dict.fromkeys(words))

    def _doubt(self, step: int) -> str | None:
        """What an honest script may have done, that the replay cannot."""
        recorded = self.recording.steps[step]
        has_forward_right = TOKEN_LOSS in self.found[step].sizes and not any(
            self.unexplained(self.own, step, [TOKEN_LOSS])
        )
        if recorded.has_other_terms:
            return "its loss has terms beside the cross-entropy, which mpar cannot reproduce"
        if has_forward_right:
            return None
        if step == 1 and not self.recording.has_order:  # nor has an autocast within the compiled code been seen
            return NO_ORDER
        if changed := recorded.changed("before", "old"):
            return f"its forward pass may change {some(changed, 2)}"
        if not batches.predicts_next_tokens(self.passes[step]):
            return "its targets are not each the next token of [batch, seq], so mpar may have misread its inputs"
        return None

    def _misfit(self, step: int, recipe: Recipe) -> tuple[int, float]:
        """The gradients that it leaves unexplained. If that is all of them, it may still be right but for a factor."""
        keys = [key for key in self.found[step].sizes if key != TOKEN_LOSS]
        count = len(list(self.unexplained(recipe, step, keys)))
        return count, self._angle(step, recipe) if count == len(keys) else 0.0

    def _angle(self, step: int, recipe: Recipe) -> float:
        """Between the script's gradient and the recipe's, roughly."""
        found, computed = self.found[step], self.computed(recipe, step)
        keys = sorted((key for key in found.sizes if key != TOKEN_LOSS), key=found.sizes.__getitem__)[:16]
        theirs, ours = (np.concatenate([read(key).ravel() for key in keys]) for read in (found.read, computed.read))
        sizes = distance(theirs), distance(ours)
        if not all(0 < size < math.inf for size in sizes):
            return math.inf
        return round(distance(theirs / sizes[0], ours / sizes[1]), 9)

    def _further(self, step: int) -> Iterator[Recipe]:
        """Choices that a script may have made in its own code."""
        recorded = self.recording.steps[step]
        if not recorded.clips:
            norm = math.hypot(*(distance(self.read(step, f"grad/{name}")) for name in self.trained(step)))
            yield replace(self.own, limit=float(f"{norm:.2g}"))
        if evidence := self.first_unexplained(self.own):
            is_balance_its_own = "loss" not in recorded.passes[0]["used_outputs"]  # it has not taken the model's sum
            guesses = chain(balance_loss(evidence) if is_balance_its_own else (), loss_terms(evidence))
            yield from (replace(self.own, **guess.changes) for guess in guesses if not guess.is_fitted)


def _model_and_names(recording: Recording, named: Model | None) -> tuple[Model, names.Names]:
    if named:
        weights = recording.weights if recording.has_order else names.in_likely_order(recording.weights)
        try:
            return named, names.by_name(named, recording.shapes) or names.by_order(named, weights)
        except Unjudged as mismatch:
            if not recording.has_order:
                raise Unjudged(NO_ORDER) from None
            raise UsageError(f"--model is not the script's model: {mismatch}") from None
    if not recording.config:
        raise Unjudged("its model is not one of transformers'; if mpar can build it, --model names its config or file")
    try:
        model: HuggingFaceModel = model_from_config(recording.config, "its config")
    except UsageError as lack:
        raise Unjudged(str(lack)) from None
    found = names.by_name(model, recording.shapes)
    if not found or model.family.architecture not in recording.first["classes"]:
        raise Unjudged(f"its model is not just transformers' {model.family.architecture}")
    return model, found
