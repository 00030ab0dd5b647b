"""A job's other hosts. They do as the leader says."""

from launcher.clusters.requests import Reply, Request
from launcher.clusters.shares import Share
from launcher.clusters.signals import handle_stop_signals
from launcher.clusters.worker_process import Seat, WorkerProcess
from launcher.errors import RunError
from launcher.experiment.jobs import Job
from launcher.jobs.hosts import tell
from launcher.jobs.meeting import knock


def follow(job: Job, rank: int) -> int:
    """Return the leader's exit status, so that a scheduler sees the same from every host."""
    leader, connect = knock(job, rank)
    worker: WorkerProcess | None = None

    def pass_on(number: int) -> None:
        if worker:
            worker.send_signal(number)

    handle_stop_signals(pass_on)
    while True:
        try:
            message = leader.recv()
        except (EOFError, OSError):
            raise RunError(f"rank {rank} has lost the job's first host") from None
        if isinstance(message, Share):
            with connect() as values:
                leader.recv()  # the leader admits one kind of connection at a time
                with connect() as alarms:
                    worker = WorkerProcess(
                        message, Seat(rank, job.array.resources.hosts, [values, alarms])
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
