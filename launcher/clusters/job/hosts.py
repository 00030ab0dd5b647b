"""A worker on every host of a job. To the leader's pool, they are one worker."""

import dataclasses
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection

from launcher.clusters.job.rendezvous import Rendezvous
from launcher.workers.allocation import Allocation
from launcher.workers.requests import Reply, Request
from launcher.workers.socket_group import LOST_A_RANK
from launcher.workers.worker_process import GroupMember, WorkerProcess

REPLY_SECONDS, CLOSING_SECONDS = 60.0, 10.0
# When one worker dies, JAX aborts the others or they leave. The higher, the less it is the cause.
FOLLOW_ON_DEATHS: dict[int | None, int] = {-signal.SIGABRT: 1, LOST_A_RANK: 2}
SILENT_HOST = Reply(death="its host has stopped answering", failure_kind="machine")


class WorkerGroup(WorkerProcess):
    """The other hosts are sent an `Allocation` to start a worker, requests, and None to end it."""

    def __init__(self, rendezvous: Rendezvous, allocation: Allocation) -> None:
        self._links = rendezvous.links
        connections = []
        for _ in ("values", "alarms"):
            tell(self._links, allocation)
            connections += rendezvous.admit()
        super().__init__(allocation, GroupMember(0, len(self._links) + 1, connections))
        for connection in connections:
            connection.close()

    def ask(self, request: Request) -> Reply:
        tell(self._links, request)
        own = super().ask(request)
        if own.problems or own.failure:
            self.kill()  # the others may be waiting for it
        deadline = time.monotonic() + REPLY_SECONDS
        replies = [own, *(_reply(link, deadline) for link in self._links)]
        for reply in replies:
            if reply.problems or reply.failure:
                return dataclasses.replace(reply, is_spent=True)
        if not (dead := [rank for rank, reply in enumerate(replies) if reply.death]):
            return own
        first = min(dead, key=lambda rank: FOLLOW_ON_DEATHS.get(replies[rank].exit_code, 0))
        return dataclasses.replace(replies[first], death=f"rank {first}: {replies[first].death}")

    def close(self) -> None:
        # The others go first, or JAX would fill the log with their alarm at losing the leader.
        tell(self._links, None)
        for link in self._links:
            _reply(link, time.monotonic() + CLOSING_SECONDS)
        super().close()


def tell(links: Sequence[Connection], message: object) -> None:
    for link in links:
        with suppress(OSError):
            link.send(message)


def _reply(link: Connection, deadline: float) -> Reply:
    with suppress(OSError, EOFError):
        if link.poll(max(deadline - time.monotonic(), 0)):
            return link.recv()
    return SILENT_HOST
