"""Loading a checkpoint on any layout, whichever one saved it.

1. The ranks of the first replica deal out the files, so each file is read once.
2. They all-gather the pieces of one tensor at a time. Each keeps its own tp share, if its stage has that tensor.
3. They broadcast their flat buffers to the other replicas. Of the moments, each replica keeps only its own stretch.
"""

import math
from collections import defaultdict
from pathlib import Path

import numpy as np

from .checkpoint import Json, read_file, read_index
from .comm import Array, Grid, together, world
from .zero import WEIGHTS, ZeroAdamW


def load(grid: Grid, optimizer: ZeroAdamW, folder: Path) -> None:
    with together():
        index = read_index(folder) if world.rank == 0 else None
    index = world.bcast(index, root=0)
    tensors: Json = index["tensors"]
    optimizer.updates = index["step"]
    is_first_replica = grid.dp.rank == 0

    # 1. Deal out the files, and read them.
    entries_by_file = defaultdict(list)
    for tensor in tensors.values():
        for entry in tensor["blocks"]:
            entries_by_file[entry["file"]].append(entry)
    reader_of = {file: number % grid.replica.size for number, file in enumerate(entries_by_file)}
    arrays: dict[str, Array] = {}
    with together():
        for file, entries in entries_by_file.items():
            if is_first_replica and reader_of[file] == grid.replica.rank:
                arrays |= read_file(folder / file, entries)

    # 2. All-gather each tensor. Every stage takes part, because any may have read a piece of it.
    buffers = {}  # by prefix, each laid out as the optimizer's flat buffer is
    wanted = {}  # by the tensor's name
    for prefix in optimizer.state():
        buffers[prefix] = grid.xp.zeros_like(optimizer.data)
        for parameter in optimizer.places:
            wanted[prefix + parameter.name] = (prefix, parameter)
    if is_first_replica:
        for name, tensor in tensors.items():
            whole = gather_whole(grid, tensor, reader_of, arrays)
            if name in wanted:
                prefix, parameter = wanted[name]
                place = optimizer.places[parameter]
                buffers[prefix][place] = whole[parameter.box].ravel()

    # 3. Broadcast.
    for prefix, stretch in optimizer.state().items():
        grid.dp.Bcast(buffers[prefix], root=0)
        stretch[:] = buffers[prefix][optimizer.owned]
    optimizer.data[:] = buffers[WEIGHTS]  # a replica needs all the weights, not only those that it owns


def gather_whole(grid: Grid, tensor: Json, reader_of: dict[str, int], arrays: dict[str, Array]) -> Array:
    """One tensor, from the `arrays` that each rank of the replica has read.

    The ranks have read different amounts of it, and some nothing. But an all-gather takes the same count from each.
    So each lays its pieces end to end in a row, which is padded to the longest.
    """
    xp, replica = grid.xp, grid.replica

    # From the index, every rank works out where every piece will be.
    pieces = []  # (entry, its reader, its span in that reader's row)
    lengths = [0] * replica.size
    for entry in tensor["blocks"]:
        reader = reader_of[entry["file"]]
        start = lengths[reader]
        lengths[reader] += math.prod(entry["shape"])
        pieces.append((entry, reader, slice(start, lengths[reader])))

    own_row = np.zeros(max(lengths), np.float32)
    for entry, reader, span in pieces:
        if reader == replica.rank:
            own_row[span] = arrays[entry["key"]].ravel()
    rows = xp.empty((replica.size, max(lengths)), np.float32)
    replica.Allgather(xp.asarray(own_row), rows)

    whole = xp.empty(tensor["shape"], np.float32)
    for entry, reader, span in pieces:
        starts = entry["offset"]
        stops = np.add(starts, entry["shape"])
        box = tuple(slice(start, stop) for start, stop in zip(starts, stops, strict=True))
        whole[box] = rows[reader, span].reshape(entry["shape"])
    return whole
