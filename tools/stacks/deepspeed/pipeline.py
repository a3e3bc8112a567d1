"""A transformers Llama as the list of layers that DeepSpeed's pipelines take. The weights stay the Llama's own."""

from collections.abc import Callable

import torch
from deepspeed.pipe import PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.dualpipev import DualPipeVModule
from torch import Tensor, nn


class Block(nn.Module):
    """A decoder layer that makes its own rotary angles, so that only the hidden states pass between stages."""

    def __init__(self, layer: nn.Module, rotary: nn.Module) -> None:
        super().__init__()
        self.layer = layer
        self.rotary = rotary

    def forward(self, hidden: Tensor) -> Tensor:  # [batch, seq, hidden]
        positions = torch.arange(hidden.shape[1]).unsqueeze(0)  # [1, seq]
        return self.layer(hidden, position_embeddings=self.rotary(hidden, positions))


class Table(nn.Module):
    """A tied embedding. DeepSpeed builds a tied layer itself, from its class, on each stage that uses it."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight  # [vocab, hidden]

    def forward(self, input_ids: Tensor) -> Tensor:
        return nn.functional.embedding(input_ids, self.weight)  # [batch, seq, hidden]

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden @ self.weight.T  # [batch, seq, vocab]


def as_pipeline(llama: nn.Module, ranks: int, dualpipe: bool, loss: Callable[..., Tensor]) -> PipelineModule:
    body = llama.model
    if llama.config.tie_word_embeddings:
        first = TiedLayerSpec("table", Table, body.embed_tokens.weight)
        last = TiedLayerSpec("table", Table, body.embed_tokens.weight, forward_fn=Table.logits)
    else:
        first = body.embed_tokens
        last = llama.lm_head
    blocks = [Block(layer, body.rotary_emb) for layer in body.layers]
    module = DualPipeVModule if dualpipe else PipelineModule
    return module([first, *blocks, body.norm, last], num_stages=ranks, loss_fn=loss, partition_method="uniform")
