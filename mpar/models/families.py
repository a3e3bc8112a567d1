"""The model families side by side: reading a config, building layers, and writing a config back."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from mpar import nn
from mpar.errors import UsageError, either
from mpar.layout.params import ParamSpec
from mpar.models import gpt2, llama
from mpar.models.config import Fields, ModelConfig


class Family(NamedTuple):
    read_config: Callable[[Fields], ModelConfig]
    architecture: str
    prefix: str  # of the tensors' names; files of the model without its head leave it out
    dropout_keys: tuple[str, ...]


FAMILIES = {
    "gpt2": Family(gpt2.read_config, "GPT2LMHeadModel", "transformer.", ("attn_pdrop", "embd_pdrop", "resid_pdrop")),
    "llama": Family(llama.read_config, "LlamaForCausalLM", "model.", ("attention_dropout",)),
    "mixtral": Family(llama.read_config, "MixtralForCausalLM", "model.", ("attention_dropout",)),
}


def read_config(raw: Mapping[str, Any], where: str) -> ModelConfig:
    kind = raw.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise UsageError(f"{where}: model_type = {kind}: mpar implements only {either(FAMILIES)}")
    fields = Fields(raw, where)
    config = FAMILIES[kind].read_config(fields)
    config.check_limits(where)
    return replace(config, raw=raw, unknown=fields.unknown())


def build_layers(
    config: ModelConfig, ctx: nn.Context, blocks: range, *, recompute: bool = False, balance: float = 0.0
) -> list[nn.Layer]:
    """These blocks, with the embedding if they begin the model and the head if they end it."""
    model = gpt2.GPT2(config, ctx) if config.family == "gpt2" else llama.Llama(config, ctx, balance)
    layers = [model.embedding()] if blocks.start == 0 else []
    layers += [nn.Recomputed(model.block(index)) if recompute else model.block(index) for index in blocks]
    return [*layers, model.head()] if blocks.stop == config.layers else layers


@lru_cache(maxsize=1024)
def declarations(
    config: ModelConfig, blocks: range | None = None, sequence_parallel: bool = False
) -> tuple[ParamSpec, ...]:
    """The parameters of some blocks (default: the whole model), with every expert. Nothing is allocated."""
    ctx = nn.Context(sequence_parallel=sequence_parallel)
    layers = build_layers(config, ctx, range(config.layers) if blocks is None else blocks)
    return tuple(parameter.spec for parameter in nn.Sequential(*layers).parameters())
