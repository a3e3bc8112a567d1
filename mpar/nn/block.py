"""The transformer block, with its norms before its two branches:

    x = x + attention(norm(x))
    x = x + mlp(norm(x))

The collectives are in the branches' linear layers. On a GPU, nn/fused_block.py computes the same in fewer passes.
"""

from typing import Any

from mpar.arrays import Array
from mpar.nn.batch import MicroBatch
from mpar.nn.containers import Sequential
from mpar.nn.layer import Layer


class Block(Sequential):
    """[batch, seq/sp, hidden] -> the same. With a `name`, observers see the output and its gradient."""

    def __init__(
        self, attention_norm: Layer, attention: Layer, mlp_norm: Layer, mlp: Layer, *, name: str | None = None
    ) -> None:
        super().__init__(attention_norm, attention, mlp_norm, mlp, name=name)

    def forward(self, x: Array, batch: MicroBatch) -> tuple[Array, list[Any]]:
        attention_norm, attention, mlp_norm, mlp = self.layers

        y, for_attention_norm = attention_norm.forward(x, batch)
        y, for_attention = attention.forward(y, batch)
        x = x + y

        y, for_mlp_norm = mlp_norm.forward(x, batch)
        y, for_mlp = mlp.forward(y, batch)
        x = x + y

        if self.name:
            batch.observe(f"act/{self.name}", x)
        return x, [for_attention_norm, for_attention, for_mlp_norm, for_mlp]

    def backward(self, saved: list[Any], dy: Array, batch: MicroBatch) -> Array:
        """x went both through a branch and past it, so its gradient has a term from each way."""
        attention_norm, attention, mlp_norm, mlp = self.layers
        if self.name:
            batch.observe(f"dact/{self.name}", dy)

        dnormed = mlp.backward(saved.pop(), dy, batch)
        dx = dy + mlp_norm.backward(saved.pop(), dnormed, batch)

        dnormed = attention.backward(saved.pop(), dx, batch)
        return dx + attention_norm.backward(saved.pop(), dnormed, batch)
