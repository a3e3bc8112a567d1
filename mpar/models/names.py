"""transformers 5 holds some weights under other names than its checkpoints do, and can save them so too."""

import re
from collections.abc import Container
from typing import NamedTuple

from mpar.layout.blocks import Shape

# A layer's experts are stacked, as [experts, 2 x ffn, hidden] and [experts, hidden, ffn].
STACKED: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("w1", "w3"), ("gate_proj", "up_proj")],
    "down_proj": [("w2",), ("down_proj",)],
}


class Place(NamedTuple):
    """A checkpoint tensor within a stored one: all of it, or some rows of one expert in a stack."""

    shape: Shape
    expert: int | None = None
    first_row: int = 0


def checkpoint_tensors(name: str, shape: Shape, known: Container[str]) -> dict[str, Place]:
    """Those among `known` that a tensor holds. Empty if it is none of theirs."""
    spellings = (
        name,
        re.sub(r"\.mlp(?=$|\.gate\.|\.experts\.)", ".block_sparse_moe", name),
        re.sub(r"(^|/)lm_head\.", r"\1embed_out.", name),
    )
    for spelling in spellings:
        if spelling in known:
            return {spelling: Place(shape)}
        if len(shape) != 3:
            continue
        module, _, last = spelling.rpartition(".")
        for weights in STACKED.get(last, ()):
            rows, remainder = divmod(shape[1], len(weights))
            found = {
                f"{module}.{expert}.{weight}.weight": Place((rows, shape[2]), expert, number * rows)
                for expert in range(shape[0])
                for number, weight in enumerate(weights)
            }
            if found and not remainder and all(each in known for each in found):
                return found
    return {}
