"""`python -m tools.tour_figures DIR` draws the tour's two pictures, from the engine's own declarations and mask."""

import sys
from pathlib import Path

import numpy as np

import mpar
from mpar.layout.sequence import positions_in, sequence_runs
from mpar.trace.chart import Box, Chart, Lane
from mpar.trace.svg import standalone

RANK_COLOURS = ("#2468bd", "#c75f00", "#1c7f57")
COPIES = "#46536a"
TENSORS: tuple[str, ...] = ("wte.weight", "h.0.ln_1.weight", "h.0.attn.c_attn.weight", "h.0.attn.c_proj.weight")
TENSORS += ("h.0.mlp.c_fc.weight", "h.0.mlp.c_proj.weight", "h.0.mlp.c_proj.bias")


def splits(tp: int = 2) -> Chart:
    boxes: dict[str, list[Box]] = {f"transformer.{name}": [] for name in TENSORS}
    shapes = {}
    for spec in mpar.family("tiny").specs:
        is_split = spec.axis is not None
        for rank in range(tp if is_split else 1):
            for piece in spec.pieces({"tp": tp}, {"tp": rank}):
                if piece.name not in boxes:
                    continue
                shapes[piece.name] = list(piece.shape)
                *rows, columns = [range(start, start + n) for start, n in zip(*piece.box, strict=True)]
                top, bottom = (
                    (1 - end / piece.shape[0] for end in (rows[0].start, rows[0].stop)) if rows else (0.7, 0.3)
                )
                label, colour = (f"rank {rank}", RANK_COLOURS[rank]) if is_split else ("a copy on each", COPIES)
                boxes[piece.name].append(Box(columns.start, columns.stop, colour, [label], [label], bottom, top))
    lanes = [Lane(name.removeprefix("transformer."), own, str(shapes[name])) for name, own in boxes.items()]
    note = "Each tensor is drawn as it is stored, with its columns along the axis. c_attn has the queries, the keys "
    note += "and the values side by side, and each of the three is split by heads."
    return Chart("How tensor parallelism splits each tensor", lanes, "", {}, note, lane_height=56, width=900)


def zigzag(length: int = 12, ranks: int = 3) -> Chart:
    owner = np.empty(length, int)
    for rank in range(ranks):
        owner[positions_in(sequence_runs(length, ranks, rank, zigzag=True))] = rank
    lanes, pairs = [], [0] * ranks
    for query, rank in enumerate(owner):
        boxes = []
        for key in range(query + 1):
            hop = (rank - owner[key]) % ranks
            boxes.append(Box(key - 0.5, key + 0.5, RANK_COLOURS[rank], [f"key {key}, at hop {hop}"], [str(hop)]))
        pairs[rank] += len(boxes)
        lanes.append(Lane(f"query {query}", boxes))
    legend = {f"rank {rank}: {count} scores": RANK_COLOURS[rank] for rank, count in enumerate(pairs)}
    note = "A column is a key. A score's colour is the rank that computes it, and its number is the hop at which that "
    note += "key reaches the rank."
    limits = (-0.5, length - 0.5)
    title = "The causal mask on a ring"
    return Chart(title, lanes, "", legend, note, limits=limits, least_tick=1, lane_height=34, width=600)


def main(folder: Path) -> None:
    (folder / "splits.svg").write_text(standalone(splits(), "The model tiny, at tp 2"), encoding="utf-8")
    (folder / "zigzag.svg").write_text(standalone(zigzag(), "12 tokens in a zigzag over 3 ranks"), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
