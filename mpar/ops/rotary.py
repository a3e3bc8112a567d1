"""Rotary positions: each pair of a head's values is turned by an angle that grows with the token's position."""

from mpar.arrays import Array
from mpar.ops.attention import Heads
from mpar.ops.primitives import Primitives


class RotaryOps(Primitives):
    def rotate(self, qkv: Array, heads: Heads, cos: Array, sin: Array) -> None:
        """Turn queries and keys in place. Its backward is itself, with -sin.

        cos and sin are [seq, half]. A head's first `half` values pair with its next `half`, and any others stay.
        """
        half, turned = cos.shape[-1], heads.kv * (heads.group + 1)
        cos, sin = cos[:, None], sin[:, None]
        for part in self.cache_slices(len(qkv), qkv[0].size):
            pairs = qkv[part].reshape(-1, qkv.shape[1], turned + heads.kv, heads.dim)[:, :, :turned, : 2 * half]
            first, second = self.wide(pairs[..., :half]), self.wide(pairs[..., half:])
            new_first = first * cos - second * sin
            new_second = second * cos + first * sin
            pairs[..., :half], pairs[..., half:] = new_first, new_second
