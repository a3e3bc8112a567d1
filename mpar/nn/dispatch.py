"""The way from this rank's (token, choice) rows to their experts' ranks, and back.

    by token  --send_order->  by expert  --all-to-all->  by source rank  --expert_order->  by local expert

Within an expert, rows stay in the order of the global batch, on any layout.
"""

from typing import Any

import numpy as np

from mpar.arrays import Array
from mpar.comm.group import Group
from mpar.layout.blocks import shard_range


class Route:
    """`chosen` is [batch, seq, top_k], on the host: each token's experts."""

    def __init__(self, ep: Group, xp: Any, chosen: Array, experts: int) -> None:
        self.ep, sequences = ep, len(chosen)
        experts_of = [shard_range(experts, ep.size, rank) for rank in range(ep.size)]
        own_experts = len(ep.share(experts))

        # Every rank tells the others how many rows each of its sequences has for each of their experts.
        sequence = np.arange(sequences)[:, None, None]
        cell = (chosen * sequences + sequence).ravel()  # [rows]: (expert, sequence) as one number
        leaving = np.bincount(cell, minlength=experts * sequences).reshape(experts, sequences)
        coming = ep.host.all_to_all(
            leaving,
            send_rows=[len(theirs) for theirs in experts_of],
            recv_rows=[own_experts] * ep.size,
            why="count the tokens",
        ).reshape(ep.size, own_experts, sequences)
        self.sent = [int(leaving[theirs.start : theirs.stop].sum()) for theirs in experts_of]  # rows, by rank
        self.received = coming.sum(axis=(1, 2)).tolist()

        # For each of this rank's experts: how many rows each sequence sent it, and where its rows are.
        self.lengths = [coming[:, expert].ravel().tolist() for expert in range(own_experts)]
        ends = np.cumsum(coming.sum(axis=(0, 2))).tolist()
        self.rows = [slice(end - sum(lengths), end) for end, lengths in zip(ends, self.lengths, strict=True)]

        expert_of_run = np.tile(np.arange(own_experts), ep.size)  # each rank sends a run for each expert
        expert_of_arrival = np.repeat(expert_of_run, coming.sum(axis=2).ravel())
        send_order = np.argsort(cell, kind="stable")  # [rows sent]
        expert_order = np.argsort(expert_of_arrival, kind="stable")  # [rows received]
        self.send_order, self.undo_send_order = xp.asarray(send_order), xp.asarray(np.argsort(send_order))
        self.expert_order, self.undo_expert_order = xp.asarray(expert_order), xp.asarray(np.argsort(expert_order))

    def to_experts(self, rows: Array, why: str, repeats: int = 1) -> Array:
        """Each row stands for `repeats` (token, choice) rows that follow each other."""
        leaving = rows[self.send_order if repeats == 1 else self.send_order // repeats]
        if self.ep.size == 1:  # they are in the experts' order already
            return leaving
        arrived = self.ep.all_to_all(leaving, send_rows=self.sent, recv_rows=self.received, why=why)
        return arrived[self.expert_order]

    def from_experts(self, rows: Array, why: str) -> Array:
        if self.ep.size > 1:
            leaving = rows[self.undo_expert_order]
            rows = self.ep.all_to_all(leaving, send_rows=self.received, recv_rows=self.sent, why=why)
        return rows[self.undo_send_order]
