"""A recording on the disk. docs/recording.md specifies it.

rank-R.json    what each rank saw, step by step
tensors/       each array once, under its own checksum. So copies on other ranks, and at other steps, take no room
"""

import os
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from safetensors.numpy import save_file

from mpar.arrays import Array, raw_bytes
from mpar.errors import UsageError
from mpar.files.tensors import TensorFile

FORMAT, FORMAT_VERSION = "mpar-recording", 1
TENSORS = "tensors"


def is_recording(path: Path) -> bool:
    return (path / TENSORS).is_dir() or any(path.glob("rank-*.json"))


def _checksum(array: Array) -> str:
    digest = xxhash.xxh3_128(f"{array.dtype.name} {array.shape}".encode())
    digest.update(raw_bytes(array))
    return digest.hexdigest()


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder / TENSORS

    def put(self, array: Array) -> dict[str, Any]:
        """Returns the entry by which the array is found again."""
        array = np.asarray(array, order="C")
        path = self.folder / f"{_checksum(array)}.safetensors"
        if not path.exists():
            draft = path.with_suffix(f".{os.urandom(4).hex()}.partial")  # another rank may be writing the same
            save_file({"array": array}, draft)
            draft.replace(path)
        return {"file": path.stem, "shape": list(array.shape), "dtype": array.dtype.name}

    def get(self, entry: dict[str, Any]) -> Array:
        path = self.folder / f"{entry['file']}.safetensors"
        if path.parent != self.folder or not path.is_file():
            raise UsageError(f"{self.folder} lacks {path.name}; if the ranks had other disks, join their folders")
        file = TensorFile(path)
        array = file.read("array") if "array" in file.tensors else None
        if array is None or _checksum(array) != entry["file"]:
            raise UsageError(f"{path} is damaged: its checksum is not its name")
        return array
