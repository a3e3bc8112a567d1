"""Threads for exact mode's products, in place of the BLAS's own.

A BLAS cuts each product evenly over its threads, which wait for each other many times within it. On a busy machine one
of them is often not running, so each of a step's thousands of products loses a time slice. Here the BLAS has one
thread, and the caller takes every piece that no other thread has begun.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import ThreadpoolController


class Workers:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._pool = ThreadPoolExecutor(max(threads - 1, 1))  # which starts a thread only when given work
        self._blas = ThreadpoolController().select(user_api="blas")

    def for_each(self, work: Callable[[slice], None], pieces: Sequence[slice]) -> None:
        if self.threads == 1:
            for piece in pieces:
                work(piece)
            return
        with self._blas.limit(limits=1):
            offered = [(piece, self._pool.submit(work, piece)) for piece in pieces[:0:-1]]
            for piece in pieces[:1]:
                work(piece)
            for piece, future in reversed(offered):
                if future.cancel():
                    work(piece)
                else:
                    future.result()
