"""From what `--data` names to a data set. Every token is checked here, before training starts."""

import hashlib
import tokenize
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from mpar.arrays import Array
from mpar.data.datasets import Dataset, Synthetic, Windows
from mpar.errors import UsageError
from mpar.files.text import open_text, user_path
from mpar.sources.jsonl import check_ids, read_jsonl
from mpar.sources.prepared import prepare
from mpar.sources.tokenizer import BATCH_CHARACTERS, Tokenizer

BUILT_IN = ("pydoc", "synthetic")
KINDS = {".jsonl": "JSON Lines", ".ndjson": "JSON Lines", ".json": "JSON Lines", ".npy": "tokens", ".bin": "tokens"}

# llm.c's files start with 256 int32: a magic number, a version and the count of tokens. nanoGPT's have no header.
LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}
LLMC_HEADER_BYTES = 1024


def open_dataset(name: str, tokenizer: Tokenizer, vocab: int, seq_len: int, *, for_eval: bool = False) -> Dataset:
    if name == "synthetic":
        return Synthetic(vocab, seq_len, *((64, "eval") if for_eval else (2**30, "train")))
    if name == "pydoc":
        from pydoc_data.topics import topics

        return _text_windows(name, [], lambda _: (topics[key] for key in sorted(topics)), tokenizer, vocab, seq_len)
    paths = _files(user_path(name))
    kinds = {KINDS.get(path.suffix.lower(), "text"): path for path in paths}
    if len(kinds) > 1:
        mix = " and ".join(f"{kind} ({path.name})" for kind, path in kinds.items())
        raise UsageError(f"{name} mixes {mix}; name one file, or a folder with one kind")
    if "text" in kinds:
        return _text_windows(name, paths, lambda advance: _blocks(paths, advance), tokenizer, vocab, seq_len)
    if "tokens" in kinds:
        return _token_windows(name, paths, vocab, seq_len)
    samples = read_jsonl(paths, tokenizer, vocab, seq_len)
    if not samples.index[:, 2].any():
        raise UsageError(f"{name} has no sample with a target: that takes two tokens, the second with a label")
    return samples


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise UsageError(f"the data file {path} does not exist")
    if not path.is_dir() and not path.is_file():
        raise UsageError(f"{path} is not a regular file, and every rank has to read the data")
    inside = (p for p in path.rglob("*") if not any(part.startswith(".") for part in p.relative_to(path).parts))
    files = [p for p in (sorted(inside) if path.is_dir() else [path]) if p.is_file() and p.stat().st_size]
    if not files:
        raise UsageError(f"{path} is empty")
    return files


def _blocks(paths: Sequence[Path], advance: Callable[[int], object]) -> Iterator[str]:
    for path in paths:
        with open_text(path) as file:
            while block := file.read(BATCH_CHARACTERS):
                yield block
                advance(len(block))


def _text_windows(
    name: str,
    paths: Sequence[Path],
    blocks: Callable[[Callable[[int], object]], Iterable[str]],
    tokenizer: Tokenizer,
    vocab: int,
    seq_len: int,
) -> Windows:
    def build(advance: Callable[[int], object]) -> Iterator[tuple[str, Array]]:
        where, count = f"{name} (tokenised with {tokenizer.path or 'bytes as tokens'})", 0
        for ids in tokenizer.encode_stream(blocks(advance)):
            check_ids(ids, vocab, where, count)
            count += len(ids)
            yield "tokens", ids

    dtype = "u1" if not tokenizer.path else "<u2" if vocab <= 2**16 else "<u4"
    columns, fingerprint = prepare(paths, ["text", tokenizer.identity, vocab], {"tokens": dtype}, build)
    return _windows(name, [columns["tokens"]], seq_len, fingerprint)


def _token_windows(name: str, paths: Sequence[Path], vocab: int, seq_len: int) -> Windows:
    """The files are mapped as they are. All that is prepared is a check of the ids, and a digest."""
    streams = [_map_tokens(path) for path in paths]

    def build(advance: Callable[[int], object]) -> Iterator[tuple[str, Array]]:
        for path, stream in zip(paths, streams, strict=True):
            for first in range(0, len(stream), 2**22):  # read, not mapped: pages that are touched count as memory
                ids = np.fromfile(
                    path, stream.dtype, min(2**22, len(stream) - first), offset=stream.offset + first * stream.itemsize
                )
                check_ids(ids, vocab, str(path), first)
                yield "digests", np.frombuffer(hashlib.sha256(ids.astype("<u4").data).digest(), np.uint8)
                advance(ids.nbytes)

    return _windows(name, streams, seq_len, prepare(paths, ["tokens", vocab], {"digests": "u1"}, build).fingerprint)


def _map_tokens(path: Path) -> Array:
    size = path.stat().st_size
    if path.suffix.lower() == ".npy":
        try:
            stream = np.lib.format.open_memmap(path, "r")
        except (ValueError, SyntaxError, tokenize.TokenError) as error:
            raise UsageError(f"{path} is truncated, or not a .npy file of integers ({error})") from None
        if stream.dtype.kind not in "iu" or stream.ndim != 1:
            raise UsageError(f"{path} holds {stream.dtype}{list(stream.shape)}; a token stream is a flat integer array")
        return stream
    head = np.fromfile(path, "<i4", 3).tolist()
    if len(head) == 3 and head[0] in LLMC_TYPES:
        dtype = np.dtype(LLMC_TYPES[head[0]])
        if size != LLMC_HEADER_BYTES + head[2] * dtype.itemsize or not head[2]:
            raise UsageError(f"{path}: its llm.c header promises {head[2]} tokens, but the file has {size} bytes")
        return np.memmap(path, dtype, "r", LLMC_HEADER_BYTES)
    if size % 2:
        raise UsageError(f"{path} has an odd number of bytes, so it is not a stream of uint16 tokens")
    return np.memmap(path, "<u2", "r")


def _windows(name: str, streams: Sequence[Array], seq_len: int, fingerprint: str) -> Windows:
    windows = Windows(streams, seq_len, fingerprint)
    if not len(windows):
        longest = max(len(stream) for stream in streams)
        raise UsageError(f"{name} is too short: it has {longest} tokens, and --seq_len {seq_len} needs {seq_len + 1}")
    return windows
