"""Executes one stage's list of steps, whatever the schedule."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from mpar.nn import Layer, MicroBatch
from mpar.pipeline.link import Link
from mpar.pipeline.schedule import Compute, Exchange, Step


class Lifetime(Protocol):
    """Hands the runner each unit of a pass, with its weights and its gradients in place. See optim/stages.py."""

    def forward(self, units: Sequence[Layer]) -> Iterator[Layer]: ...

    def backward(self, units: Sequence[Layer], is_final: bool) -> Iterator[Layer]: ...


class Pipeline:
    """`chunks` gives the units of each chunk of the model that this stage holds, of `total` chunks."""

    def __init__(self, chunks: Mapping[int, Sequence[Layer]], total: int, link: Link, lifetime: Lifetime) -> None:
        self.chunks, self.total, self.link, self.lifetime = chunks, total, link, lifetime

    def run(self, schedule: Sequence[Step], batches: Sequence[MicroBatch]) -> None:
        """In evaluation the schedule is all forwards, and nothing is saved."""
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
                    for layer in self.lifetime.forward(layers):
                        x, needed = layer.forward(x, batch)
                        if batch.training:
                            stack.append(needed)
                        del needed
                else:
                    stack = saved.pop((work.micro, work.chunk))
                    is_final = work.micro == len(batches) - 1
                    for layer in self.lifetime.backward(layers[::-1], is_final):
                        x = layer.backward(stack.pop(), x, batch)  # here x is a gradient
            if self._exists(work.consumer):
                self.link.put(work.consumer, x)
        self.link.end_step()

    def _exists(self, work: Compute) -> bool:
        return 0 <= work.chunk < self.total
