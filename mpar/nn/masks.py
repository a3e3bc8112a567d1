"""The masks for packed documents and for a ring's hops, made once and kept. ops/mask.py says what they allow."""

from functools import lru_cache
from typing import Any

import numpy as np

from mpar.arrays import Array
from mpar.layout.sequence import Runs, positions_in
from mpar.nn.batch import MicroBatch
from mpar.ops.mask import Mask, Tokens, visible_keys


def documents_of(position_ids: Array) -> Array:
    """Numbers the documents of each row. As in transformers, one starts wherever the position does not rise by 1."""
    return np.cumsum(np.diff(position_ids, prepend=-1) != 1, axis=-1)


def mask_between(queries: Runs, keys: Runs, batch: MicroBatch, window: int | None, xp: Any) -> Mask:
    """`queries` and `keys` are places in the micro-batch's whole sequences."""
    position_ids = (batch.whole or batch).position_ids
    if position_ids is None:
        return _one_document(queries, keys, len(batch.inputs), window, xp)
    if (queries, keys, window) not in batch.masks:
        documents = documents_of(position_ids)
        asking, offered = (Tokens(places, documents[:, places]) for places in map(positions_in, (queries, keys)))
        batch.masks[queries, keys, window] = visible_keys(asking, offered, len(documents), xp, window)
    mask: Mask = batch.masks[queries, keys, window]
    return mask


@lru_cache(maxsize=64)
def _one_document(queries: Runs, keys: Runs, sequences: int, window: int | None, xp: Any) -> Mask:
    return visible_keys(Tokens(positions_in(queries)), Tokens(positions_in(keys)), sequences, xp, window)
