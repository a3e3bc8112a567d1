"""From each rank's own gradients to those of the global batch, on the ranks that will use them."""

from collections.abc import Iterator, Sequence

from mpar.comm.axes import Axes
from mpar.comm.monitor import Pending
from mpar.nn import Layer
from mpar.optim.bucket import Bucket, waves


class Reducer:
    """With `overlap`, a bucket's reduction starts when its last gradient is ready, and backward goes on."""

    def __init__(self, buckets: Sequence[Bucket], layers: Sequence[Layer], axes: Axes, overlap: bool) -> None:
        self.buckets, self.axes, self.overlap = buckets, axes, overlap
        home = {parameter: bucket for bucket in buckets for parameter in bucket.parameters}
        self._buckets_of = {layer: list(dict.fromkeys(home[p] for p in layer.parameters())) for layer in layers}
        self._layers_of = {bucket: {x for x in layers if bucket in self._buckets_of[x]} for bucket in buckets}
        self._final: set[Layer] = set()
        self._calls: dict[Bucket, Iterator[Pending]] = {}  # what is left of each reduction that has started
        self._in_flight: dict[Bucket, Pending] = {}

    def reduction(self, bucket: Bucket) -> Iterator[Pending]:
        """The calls for one bucket, each to be awaited before the next. All are sums: the loss holds the mean."""
        axes, kind, owner = self.axes, bucket.kind, bucket.layout.owner
        if kind.tied:  # first: after the sharded reduction, the two stages would hold different stretches
            yield axes.tie.start_all_reduce(bucket.grad, why="sum the tied weight's gradients")
        if kind.partial_over_tp:
            yield axes.tp.start_all_reduce(bucket.grad, why="sum gradients over the sequence's shares")
        if owner is None:
            yield axes.sharding.start_reduce_scatter(bucket.grad, why="sum gradients onto their owners")
        else:
            yield axes.sharding.start_reduce(bucket.grad, owner, why="sum gradients onto their owners")
        if bucket.owned and not kind.expert:  # an expert's tokens all came to it, so it has no dp replica
            yield axes.dp.start_all_reduce(bucket.own(bucket.grad), why="sum gradients over the replicas")

    def _start(self, bucket: Bucket) -> None:
        self._calls[bucket] = (pending for pending in self.reduction(bucket) if pending.call)  # a group of one has none
        self._advance(bucket)

    def _advance(self, bucket: Bucket) -> None:
        """Await the bucket's call in flight, and start its next."""
        if bucket in self._in_flight:
            self._in_flight.pop(bucket).wait()
        if pending := next(self._calls[bucket], None):
            self._in_flight[bucket] = pending

    def prepare(self, layer: Layer) -> None:
        for bucket in self._buckets_of[layer]:
            bucket.allocate_grad()

    def finished(self, layer: Layer) -> None:
        self._final.add(layer)
        # A tied bucket waits for the schedule's end, as the other stage still needs this one's messages.
        buckets = [bucket for bucket in self._buckets_of[layer] if self.overlap and not bucket.kind.tied]
        ready = [bucket for bucket in buckets if self._layers_of[bucket] <= self._final]
        # All ranks must make their calls in one order, so earlier buckets move on at fixed points, not when
        # their messages happen to arrive. Buckets of experts are no such point: they differ between dp ranks.
        if any(not bucket.kind.expert for bucket in ready):
            for bucket in list(self._in_flight):
                self._advance(bucket)
        for bucket in ready:
            self._start(bucket)

    def finish(self) -> None:
        for wave in waves(self.buckets):
            for bucket in wave:
                if bucket not in self._calls:
                    self._start(bucket)
            while busy := [bucket for bucket in wave if bucket in self._in_flight]:
                for bucket in busy:
                    self._advance(bucket)
        self._calls.clear()
        self._final.clear()
