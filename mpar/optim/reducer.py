"""From each rank's own gradients to those of the global batch, on the ranks that will use them.

`Reducer.reduction` has the calls. The rest only lets the buckets take turns, so that their messages overlap.
"""

from collections.abc import Iterator, Sequence

from mpar.comm.axes import Axes
from mpar.comm.group import Group, Pending
from mpar.layout.sharing import REDUCTION_ORDER
from mpar.nn import Layer
from mpar.optim.bucket import Bucket, waves

REASONS = {
    "pp": "sum the tied weight's gradients",
    "tp": "sum gradients over the sequence's shares",
    "sharding": "sum gradients onto their owners",
    "cp": "sum gradients over the context's shares",
    "dp": "sum gradients over the replicas",
}


class Reducer:
    """Reduces every bucket once backward has ended. optim/overlap.py starts sooner."""

    def __init__(self, buckets: Sequence[Bucket], layers: Sequence[Layer], axes: Axes) -> None:
        self.buckets, self.axes = buckets, axes
        home = {parameter: bucket for bucket in buckets for parameter in bucket.parameters}
        self.buckets_of = {layer: list(dict.fromkeys(home[p] for p in layer.parameters())) for layer in layers}
        # Making a group is a call too. Those of ties come first, in one order on every rank.
        lines = {(axis, bucket.sharing.along(axis, axes.at)) for bucket in buckets for axis in bucket.sharing.summed}
        in_order = sorted(lines, key=lambda line: (REDUCTION_ORDER.index(line[0]), tuple(line[1])))
        self.groups = {line: axes.among(*line) for line in in_order}
        self.remaining: dict[Bucket, Iterator[Pending]] = {}  # the calls still to start, of each reduction begun
        self.in_flight: dict[Bucket, Pending] = {}

    def reduction(self, bucket: Bucket) -> Iterator[Pending]:
        """The calls for one bucket, each to be awaited before the next. All are sums: the loss holds the mean."""
        grad, owner = bucket.grad, bucket.layout.owner
        axes = bucket.sharing.summed
        if bucket.layout.zero > 1:  # backward has summed it onto its owners already: see optim/stages.py
            grad, axes = bucket.own_grad, tuple(axis for axis in axes if axis != "sharding")
        for axis in axes:
            group = self.holders(bucket, axis)
            if axis == "sharding":
                if owner is None:  # V2: each rank owns an equal stretch
                    yield group.start_reduce_scatter(grad, why=REASONS[axis])
                else:  # V1: one rank owns the whole bucket
                    yield group.start_reduce(grad, owner, why=REASONS[axis])
                grad = bucket.own_grad  # from here on, a rank needs only the stretch that it will update
            elif grad.size:
                yield group.start_all_reduce(grad, why=REASONS[axis])

    def holders(self, bucket: Bucket, axis: str) -> Group:
        """The ranks along an axis that have copies of the bucket."""
        return self.groups[axis, bucket.sharing.along(axis, bucket.at)]

    def prepare(self, layer: Layer) -> None:
        """The layer is about to add to its gradients."""
        for bucket in self.buckets_of[layer]:
            bucket.allocate_grad()

    def finished(self, layer: Layer) -> None:
        """The layer's gradients are final for this step."""

    def finish(self) -> None:
        """The buckets of a wave take their turns call by call, so that their messages travel at the same time."""
        for wave in waves(self.buckets):
            for bucket in wave:
                if bucket not in self.remaining:
                    self.start(bucket)
            while busy := [bucket for bucket in wave if bucket in self.in_flight]:
                for bucket in busy:
                    self.advance(bucket)
        self.remaining.clear()

    def start(self, bucket: Bucket) -> None:
        self.remaining[bucket] = self.reduction(bucket)
        self.advance(bucket)

    def advance(self, bucket: Bucket) -> None:
        """Await the bucket's call in flight, and start its next."""
        if bucket in self.in_flight:
            self.in_flight.pop(bucket).wait()
        pending = next(self.remaining[bucket], None)
        if pending:
            self.in_flight[bucket] = pending
