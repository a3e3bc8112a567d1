"""Layers that only rearrange the columns of [batch, seq, heads/tp * ...], for attention that expects another order."""

from mpar.arrays import Array, module_of
from mpar.nn.batch import MicroBatch
from mpar.nn.layer import Layer


class GroupByKind(Layer):
    """q0 k0 v0 q1 k1 v1 -> q0 q1 k0 k1 v0 v1"""

    def __init__(self, head_dim: int) -> None:
        self.dim = head_dim

    def forward(self, x: Array, batch: MicroBatch) -> tuple[Array, None]:
        heads = x.shape[-1] // (3 * self.dim)
        return x.reshape(*x.shape[:2], heads, 3, self.dim).swapaxes(2, 3).copy().reshape(x.shape), None

    def backward(self, saved: None, dy: Array, batch: MicroBatch) -> Array:
        heads = dy.shape[-1] // (3 * self.dim)
        return dy.reshape(*dy.shape[:2], 3, heads, self.dim).swapaxes(2, 3).copy().reshape(dy.shape)


class NarrowHeads(Layer):
    """Keeps the first `kept` values of each head."""

    def __init__(self, head_dim: int, kept: int) -> None:
        self.dim, self.kept = head_dim, kept

    def forward(self, x: Array, batch: MicroBatch) -> tuple[Array, None]:
        heads = x.shape[-1] // self.dim
        narrow = x.reshape(*x.shape[:2], heads, self.dim)[..., : self.kept]
        return narrow.copy().reshape(*x.shape[:2], heads * self.kept), None

    def backward(self, saved: None, dy: Array, batch: MicroBatch) -> Array:
        heads = dy.shape[-1] // self.kept
        dx = module_of(dy).zeros((*dy.shape[:2], heads, self.dim), dy.dtype)
        dx[..., : self.kept] = dy.reshape(*dy.shape[:2], heads, self.kept)
        return dx.reshape(*dy.shape[:2], heads * self.dim)
