"""From each rank's own gradients to those of the global batch, on the ranks that will use them.

Each bucket is summed along one axis after another. All are sums, since the loss already holds the mean.
"""

from collections.abc import Sequence

from mpar.comm.axes import Axes
from mpar.comm.group import Group
from mpar.layout.buckets import BucketLayout
from mpar.layout.copies import REDUCTION_ORDER
from mpar.nn import Layer
from mpar.optim.bucket import Bucket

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
        self.axes = axes
        home = {parameter: bucket for bucket in buckets for parameter in bucket.parameters}
        self.all_buckets_of = {layer: list(dict.fromkeys(home[p] for p in layer.parameters())) for layer in layers}
        # A frozen bucket has no rule, and no gradient to sum.
        self.buckets = [bucket for bucket in buckets if bucket.rule]
        self.buckets_of = {layer: [b for b in self.all_buckets_of[layer] if b.rule] for layer in layers}
        groups = connect_holders([bucket.layout for bucket in buckets], axes)
        self._holders = {
            (bucket, axis): groups[axis, bucket.copies.along(axis, axes.at)]
            for bucket in self.buckets
            for axis in bucket.copies.summed
        }

    def prepare(self, layer: Layer) -> None:
        """The layer is about to add to its gradients."""
        for bucket in self.buckets_of[layer]:
            bucket.allocate_grad()

    def mark_final(self, layer: Layer) -> None:
        """The layer's gradients are final for this step. Only optim/overlap.py acts on that."""

    def finish(self) -> None:
        for bucket in self.buckets:
            for axis in bucket.axes_to_sum():
                self.sum(bucket, axis)

    def sum(self, bucket: Bucket, axis: str) -> None:
        group, why = self.holders(bucket, axis), REASONS[axis]
        if axis != "sharding":
            group.all_reduce(bucket.grad_to_sum(axis), why=why)
        elif bucket.layout.owner is None:  # V2: each rank owns an equal stretch
            group.start_reduce_scatter(bucket.grad, why=why).wait()
        else:  # V1: one rank owns the whole bucket
            group.reduce(bucket.grad, bucket.layout.owner, why=why)

    def holders(self, bucket: Bucket, axis: str) -> Group:
        """The ranks along an axis that have copies of the bucket."""
        return self._holders[bucket, axis]


def connect_holders(layouts: Sequence[BucketLayout], axes: Axes) -> dict[tuple[str, Sequence[int]], Group]:
    """By axis and coordinates. Making a group is a call too, so ties come first, in one order on every rank."""
    trained = [layout for layout in layouts if not layout.is_frozen]
    lines = {(axis, layout.copies.along(axis, axes.at)) for layout in trained for axis in layout.copies.summed}
    in_order = sorted(lines, key=lambda line: (REDUCTION_ORDER.index(line[0]), tuple(line[1])))
    return {line: axes.among(*line) for line in in_order}
