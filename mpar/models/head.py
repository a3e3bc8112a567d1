"""How every family ends: a norm, the logits and the loss."""

from mpar import nn
from mpar.models.config import ModelConfig


def head(
    c: ModelConfig, ctx: nn.Context, norm: type[nn.RMSNorm], norm_name: str, embedding: str, name: str = "lm_head"
) -> nn.Layer:
    """A tied model's logits come from the `embedding` table, and another's from a weight of that `name`."""
    table = embedding if c.tied else name
    logits = nn.ColumnParallelLinear(ctx, c.hidden, [(table, c.vocab)], bias=False, std=c.std, pad_rows=True)
    return nn.Sequential(
        nn.Sequential(norm(ctx, norm_name, c.hidden, c.eps), name=norm_name),
        nn.Sequential(logits, name="lm_head", columns=c.vocab),
        nn.VocabParallelCrossEntropy(ctx, c.vocab, in_place=True),
    )
