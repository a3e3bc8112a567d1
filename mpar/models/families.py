"""The built-in families side by side, and a `Model` from a Hugging Face config."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from mpar import nn
from mpar.errors import UsageError, either, some
from mpar.layout.params import tensor_shapes
from mpar.models import gpt2, llama
from mpar.models.config import Fields, ModelConfig

# Constants that older files store beside the weights.
BUFFERS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")


class Family(NamedTuple):
    read_config: Callable[[Fields], ModelConfig]
    units: Callable[[ModelConfig, nn.Context], Sequence[nn.Layer]]
    architecture: str
    prefix: str  # of the tensors' names; files of the model without its head leave it out
    dropout_keys: tuple[str, ...]


FAMILIES = {
    "gpt2": Family(
        gpt2.read_config, gpt2.units, "GPT2LMHeadModel", "transformer.", ("attn_pdrop", "embd_pdrop", "resid_pdrop")
    ),
    "llama": Family(llama.read_config, llama.units, "LlamaForCausalLM", "model.", ("attention_dropout",)),
    "mixtral": Family(llama.read_config, llama.units, "MixtralForCausalLM", "model.", ("attention_dropout",)),
}


@dataclass(frozen=True, eq=False, kw_only=True)
class HuggingFaceModel(nn.Model):
    shape: ModelConfig
    unknown_keys: tuple[str, ...]  # of the config

    @property
    def family(self) -> Family:
        return FAMILIES[self.shape.family]

    def summary(self) -> str:
        experts = f", {self.shape.experts} experts" if self.shape.experts else ""
        return f"{self.shape.family}, {self.shape.layers} layers, hidden {self.shape.hidden}{experts}"

    def notices(self) -> list[str]:
        if not self.unknown_keys:
            return []
        keys = some(self.unknown_keys, 9)
        return [f"these keys of the model's config are not {self.shape.family}'s and have no effect: {keys}"]

    def changes_since(self, config: Mapping[str, Any]) -> list[str]:
        if config.get("model_type") not in FAMILIES:
            return ["model_type"]
        old, new = asdict(model_from_config(config, "the earlier config").shape), asdict(self.shape)
        return [f"{key} {old[key]} -> {new[key]}" for key in new if old[key] != new[key]]

    def weight_named(self, key: str) -> str | None:
        if key.endswith(BUFFERS) or (self.shape.tied and key == "lm_head.weight"):
            return None
        return key if key in self._names else self.family.prefix + key

    @cached_property
    def _names(self) -> set[str]:
        return set(tensor_shapes(self.specs))

    def exported_config(self, dtype: str, dropout: float | None) -> dict[str, Any]:
        config = {**self.config, "architectures": [self.family.architecture], "dtype": dtype, "torch_dtype": dtype}
        if dropout is not None:
            config |= dict.fromkeys(self.family.dropout_keys, dropout)
        return config


def model_from_config(config: Mapping[str, Any], where: str) -> HuggingFaceModel:
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise UsageError(f"{where}: model_type = {kind}: mpar implements only {either(FAMILIES)}")
    fields = Fields(config, where)
    shape = FAMILIES[kind].read_config(fields)
    shape.check_limits(where)
    return HuggingFaceModel(
        units=partial(FAMILIES[kind].units, shape),
        vocab=shape.vocab,
        positions=shape.positions,
        tp_divides={"attention heads": shape.heads},
        kv_heads=shape.kv_heads,
        config=config,
        shape=shape,
        unknown_keys=fields.unknown(),
    )
