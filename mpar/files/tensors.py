"""safetensors files, a tensor or a box at a time.

The safetensors library checks each file that is opened. The bytes are moved here, because the library
writes a file only from all its tensors at once, and cannot read into an array that already exists.
"""

import json
import math
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from mpar.arrays import Array, DType, raw_bytes
from mpar.errors import UsageError
from mpar.files.durable import replacing
from mpar.layout.blocks import Box, Shape

DTYPES = {
    **{"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "C64": "complex64"},
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
CODES = {name: code for code, name in DTYPES.items()}


class TensorInfo(NamedTuple):
    shape: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class TensorFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.tensors: dict[str, TensorInfo] = {}
        self._starts: dict[str, int] = {}
        with path.open("rb") as file:
            try:
                with safe_open(path, "np"):
                    header = json.loads(file.read(struct.unpack("<Q", file.read(8))[0]))
            except SafetensorError as error:
                raise UsageError(f"{path} is truncated, damaged or not a safetensors file ({error})") from None
            header.pop("__metadata__", None)
            for key, entry in header.items():
                if entry["dtype"] not in DTYPES:
                    raise UsageError(f"{path}: {key} has type {entry['dtype']}, which mpar cannot read")
                self.tensors[key] = TensorInfo(tuple(entry["shape"]), np.dtype(DTYPES[entry["dtype"]]))
                self._starts[key] = file.tell() + entry["data_offsets"][0]

    def read(self, key: str, box: Box | None = None) -> Array:
        """A tensor, or only a box of it."""
        shape, dtype = self.tensors[key]
        if box is None or box.shape == shape:
            return self.read_into(key, np.empty(shape, dtype))
        mapped = np.memmap(self.path, dtype, "r", self._starts[key], shape)
        return np.array(mapped[box.within(Box.whole(shape))], order="C")

    def read_into(self, key: str, out: Array) -> Array:
        """A whole tensor, into a contiguous host array of its shape and type."""
        with self.path.open("rb") as file:
            file.seek(self._starts[key])
            if file.readinto(raw_bytes(out)) != self.tensors[key].nbytes:
                raise UsageError(f"{self.path} was cut short while {key} was being read")
        return out


@contextmanager
def tensor_writer(
    path: Path, tensors: Mapping[str, TensorInfo], sync: bool = True
) -> Iterator[Callable[[str, Array], None]]:
    """Declare a file's tensors, then write them one by one, in any order. It appears only when whole."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}  # transformers looks for this
    starts, end = {}, 0
    for key, info in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):  # keeps all aligned
        if info.dtype.name not in CODES:
            raise UsageError(f"{key} has type {info.dtype.name}, which safetensors cannot hold")
        starts[key], end = end, end + info.nbytes
        header[key] = {"dtype": CODES[info.dtype.name], "shape": info.shape, "data_offsets": [starts[key], end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path, sync) as file:
        file.write(struct.pack("<Q", len(text)) + text)

        def write(key: str, array: Array) -> None:
            if (tuple(array.shape), array.dtype) != tensors[key]:
                raise ValueError(f"{key} was declared as {tensors[key]}, but is {array.dtype}{list(array.shape)}")
            file.seek(8 + len(text) + starts.pop(key))
            file.write(raw_bytes(array))

        yield write
        if starts:
            raise ValueError(f"{path}: {next(iter(starts))} was declared and never written")
