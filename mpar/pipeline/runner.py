"""Executes one stage's list of steps, whatever the schedule."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from mpar.nn import Layer, MicroBatch
from mpar.pipeline.link import Link
from mpar.pipeline.schedule import Compute, Exchange, Step


class Gradients(Protocol):
    """What the runner needs of the optimizer's `Reducer`."""

    def prepare(self, layer: Layer) -> None:
        """The layer is about to add to its gradients."""

    def finished(self, layer: Layer) -> None:
        """The layer's gradients are final for this step."""


class Pipeline:
    """`chunks` gives the layers of each chunk of the model that this stage holds, of `total` chunks."""

    def __init__(self, chunks: Mapping[int, Sequence[Layer]], total: int, link: Link) -> None:
        self.chunks, self.total, self.link = chunks, total, link

    def run(self, schedule: Sequence[Step], batches: Sequence[MicroBatch], reducer: Gradients | None = None) -> None:
        """Evaluation has no `reducer`: its schedule is all forwards, and nothing is saved."""
        saved: dict[tuple[int, int], list[Any]] = {}  # by micro-batch and chunk: what each layer's backward needs
        for work in schedule:
            if isinstance(work, Exchange):
                self.link.exchange(work)
                continue
            # The embedding's forward starts from the tokens, and the head's backward from the loss.
            x = self.link.take(work) if self._exists(work.source) else None
            batch, layers = batches[work.micro], self.chunks[work.chunk]
            name = "backward" if work.backward else "forward"
            with self.link.pp.monitor.span(name, micro=work.micro, chunk=work.chunk):
                if not work.backward:
                    stack = saved[work.micro, work.chunk] = []
                    for layer in layers:
                        x, needed = layer.forward(x, batch)
                        if reducer:
                            stack.append(needed)
                        del needed
                elif reducer:
                    stack = saved.pop((work.micro, work.chunk))
                    for layer in reversed(layers):
                        reducer.prepare(layer)
                        x = layer.backward(stack.pop(), x, batch)  # here x is a gradient
                        if work.micro == len(batches) - 1:
                            reducer.finished(layer)
            if self._exists(work.consumer):
                self.link.put(work.consumer, x)
        self.link.end_step()

    def _exists(self, work: Compute) -> bool:
        return 0 <= work.chunk < self.total
