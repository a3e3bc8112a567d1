"""The attention contract of ops/attention.py, kept by cuDNN. What it declines goes to mpar's own path, with a notice.

Both leave the same softmax statistics, so either backward can follow either forward.
"""

from collections.abc import Callable
from typing import Any

from mpar.arrays import Array, DType
from mpar.kernels.bands import Band, bands_of
from mpar.kernels.cudnn import Cudnn, Declined
from mpar.kernels.gpu import GpuOps
from mpar.kernels.kernels import Launcher
from mpar.ops.attention import Heads, Softmax
from mpar.ops.mask import Mask
from mpar.ops.random import Noise

# On Hopper, the backward whose bits repeat keeps a 16-bit number for every query and key. It is used up to this.
MOST_SCORE_BYTES = 2**31


class CudnnOps(GpuOps):
    def __init__(self, dtype: DType, xp: Any, launch: Launcher, gemm: Callable[..., Array], cudnn: Cudnn) -> None:
        super().__init__(dtype, xp, launch, gemm)
        self.cudnn = cudnn
        self.description += f", with attention by cuDNN {cudnn.version}"

    def attend(
        self, q: Array, k: Array, v: Array, heads: Heads, mask: Mask, scale: float, noise: Noise | None
    ) -> tuple[Array, Softmax]:
        try:
            return self._forward(q, k, v, heads, _bands(heads, mask, noise), scale)
        except Declined as reason:
            self.notices.add(f"attention takes mpar's own path, which is slower: {reason}")
            return super().attend(q, k, v, heads, mask, scale, noise)

    def attend_backward(
        self,
        q: Array,
        k: Array,
        v: Array,
        heads: Heads,
        mask: Mask,
        scale: float,
        noise: Noise | None,
        out: Array,
        softmax: Softmax,
        dout: Array,
        grads: tuple[Array, Array, Array],
    ) -> None:
        try:
            bands = _bands(heads, mask, noise)
            inputs = {"q": q, "k": k, "v": v, "o": out, "do": dout, "stats": self._stats(softmax, scale)}
            self._backward(inputs, heads, bands, scale, grads)
        except Declined as reason:
            self.notices.add(f"attention takes mpar's own path, which is slower: {reason}")
            super().attend_backward(q, k, v, heads, mask, scale, noise, out, softmax, dout, grads)

    def _forward(
        self, q: Array, k: Array, v: Array, heads: Heads, bands: tuple[Band, ...], scale: float
    ) -> tuple[Array, Softmax]:
        def attend_within(band: Band, out: Array) -> Array:
            """With the denominator's logarithm as its peak, a query's total is 1."""
            shape = (len(q), heads.kv, heads.group, out.shape[1], 1)
            stats = self.xp.empty((len(q), heads.kv * heads.group, out.shape[1]), self.wide_dtype)
            inputs = {"q": q[:, band.queries], "k": k[:, band.keys], "v": v[:, band.keys]}
            self.cudnn.run(inputs | {"o": out, "stats": stats}, heads.dim, band, scale)
            return (stats * (1 / scale)).reshape(shape)

        if _covers(bands, q, k):
            out = self.xp.empty(q.shape, self.dtype)
            peak = attend_within(bands[0], out)
            return out, Softmax(peak, self.constant(1, peak.size, self.wide_dtype).reshape(peak.shape))

        out, softmax = self.xp.zeros(q.shape, self.dtype), self.empty_softmax(q, heads)
        for band in bands:
            softmax.peak[:, :, :, band.queries] = attend_within(band, out[:, band.queries])
            softmax.total[:, :, :, band.queries] = 1
        return out, softmax

    def _stats(self, softmax: Softmax, scale: float) -> Array:
        batch, kv, group, queries, _ = softmax.peak.shape
        stats = self.xp.empty((batch, kv * group, queries), self.wide_dtype)
        self.launch("log_denominators", batch * kv * group, queries, *map(self._rows, softmax), stats, queries, scale)
        return stats

    def _backward(
        self, inputs: dict[str, Array], heads: Heads, bands: tuple[Band, ...], scale: float, grads: tuple[Array, ...]
    ) -> None:
        def differentiate_within(band: Band, dq: Array, dk: Array, dv: Array) -> None:
            arrays = {name: inputs[name][:, band.queries] for name in ("q", "o", "do")}
            arrays |= {name: inputs[name][:, band.keys] for name in ("k", "v")}
            arrays["stats"] = self.xp.ascontiguousarray(inputs["stats"][:, :, band.queries])
            repeatable = 2 * arrays["stats"].size * dk.shape[1] <= MOST_SCORE_BYTES
            self.cudnn.run(arrays | {"dq": dq, "dk": dk, "dv": dv}, heads.dim, band, scale, repeatable)
            if not repeatable:
                self.notices.add(
                    "at this length, cuDNN's attention adds in any order, so the last bits will not repeat"
                )

        if _covers(bands, inputs["q"], inputs["k"]):
            return differentiate_within(bands[0], *grads)

        dq, dk, dv = grads
        for grad in grads:
            grad.fill(0)
        for band in bands:  # no two have the same query, but they may share keys
            dk_part, dv_part = (self.xp.empty(grad[:, band.keys].shape, self.dtype) for grad in (dk, dv))
            differentiate_within(band, dq[:, band.queries], dk_part, dv_part)
            dk[:, band.keys] += dk_part
            dv[:, band.keys] += dv_part


def _bands(heads: Heads, mask: Mask, noise: Noise | None) -> tuple[Band, ...]:
    if noise:
        raise Declined("cuDNN's dropout would draw other masks on each layout")
    if mask.shared is None:
        raise Declined("cuDNN's masks are bands, which cannot keep packed documents apart")
    if heads.dim % 8:
        raise Declined(f"cuDNN needs a head size that is a multiple of 8, not {heads.dim}")
    return bands_of(*mask.shared)


def _covers(bands: tuple[Band, ...], q: Array, k: Array) -> bool:
    """Is there one band, with all the queries and keys? That is so unless the sequence is split over a ring."""
    return len(bands) == 1 and (bands[0].queries, bands[0].keys) == (slice(0, q.shape[1]), slice(0, k.shape[1]))
