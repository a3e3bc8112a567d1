"""The three stages of ZeRO differ in how long a rank keeps a unit's whole gradients and weights.

                  optimizer state     gradients                   weights
    ZeRO-1        its own stretch     all, for the whole step     all, always
    ZeRO-2        its own stretch     a unit's, for its backward  all, always
    ZeRO-3        its own stretch     a unit's, for its backward  a unit's and the next one's, for a pass

The runner takes the units of each pass from `with_weights` (for F and I), `with_gradients` (for W) or both (for B).
What stands before a `yield` happens before that unit runs, and what stands after it happens after. A tied weight stays
from its first unit in a pass to its last.
A gradient that a layer does not defer is allocated when I first uses it: see `Parameter.grad`.
"""

from collections.abc import Iterator, Sequence

from mpar.comm.group import Pending
from mpar.nn import Layer
from mpar.optim.bucket import Bucket
from mpar.optim.reducer import REASONS, Reducer


class Zero1:
    """Gradients add up in whole buffers, which the reducer sums once a step."""

    def __init__(self, reducer: Reducer, overlap: bool) -> None:
        self.reducer, self.overlap = reducer, overlap

    def with_weights(self, units: Sequence[Layer]) -> Iterator[Layer]:
        yield from units

    def with_gradients(self, units: Sequence[Layer], is_final: bool) -> Iterator[Layer]:
        """`units` are in the order of backward. `is_final`: no later pass of this step adds to their gradients."""
        for unit in units:
            self.reducer.prepare(unit)
            yield unit
            if is_final:
                self.reducer.finished(unit)


class Zero2(Zero1):
    """After each unit's backward, in every micro-batch: reduce-scatter, add to the owned stretch, and free the rest."""

    def with_gradients(self, units: Sequence[Layer], is_final: bool) -> Iterator[Layer]:
        last_user = self._last_users(units)
        may_travel = 1 if self.overlap else 0  # units whose sums are in flight during the next one's backward
        in_flight: list[tuple[Layer, dict[Bucket, Pending]]] = []
        for unit in units:
            self.reducer.prepare(unit)
            yield unit
            complete = [bucket for bucket in self._sharded(unit) if last_user[bucket] is unit]
            in_flight.append((unit, {bucket: self._start_scatter(bucket) for bucket in complete}))
            if len(in_flight) > may_travel:
                self._keep_own_sums(*in_flight.pop(0), is_final)
        for unit, scatters in in_flight:
            self._keep_own_sums(unit, scatters, is_final)

    def _start_scatter(self, bucket: Bucket) -> Pending:
        return bucket.sharding.start_reduce_scatter(bucket.grad, why=REASONS["sharding"])

    def _keep_own_sums(self, unit: Layer, scatters: dict[Bucket, Pending], is_final: bool) -> None:
        for bucket, pending in scatters.items():
            pending.wait()
            bucket.own_grad += bucket.own(bucket.grad)  # added, not stored: earlier micro-batches are in there
            bucket.set_grad(None)
        if is_final:
            self.reducer.finished(unit)

    def _sharded(self, unit: Layer) -> list[Bucket]:
        return [bucket for bucket in self.reducer.buckets_of[unit] if bucket.layout.zero > 1]

    def _last_users(self, units: Sequence[Layer]) -> dict[Bucket, Layer]:
        return {bucket: unit for unit in units for bucket in self._sharded(unit)}


class Zero3(Zero2):
    """Gather a unit's weights, run it, and free them; in forward, and again in backward. Recomputing needs no third."""

    def with_weights(self, units: Sequence[Layer]) -> Iterator[Layer]:
        last_user = self._last_users(units)
        arriving = self._start_gathers(units[:1])
        for index, unit in enumerate(units):
            while arriving:
                arriving.pop(0).wait()
            arriving = self._start_gathers(units[index + 1 : index + 2])  # the next unit's come while this one runs
            yield unit
            for bucket in self._sharded(unit):
                if last_user[bucket] is unit:
                    bucket.set_data(None)

    def _start_gathers(self, units: Sequence[Layer]) -> list[Pending]:
        started = []
        for bucket in (bucket for unit in units for bucket in self._sharded(unit)):
            if bucket.data is None:
                bucket.set_data(bucket.ops.xp.empty(bucket.layout.size, bucket.ops.dtype))
                bucket.own(bucket.data)[...] = bucket.own_data
                started.append(bucket.sharding.start_all_gather(bucket.data, why="gather a unit's weights"))
        return started


STAGES = {1: Zero1, 2: Zero2, 3: Zero3}
