"""Where there is no MPI, the ranks meet in PyTorch's own key-value store: for their watchdogs, and for `--check`."""

import json
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch._C._distributed_c10d import TCPStore

from mpar.comm.envelope import Checker, Envelope
from mpar.comm.post import Post

POLLS_PER_SECOND = 2000  # of all the ranks together, which one server has to answer
SHORTEST_PAUSE, LONGEST_PAUSE = 0.1, 0.4  # seconds between a rank's polls
STALE_SECONDS = 1.5  # without an answer from the store, before it counts as lost
ROLL = -1  # the address of what each rank leaves word of. Only a rank that has asked a question reads that


class StorePost(Post):
    """A numbered list of messages for each address. A thread of its own talks to the store, which may freeze."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        super().__init__(rank, size)
        is_server = isinstance(store._underlying_non_prefix_store, TCPStore)
        self.ends_with_rank_0 = is_server and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        self._outbox: deque[tuple[int | None, str]] = deque()
        self._inbox: deque[Any] = deque()
        self._read: dict[int | None, int] = {None: 0, rank: 0}  # the messages so far, by address
        self._last_answer = time.monotonic()
        self._is_open, self._wake = True, threading.Event()
        self._thread = threading.Thread(target=self._carry, args=[store], name="mpar store", daemon=True)
        self._thread.start()

    def send(self, rank: int | None, message: Any) -> None:
        if rank is None:
            self._read.setdefault(ROLL, 0)
        if self._thread.is_alive():
            self._outbox.append((rank, json.dumps(message)))
            self._wake.set()

    def receive(self) -> Any:
        return self._inbox.popleft() if self._inbox else None

    def reachable(self) -> range:
        """Without the store, only its host's silence tells."""
        is_lost = not self._thread.is_alive() or time.monotonic() > self._last_answer + STALE_SECONDS
        return range(self.ends_with_rank_0 if is_lost else self.size)

    def end_all(self, status: int) -> None:
        """Each rank ends itself, when it hears of it. Any error from now on is only an effect of that."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        time.sleep(2 * LONGEST_PAUSE)

    def close(self) -> None:
        """If the server ends with rank 0, PyTorch prints a long warning on each rank that then polls."""
        self._is_open = False
        self._wake.set()
        self._thread.join(STALE_SECONDS)
        if self.rank == 0 and self.ends_with_rank_0:
            time.sleep(LONGEST_PAUSE + 0.3)

    def _carry(self, store: Any) -> None:
        with suppress(RuntimeError):  # the server has gone
            while self._is_open or self._outbox:
                while self._outbox:
                    address, text = self._outbox.popleft()
                    store.set(f"to {address}/{store.add(f'to {address}', 1)}", text)
                for address in list(self._read):
                    self._fetch(store, address)
                self._wake.wait(min(max(SHORTEST_PAUSE, self.size / POLLS_PER_SECOND), LONGEST_PAUSE) * self._is_open)
                self._wake.clear()

    def _fetch(self, store: Any, address: int | None) -> None:
        while self._is_open and store.check([key := f"to {address}/{self._read[address] + 1}"]):
            self._read[address] += 1
            message = json.loads(store.get(key))
            self._inbox.append(message)
            self._last_answer = time.monotonic()
            if address == self.rank:
                store.delete_key(key)
            sender, _, kind, content = message
            if self.ends_with_rank_0 and (sender, kind) == (0, "absent") and content["exit"] is not None:
                raise RuntimeError("the server is about to end")
        self._last_answer = time.monotonic()


class StoreChecker(Checker):
    """The first rank to reach a call leaves its envelope in the store, and each later one compares its own with that.

    So no rank waits for another, and the check cannot change what a right program does.
    """

    def __init__(self, store: Any, *settings: Any) -> None:
        super().__init__(*settings)
        self.store = store
        self._messages: Counter[str] = Counter()  # so far, by route and tag

    def _deliver(self, envelope: Envelope, ranks: Sequence[int]) -> None:
        key = envelope.place
        if len(ranks) == 1:  # a message
            key += f" {envelope.tag}"
            self._messages[key] += 1
            key += f" {self._messages[key]}"
        with suppress(RuntimeError):  # the store's host has gone, and the call itself will show whether that matters
            first = Envelope(**json.loads(self.store.compare_set(key, "", json.dumps(vars(envelope)))))
            self._compare([first, envelope])
            if self.store.add(f"{key} seen", 1) == envelope.parties:
                self.store.delete_key(key)
                self.store.delete_key(f"{key} seen")
