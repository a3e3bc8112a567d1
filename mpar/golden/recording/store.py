"""A recording on the disk, in recording format 1.

    tensors/<checksum>.safetensors
        One array, under the key `array`. The name is the XXH3-128 of its type, shape and bytes, so the ranks' copies
        are stored once.
    rank-R.json
        `format` (`mpar-recording`), `format_version`, `torch_version`, `script`, `rank` and `ranks`; the outermost
        modules' classes as `roots`; a transformers model's `config` and `classes`; `weights`, in order of use if
        `has_order`; the count of steps that the loss scaler `skipped`; and `steps`

A step has `passes`, each with its `inputs` and its `losses`; the names of the `frozen` weights; `clips`;
`optimizers`, each with its `groups`; `loss_scale`; the float64 copy's distances as `rounding` and `drift`; and
`tensors`. A key of `tensors` is a kind and a weight's name. The kinds are `before` for the weights at the first pass,
`grad`, `clipped`, `used` and `old` for the gradients and the weights that the optimizer was given, `param`, and each
of the optimizer's states, with and without `before_`. Its value lists this rank's pieces, each with a `file`, a
`shape`, a `dtype`, and `cuts` as `[axis, part, parts]`. If the ranks wrote to different disks, copy their folders
into one.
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
