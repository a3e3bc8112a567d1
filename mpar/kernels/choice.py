"""Which arithmetic a job uses. Outside exact mode every rank reaches the same choice, or replicas would drift apart."""

import numpy as np

from mpar.arrays import DType
from mpar.comm.group import Group
from mpar.comm.values import all_gather_json, together
from mpar.kernels.compiler import NoKernels
from mpar.kernels.cpu import cpu_launcher, cpu_ops
from mpar.kernels.exact import FusedExactOps
from mpar.kernels.selfcheck import check_exact_ops, check_fused_ops
from mpar.launch.world import World
from mpar.ops import Ops
from mpar.ops.exact import ExactOps


def fastest_ops(world: World, dtype: DType, grad_dtype: DType) -> Ops:
    """The fused ops, once they have passed their check; or the plain ones, whose description then says why."""
    ops: Ops
    if world.device.is_gpu:
        from mpar.kernels.cuda import gpu_ops

        ops = gpu_ops(dtype, grad_dtype)
    elif dtype != np.float32:
        return Ops(dtype)
    else:
        try:
            ops = _agreed_cpu_ops(world)
        except NoKernels as reason:
            ops = Ops(dtype)
            ops.description += f" ({reason})"
            return ops
    with together(world.host, "check the fused kernels"):
        try:
            check_fused_ops(ops, grad_dtype)
        finally:
            world.device.synchronize()  # a GPU that has failed is this rank's to report, and is no fault of an op
    ops.notices.clear()  # they were about the check's own shapes
    return ops


def fastest_exact_ops(world: World, sequences: int, seq_len: int, cp: Group) -> ExactOps:
    """Compiled or plain, they give the same bits. So each rank chooses for itself."""
    plain = ExactOps(sequences, seq_len, world.device.xp, cp)
    if world.device.is_gpu:
        return plain
    with together(world.host, "check the exact kernels"):
        try:
            launcher, _ = cpu_launcher()
        except NoKernels as reason:
            plain.description += f" ({reason})"
            return plain
        check_exact_ops(FusedExactOps(sequences=2, seq_len=64, cp=None, launch=launcher))
    return FusedExactOps(sequences, seq_len, cp, launcher)


def _agreed_cpu_ops(world: World) -> Ops:
    build = obstacle = ""
    try:
        ops, build = cpu_ops()
    except NoKernels as reason:
        obstacle = str(reason)
    everyones = all_gather_json(world.host, (build, obstacle), why="compare the compiled kernels")
    for _, their_obstacle in everyones:
        if their_obstacle:
            raise NoKernels(their_obstacle)
    if any(their_build != build for their_build, _ in everyones):
        raise NoKernels("the nodes differ in processor or compiler")
    return ops
