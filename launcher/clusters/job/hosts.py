"""A worker on every host of a job. The leader asks them as one, and the other hosts follow it."""

import dataclasses
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection

from launcher.clusters.job.rendezvous import Rendezvous, join_rendezvous
from launcher.clusters.job_script import START_AGAIN
from launcher.clusters.queued_jobs import runs_of
from launcher.experiment.jobs import Job
from launcher.workers.allocation import Allocation
from launcher.workers.requests import Reply, Request
from launcher.workers.signals import handle_stop_signals
from launcher.workers.socket_group import LOST_A_RANK
from launcher.workers.worker_process import GroupMember, WorkerProcess

REPLY_SECONDS, CLOSING_SECONDS = 60.0, 10.0
# When one worker dies, JAX aborts the others or they leave. The higher, the less it is the cause.
FOLLOW_ON_DEATHS: dict[int | None, int] = {-signal.SIGABRT: 1, LOST_A_RANK: 2}
SILENT_HOST = Reply(death="its host has stopped answering", failure_kind="machine")


class WorkerGroup(WorkerProcess):
    """The leader's side. It sends an `Allocation` to start workers, requests, and None to close."""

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


def follow(job: Job, rank: int) -> int:
    """The side of the other hosts. All return the leader's exit status, for the scheduler."""
    leader, connect = join_rendezvous(job, rank)
    worker: WorkerProcess | None = None

    def pass_on(number: int) -> None:
        if worker:
            worker.send_signal(number)

    handle_stop_signals(pass_on)
    while True:
        try:
            message = leader.recv()
        except (EOFError, OSError):
            return _after_losing_the_leader(job, rank)
        if isinstance(message, Allocation):
            with connect() as values:
                leader.recv()  # the leader admits one kind of connection at a time
                with connect() as alarms:
                    worker = WorkerProcess(
                        message, GroupMember(rank, job.array.resources.hosts, [values, alarms])
                    )
        elif isinstance(message, Request) and worker:
            reply = worker.ask(message)
            if reply.problems:
                worker.kill()  # the others may be waiting for it
            tell([leader], reply)
        elif message is None and worker:  # the order to close it
            worker.close()
            tell([leader], Reply())
        else:
            assert isinstance(message, int), "the leader's last message is its exit status"
            return message


def _after_losing_the_leader(job: Job, rank: int) -> int:
    """The exit status of a host whose leader is gone.

    If a run was cut off, the job asks to start again, and the next leader counts the fault. A
    scheduler that counted it too would not start the count again at the next checkpoint.
    """
    print(f"launcher: rank {rank} has lost the job's first host", file=sys.stderr)
    is_cut_off = any(run.recorded_status().state == "running" for run in runs_of(job))
    return START_AGAIN if is_cut_off else 1
