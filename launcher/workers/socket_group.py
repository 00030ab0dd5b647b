"""The process group of a queued job, which may have no MPI. Each rank is connected to rank 0."""

import os
import threading
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn, cast

from launcher.experiment.run import FailureKind
from launcher.workers.process_group import SECONDS_TO_REPORT, DistributedGroup, RankFailure, Value

# The status of a process that ends only because another has.
LOST_A_RANK = 76
# A death makes the others' collectives fail, and it is the death that should be told.
SECONDS_FOR_A_DEATH_TO_SHOW = 1.0


class SocketGroup(DistributedGroup):
    """The leader has a connection of each kind to every other rank, and these have one to it."""

    def __init__(
        self, rank: int, size: int, values: Sequence[Connection], alarms: Sequence[Connection]
    ) -> None:
        super().__init__(rank, size)
        self._values, self._alarms = values, alarms
        threading.Thread(target=self._await_alarm, daemon=True).start()

    def broadcast(self, value: Value, root: int = 0) -> Value:
        if root and self.rank == root:
            _send(self._values[0], value)
        elif root and self.is_leader:
            value = _receive(self._values[root - 1])
        if not self.is_leader:
            return _receive(self._values[0])
        for connection in self._values:
            _send(connection, value)
        return value

    def gather(self, value: Value) -> list[Value]:
        if self.is_leader:
            return [value, *map(_receive, self._values)]
        _send(self._values[0], value)
        return []

    def all_gather(self, value: Value) -> list[Value]:
        return self.broadcast(self.gather(value))

    def fail(self, report: str, kind: FailureKind) -> NoReturn:
        time.sleep(SECONDS_FOR_A_DEATH_TO_SHOW)
        if self.is_leader:
            self._end(RankFailure(0, report, kind))
        _send(self._alarms[0], RankFailure(self.rank, report, kind))
        _await_end()

    def _await_alarm(self) -> NoReturn:
        try:
            failure = cast(Connection, wait(self._alarms)[0]).recv()
        except (EOFError, OSError):
            os._exit(LOST_A_RANK)
        self._end(failure)

    def _end(self, failure: RankFailure) -> NoReturn:
        try:
            self.record_failure(failure)
        finally:
            os._exit(1)


def _send(connection: Connection, value: Any) -> None:
    try:
        connection.send(value)
    except OSError:
        _await_end()


def _receive(connection: Connection) -> Any:
    try:
        return connection.recv()
    except (EOFError, OSError):
        _await_end()


def _await_end() -> NoReturn:
    time.sleep(SECONDS_TO_REPORT)  # the thread that awaits an alarm ends the process
    os._exit(LOST_A_RANK)
