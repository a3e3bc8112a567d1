"""What the families have in common: the block, and the head that ends in the loss."""

from mpar import nn
from mpar.models.config import ModelConfig
from mpar.nn.fused_block import as_branch


def transformer_block(
    ctx: nn.Context,
    name: str,
    attention_norm: nn.RMSNorm,
    attention: nn.Sequential,
    mlp_norm: nn.RMSNorm,
    mlp: nn.Sequential,
) -> nn.Layer:
    """This is the one place that chooses between the plain block and the fused one."""
    if not (ctx.ops.fuses_blocks and ctx.may_fuse):
        return nn.Block(attention_norm, attention, mlp_norm, mlp, name=name)
    return nn.TransformerBlock(attention_norm, as_branch(ctx, attention), mlp_norm, as_branch(ctx, mlp), name=name)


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
