"""Executes one stage's list of steps, whatever the schedule."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from mpar.nn import Layer, MicroBatch
from mpar.pipeline.link import Link
from mpar.pipeline.schedule import Compute, Exchange, Step


class Gradients(Protocol):
    def prepare(self, layer: Layer) -> None:
        """The layer is about to add to its gradients."""

    def finished(self, layer: Layer) -> None:
        """The layer's gradients are final for this step."""


class Pipeline:
    """`parts` gives the layers of each part of the model that this stage holds, of `total` parts."""

    def __init__(self, parts: Mapping[int, Sequence[Layer]], total: int, link: Link) -> None:
        self.parts, self.total, self.link = parts, total, link

    def run(self, steps: Sequence[Step], batches: Sequence[MicroBatch], gradients: Gradients | None = None) -> None:
        """Without `gradients`, the steps are all forward and nothing is saved."""
        monitor, link = self.link.pp.monitor, self.link
        saved: dict[tuple[int, int], list[Any]] = {}
        for step in steps:
            if isinstance(step, Exchange):
                link.exchange(step)
                continue
            batch, layers = batches[step.micro], self.parts[step.part]
            x = link.take(step) if self._exists(step.source) else None
            with monitor.span("backward" if step.backward else "forward", micro=step.micro, chunk=step.part):
                if not step.backward:
                    stack = saved[step.micro, step.part] = []
                    for layer in layers:
                        x, needed = layer.forward(x, batch)
                        stack.append(needed if gradients else None)
                        del needed
                elif gradients:
                    stack = saved.pop((step.micro, step.part))
                    for layer in reversed(layers):
                        gradients.prepare(layer)
                        x = layer.backward(stack.pop(), x, batch)
                        if step.micro == len(batches) - 1:
                            gradients.finished(layer)
            if self._exists(step.consumer):
                link.put(step.consumer, x)
        link.end_step()

    def _exists(self, work: Compute) -> bool:
        return 0 <= work.part < self.total
