"""Overlap: a bucket's reduction starts when its last gradient is ready, and backward goes on meanwhile."""

from collections.abc import Sequence

from mpar.comm.axes import Axes
from mpar.nn import Layer
from mpar.optim.bucket import Bucket
from mpar.optim.reducer import Reducer


class OverlappingReducer(Reducer):
    def __init__(self, buckets: Sequence[Bucket], layers: Sequence[Layer], axes: Axes) -> None:
        super().__init__(buckets, layers, axes)
        self.writers: dict[Bucket, set[Layer]] = {bucket: set() for bucket in buckets}
        for layer in layers:
            for bucket in self.buckets_of[layer]:
                self.writers[bucket].add(layer)
        self.final_layers: set[Layer] = set()

    def finished(self, layer: Layer) -> None:
        self.final_layers.add(layer)
        ready = [bucket for bucket in self.buckets_of[layer] if self._may_start(bucket)]
        # All ranks must make their calls in one order, so earlier buckets move on at fixed points, not when
        # their messages happen to arrive. Buckets of spread experts are no such point: they differ between ranks.
        if any(not bucket.sharing.spread for bucket in ready):
            for bucket in list(self.in_flight):
                self.advance(bucket)
        for bucket in ready:
            self.start(bucket)

    def _may_start(self, bucket: Bucket) -> bool:
        if "pp" in bucket.sharing.summed:  # it waits for the schedule's end, as the other stage needs this one's sends
            return False
        return self.writers[bucket] <= self.final_layers

    def finish(self) -> None:
        super().finish()
        self.final_layers.clear()
