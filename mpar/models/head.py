"""How every family ends: a norm, the logits and the loss."""

from mpar import nn
from mpar.models.config import ModelConfig


def head(c: ModelConfig, ctx: nn.Context, norm: type[nn.RMSNorm], norm_name: str, embedding: str) -> nn.Layer:
    """A tied model's logits come from the `embedding` table."""
    logits = nn.ColumnParallelLinear(
        ctx, c.hidden, [(embedding if c.tied else "lm_head", c.vocab)], bias=False, std=c.std
    )
    return nn.Sequential(
        nn.Sequential(norm(ctx, norm_name, c.hidden, c.eps), name=norm_name),
        nn.Sequential(logits, name="lm_head", columns=c.vocab),
        nn.VocabParallelCrossEntropy(ctx, c.vocab, in_place=True),
    )
