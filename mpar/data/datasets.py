"""A data set is a numbered list of samples. A sample is its inputs and the token that follows each."""

import bisect
from collections.abc import Sequence
from itertools import accumulate
from typing import Protocol

import numpy as np

from mpar.arrays import Array
from mpar.nn import IGNORE
from mpar.ops import random


class Dataset(Protocol):
    fingerprint: str  # of the contents, so that it survives a move or another encoding

    def __len__(self) -> int: ...

    def sample(self, index: int) -> tuple[Array, Array]:
        """Inputs and targets, of one length."""

    def sizes(self, indices: Array) -> Array:
        """[samples, 2]: each one's length and count of targets, without reading it."""


class Windows:
    """Token streams cut into windows of `seq_len` targets. Neighbours share one token."""

    def __init__(self, streams: Sequence[Array], seq_len: int, fingerprint: str) -> None:
        self.streams, self.seq_len, self.fingerprint = streams, seq_len, fingerprint
        self.firsts = list(accumulate((max(len(stream) - 1, 0) // seq_len for stream in streams), initial=0))

    def __len__(self) -> int:
        return self.firsts[-1]

    def sample(self, index: int) -> tuple[Array, Array]:
        stream = bisect.bisect_right(self.firsts, index) - 1
        start = (index - self.firsts[stream]) * self.seq_len
        tokens = self.streams[stream][start : start + self.seq_len + 1]
        return tokens[:-1], tokens[1:]

    def sizes(self, indices: Array) -> Array:
        return np.full((len(indices), 2), self.seq_len)


class Synthetic:
    """A walk that takes one or two steps at a time round a ring of tokens. The best possible loss is ln 2."""

    def __init__(self, vocab: int, seq_len: int, samples: int, use: str) -> None:
        self.seq_len, self.samples, self.key = seq_len, samples, random.key("synthetic", use)
        self.ring = min(vocab, 256)
        self.stride = vocab // self.ring  # spread over the vocabulary, so that every tp rank is used
        self.fingerprint = f"synthetic-{use}"

    def __len__(self) -> int:
        return self.samples

    def sample(self, index: int) -> tuple[Array, Array]:
        draws = (random.bits(random.bits(self.key, np.array([index])), np.arange(self.seq_len + 1)) >> 1).astype(int)
        tokens = (draws[0] % self.ring + np.cumsum(1 + (draws >> 32) % 2)) % self.ring * self.stride
        return tokens[:-1], tokens[1:]

    def sizes(self, indices: Array) -> Array:
        return np.full((len(indices), 2), self.seq_len)


class Samples:
    """Samples of any length, end to end. `index` has a row for each: its start, length and count of targets."""

    def __init__(self, inputs: Array, targets: Array, index: Array, fingerprint: str) -> None:
        self.inputs, self.targets, self.index, self.fingerprint = (inputs, targets, index.reshape(-1, 3), fingerprint)

    @staticmethod
    def from_rows(inputs: Array, targets: Array, lengths: Array, fingerprint: str) -> "Samples":
        """From padded [samples, seq] arrays."""
        starts = np.arange(len(inputs)) * inputs.shape[1]
        index = np.stack([starts, lengths, (targets != IGNORE).sum(axis=1)], axis=1)
        return Samples(inputs.ravel(), targets.ravel(), index, fingerprint)

    def __len__(self) -> int:
        return len(self.index)

    def sample(self, index: int) -> tuple[Array, Array]:
        start, length, _ = self.index[index]
        return self.inputs[start : start + length], self.targets[start : start + length]

    def sizes(self, indices: Array) -> Array:
        return self.index[indices, 1:]
