"""The pretend device: its live allocations, the memory that a side stream is using, and counts for tests."""

import ctypes
import time
import weakref

import numpy as np


class State:
    def __init__(self):
        self.device = None
        self.allocations = weakref.WeakValueDictionary()  # address: array
        self.work = 0  # operations on the compute stream so far
        # (stream, its operation's number, start, end, is written, owner), until the compute stream waits
        self.in_use = []
        self.synchronisations = 0
        self.launches = 0  # kernels, products, fills and copies
        self.unaligned = 0  # products with an address or a leading dimension that is no multiple of 16 bytes
        self.status = 0  # tests plant 600 for work that never ends, and 700 for an error

    def synchronise(self):
        from cupy.cuda.runtime import CUDARuntimeError

        self.synchronisations += 1
        while self.status == 600:
            time.sleep(3600)
        if self.status:
            raise CUDARuntimeError(self.status)

    def allocated(self):
        return sum(array.nbytes for array in self.allocations.values())

    def touch(self, start, end, write):
        self.work += 1
        for _, _, low, high, written, owner in self.in_use:
            assert owner() is not None, "an array was freed while a side stream may still use it"
            assert not (start < high and low < end and (write or written)), "the compute stream races a side stream"

    def owner(self, pointer, nbytes):
        assert type(pointer) is int, f"a pointer is an int, not {type(pointer).__name__}"
        for start, array in list(self.allocations.items()):
            if start <= pointer and pointer + nbytes <= start + array.nbytes:
                return array
        raise AssertionError(f"{nbytes} bytes at {pointer:#x} are not in one live device allocation")

    def memory(self, pointer, count, dtype):
        """The device memory behind a bare pointer."""
        nbytes = count * np.dtype(dtype).itemsize
        self.owner(pointer, nbytes)
        assert pointer % np.dtype(dtype).itemsize == 0, "misaligned pointer"
        return np.frombuffer((ctypes.c_char * nbytes).from_address(pointer), dtype)


state = State()


def allocate(array):
    base = array
    while isinstance(base.base, np.ndarray):
        base = base.base
    if base.nbytes:
        state.allocations[base.ctypes.data] = base
    return array
