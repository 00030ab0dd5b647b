"""A worker on this machine, seen from the launcher."""

import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from launcher.errors import describe_exit
from launcher.experiment.run import FailureKind
from launcher.workers.allocation import Allocation
from launcher.workers.requests import Reply, Request
from launcher.workers.signals import PAUSE_SIGNAL, STOP_SIGNALS, WARNING_SIGNALS

MAIN = "launcher.workers.local_main"
HELD_SIGNALS = (*STOP_SIGNALS, *WARNING_SIGNALS, PAUSE_SIGNAL)
MAX_CLOSING_SECONDS = 10.0


@dataclass(frozen=True)
class GroupMember:
    """A worker's place in its process group. The first half of the connections carries values."""

    rank: int
    size: int
    connections: Sequence[Connection]


class WorkerProcess:
    """A worker in a child process: a run's libraries may crash it, or fix its devices for good."""

    def __init__(
        self, allocation: Allocation, member: GroupMember | None = None, main: str = MAIN
    ) -> None:
        self._connection, theirs = Pipe()
        # -P keeps the working directory from hiding a library behind a file of the user's.
        command = [sys.executable, "-P", "-m", main]
        descriptors = [each.fileno() for each in [theirs, *(member.connections if member else ())]]
        command += map(str, [*((member.rank, member.size) if member else (0, 1)), *descriptors])
        # Signals stay blocked until the worker can take them, so an early Ctrl-C dumps no trace.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, HELD_SIGNALS)
        try:
            with allocation.for_children() as environment:
                self._process = subprocess.Popen(command, pass_fds=descriptors, env=environment)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()

    def ask(self, request: Request) -> Reply:
        return self.exchange(request)

    def exchange(self, request: object) -> Any:
        """A worker that dies gives a `Reply` which says so."""
        try:
            self._connection.send(request)
            return self._connection.recv()
        except (EOFError, OSError):
            code = self._process.wait()
            # SIGBUS comes from bad memory, or from a mapped file whose server has gone.
            kind: FailureKind = "machine" if code == -signal.SIGBUS else "program"
            return Reply(death=describe_exit("the worker", code), exit_code=code, failure_kind=kind)

    def close(self) -> None:
        self.kill()
        self._process.wait()
        # The worker's keeper holds the socket open until all that the worker started is gone.
        with suppress(EOFError, OSError):
            while self._connection.poll(MAX_CLOSING_SECONDS):
                self._connection.recv_bytes()
        self._connection.close()

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def kill(self) -> None:
        self._process.kill()


class DryRunWorker(WorkerProcess):
    """Checks runs on virtual devices, since a login node has no accelerators."""

    def ask(self, request: Request) -> Reply:
        return super().ask(request.simulated())
