"""Mistral is Llama with a sliding window. Mixtral is Mistral with experts for its MLP."""

from dataclasses import replace

from mpar import nn
from mpar.models import llama
from mpar.models.config import Fields, ModelConfig

MISTRAL = llama.Defaults(kv_heads=8, ffn=14336, positions=131072)
MIXTRAL = MISTRAL._replace(eps=1e-5, theta=1e6)


def read_mistral(fields: Fields) -> ModelConfig:
    shape = replace(llama.read_shape(fields, MISTRAL), window=fields.count_or_none(4096, "sliding_window"))
    shape.check_limits(fields.where)
    alike = ["sliding_attention" if shape.window else "full_attention"] * shape.layers
    if fields.get("layer_types")[1] not in (None, alike):
        fields.refuse("layer_types", "that makes it a Ministral; mpar gives all of a Mistral's layers one window")
    return shape


def read_mixtral(fields: Fields) -> ModelConfig:
    shape = replace(llama.read_shape(fields, MIXTRAL), window=fields.count_or_none(None, "sliding_window"))
    return llama.with_experts(shape, fields, fields.count(8, "num_experts", "num_local_experts"), top_k=2)


def mixtral_units(c: ModelConfig, ctx: nn.Context) -> list[nn.Layer]:
    turns = llama.rotary(c, ctx)
    names = nn.ExpertNames(router="gate", gate="experts.{}.w1", up="experts.{}.w3", down="experts.{}.w2")

    def experts(block: str, index: int) -> nn.Sequential:
        at, balance = f"{block}.block_sparse_moe", ctx.balance / c.layers  # the mean over layers
        moe = nn.MixtureOfExperts(ctx, at, c.hidden, c.ffn, c.experts, c.top_k, std=c.std, balance=balance, names=names)
        return nn.Sequential(moe, name=at)

    return llama.decoder(c, ctx, lambda at, _: llama.attention(c, ctx, at, turns, c.window), experts)
