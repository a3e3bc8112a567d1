"""Which arithmetic a job uses. Every rank reaches the same choice, or replicas would drift apart."""

import numpy as np

from mpar.arrays import DType
from mpar.comm.values import all_gather_json, together
from mpar.comm.world import World
from mpar.kernels.compiler import NoKernels
from mpar.kernels.cpu import CpuOps
from mpar.kernels.selfcheck import check_fused_ops
from mpar.ops import Ops


def fastest_ops(world: World, dtype: DType, grad_dtype: DType) -> Ops:
    """The fused ops, once they have passed their check; or the plain ones, whose description then says why."""
    if world.device.is_gpu:
        from mpar.kernels.gpu import GpuOps

        ops: Ops = GpuOps(dtype, grad_dtype)
    elif dtype != np.float32:
        return Ops(dtype)
    else:
        try:
            ops = CpuOps()
            mine = {"build": ops.build}
        except NoKernels as reason:
            mine = {"obstacle": str(reason)}
        found = all_gather_json(world.host, mine, why="compare the compiled kernels")
        if "obstacle" in mine or any(theirs != mine for theirs in found):
            obstacles = (theirs["obstacle"] for theirs in found if "obstacle" in theirs)
            ops = Ops(dtype)
            ops.description += f" ({next(obstacles, 'the nodes differ in processor or compiler')})"
            return ops
    with together(world.host, "check the fused kernels"):
        try:
            check_fused_ops(ops, grad_dtype)
        finally:
            world.device.synchronize()  # a GPU that has failed is this rank's to report, and is no fault of an op
    return ops
