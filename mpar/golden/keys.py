"""Which of a candidate's tensors stands for which of the pack's keys, and which of them may have been meant to."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mpar.arrays import Array
from mpar.errors import UsageError
from mpar.files.tensors import Tensors
from mpar.layout.blocks import Shape, TensorInfo
from mpar.models.names import checkpoint_tensors

# What DDP, torch.compile, FSDP, activation checkpointing, Lightning and Paddle put into the names of what they wrap.
WRAPPERS = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module", "_layers")
# A state dict lists a tied head beside the embedding that it is.
TIED_HEAD = "lm_head.weight"
EMBEDDINGS = ("transformer.wte.weight", "model.embed_tokens.weight", "gpt_neox.embed_in.weight")


class Source(NamedTuple):
    """One of the candidate's tensors, or some rows of one expert in a stack."""

    key: str
    shape: Shape
    place: tuple[int, slice] | None = None


def kind_of(key: str) -> str:
    """`grad` for `grad/<name>`. A key such as `loss` is a kind by itself."""
    return key.partition("/")[0]


class Candidate:
    """A file's tensors under the pack's keys, which `pack` lists in order with their shapes."""

    def __init__(self, file: Tensors, pack: Mapping[str, Shape]) -> None:
        self.file, self.pack = file, pack
        self.sources: dict[str, Source] = {}
        self.unknown: list[str] = []
        self._latest: tuple[str, Array] = ("", None)  # a stack serves many keys in a row
        for key, info in file.tensors.items():
            found = self._meanings(key, info)
            if not found:
                self.unknown.append(key)
            for meaning, source in found.items():
                self._add(meaning, source)
        self.keys = [key for key in pack if key in self.sources]
        self.absent = [key for key in pack if key not in self.sources]

    def _meanings(self, key: str, info: TensorInfo) -> dict[str, Source]:
        for meaning in (key, unwrapped(key)):  # such as `module.loss`
            if meaning in self.pack:
                return {meaning: Source(key, info.shape)}
        kind, _, name = _with_kind(key).partition("/")
        found = {}
        for meaning, place in checkpoint_tensors(f"{kind}/{unwrapped(name)}", info.shape, self.pack).items():
            rows = slice(place.first_row, place.first_row + place.shape[0]) if place.shape else slice(None)
            found[meaning] = Source(key, place.shape, None if place.expert is None else (place.expert, rows))
        return found

    def _add(self, meaning: str, source: Source) -> None:
        other = self.sources.setdefault(meaning, source)
        if other is source:
            return
        if _precedence(source.key) == _precedence(other.key):
            raise UsageError(f"{self.file.path} has both {other.key} and {source.key}; which of them is {meaning}?")
        self.sources[meaning] = max(other, source, key=lambda each: _precedence(each.key))

    def read(self, key: str) -> Array:
        source = self.sources[key]
        if not source.place:
            return self.file.read(source.key)
        if self._latest[0] != source.key:
            self._latest = (source.key, self.file.read(source.key))
        return self._latest[1][source.place]

    def strays(self) -> list[str]:
        """The unknown keys that may well be absent ones under another name, so that a fault could hide in them."""
        kinds, absent_kinds = set(map(kind_of, self.pack)), set(map(kind_of, self.absent))
        absent_tensors = [key for key in self.absent if "/" in key]
        absent_sizes = {math.prod(self.pack[key]) for key in absent_tensors}
        found = []
        for key in self.unknown:
            kind, _, name = _with_kind(key).partition("/")
            shape = self.file.tensors[key].shape
            is_weight_name = "." in key and shape != ()
            if unwrapped(name) == TIED_HEAD and kind in kinds:
                is_stray = any(f"{kind}/{embedding}" in self.absent for embedding in EMBEDDINGS)
            elif kind in kinds and ("/" in key or is_weight_name):
                is_stray = kind in absent_kinds or self._is_decorated_name(key, absent_tensors)
            else:  # such as `grads/<name>`, perhaps transposed or flat, where only the size can tell
                is_stray = math.prod(shape) in absent_sizes
            if is_stray:
                found.append(key)
        return found

    def _is_decorated_name(self, key: str, absent: Sequence[str]) -> bool:
        """Such as `<name>.grad`, which looks like one more weight."""
        return "/" not in key and any(each.partition("/")[2] in key for each in absent)


def unwrapped(name: str) -> str:
    return ".".join(word for word in name.split(".") if word not in WRAPPERS)


def _with_kind(key: str) -> str:
    """A checkpoint has its weights under their bare names, and the better ones under master/."""
    return f"param/{key.removeprefix('master/')}" if "/" not in key or key.startswith("master/") else key


def _precedence(key: str) -> int:
    """Among the ways to name a weight."""
    return {"param": 2, "master": 1}.get(kind_of(key), 0)


def block_of(name: str) -> int | None:
    """The first number among the words of a weight's name."""
    return next((int(word) for word in name.split(".") if word.isdecimal()), None)


def readings(found: Array, key: str, expected: Shape, vocab: int) -> list[Array]:
    """The ways to see `found` in the pack's shape, the plainest first. There may be none.

    Stacks hold the same values with the sequence first, with flattened tokens, or with a padded vocabulary.
    """
    if not expected:
        return [found.reshape(())] if found.shape in ((), (1,)) else []
    if not key.startswith(("act/", "dact/")):
        if expected[0] == vocab and found.shape[1:] == expected[1:] and found.ndim and len(found) > vocab:
            return [found[:vocab]]
        return [found] if found.shape == expected else []

    batch, seq, *features = expected
    if features == [vocab] and found.ndim and found.shape[-1] > vocab:  # padded
        found = found[..., :vocab]
    is_flat = found.shape == (batch * seq, *features)
    ways = []
    if is_flat or found.shape == expected:
        ways.append(found.reshape(expected))
    if is_flat or found.shape == (seq, batch, *features):
        ways.append(found.reshape(seq, batch, *features).swapaxes(0, 1))
    return ways
