"""Causal attention over this rank's heads, and rotary positions.

Queries go in tiles, and a tile meets only the keys up to its end, which skips most of the masked half:

        keys  0 . . . . . . . 8
      tile 0  # # # .
      tile 1  # # # # # # .
      tile 2  # # # # # # # # #

The query heads that share a key head are stacked as extra rows of the tile. The softmax's divisor is
applied to the small [rows, head_dim] arrays and never to the large [rows, keys] ones.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mpar.arrays import Array
from mpar.ops.primitives import Primitives
from mpar.ops.random import Noise


class Heads(NamedTuple):
    """The last axis of a fused QKV array: `kv * group` query heads, `kv` key heads, `kv` value heads."""

    kv: int
    group: int
    dim: int

    def queries(self, x: Array) -> Array:
        """A view as [batch, kv, group, seq, dim]."""
        heads = x.reshape(*x.shape[:2], -1, self.dim)[:, :, : self.kv * self.group]
        return heads.reshape(*x.shape[:2], self.kv, self.group, self.dim).transpose(0, 2, 3, 1, 4)

    def keys_and_values(self, qkv: Array) -> tuple[Array, Array]:
        """Views as [batch, kv, seq, dim]."""
        heads = qkv.reshape(*qkv.shape[:2], -1, self.dim).transpose(0, 2, 1, 3)
        return heads[:, -2 * self.kv : -self.kv], heads[:, -self.kv :]


def _stacked(x: Array) -> Array:
    """[batch, kv, group, tile, n] as [batch, kv, group * tile, n]."""
    return x.reshape(*x.shape[:2], -1, x.shape[-1])


class AttentionOps(Primitives):
    query_tile = 64

    def rotate(self, qkv: Array, heads: Heads, cos: Array, sin: Array) -> None:
        """Turn queries and keys in place. cos and sin: [seq, dim/2]. Its backward is itself, with -sin."""
        half, turned = heads.dim // 2, heads.kv * (heads.group + 1)
        cos, sin = cos[:, None], sin[:, None]
        for part in self.chunks(len(qkv), qkv[0].size):
            pairs = qkv[part].reshape(-1, qkv.shape[1], turned + heads.kv, heads.dim)[:, :, :turned]
            first, second = self.wide(pairs[..., :half]), self.wide(pairs[..., half:])
            pairs[..., :half], pairs[..., half:] = first * cos - second * sin, second * cos + first * sin

    def attention(self, qkv: Array, heads: Heads, scale: float, noise: Noise | None) -> tuple[Array, Any]:
        """qkv: [batch, seq, fused heads] -> [batch, seq, query heads * dim]."""
        out = self.xp.empty((*qkv.shape[:2], heads.kv * heads.group * heads.dim), self.dtype)
        q, (k, v), result = heads.queries(qkv), heads.keys_and_values(qkv), heads.queries(out)
        softmaxes = []
        for batch, tile in self._tiles(q):
            queries, keys = (batch, ..., tile, slice(None)), (batch, slice(None), slice(tile.stop))
            scores = self.product(_stacked(q[queries]), k[keys].swapaxes(-1, -2))
            weights, total = self.causal_exp(scores, tile.stop - tile.start, scale)
            softmaxes.append((weights, total))
            if noise:
                weights = self.narrow(weights * self._mask(noise, queries, tile.stop))
            mixed = self.product(weights, v[keys])
            mixed /= total
            result[queries] = mixed.reshape(result[queries].shape)
        return out, (qkv, out, softmaxes)

    def attention_backward(self, saved: Any, dout: Array, heads: Heads, scale: float, noise: Noise | None) -> Array:
        qkv, out, softmaxes = saved
        dqkv = self.xp.empty(qkv.shape, self.dtype)
        q, (k, v) = heads.queries(qkv), heads.keys_and_values(qkv)
        dq, (dk, dv) = heads.queries(dqkv), heads.keys_and_values(dqkv)
        dout, out = heads.queries(dout), heads.queries(out)
        for batch, tile in reversed(list(self._tiles(q))):  # the last tile first: it meets every key
            queries, keys = (batch, ..., tile, slice(None)), (batch, slice(None), slice(tile.stop))
            weights, total = softmaxes.pop()
            # With `1 / total` folded in here, the scores' gradient is weights * (dweights - mean).
            dmixed = self.narrow(self.wide(_stacked(dout[queries])) * (1 / total))
            mean = self.dot(self.wide(dmixed), self.wide(_stacked(out[queries])))
            dweights, dropped = self.product(dmixed, v[keys].swapaxes(-1, -2)), weights
            if noise:
                mask = self._mask(noise, queries, tile.stop)
                dweights *= mask
                dropped = self.narrow(weights * mask)
            dscores = self.softmax_backward(weights, dweights, mean)
            dq[queries] = (self.product(dscores, k[keys]) * scale).reshape(dq[queries].shape)
            dk_tile = self.product(dscores.swapaxes(-1, -2), _stacked(q[queries]))
            dv_tile = self.product(dropped.swapaxes(-1, -2), dmixed)
            if tile.stop == qkv.shape[1]:
                dk_sum, dv_sum = dk_tile, dv_tile
            else:
                dk_sum[:, :, : tile.stop] += dk_tile
                dv_sum[:, :, : tile.stop] += dv_tile
            if tile.start == 0:
                dk[batch], dv[batch] = dk_sum * scale, dv_sum
        return dqkv

    def causal_exp(self, scores: Array, tile: int, scale: float) -> tuple[Array, Array]:
        """Softmax of scale * scores [..., group * tile, keys], as numerators and their wide sum.

        The tile's queries are the last `tile` positions of the keys. `scores` is overwritten.
        """
        xp = self.xp
        future = xp.arange(tile)[:, None] < xp.arange(tile)
        xp.copyto(scores.reshape(-1, tile, scores.shape[-1])[..., -tile:], -np.inf, where=future)
        scores -= scores.max(axis=-1, keepdims=True)
        scores *= scale
        weights = self.exp(scores)
        return self.narrow(weights), self.sum(weights)

    def softmax_backward(self, weights: Array, dweights: Array, mean: Array) -> Array:
        """weights * (dweights - mean). `dweights` is overwritten."""
        dweights -= mean
        dweights *= self.wide(weights)
        return self.narrow(dweights)

    def _tiles(self, q: Array) -> Iterator[tuple[slice, slice]]:
        batch, kv, group, length, _ = q.shape
        for sequences in self.chunks(batch, kv * group * min(length, self.query_tile) * length, nbytes=2**19):
            for start in range(0, length, self.query_tile):
                yield sequences, slice(start, min(start + self.query_tile, length))

    def _mask(self, noise: Noise, queries: tuple[Any, ...], keys: int) -> Array:
        return _stacked(Noise(noise.seeds[queries], noise.rate).mask(keys, self.wide_dtype))
