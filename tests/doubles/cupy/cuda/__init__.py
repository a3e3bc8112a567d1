"""Devices, streams and events. As in CuPy, `nccl` and `cublas` have to be imported by name.

Work runs at once. But memory handed to a side stream counts as in use until the compute stream has waited
for it, and a side stream may start only after waiting for all the compute stream's work.
"""

from cupy._device import state
from cupy.cuda import nvrtc as nvrtc
from cupy.cuda import runtime as runtime

streams = {}


class Device:
    def __init__(self, device):
        self.id = device

    def use(self):
        assert 0 <= self.id < runtime.getDeviceCount(), "invalid device ordinal"
        state.device = self.id


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self.stream = self.position = None
        self.ptr = id(self)


class Stream:
    def __init__(self, null=False, non_blocking=False, ptds=False):
        self.ptr = len(streams)
        self.operations = 0
        self.has_seen = -1  # of the compute stream's work
        streams[self.ptr] = self

    def record(self, event=None):
        event = event or Event()
        event.stream, event.position = self, self.operations if self.ptr else state.work
        return event

    def wait_event(self, event):
        if self.ptr:
            self.has_seen = event.position
        else:
            state.in_use = [use for use in state.in_use if use[0] is not event.stream or use[1] > event.position]


_compute = Stream(null=True)


def get_current_stream():
    return _compute


def get_cublas_handle():
    return 1
