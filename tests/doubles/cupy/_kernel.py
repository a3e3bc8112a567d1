"""RawKernel: compiles the kernel's real source for the CPU, against shim.h, and runs it."""

import ctypes
import hashlib
import os
import re
import subprocess
from pathlib import Path

import numpy as np
from filelock import FileLock

from cupy._array import ndarray, unwrap
from cupy._device import state
from mpar.files.cache import cache_folder

SHIM = Path(__file__).with_name("shim.h")


class RawKernel:
    def __init__(self, code, name, options=()):
        self.traps = "__trap()" in code
        if self.traps:
            return
        if planted := os.environ.get("DOUBLE_KERNEL_BUG"):
            code = code.replace(*planted.split("=>"))
        names = re.findall(r"^KERNEL (\w+)\(", code, re.MULTILINE)
        code = (
            SHIM.read_text() + re.sub(r"#include <cuda_\w+\.h>", "", code) + "".join(f"LAUNCHER({n})\n" for n in names)
        )
        defines = "".join(
            "#define {} {}\n".format(*option[2:].split("=")) for option in options if option.startswith("-D")
        )
        code = code.replace("// DEFINES", defines)
        library = cache_folder() / f"{hashlib.sha256(code.encode()).hexdigest()[:16]}.so"
        with FileLock(f"{library}.lock"):
            if not library.exists():
                flags = ["-std=c++17", "-O1", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing", "-shared", "-fPIC"]
                flags += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]  # as a GPU would
                flags += ["-x", "c++", "-", "-o", library]
                subprocess.run(["g++", *flags], input=code, text=True, check=True)
        self.launch = getattr(ctypes.CDLL(str(library)), f"launch_{name}")

    def __call__(self, grid, block, args):
        if self.traps:
            state.status = 700
            return
        assert 0 < grid[0] < 2**31 and 0 < block[0] <= 1024 and len(grid) == len(block) == 1, "invalid configuration"
        assert all(isinstance(value, ndarray | np.generic) for value in args), "a Python number has no definite type"
        state.launches += 1
        values = [np.array(unwrap(v).ctypes.data if isinstance(v, ndarray) else v) for v in args]
        pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        sizes = (ctypes.c_int * len(values))(*(value.itemsize for value in values))
        status = self.launch(grid[0], block[0], len(values), pointers, sizes)
        assert status == 0, {1: "the arguments do not fit the kernel", 2: "threads reached different barriers"}[status]
