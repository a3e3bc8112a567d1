"""The blocks in a checkpoint's files: writing them with checksums, and reading them back verified."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from mpar.arrays import Array, checksum, to_host
from mpar.checkpoint.index import Index, StoredBlock
from mpar.errors import UsageError
from mpar.files.tensors import METADATA_KEY, TensorFile, TensorWriter
from mpar.layout.blocks import Box, Shard, TensorInfo, assemble


def _keys_in_file(blocks: Sequence[tuple[str, Box]], tensors: Mapping[str, TensorInfo]) -> dict[tuple[str, Box], str]:
    """A whole tensor keeps its name, so that the files of a one-rank run are ordinary safetensors files."""
    keys, taken = {}, {METADATA_KEY}
    for name, box in blocks:
        key = name if box.shape == tensors[name].shape else f"{name}@{','.join(map(str, box.offset))}"
        key = key.encode(errors="replace").decode()
        while key in taken:  # a user's own names can be anything; the index has the key that was used
            key += "@"
        taken.add(key)
        keys[name, box] = key
    return keys


class BlockWriter:
    """One file of blocks, each a (tensor's name, box). `tensors` has the whole tensors' shapes and types."""

    def __init__(self, path: Path, blocks: Sequence[tuple[str, Box]], tensors: Mapping[str, TensorInfo]) -> None:
        self._keys = _keys_in_file(blocks, tensors)
        declared = {key: TensorInfo(box.shape, tensors[name].dtype) for (name, box), key in self._keys.items()}
        self._file, self._name = TensorWriter(path, declared), path.name
        self._written: list[StoredBlock] = []

    def write(self, name: str, box: Box, values: Array) -> None:
        array, key = np.asarray(to_host(values), order="C"), self._keys[name, box]
        self._file.write(key, array)
        self._written.append(StoredBlock(name, box, self._name, key, checksum(array)))

    def finish(self) -> list[StoredBlock]:
        self._file.finish()
        return self._written


def write_shards(path: Path, shards: Sequence[Shard]) -> list[StoredBlock]:
    tensors = {shard.name: TensorInfo(shard.shape, shard.data.dtype) for shard in shards}
    writer = BlockWriter(path, [(shard.name, shard.box) for shard in shards], tensors)
    for shard in shards:
        writer.write(shard.name, shard.box, shard.data)
    return writer.finish()


class Reader:
    """The files of one checkpoint folder."""

    def __init__(self, folder: Path, index: Index) -> None:
        self.path, self.index, self.tensors, self.bytes_read = folder, index, index.tensors, 0
        self._by_name = index.blocks_by_name()
        self._files: dict[str, TensorFile] = {}

    def file(self, name: str) -> TensorFile:
        if name not in self._files:
            if not (self.path / name).is_file():
                raise UsageError(f"{self.path / name} is missing")
            self._files[name] = TensorFile(self.path / name)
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

    def read(self, key: str) -> Array:
        """A whole tensor."""
        if key not in self.tensors:
            raise UsageError(f"{self.path} lacks {key}")
        blocks = self._by_name[key]
        boxes = [block.box for block in blocks]
        return assemble(f"{self.path}: {key}", *self.tensors[key], boxes, lambda n, out: self.block(blocks[n], out))
