"""Text to token ids: its UTF-8 bytes, or a Hugging Face tokenizer.json."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from mpar.arrays import Array
from mpar.errors import UsageError
from mpar.files.text import user_path
from mpar.sources import hub

BYTES = "bytes"
BATCH_CHARACTERS = 2**20  # handed to the tokenizer at once; it needs about 100 times that in memory
PIECE_CHARACTERS = 2**17
_LAST_WORD_END = re.compile(r".*\w(?= )", re.DOTALL)


class Tokenizer:
    def __init__(self, path: Path | None = None) -> None:
        self.path = path  # None: bytes as tokens
        # What checkpoints and exports carry. It is read now, as it may lie in a checkpoint that gets removed.
        self.files: dict[str, bytes] = {}
        if path:
            beside = (path.with_name(name) for name in hub.TOKENIZER_FILES[1:])
            self.files = {"tokenizer.json": path.read_bytes(), **{p.name: p.read_bytes() for p in beside if p.exists()}}

    @cached_property
    def identity(self) -> str:
        return hashlib.sha256(self.files["tokenizer.json"]).hexdigest() if self.path else BYTES

    @cached_property
    def _encode_batch(self) -> Callable[..., list[Any]]:
        """The library's function, with whatever padding or truncation the file asks for turned off."""
        try:
            import tokenizers
        except ImportError:
            raise UsageError(f"{self.path} needs `pip install tokenizers`; --tokenizer bytes does not") from None
        try:
            backend: Any = tokenizers.Tokenizer.from_str(self.files["tokenizer.json"].decode("utf-8-sig"))
            if not tokenizers.__version__.startswith("0."):
                return partial(backend.compile().encode_batch, padding=None, truncation=None)
        except Exception as error:  # the library raises nothing more specific
            raise UsageError(f"{self.path} is not a tokenizer.json ({error})") from None
        backend.no_truncation()  # version 0 stays in use, as transformers 5 requires it
        backend.no_padding()
        return partial(backend.encode_batch_fast)

    def encode(self, texts: Sequence[str], special_tokens: bool) -> list[Array]:
        if not self.path:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        encodings = self._encode_batch(list(texts), add_special_tokens=special_tokens)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    @cached_property
    def _adds_a_space(self) -> bool:
        """Some tokenizers put a space before every text, so a piece must leave its own out."""
        joined, first, second = self.encode(["a b", "a", " b"], special_tokens=False)
        return not np.array_equal(joined, np.concatenate([first, second]))

    def encode_stream(self, blocks: Iterable[str]) -> Iterator[Array]:
        """One long text, in bounded memory. It is cut after words, where tokenizers cut it anyway."""
        rest = ""
        for block in blocks:
            rest, pieces = rest + block, []
            while len(rest) > PIECE_CHARACTERS:
                word_end = _LAST_WORD_END.match(rest, 0, PIECE_CHARACTERS)
                cut = word_end.end() if word_end else PIECE_CHARACTERS
                pieces.append(rest[:cut])
                rest = rest[cut + bool(word_end and self._adds_a_space) :]
            yield from self.encode(pieces, special_tokens=False)
        yield from self.encode([rest], special_tokens=False)


def find_tokenizer(name: str | None, model_folder: Path | None) -> Tokenizer:
    """`name` is "bytes", a tokenizer.json, a folder with one, or a hub id. None takes the model's, if it has one."""
    if name is None and model_folder:
        if (model_folder / "tokenizer.json").exists():
            return Tokenizer(model_folder / "tokenizer.json")
        if any((model_folder / old).exists() for old in ("vocab.json", "tokenizer.model")):
            raise UsageError(f"{model_folder} has a tokenizer, but no tokenizer.json; name one with --tokenizer")
    if name is None or name == BYTES:
        return Tokenizer()
    path = user_path(name)
    if not path.exists() and hub.looks_like_hub_id(name):
        path = hub.hub_folder(name, hub.TOKENIZER_FILES, lambda folder: (folder / "tokenizer.json").exists())
    path = path / "tokenizer.json" if path.is_dir() else path
    if not path.is_file():
        raise UsageError(f"--tokenizer: there is no {path}")
    return Tokenizer(path)
