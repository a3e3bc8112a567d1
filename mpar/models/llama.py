"""Llama: rotary positions, grouped KV heads, RMSNorm and SwiGLU. The families that descend from it use these parts."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from mpar import nn
from mpar.models.config import Fields, ModelConfig
from mpar.models.parts import head, transformer_block
from mpar.models.rope import longest_sequence, read_rope

Part = Callable[[str, int], nn.Sequential]  # from a block's name and number


class Defaults(NamedTuple):
    """What transformers takes for a key that a family's config leaves out."""

    layers: int = 32
    hidden: int = 4096
    heads: int = 32
    kv_heads: int | None = None  # as many as the heads
    head_dim: int | None = None  # hidden / heads
    ffn: int = 11008
    vocab: int = 32000
    positions: int = 2048
    eps: float = 1e-6
    theta: float = 1e4


def read_shape(fields: Fields, defaults: Defaults) -> ModelConfig:
    """What all these families have, without biases."""
    hidden, heads = fields.count(defaults.hidden, "hidden_size"), fields.count(defaults.heads, "num_attention_heads")
    kv_heads = fields.count_or_none(defaults.kv_heads, "num_key_value_heads") or heads
    head_dim = fields.count(defaults.head_dim or hidden // heads, "head_dim")
    vocab = fields.count(defaults.vocab, "vocab_size")
    positions = fields.count(defaults.positions, "max_position_embeddings")
    rope = read_rope(fields, fields.number(defaults.theta, "rope_theta"), positions)
    padding_id = fields.get("pad_token_id")[1]
    if heads % kv_heads:
        fields.refuse("num_key_value_heads", f"it must divide the {heads} attention heads")
    if head_dim % 2 or not head_dim:
        fields.refuse("head_dim", f"rotary positions need an even head size, not {head_dim}")
    if padding_id is not None and (type(padding_id) is not int or not -vocab <= padding_id < vocab):
        fields.refuse("pad_token_id", f"it is outside the vocabulary of {vocab}")
    fields.one_of(("silu", "swish"), "hidden_act")
    return ModelConfig(
        family=fields.raw["model_type"],
        layers=fields.count(defaults.layers, "num_hidden_layers"),
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        ffn=fields.count(defaults.ffn, "intermediate_size"),
        vocab=vocab,
        positions=longest_sequence(rope, positions),
        eps=fields.number(defaults.eps, "rms_norm_eps"),
        std=fields.number(0.02, "initializer_range"),
        tied=fields.flag(False, "tie_word_embeddings"),
        attention_bias=False,
        mlp_bias=False,
        rope=rope,
        padding_id=None if padding_id is None else padding_id % vocab,
    )


def with_experts(shape: ModelConfig, fields: Fields, experts: int, top_k: int) -> ModelConfig:
    top_k = fields.count(top_k, "num_experts_per_tok")
    if top_k > experts:
        fields.refuse("num_experts_per_tok", f"there are only {experts} experts")
    return replace(shape, experts=experts, top_k=top_k)


def read_config(fields: Fields) -> ModelConfig:
    shape = read_shape(fields, Defaults())
    if fields.count(shape.positions, "sliding_window") < shape.positions:
        fields.refuse("sliding_window", "transformers gives a Llama no window; for one, set model_type to mistral")
    return replace(shape, attention_bias=fields.flag(False, "attention_bias"), mlp_bias=fields.flag(False, "mlp_bias"))


def units(c: ModelConfig, ctx: nn.Context) -> list[nn.Layer]:
    turns = rotary(c, ctx)
    return decoder(c, ctx, lambda at, _: attention(c, ctx, at, turns, c.window), lambda at, _: mlp(c, ctx, at))


def decoder(c: ModelConfig, ctx: nn.Context, attention_of: Part, mlp_of: Part) -> list[nn.Layer]:
    def block(at: str, index: int) -> nn.Layer:
        return transformer_block(
            ctx,
            at,
            nn.RMSNorm(ctx, f"{at}.input_layernorm", c.hidden, c.eps),
            attention_of(at, index),
            nn.RMSNorm(ctx, f"{at}.post_attention_layernorm", c.hidden, c.eps),
            mlp_of(at, index),
        )

    name = "model.embed_tokens"
    tokens = nn.VocabParallelEmbedding(ctx, name, c.vocab, c.hidden, std=c.std, padding_id=c.padding_id)
    blocks = [block(f"model.layers.{index}", index) for index in range(c.layers)]
    return [nn.Sequential(tokens, name=name), *blocks, head(c, ctx, nn.RMSNorm, "model.norm", name)]


def rotary(c: ModelConfig, ctx: nn.Context) -> nn.Rotary:
    return nn.Rotary(ctx.ops, c.head_dim, c.rope["rope_theta"], c.rope)


def attention(
    c: ModelConfig,
    ctx: nn.Context,
    block: str,
    turns: nn.Rotary,
    window: int | None,
    *,
    qkv_bias: bool = False,
    norms: nn.HeadNorms | None = None,
) -> nn.Sequential:
    at, q, kv = f"{block}.self_attn", c.heads * c.head_dim, c.kv_heads * c.head_dim
    fused = [(f"{at}.q_proj", q), (f"{at}.k_proj", kv), (f"{at}.v_proj", kv)]
    qkv = nn.ColumnParallelLinear(ctx, c.hidden, fused, bias=c.attention_bias or qkv_bias, std=c.std)
    out = nn.RowParallelLinear(ctx, f"{at}.o_proj", q, c.hidden, bias=c.attention_bias, std=c.std)
    layer = nn.Attention(
        ctx, at, qkv, out, heads=c.heads, kv_heads=c.kv_heads, rotary=turns, window=window, norms=norms
    )
    return nn.Sequential(layer, name=at)


def mlp(c: ModelConfig, ctx: nn.Context, block: str) -> nn.Sequential:
    return nn.Sequential(swiglu(c, ctx, f"{block}.mlp", c.ffn), name=f"{block}.mlp")


def swiglu(c: ModelConfig, ctx: nn.Context, at: str, ffn: int) -> nn.Layer:
    fused = [(f"{at}.gate_proj", ffn), (f"{at}.up_proj", ffn)]
    up = nn.ColumnParallelLinear(ctx, c.hidden, fused, bias=c.mlp_bias, std=c.std)
    down = nn.RowParallelLinear(ctx, f"{at}.down_proj", ffn, c.hidden, bias=c.mlp_bias, std=c.std)
    return nn.MLP(ctx, up, down, gated=True)
