"""Llama: rotary positions, grouped KV heads, RMSNorm and SwiGLU. Mixtral is Llama with experts for its MLP."""

from typing import Any

from mpar import nn
from mpar.models.config import Fields, ModelConfig
from mpar.models.head import head

ROPE_NUMBERS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


def read_config(fields: Fields) -> ModelConfig:
    moe = fields.raw["model_type"] == "mixtral"
    hidden, heads = fields.count(4096, "hidden_size"), fields.count(32, "num_attention_heads")
    kv_heads = fields.count(8 if moe and "num_key_value_heads" not in fields.raw else heads, "num_key_value_heads")
    head_dim, vocab = fields.count(hidden // heads, "head_dim"), fields.count(32000, "vocab_size")
    positions = fields.count(131072 if moe else 2048, "max_position_embeddings")
    experts = fields.count(8, "num_experts", "num_local_experts") if moe else 0
    top_k = fields.count(2, "num_experts_per_tok") if moe else 0
    padding_id = fields.get("pad_token_id")[1]
    if heads % kv_heads:
        fields.refuse("num_key_value_heads", f"it must divide the {heads} attention heads")
    if head_dim % 2 or not head_dim:
        fields.refuse("head_dim", f"rotary positions need an even head size, not {head_dim}")
    if top_k > experts:
        fields.refuse("num_experts_per_tok", f"there are only {experts} experts")
    if padding_id is not None and (type(padding_id) is not int or not -vocab <= padding_id < vocab):
        fields.refuse("pad_token_id", f"it is outside the vocabulary of {vocab}")
    if fields.count(positions, "sliding_window") < positions:
        fields.refuse("sliding_window", "mpar does not implement it")
    fields.one_of(("silu", "swish"), "hidden_act")
    return ModelConfig(
        family="mixtral" if moe else "llama",
        layers=fields.count(32, "num_hidden_layers"),
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        ffn=fields.count(14336 if moe else 11008, "intermediate_size"),
        vocab=vocab,
        positions=positions,
        eps=fields.number(1e-5 if moe else 1e-6, "rms_norm_eps"),
        std=fields.number(0.02, "initializer_range"),
        tied=fields.flag(False, "tie_word_embeddings"),
        attention_bias=not moe and fields.flag(False, "attention_bias"),
        mlp_bias=not moe and fields.flag(False, "mlp_bias"),
        rope=_read_rope(fields, fields.number(1e6 if moe else 1e4, "rope_theta")),
        padding_id=None if padding_id is None else padding_id % vocab,
        experts=experts,
        top_k=top_k,
    )


def _read_rope(fields: Fields, theta: float) -> dict[str, Any]:
    """transformers 4 has `rope_theta` and `rope_scaling`; 5 has them together in `rope_parameters`."""
    key, raw = fields.get("rope_scaling", "rope_parameters")
    if not isinstance(raw or {}, dict):
        fields.refuse(key, "expected an object")
    inner = Fields(raw or {}, f"{fields.where}: {key}")
    kind = inner.one_of(tuple(ROPE_NUMBERS), "rope_type", "type")
    rope = {name: inner.number(None, name) for name in ROPE_NUMBERS[kind]}
    rope["rope_theta"] = inner.number(theta, "rope_theta")
    for unknown in inner.unknown():
        inner.refuse(unknown, f"mpar does not implement it for rope_type {kind}")
    return {"rope_type": kind, **rope}


def units(c: ModelConfig, ctx: nn.Context) -> list[nn.Layer]:
    name = "model.embed_tokens"
    tokens = nn.VocabParallelEmbedding(ctx, name, c.vocab, c.hidden, std=c.std, padding_id=c.padding_id)
    rotary = nn.Rotary(ctx.ops, c.head_dim, c.rope["rope_theta"], c.rope)
    blocks = [block(c, ctx, f"model.layers.{index}", rotary) for index in range(c.layers)]
    return [nn.Sequential(tokens, name=name), *blocks, head(c, ctx, nn.RMSNorm, "model.norm", name)]


def block(c: ModelConfig, ctx: nn.Context, at: str, rotary: nn.Rotary) -> nn.Layer:
    return nn.Sequential(
        nn.Residual(
            nn.RMSNorm(ctx, f"{at}.input_layernorm", c.hidden, c.eps),
            attention(c, ctx, f"{at}.self_attn", rotary),
        ),
        nn.Residual(
            nn.RMSNorm(ctx, f"{at}.post_attention_layernorm", c.hidden, c.eps),
            experts(c, ctx, f"{at}.block_sparse_moe") if c.experts else mlp(c, ctx, f"{at}.mlp"),
        ),
        name=at,
    )


def attention(c: ModelConfig, ctx: nn.Context, at: str, rotary: nn.Rotary) -> nn.Layer:
    q, kv = c.heads * c.head_dim, c.kv_heads * c.head_dim
    fused = [(f"{at}.q_proj", q), (f"{at}.k_proj", kv), (f"{at}.v_proj", kv)]
    qkv = nn.ColumnParallelLinear(ctx, c.hidden, fused, bias=c.attention_bias, std=c.std)
    out = nn.RowParallelLinear(ctx, f"{at}.o_proj", q, c.hidden, bias=c.attention_bias, std=c.std)
    return nn.Sequential(nn.Attention(ctx, at, qkv, out, heads=c.heads, kv_heads=c.kv_heads, rotary=rotary), name=at)


def mlp(c: ModelConfig, ctx: nn.Context, at: str) -> nn.Layer:
    fused = [(f"{at}.gate_proj", c.ffn), (f"{at}.up_proj", c.ffn)]
    up = nn.ColumnParallelLinear(ctx, c.hidden, fused, bias=c.mlp_bias, std=c.std)
    down = nn.RowParallelLinear(ctx, f"{at}.down_proj", c.ffn, c.hidden, bias=c.mlp_bias, std=c.std)
    return nn.Sequential(nn.MLP(ctx, up, down, gated=True), name=at)


def experts(c: ModelConfig, ctx: nn.Context, at: str) -> nn.Layer:
    names = nn.ExpertNames(router="gate", gate="experts.{}.w1", up="experts.{}.w3", down="experts.{}.w2")
    balance = ctx.balance / c.layers  # the mean over layers
    moe = nn.MixtureOfExperts(ctx, at, c.hidden, c.ffn, c.experts, c.top_k, std=c.std, balance=balance, names=names)
    return nn.Sequential(moe, name=at)
