"""The blocks in a checkpoint's files: writing them with checksums, and reading them back verified."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from mpar.arrays import Array, to_host
from mpar.checkpoint.index import Index, StoredBlock, checksum
from mpar.errors import UsageError
from mpar.files.tensors import TensorFile, TensorInfo, tensor_writer
from mpar.layout.blocks import Box, Shard, plan_moves


def write_blocks(
    path: Path, boxes: Sequence[tuple[str, TensorInfo, Box]], values: Callable[[int], Array]
) -> list[StoredBlock]:
    """One file of (tensor's name, tensor's shape and type, box). `values(i)` is asked for once, in order."""
    # A whole tensor keeps its name, so that the files of a one-rank run are ordinary safetensors files.
    keys = [
        name if box.shape == info.shape else f"{name}@{','.join(map(str, box.offset))}" for name, info, box in boxes
    ]
    declared = {key: TensorInfo(box.shape, info.dtype) for key, (_, info, box) in zip(keys, boxes, strict=True)}
    blocks = []
    with tensor_writer(path, declared) as write:
        for number, (key, (name, _, box)) in enumerate(zip(keys, boxes, strict=True)):
            array = np.asarray(to_host(values(number)), order="C")
            write(key, array)
            blocks.append(StoredBlock(name, box, path.name, key, checksum(array)))
            del array  # before the next is made
    return blocks


def write_shards(path: Path, shards: Sequence[Shard]) -> list[StoredBlock]:
    boxes = [(shard.name, TensorInfo(shard.shape, shard.data.dtype), shard.box) for shard in shards]
    return write_blocks(path, boxes, lambda number: shards[number].data)


class Reader:
    """The files of one checkpoint folder."""

    def __init__(self, folder: Path, index: Index) -> None:
        self.folder, self.index, self.bytes_read = folder, index, 0
        self._by_name = index.blocks_by_name()
        self._files: dict[str, TensorFile] = {}

    def file(self, name: str) -> TensorFile:
        if name not in self._files:
            if not (self.folder / name).is_file():
                raise UsageError(f"{self.folder / name} is missing")
            self._files[name] = TensorFile(self.folder / name)
        return self._files[name]

    def block(self, block: StoredBlock, out: Array = None) -> Array:
        file, dtype = self.file(block.file), self.index.tensors[block.name].dtype
        if file.tensors.get(block.key) != (block.box.shape, dtype):
            raise UsageError(f"{file.path} is damaged: it lacks {block.key} as {dtype.name}{list(block.box.shape)}")
        array = file.read(block.key) if out is None else file.read_into(block.key, out)
        self.bytes_read += array.nbytes
        if checksum(array) != block.checksum:
            raise UsageError(f"{file.path} is damaged: the checksum of {block.key} does not match")
        return array

    def tensor(self, name: str, box: Box | None = None) -> Array:
        """A whole tensor, or a box of it."""
        (shape, dtype), blocks = self.index.tensors[name], self._by_name[name]
        box = box or Box.whole(shape)
        result = np.empty(box.shape, dtype)
        for move in plan_moves([block.box for block in blocks], [box]):
            block, target = blocks[move.source], result[move.box.within(box)]
            if move.box == block.box and target.flags.c_contiguous:
                self.block(block, target)
            else:
                target[...] = self.block(block)[move.box.within(block.box)]
        return result
