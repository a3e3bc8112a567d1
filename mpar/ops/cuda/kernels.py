"""Compiling and launching the kernels in this folder.

CuPy passes a kernel's arguments on unchecked, so each launch is checked here against the kernel's own signature.
"""

import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mpar.arrays import DType, widened

C_TYPES = {"float32": "float", "float64": "double", "float16": "__half", "bfloat16": "__nv_bfloat16"}
MAX_THREADS = 256


class Kernel(NamedTuple):
    source: str
    parameters: list[tuple[str, bool]]  # the type's name in common.cuh, and whether it is a pointer


@cache
def kernels() -> dict[str, Kernel]:
    folder, found = Path(__file__).parent, {}
    for path in sorted(folder.glob("*.cu")):
        source = (folder / "common.cuh").read_text() + path.read_text()
        for name, signature in re.findall(r"^KERNEL (\w+)\(([^)]*)\)", source, re.MULTILINE):
            parameters = re.findall(r"(\w+)(\*?) \w+(?:,|$)", signature)
            found[name] = Kernel(source, [(kind, bool(star)) for kind, star in parameters])
    return found


def types_for(dtype: DType, grad_dtype: DType) -> dict[str, DType]:
    return {"T": dtype, "W": widened(dtype), "G": grad_dtype}


def compiler_options(types: dict[str, DType]) -> tuple[str, ...]:
    return ("--std=c++17", *(f"-DMPAR_{name}={C_TYPES[dtype.name]}" for name, dtype in types.items()))


class Launcher:
    def __init__(self, xp: Any, dtype: DType, grad_dtype: DType) -> None:
        self.xp, self.options = xp, compiler_options(types_for(dtype, grad_dtype))
        self.types = {**types_for(dtype, grad_dtype), "Int": np.dtype(np.int64)}
        self._compiled: dict[str, Any] = {}

    def per_row(self, name: str, rows: int, width: int, *arguments: Any) -> None:
        self._launch(name, rows, min(MAX_THREADS, -(-max(width, 1) // 32) * 32), arguments)

    def per_element(self, name: str, count: int, *arguments: Any) -> None:
        self._launch(name, min(-(-count // MAX_THREADS), 2**16), MAX_THREADS, arguments)

    def _launch(self, name: str, blocks: int, threads: int, arguments: tuple[Any, ...]) -> None:
        kernel, typed = kernels()[name], []
        for number, ((kind, is_pointer), value) in enumerate(zip(kernel.parameters, arguments, strict=True)):
            if is_pointer and (value.dtype != self.types[kind] or not value.flags.c_contiguous):
                raise TypeError(f"argument {number} of {name} must be contiguous {self.types[kind].name}")
            typed.append(value if is_pointer else self.types[kind].type(value))
        if name not in self._compiled:
            self._compiled[name] = self.xp.RawKernel(kernel.source, name, options=self.options)
        if blocks:
            self._compiled[name]((blocks,), (threads,), tuple(typed))
