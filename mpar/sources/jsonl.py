"""JSON Lines, a sample a line: `text`, or `input_ids` with optional `labels` as in transformers."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mpar.arrays import Array
from mpar.data.datasets import Samples
from mpar.errors import UsageError, some
from mpar.files.text import open_text, parse_json
from mpar.nn import IGNORE
from mpar.sources.prepared import prepare
from mpar.sources.tokenizer import BATCH_CHARACTERS, Tokenizer

MAX_LINE_CHARACTERS = 2**24


def check_ids(ids: Array, vocab: int, where: str, first: int = 0) -> None:
    if ids.size and not 0 <= ids.min() <= ids.max() < vocab:
        at = int(np.flatnonzero((ids < 0) | (ids >= vocab))[0])
        raise UsageError(f"{where}: token {first + at + 1} has id {ids[at]}, outside the model's vocabulary of {vocab}")


def read_jsonl(paths: Sequence[Path], tokenizer: Tokenizer, vocab: int, seq_len: int) -> Samples:
    def build(advance: Callable[[int], object]) -> Iterator[tuple[str, Array]]:
        start = 0
        for path in paths:
            for records in _batches(path, advance):
                for inputs, targets in _samples(records, tokenizer, vocab, seq_len):
                    yield "inputs", inputs
                    yield "targets", targets
                    yield "index", np.array([start, len(inputs), np.count_nonzero(targets != IGNORE)])
                    start += len(inputs)

    dtypes = {"inputs": "<i4", "targets": "<i4", "index": "<i8"}
    columns, fingerprint = prepare(paths, ["jsonl", tokenizer.identity, vocab, seq_len], dtypes, build)
    return Samples(columns["inputs"], columns["targets"], columns["index"], fingerprint)


def _batches(path: Path, advance: Callable[[int], object]) -> Iterator[list[tuple[str, dict[str, Any]]]]:
    """(file and line, record) pairs, enough at a time to keep a tokenizer busy."""
    records, size = [], 0
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), start=1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise UsageError(f"{path}, line {number} is longer than {MAX_LINE_CHARACTERS:,} characters, the limit")
            size += len(line)
            if line := line.lstrip("\ufeff").strip():  # files that were joined keep their BOMs
                if line.startswith("["):
                    raise UsageError(f"{path}, line {number}: a JSON array; mpar reads JSON Lines, one object a line")
                records.append((f"{path}, line {number}", parse_json(line, path, number)))
            if size > BATCH_CHARACTERS:
                yield records
                advance(size)
                records, size = [], 0
    yield records


def _samples(
    records: list[tuple[str, dict[str, Any]]], tokenizer: Tokenizer, vocab: int, seq_len: int
) -> Iterator[tuple[Array, Array]]:
    texts = [_text(record, where) for where, record in records if "input_ids" not in record]
    encoded = iter(tokenizer.encode(texts, special_tokens=True))
    for where, record in records:
        if "input_ids" in record:
            ids, labels = _ids_and_labels(record, where, vocab, seq_len)
        else:
            ids = labels = next(encoded).astype(np.int64)
        check_ids(ids, vocab, where)
        targets = np.append(labels[1:], IGNORE)
        # A long text becomes several samples. A last one with no target would teach nothing.
        for start in range(0, len(ids) - (len(ids) > seq_len), seq_len):
            yield ids[start : start + seq_len], targets[start : start + seq_len]


def _text(record: dict[str, Any], where: str) -> str:
    text = record.get("text")
    if not isinstance(text, str):
        found = f"its keys are {some(record)}" if record and "text" not in record else f"found {text!r}"
        raise UsageError(f'{where}: expected a string "text" or a list "input_ids"; {found}')
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"{where}: the text has half of a surrogate pair at character {error.start + 1}") from None
    return text


def _ids_and_labels(record: dict[str, Any], where: str, vocab: int, seq_len: int) -> tuple[Array, Array]:
    def integers(key: str, default: Array = None) -> Array:
        values = record.get(key)
        if values is None and default is not None:
            return default
        whole = isinstance(values, list) and all(
            type(v) in (int, float) and abs(v) < 2**62 and v % 1 == 0 for v in values
        )
        if not whole:
            raise UsageError(f"{where}: {key} must be a flat list of whole numbers")
        if default is not None and len(record[key]) != len(default):
            raise UsageError(f"{where}: {len(default)} input_ids, but {len(record[key])} {key}")
        return np.array(values, np.int64)

    ids = integers("input_ids")
    labels, mask = integers("labels", ids), integers("attention_mask", np.ones_like(ids))
    if len(ids) > seq_len:
        raise UsageError(f"{where}: {len(ids)} tokens do not fit --seq_len {seq_len}, and mpar does not truncate")
    check_ids(ids, vocab, where)
    check_ids(np.where(labels == IGNORE, 0, labels), vocab, f"{where}, labels")
    length = np.count_nonzero(mask)
    if not mask[:length].all() or (record.get("labels") and (labels[length:] != IGNORE).any()):
        raise UsageError(f"{where}: attention_mask may only hide padding at the end, where labels must be {IGNORE}")
    return ids[:length], labels[:length]
