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

    def run(self, steps: Sequence[Step], batches: Sequence[MicroBatch], gradients: Gradients | None = None) -> None:
        """Without `gradients`, the steps are all forward and nothing is saved."""
        saved: dict[tuple[int, int], list[Any]] = {}  # by micro-batch and chunk: what each layer's backward needs
        for step in steps:
            if isinstance(step, Exchange):
                self.link.exchange(step)
                continue
            # The embedding's forward starts from the tokens, and the head's backward from the loss.
            x = self.link.take(step) if self._exists(step.source) else None
            batch, layers = batches[step.micro], self.chunks[step.chunk]
            name = "backward" if step.backward else "forward"
            with self.link.pp.monitor.span(name, micro=step.micro, chunk=step.chunk):
                if not step.backward:
                    stack = saved[step.micro, step.chunk] = []
                    for layer in layers:
                        x, needed = layer.forward(x, batch)
                        if gradients:
                            stack.append(needed)
                        del needed
                elif gradients:
                    stack = saved.pop((step.micro, step.chunk))
                    for layer in reversed(layers):
                        gradients.prepare(layer)
                        x = layer.backward(stack.pop(), x, batch)  # here x is a gradient
                        if step.micro == len(batches) - 1:
                            gradients.finished(layer)
            if self._exists(step.consumer):
                self.link.put(step.consumer, x)
        self.link.end_step()

    def _exists(self, work: Compute) -> bool:
        return 0 <= work.chunk < self.total
