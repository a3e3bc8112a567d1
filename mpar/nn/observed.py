"""Which layers observers see, and where a rank's array lies in such a layer's output for the global batch."""

from collections.abc import Sequence

from mpar.arrays import Array
from mpar.errors import UsageError
from mpar.layout.blocks import Shard
from mpar.layout.sequence import places_of
from mpar.nn.batch import MicroBatch
from mpar.nn.containers import Sequential
from mpar.nn.context import Context
from mpar.nn.layer import Layer


def observed_layers(layers: Sequence[Layer]) -> dict[str, Sequential]:
    """Those with a name, at any depth, in the order of their outputs."""
    found: dict[str, Sequential] = {}
    for layer in Sequential(*layers).layers_within():
        if isinstance(layer, Sequential) and layer.name and found.setdefault(layer.name, layer) is not layer:
            raise UsageError(f"two layers have the name {layer.name}, so observers could not tell their outputs apart")
    return found


def shards_of(name: str, array: Array, layer: Sequential | None, ctx: Context, batch: MicroBatch) -> list[Shard]:
    """For `act/<module>` or `dact/<module>`. There is one, except in a ring's zigzag order."""
    features, first_feature = tuple(array.shape[2:]), [0] * (array.ndim - 2)
    runs = ctx.runs(batch)
    if layer and layer.columns:
        features, first_feature = (layer.columns,), [ctx.tp.share(layer.columns).start]
        runs = batch.runs
    shape = (batch.global_rows, batch.whole_length, *features)
    shards = []
    for run, place in zip(runs, places_of(runs), strict=True):
        values = array if len(runs) == 1 else array[:, place]
        shards.append(Shard(name, shape, (batch.first_row, run.start, *first_feature), values))
    return shards
