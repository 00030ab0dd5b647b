"""The processes of one run, and the little that they say to each other outside the devices."""

import os
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn, TypeVar

if TYPE_CHECKING:
    from launcher.experiment.run import FailureKind

Value = TypeVar("Value")

LOOPBACK = "127.0.0.1"
SECONDS_TO_REPORT = 20


class ProcessGroup:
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

    def rendezvous_address(self) -> tuple[str, int]:
        """The leader's address, which is loopback if all are on one machine, and a free port."""
        names = self.all_gather(own_address())
        with socket.socket() as probe:
            probe.bind((LOOPBACK, 0))
            port = self.broadcast(probe.getsockname()[1])
        return LOOPBACK if len(set(names)) == 1 else names[0], port

    def local_rank(self) -> int:
        """This process's number among those on its machine."""
        names = self.all_gather(socket.gethostname())
        return names[: self.rank].count(names[self.rank])


@dataclass(frozen=True)
class RankFailure:
    """What a process tells the leader before all of them end."""

    rank: int
    report: str  # the reason, and any traceback below it
    kind: "FailureKind"

    def __str__(self) -> str:
        return f"rank {self.rank}: {self.report}"


class DistributedGroup(ProcessGroup):
    """Several processes."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        # What the leader does with a failure before all ranks end.
        self.record_failure: Callable[[RankFailure], None] = lambda x: print(x, file=sys.stderr)

    def fail(self, report: str, kind: "FailureKind") -> NoReturn:
        """End all ranks. The others may be waiting in a collective, and would wait for ever."""
        raise NotImplementedError


def own_address() -> str:
    """By which other machines reach this one. A pod's host name would lead nowhere."""
    return os.environ.get("LAUNCHER_ADDRESS") or socket.gethostname()
