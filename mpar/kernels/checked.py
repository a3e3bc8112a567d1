"""The kernels for a real run: compiled, and checked against the plain ops. `Job.ops` chooses among them."""

from mpar.arrays import DType
from mpar.comm.values import all_gather_json, together
from mpar.kernels.compiler import NoKernels
from mpar.kernels.cpu import cpu_launcher, cpu_ops
from mpar.kernels.exact import FusedExactOps
from mpar.kernels.selfcheck import check_exact_ops, check_fused_ops
from mpar.launch.world import World
from mpar.ops import Ops
from mpar.ops.exact import ExactOps


class CheckedKernels:
    """Where a CPU cannot have them, it gets the plain ops back, whose description then says why."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.xp = world.device.xp
        self.is_gpu = world.device.is_gpu

    def for_gpu(self, dtype: DType, grad_dtype: DType) -> Ops:
        from mpar.kernels.cuda import gpu_ops

        return self._checked(gpu_ops(dtype, grad_dtype), grad_dtype)

    def for_cpu(self, plain: Ops) -> Ops:
        """Every rank reaches the same choice, or replicas would drift apart."""
        try:
            ops = self._agreed_cpu_ops()
        except NoKernels as reason:
            plain.description += f" ({reason})"
            return plain
        return self._checked(ops, ops.dtype)

    def for_exact(self, plain: ExactOps) -> Ops:
        """Compiled or plain, they give the same bits. So each rank chooses for itself."""
        with together(self.world.host, "check the exact kernels"):
            try:
                launcher, _ = cpu_launcher()
            except NoKernels as reason:
                plain.description += f" ({reason})"
                return plain
            check_exact_ops(FusedExactOps(sequences=2, seq_len=64, cp=None, launch=launcher))
        return FusedExactOps(plain.sequences, plain.seq_len, plain.cp, launcher)

    def _checked(self, ops: Ops, grad_dtype: DType) -> Ops:
        with together(self.world.host, "check the fused kernels"):
            try:
                check_fused_ops(ops, grad_dtype)
            finally:
                self.world.device.synchronize()  # a failed GPU is this rank's to report, and is no fault of an op
        ops.notices.clear()  # they were about the check's own shapes
        return ops

    def _agreed_cpu_ops(self) -> Ops:
        build = obstacle = ""
        try:
            ops, build = cpu_ops()
        except NoKernels as reason:
            obstacle = str(reason)
        everyones = all_gather_json(self.world.host, (build, obstacle), why="compare the compiled kernels")
        for _, their_obstacle in everyones:
            if their_obstacle:
                raise NoKernels(their_obstacle)
        if any(their_build != build for their_build, _ in everyones):
            raise NoKernels("the nodes differ in processor or compiler")
        return ops
