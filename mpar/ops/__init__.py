"""The arithmetic that layers are written in.

`Primitives` is a handful of products, sums and exponentials. The local functions (norm, attention and
so on) are each written once over those. Exact mode replaces the primitives; the fused ops replace local
functions with kernels. A layer cannot tell which it was handed.
"""

from mpar.ops.activation import ActivationOps
from mpar.ops.adamw import AdamWOps
from mpar.ops.attention import AttentionOps
from mpar.ops.loss import LossOps
from mpar.ops.norm import NormOps


class Ops(NormOps, ActivationOps, AttentionOps, LossOps, AdamWOps):
    """Plain array code, for NumPy or CuPy."""
