"""DOUBLE_GPUS is the number of GPUs on the node."""

import os

from cupy._device import state

CUDA_R_32F, CUDA_R_64F, CUDA_R_16F, CUDA_R_16BF = 0, 1, 2, 14


class CUDARuntimeError(RuntimeError):
    pass


def getDeviceCount():
    count = int(os.environ.get("DOUBLE_GPUS", "8"))
    if not count:
        raise CUDARuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
    return count


def getDeviceProperties(device):
    uuid = bytes([device + 1] * 16) if device % 2 else b""  # CuPy cuts it off at a zero byte
    place = {"pciDomainID": 0, "pciBusID": device, "pciDeviceID": 0}
    return {"name": b"Double", "uuid": uuid, "totalGlobalMem": 2**34, **place}


def deviceSynchronize():
    state.synchronisations += 1
