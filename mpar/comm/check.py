"""`--check`: before each call, its ranks swap stricter envelopes than those that every call has.

Reasons and shapes must agree too. Each rank hears from all the others, so the report lists them all.
"""

import hashlib
import json

from mpar.comm.envelope import Envelopes, Terms
from mpar.comm.group import Group
from mpar.comm.record import Call, Watcher

COLLECTIVE_TAG, MESSAGE_TAG = 5, 6  # after those of comm/group.py


class CallChecker(Watcher):
    def call_started(self, call: Call) -> None:
        if not call.can_be_checked:
            return
        group = call.group
        assert isinstance(group, Group)
        if call.sends or call.recvs:
            tag, terms = MESSAGE_TAG, _message_terms(call)
        else:
            tag, terms = COLLECTIVE_TAG, _collective_terms(call)
        envelopes = Envelopes(call, group.host.transport.comm, tag, terms, terms)
        group.monitor.wait(call, envelopes.have_arrived)
        group.monitor.wait(call, envelopes.agree)


def _collective_terms(call: Call) -> Terms:
    terms = _digest(call.op, call.why, call.shape, call.dtype, call.root)
    return [(terms, peer) for peer in range(call.group.size) if peer != call.group.rank]


def _message_terms(call: Call) -> Terms:
    """The two ends may give different reasons; shapes and types must mirror."""
    found = []
    for peer in sorted({transfer.peer for transfer in call.sends + call.recvs}):
        sent = [(transfer.shape, transfer.dtype) for transfer in call.sends if transfer.peer == peer]
        received = [(transfer.shape, transfer.dtype) for transfer in call.recvs if transfer.peer == peer]
        upwards, downwards = (sent, received) if call.group.rank < peer else (received, sent)
        found.append((_digest(upwards, downwards), peer))
    return found


def _digest(*values: object) -> str:
    """So that terms of any length fit an envelope."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()
