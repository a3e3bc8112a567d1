"""GPT-2: learned positions, LayerNorm, GELU, and weights stored as [in, out]."""

import math

from mpar import nn
from mpar.models.config import Fields, ModelConfig
from mpar.models.parts import head, transformer_block


def read_config(fields: Fields) -> ModelConfig:
    hidden, heads = (fields.count(768, "hidden_size", "n_embd"), fields.count(12, "num_attention_heads", "n_head"))
    if hidden % heads:
        fields.refuse("n_head", f"{heads} heads do not divide the hidden size, {hidden}")
    return ModelConfig(
        family="gpt2",
        layers=fields.count(12, "num_hidden_layers", "n_layer"),
        hidden=hidden,
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        ffn=fields.count(4 * hidden, "n_inner"),
        vocab=fields.count(50257, "vocab_size"),
        positions=fields.count(1024, "max_position_embeddings", "n_positions"),
        eps=fields.number(1e-5, "layer_norm_epsilon"),
        std=fields.number(0.02, "initializer_range"),
        tied=fields.flag(True, "tie_word_embeddings"),
        erf_gelu=fields.erf_gelu("gelu_new", "activation_function"),
        scale_by_head_dim=fields.flag(True, "scale_attn_weights"),
        scale_by_layer=fields.flag(False, "scale_attn_by_inverse_layer_idx"),
    )


def units(c: ModelConfig, ctx: nn.Context) -> list[nn.Layer]:
    first = embedding(c, ctx)
    blocks = [block(c, ctx, index) for index in range(c.layers)]
    return [first, *blocks, head(c, ctx, nn.LayerNorm, "transformer.ln_f", "transformer.wte")]


def embedding(c: ModelConfig, ctx: nn.Context) -> nn.Layer:
    """Names are those of transformers' modules. They label weights and observed outputs, and seed dropout's masks."""
    tokens = nn.VocabParallelEmbedding(ctx, "transformer.wte", c.vocab, c.hidden, std=c.std)
    return nn.Sequential(
        nn.Sequential(tokens, name="transformer.wte"),
        nn.PositionEmbedding(ctx, "transformer.wpe", c.positions, c.hidden, std=c.std),
        nn.Dropout(ctx, "transformer.drop"),
        name="transformer.drop",
    )


def block(c: ModelConfig, ctx: nn.Context, index: int) -> nn.Layer:
    at = f"transformer.h.{index}"
    out_std = c.std / math.sqrt(2 * c.layers)  # so that the residual stream does not grow with depth
    scale = 1 / math.sqrt(c.head_dim) if c.scale_by_head_dim else 1.0
    if c.scale_by_layer:
        scale /= index + 1

    def projection(name: str, width: int) -> nn.RowParallelLinear:
        return nn.RowParallelLinear(ctx, name, width, c.hidden, in_out=True, std=out_std)

    thirds = [(f"{at}.attn.c_attn", c.hidden)] * 3  # of one tensor
    qkv = nn.ColumnParallelLinear(ctx, c.hidden, thirds, in_out=True, std=c.std)
    out = projection(f"{at}.attn.c_proj", c.hidden)
    attention = nn.Attention(ctx, f"{at}.attn.attn_dropout", qkv, out, heads=c.heads, scale=scale)

    up = nn.ColumnParallelLinear(ctx, c.hidden, [(f"{at}.mlp.c_fc", c.ffn)], in_out=True, std=c.std)
    down = projection(f"{at}.mlp.c_proj", c.ffn)
    mlp = nn.MLP(ctx, up, down, erf=c.erf_gelu)
    return transformer_block(
        ctx,
        at,
        nn.LayerNorm(ctx, f"{at}.ln_1", c.hidden, c.eps),
        nn.Sequential(attention, nn.Dropout(ctx, f"{at}.attn.resid_dropout"), name=f"{at}.attn"),
        nn.LayerNorm(ctx, f"{at}.ln_2", c.hidden, c.eps),
        nn.Sequential(mlp, nn.Dropout(ctx, f"{at}.mlp.dropout"), name=f"{at}.mlp"),
    )
