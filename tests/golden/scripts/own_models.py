"""A GPT with its own names and no biases, which gpt.json describes, and a model that mpar lacks."""

import torch
from torch import nn
from torch.nn import functional

VOCAB, WIDTH, HEADS, SEQ = 96, 32, 4, 16


class Block(nn.Module):
    def __init__(self, fault, dropout):
        super().__init__()
        self.fault, self.dropout = fault, dropout
        # They are declared in another order than they are used in.
        self.shrink = nn.Linear(4 * WIDTH, WIDTH, bias=False)
        self.grow = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.mix = nn.Linear(WIDTH, WIDTH, bias=False)
        self.three = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.second = nn.LayerNorm(WIDTH, bias=False)
        self.first = nn.LayerNorm(WIDTH, bias=False)

    def forward(self, x):
        q, k, v = (each.unflatten(-1, (HEADS, -1)).transpose(1, 2) for each in self.three(self.first(x)).chunk(3, -1))
        seen = functional.scaled_dot_product_attention(q, k, v, is_causal=self.fault != "sees_ahead")
        x = x + self.mix(seen.transpose(1, 2).flatten(2))
        return x + functional.dropout(self.shrink(functional.gelu(self.grow(self.second(x)))), self.dropout)


class GPT(nn.Module):
    def __init__(self, fault="", dropout=0.0):
        super().__init__()
        self.fault = fault
        self.words, self.places = nn.Embedding(VOCAB, WIDTH), nn.Embedding(SEQ, WIDTH)
        self.stack = nn.ModuleList([Block(fault, dropout) for _ in range(2)])
        self.last = nn.LayerNorm(WIDTH, bias=False)
        for weight in self.parameters():
            nn.init.normal_(weight, mean=float(weight.ndim == 1), std=0.15)

    def forward(self, tokens):
        x = self.words(tokens) + self.places(torch.arange(tokens.shape[1]))
        for block in self.stack:
            x = block(x)
        table = self.words.weight
        return self.last(x) @ (table.detach() if self.fault == "tied_gradient" else table).T


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.out = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)
        self.stack = nn.ModuleList([nn.GRU(WIDTH, WIDTH, batch_first=True)])

    def forward(self, tokens):
        return self.out(self.stack[0](self.words(tokens))[0])
