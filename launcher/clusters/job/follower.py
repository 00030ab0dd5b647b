"""A job's other hosts. They do as the leader says."""

import sys

from launcher.clusters.job.hosts import tell
from launcher.clusters.job.rendezvous import join_rendezvous
from launcher.clusters.job_script import START_AGAIN
from launcher.clusters.tracking import runs_of
from launcher.experiment.jobs import Job
from launcher.workers.allocation import Allocation
from launcher.workers.requests import Reply, Request
from launcher.workers.signals import handle_stop_signals
from launcher.workers.worker_process import GroupMember, WorkerProcess


def follow(job: Job, rank: int) -> int:
    """Return the leader's exit status, so that a scheduler sees the same from every host."""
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
    """The exit status. The next leader counts the fault of a run that was cut off.

    A scheduler that counted it too would never forget it, whatever the run saved later.
    """
    print(f"launcher: rank {rank} has lost the job's first host", file=sys.stderr)
    is_cut_off = any(run.recorded_status().state == "running" for run in runs_of(job))
    return START_AGAIN if is_cut_off else 1
