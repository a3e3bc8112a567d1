"""What carries mpar's own small messages between ranks: the watchdogs', and the envelopes of calls."""

import pickle
import time
from typing import Any


class Post:
    """It never waits for another rank. This one is for a rank that can reach no other."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    def send(self, rank: int | None, message: Any) -> None:
        """None stands for all the other ranks. A message is a value of JSON's."""

    def receive(self) -> Any:
        """The next message that has come, or None. One sender's keep their order."""

    def reachable(self) -> range:
        """The ranks whose silence means something."""
        return range(0)

    def end_all(self, status: int) -> None:
        """End the other ranks, if the library can."""


class MpiPost(Post):
    """Over a duplicate of the communicator, where it cannot meet a program's messages. All ranks make it together."""

    def __init__(self, comm: Any) -> None:
        from mpi4py import MPI

        super().__init__(comm.rank, comm.size)
        self.mpi, self.comm, self._found = MPI, comm.Dup(), MPI.Status()
        self._sending: list[Any] = []  # a request keeps its bytes alive

    def send(self, rank: int | None, message: Any) -> None:
        pickled = pickle.dumps(message)  # here, since a watched program may give mpi4py another pickler
        self._sending = [request for request in self._sending if not request.Test()]
        for peer in range(self.size) if rank is None else [rank]:
            if peer != self.rank:
                self._sending.append(self.comm.Isend(pickled, peer))

    def receive(self) -> Any:
        if self.mpi.Is_finalized() or not self.comm.Iprobe(status=self._found):
            return None
        pickled = bytearray(self._found.Get_count())
        self.comm.Recv(pickled, self._found.source)
        return pickle.loads(pickled)

    def reachable(self) -> range:
        return range(self.size)

    def end_all(self, status: int) -> None:
        self.mpi.COMM_WORLD.Abort(status)
        time.sleep(2)  # MPICH's MPI_Abort can return before the launcher has acted
