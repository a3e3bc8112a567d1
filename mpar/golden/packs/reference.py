"""A pack's stored tensors as the reference; and mpar's own model, for a recipe or weights that are not the pack's."""

import sys
from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import numpy as np

from mpar.arrays import Array
from mpar.errors import UsageError
from mpar.files.pack import MANIFEST, MOMENTS_FILE, Pack
from mpar.files.tensors import TensorFile
from mpar.golden.dump import SUITE
from mpar.golden.form import LINKS
from mpar.golden.keys import kind_of
from mpar.golden.memory import BYTES_FOR_PASSES, CACHE_BYTES, Cache, lack_of_memory
from mpar.golden.passes import Computed, Passes, Rows, Settings, with_lost_samples
from mpar.golden.recipe import Recipe
from mpar.golden.replay import Figures, ModelReference, Replay
from mpar.golden.rerun import pack_options, start_of
from mpar.golden.tolerance import measure
from mpar.nn import IGNORE, Model


class StoredPack(ModelReference):
    """`declared` is None for a user's own model that has not been named. `trained` has the weights' names."""

    name, links = "the pack's", LINKS

    def __init__(self, pack: Pack, declared: Model | None, trained: Sequence[str], dtype: str) -> None:
        self.pack, self.declared, self.trained, self.dtype = pack, declared, trained, dtype
        self.options = pack_options(pack)
        self.lack_of_memory = lack_of_memory(declared.size, BYTES_FOR_PASSES) if declared else None
        self.model = None if self.lack_of_memory else declared
        self.tied = declared.tied if declared and declared.tied in trained else None
        self.own = Recipe(mean=self.options.loss_group_size, balance=self.options.router_aux_loss_coef)
        self._tensors = Cache(CACHE_BYTES)
        self._figures: dict[tuple[str, int], Figures] = {}
        self._computed = Cache(CACHE_BYTES, lambda _: 8 * declared.size if declared else 0)

    def figures(self, step: int) -> Figures:
        pack, dtype, tolerances = self.pack, self.dtype, self.pack.manifest["tolerances"]
        if dtype not in tolerances:
            if not (pack.folder.parent / SUITE).exists():  # whose cases take a moment each
                print(f"{pack.folder} has no {dtype} tolerances; measuring them", file=sys.stderr)
            tolerances[dtype] = measure(pack, dtype, self.declared)
        if (dtype, step) not in self._figures:
            try:
                listed, names = tolerances[dtype]["steps"][str(step)], ("norm", "error", "tolerance")
                self._figures[dtype, step] = {key: {n: float(listed[key][n]) for n in names} for key in pack.keys}
            except (KeyError, TypeError) as lack:
                raise UsageError(f"{pack.folder / MANIFEST} is damaged: it lacks {lack}") from None
        return self._figures[dtype, step]

    def stored(self, step: int, key: str) -> Array:
        if step:
            return self._tensors.get((step, key), partial(self.pack.read, step, key))
        if kind_of(key) == "param":
            return self._initial.read(key.removeprefix("param/"))
        return TensorFile(self.pack.folder / MOMENTS_FILE).read(key) if "start" in self.pack.manifest else None

    @cached_property
    def _initial(self) -> TensorFile:
        return TensorFile(self.pack.init / "model.safetensors")

    def batch(self, recipe: Recipe, step: int) -> list[Rows]:
        inputs, targets = self.stored(step, "input_ids"), self.stored(step, "labels")
        positions = self.stored(step, "position_ids") if "position_ids" in self.pack.keys else None
        size = recipe.mean or len(inputs)
        counts = np.maximum(np.sum(targets != IGNORE, axis=1).reshape(-1, size).sum(axis=1), 1)
        lengths = np.array(self.pack.manifest["steps"][str(step)]["lengths"])
        rows = Rows(inputs, targets, lengths, positions, np.repeat(1 / (counts * len(counts)), size))
        return with_lost_samples([rows], recipe)

    def computed(self, replay: Replay) -> Computed:
        """Forward and backward run only if the pack's own will not do."""
        recipe, step = replay.recipe, replay.number
        is_chained, before = replay.case.is_chained(step), replay.case.steps.get(step - 1)
        has_own_weights = before is not None and before.has_all("param")
        if self.model and (is_chained or has_own_weights or recipe.of_passes != self.own.of_passes):
            key = (step, recipe if is_chained else recipe.of_passes, has_own_weights and id(before))
            return self._computed.get(key, lambda: self._passes(replay).compute())

        def read(key: str) -> Array:
            return self.stored(step, key).astype(np.float64, copy=False)

        return self._computed.get(step, lambda: Computed(read, self.trained))

    def gradients_of(self, replay: Replay, parts: Sequence[Rows]) -> Iterator[Computed]:
        return self._passes(replay).one_at_a_time(parts)

    def _passes(self, replay: Replay) -> Passes:
        assert self.model
        how = Settings(
            dropout=self.options.dropout,
            seed=self.options.seed,
            step=start_of(self.pack)[0] + replay.number,
            frozen=frozenset(replay.case.shapes) - set(self.trained),
            keeps=frozenset(map(kind_of, replay.step.keys)) & {"act", "dact"},
        )
        batch = self.batch(replay.recipe, replay.number)
        return Passes(self.model, lambda name: replay.start(f"param/{name}"), batch, replay.recipe, how)
