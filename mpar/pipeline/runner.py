"""Executes one stage's list of steps, whatever the schedule."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from mpar.arrays import Array
from mpar.nn import Layer, MicroBatch
from mpar.pipeline.exchanges import Exchange, Step
from mpar.pipeline.link import Link
from mpar.pipeline.work import Compute

SPANS = {"F": "forward", "B": "backward", "I": "input gradient", "W": "weight gradient"}
Deferred = list[Callable[[], None]]  # what a unit's I has left for its W


class Lifetime(Protocol):
    """Each method yields the units of a pass in turn, having put something in place for them. See optim/stages.py."""

    def with_weights(self, units: Sequence[Layer]) -> Iterator[Layer]: ...

    def with_gradients(self, units: Sequence[Layer], is_final: bool) -> Iterator[Layer]: ...


class Pipeline:
    """`chunks` gives the units of each chunk of the model that this stage holds, of `total` chunks."""

    def __init__(self, chunks: Mapping[int, Sequence[Layer]], total: int, link: Link, lifetime: Lifetime) -> None:
        self.chunks, self.total, self.link, self.lifetime = chunks, total, link, lifetime

    def run(self, schedule: Sequence[Step], batches: Sequence[MicroBatch]) -> None:
        """In evaluation the schedule is all forwards, and nothing is saved."""
        # By chunk and micro-batch: what each unit's backward needs; then, between I and W, what it has deferred.
        kept: dict[tuple[int, int], list[Any]] = {}
        # A chunk's gradients are final after the last of these in the schedule, whichever micro-batch that is.
        final = {work.chunk: work for work in schedule if isinstance(work, Compute) and work.kind in "BW"}
        for work in schedule:
            if isinstance(work, Exchange):
                self.link.exchange(work)
                continue
            needed, result = work.takes(self.total), work.gives(self.total)
            x = self.link.take(needed) if needed else None
            batch, units, key = batches[work.micro], self.chunks[work.chunk], (work.chunk, work.micro)
            with self.link.pp.monitor.span(SPANS[work.kind], micro=work.micro, chunk=work.chunk):
                if work.kind == "F":
                    x, kept[key] = self._forward(units, x, batch)
                elif work.kind == "B":
                    x = self._backward(units[::-1], kept.pop(key), x, batch, work == final[work.chunk])
                elif work.kind == "I":
                    x, kept[key] = self._input_gradient(units[::-1], kept.pop(key), x, batch)
                else:
                    self._weight_gradients(units[::-1], kept.pop(key), work == final[work.chunk])
            if result:
                self.link.put(result, x)
        self.link.end_step()

    def _forward(self, units: Sequence[Layer], x: Array, batch: MicroBatch) -> tuple[Array, list[Any]]:
        saved = []
        for unit in self.lifetime.with_weights(units):
            x, needed = unit.forward(x, batch)
            if batch.training:
                saved.append(needed)
            del needed
        return x, saved

    def _backward(
        self, units: Sequence[Layer], saved: list[Any], dy: Array, batch: MicroBatch, is_final: bool
    ) -> Array:
        gradients, weights = self.lifetime.with_gradients(units, is_final), self.lifetime.with_weights(units)
        for unit, _ in zip(gradients, weights, strict=True):  # strict, so that both go on past their last unit
            dy = unit.backward(saved.pop(), dy, batch)
        return dy

    def _input_gradient(
        self, units: Sequence[Layer], saved: list[Any], dy: Array, batch: MicroBatch
    ) -> tuple[Array, list[Deferred]]:
        """The same backward, with a batch that keeps what the layers hand to `batch.defer`."""
        by_unit = []
        for unit in self.lifetime.with_weights(units):
            with batch.deferring() as deferred:
                dy = unit.backward(saved.pop(), dy, batch)
            by_unit.append(deferred)
        return dy, by_unit

    def _weight_gradients(self, units: Sequence[Layer], by_unit: list[Deferred], is_final: bool) -> None:
        for _, deferred in zip(self.lifetime.with_gradients(units, is_final), by_unit, strict=True):
            while deferred:
                deferred.pop(0)()
