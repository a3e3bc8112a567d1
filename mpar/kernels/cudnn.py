"""One band of attention through cuDNN's frontend. A graph is built once for each set of shapes and strides.

Tensors are [batch, tokens, heads * dim], and may be columns of a fused array. cuDNN is told their strides, so nothing
is copied. `stats` is [batch, heads, queries] in float32: the logarithm of each query's denominator.
"""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import cupy
import numpy as np

from mpar.arrays import Array, DType, is_half
from mpar.kernels.bands import Band
from mpar.kernels.kernels import PACK_BYTES

Layout = tuple[tuple[int, ...], tuple[int, ...]]  # a tensor's four lengths, and its strides in elements


class Declined(Exception):
    """Says why cuDNN cannot do this."""


class Graph(NamedTuple):
    plan: Any
    tensors: dict[str, Any]
    workspace_bytes: int


class Cudnn:
    def __init__(self, dtype: DType) -> None:
        if not is_half(dtype):
            raise Declined(f"cuDNN has none in {dtype.name}")
        try:
            import cudnn
            from cuda import pathfinder

            # The frontend opens both by name, and pip puts neither where the system's loader looks.
            pathfinder.load_nvidia_dynamic_lib("cudart")
            pathfinder.load_nvidia_dynamic_lib("nvrtc")
            self.handle = cudnn.create_handle()
        except (ImportError, OSError, RuntimeError) as error:
            raise Declined(f"cuDNN could not be loaded: {_first_line(error)}") from None
        self.api, self.version = cudnn, cudnn.backend_version_string()
        self.io_type = cudnn.data_type.HALF if dtype == np.float16 else cudnn.data_type.BFLOAT16
        self._graphs: dict[Hashable, Graph | str] = {}  # or why there is none

    def run(self, arrays: Mapping[str, Array], dim: int, band: Band, scale: float, repeatable: bool = True) -> None:
        """Forward reads q, k and v, and writes o and stats. Backward reads those and do, and writes dq, dk and dv."""
        layouts = {name: _layout(name, array, dim) for name, array in arrays.items()}
        key = (tuple(layouts.items()), band.left, band.right, scale, repeatable)
        if key not in self._graphs:
            try:
                self._graphs[key] = self._build(layouts, band, scale, repeatable)
            except (self.api.cudnnGraphNotSupportedError, RuntimeError) as error:
                self._graphs[key] = f"cuDNN answers: {_first_line(error)}"
        graph = self._graphs[key]
        if isinstance(graph, str):
            raise Declined(graph)
        workspace = cupy.empty(max(graph.workspace_bytes, 1), np.uint8)
        addresses = {graph.tensors[name]: array.data.ptr for name, array in arrays.items()}
        self.api.set_stream(self.handle, cupy.cuda.get_current_stream().ptr)
        graph.plan.execute(addresses, workspace.data.ptr, handle=self.handle)

    def _build(self, layouts: Mapping[str, Layout], band: Band, scale: float, repeatable: bool) -> Graph:
        wide = self.api.data_type.FLOAT
        plan = self.api.pygraph(
            io_data_type=self.io_type, intermediate_data_type=wide, compute_data_type=wide, handle=self.handle
        )
        types = {name: wide if name == "stats" else self.io_type for name in layouts}

        is_backward = "do" in layouts
        tensors = {}
        inputs = ("q", "k", "v", "o", "do", "stats") if is_backward else ("q", "k", "v")
        for name in inputs:
            lengths, strides = layouts[name]
            tensors[name] = plan.tensor(dim=list(lengths), stride=list(strides), data_type=types[name], name=name)

        settings = {
            "attn_scale": float(scale),
            "diagonal_band_left_bound": band.left,
            "diagonal_band_right_bound": band.right,
        }
        if is_backward:
            results = plan.sdpa_backward(*tensors.values(), use_deterministic_algorithm=repeatable, **settings)
        else:
            results = plan.sdpa(*tensors.values(), generate_stats=True, **settings)
        for name, tensor in zip(("dq", "dk", "dv") if is_backward else ("o", "stats"), results, strict=True):
            lengths, strides = layouts[name]
            tensor.set_output(True).set_dim(list(lengths)).set_stride(list(strides)).set_data_type(types[name])
            tensors[name] = tensor

        plan.validate()
        plan.build_operation_graph()
        plan.create_execution_plans([self.api.heur_mode.A, self.api.heur_mode.FALLBACK])
        plan.check_support()
        plan.build_plans()
        return Graph(plan, tensors, plan.get_workspace_size())


def _layout(name: str, x: Array, dim: int) -> Layout:
    """As cuDNN's [batch, heads, tokens, dim]."""
    if name == "stats":
        batch, heads, queries = x.shape
        return (batch, heads, queries, 1), (heads * queries, queries, 1, 1)
    batch, tokens, width = x.shape
    sequence_bytes, token_bytes, value_bytes = x.strides
    if value_bytes != x.itemsize or any(n % PACK_BYTES for n in (x.data.ptr, sequence_bytes, token_bytes)):
        raise Declined("cuDNN needs heads that lie on 16-byte boundaries")
    return (batch, width // dim, tokens, dim), (sequence_bytes // x.itemsize, dim, token_bytes // x.itemsize, 1)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
