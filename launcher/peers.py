"""The processes of one run, and the little that they say to each other outside the devices."""

import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from launcher.errors import InputError

Value = TypeVar("Value")

# Set by the mpiexec of MPICH and Intel MPI, and by that of Open MPI.
SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
MISSING_EXTRA = 'cluster: MPI needs the mpi extra; run pip install ".[mpi]"'

LOOPBACK = "127.0.0.1"
POLL_SECONDS = 0.1
SECONDS_TO_REPORT = 20


class Peers:
    """One process on its own. With several, all must make the same calls in the same order."""

    rank, size = 0, 1

    @property
    def is_leader(self) -> bool:
        """The leader writes the run's files."""
        return self.rank == 0

    def broadcast(self, value: Value, root: int = 0) -> Value:
        return value

    def gather(self, value: Value) -> list[Value]:
        """Only the leader gets the list."""
        return [value]

    def all_gather(self, value: Value) -> list[Value]:
        return [value]

    def any(self, flag: bool) -> bool:
        return any(self.all_gather(flag))

    def meeting_point(self) -> tuple[str, int]:
        """The leader's address, which is loopback if all are on one machine, and a free port."""
        names = self.all_gather(socket.gethostname())
        with socket.socket() as probe:
            probe.bind((LOOPBACK, 0))
            port = self.broadcast(probe.getsockname()[1])
        return LOOPBACK if len(set(names)) == 1 else names[0], port

    def local_rank(self) -> int:
        """This process's number among those on its machine."""
        names = self.all_gather(socket.gethostname())
        return names[: self.rank].count(names[self.rank])


class MpiPeers(Peers):
    def __init__(self) -> None:
        try:
            from mpi4py import MPI
            from mpi4py.util.pkl5 import Intracomm
        except (ImportError, RuntimeError):
            raise InputError(MISSING_EXTRA) from None
        # Unlike the plain communicator, this one carries more than 2 GB.
        self._world: Any = Intracomm(MPI.COMM_WORLD)
        self._alarms: Any = MPI.COMM_WORLD.Dup()
        self.rank, self.size = self._world.rank, self._world.size
        # What the leader does with a failure before all ranks end.
        self.record_failure: Callable[[str], None] = lambda report: print(report, file=sys.stderr)
        self._is_leaving = threading.Event()
        self._listener = threading.Thread(target=self._await_alarm, daemon=True)
        if self.is_leader:
            self._listener.start()

    def broadcast(self, value: Value, root: int = 0) -> Value:
        return self._world.bcast(value, root)

    def gather(self, value: Value) -> list[Value]:
        return self._world.gather(value) or []

    def all_gather(self, value: Value) -> list[Value]:
        return self._world.allgather(value)

    def fail(self, report: str) -> NoReturn:
        """End all ranks. The others may be waiting in a collective, and would wait for ever."""
        self._alarms.send(f"rank {self.rank}: {report}", dest=0)
        time.sleep(SECONDS_TO_REPORT)
        os._exit(1)

    def leave(self) -> None:
        """MPI may not be finalised while a thread is still calling it."""
        self._is_leaving.set()
        self._listener.join()

    def _await_alarm(self) -> None:
        while not self._alarms.iprobe():  # a blocking receive would spin
            if self._is_leaving.wait(POLL_SECONDS):
                return
        try:
            self.record_failure(self._alarms.recv())
        finally:
            os._exit(1)  # upon which mpiexec ends the others


def is_under_mpiexec() -> bool:
    return any(int(os.environ.get(name, 1)) > 1 for name in SIZE_VARIABLES)
