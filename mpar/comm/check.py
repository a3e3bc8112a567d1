"""`--check`: before each call, all its ranks compare what they are about to do.

It goes beyond the envelopes that every call has: reasons and shapes must agree too, and the report lists every rank.
"""

import hashlib
import json
from typing import Any

import numpy as np

from mpar.arrays import Array
from mpar.comm.envelope import disagreement
from mpar.comm.group import Group
from mpar.comm.record import Call, Transfer, Watcher

NOTE_BYTES = 2048


class CallChecker(Watcher):
    def call_started(self, call: Call) -> None:
        if not call.can_be_checked:
            return
        notes = self._swap_with_peers(call) if call.sends or call.recvs else self._swap_with_all(call)
        if any(not agrees for agrees, _ in notes.values()):
            raise disagreement(call, {peer: line for peer, (_, line) in notes.items()})

    def _swap_with_all(self, call: Call) -> dict[int, tuple[bool, str]]:
        group = call.group
        assert isinstance(group, Group)
        notes = np.zeros((group.size, NOTE_BYTES), np.uint8)
        notes[group.rank] = mine = _note(call, [call.op, call.why, call.shape, call.dtype, call.root])
        group.monitor.wait(call, group.host.transport.all_gather(notes.reshape(-1)).ready)
        return {peer: _compare(mine, note) for peer, note in enumerate(notes)}

    def _swap_with_peers(self, call: Call) -> dict[int, tuple[bool, str]]:
        """The two ends of a message may give different reasons; shapes and types must mirror."""
        group = call.group
        assert isinstance(group, Group)

        def between(transfers: tuple[Transfer, ...], peer: int) -> list[Any]:
            return [(t.shape, t.dtype) for t in transfers if t.peer == peer]

        sends, recvs = [], []
        for peer in sorted({transfer.peer for transfer in call.sends + call.recvs}):
            up, down = (call.sends, call.recvs) if group.rank < peer else (call.recvs, call.sends)
            sends.append((_note(call, [between(up, peer), between(down, peer)]), peer))
            recvs.append((np.zeros(NOTE_BYTES, np.uint8), peer))
        group.monitor.wait(call, group.host.transport.exchange(sends, recvs).ready)
        notes = {peer: _compare(mine, note) for (mine, _), (note, peer) in zip(sends, recvs, strict=True)}
        return {group.rank: (True, f"{call} at {call.source}"), **notes}


def _note(call: Call, signature: list[Any]) -> Array:
    """A digest of what must agree, then the call in words."""
    digest = hashlib.sha256(json.dumps(signature).encode()).digest()
    text = digest + f"{call} at {call.source}".encode()
    return np.frombuffer(text[:NOTE_BYTES].ljust(NOTE_BYTES), np.uint8)


def _compare(mine: Array, theirs: Array) -> tuple[bool, str]:
    return bool((mine[:32] == theirs[:32]).all()), theirs[32:].tobytes().decode(errors="replace").rstrip()
