"""A pipeline's chunk of transformers' Llama. The weights keep their names."""

import torch


class Chunk(torch.nn.Module):
    """Chunk `index` of `count`. The first has the embedding, and the last has the head."""

    def __init__(self, llama: torch.nn.Module, index: int, count: int) -> None:
        super().__init__()
        self.is_first = index == 0
        self.is_last = index == count - 1
        layers = llama.model.layers
        numbers = range(len(layers) * index // count, len(layers) * (index + 1) // count)
        self.model = torch.nn.Module()
        self.model.rotary_emb = llama.model.rotary_emb
        self.model.layers = torch.nn.ModuleDict({str(number): layers[number] for number in numbers})
        if self.is_first:
            self.model.embed_tokens = llama.model.embed_tokens
        if self.is_last:
            self.model.norm = llama.model.norm
            self.lm_head = llama.lm_head

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.is_first:
            x = self.model.embed_tokens(x)  # [batch, seq, hidden]
        positions = torch.arange(x.shape[1])[None]
        angles = self.model.rotary_emb(x, positions)
        for layer in self.model.layers.values():
            x = layer(x, position_embeddings=angles)
        if self.is_last:
            x = self.lm_head(self.model.norm(x)).float()  # [batch, seq, vocab]
        return x
