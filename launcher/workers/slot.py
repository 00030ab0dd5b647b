"""A place for one worker, which stays warm for as long as it suits the requests."""

import math
import signal
from collections.abc import Callable

from launcher.config.schema import Config
from launcher.experiment.spec import RunSpec
from launcher.workers.allocation import Allocation
from launcher.workers.requests import Reply, Request, Train, Worker
from launcher.workers.signals import DUMP_SIGNAL
from launcher.workers.worker_process import WorkerProcess

StartWorker = Callable[[RunSpec, Allocation], Worker]


class Slot:
    """One thread asks, and the main thread watches over it with `tick`, `stop` and `kill`."""

    def __init__(self, allocation: Allocation, start_worker: StartWorker) -> None:
        self._allocation, self._start_worker = allocation, start_worker
        self._worker: Worker | None = None
        self._setup: object = None
        self.training: Train | None = None
        self._progress: object = None
        self._stalled_seconds = 0.0
        self._is_hung = False
        self._limit_seconds = math.inf

    def ask(self, request: Request) -> Reply:
        spec, setup = request.spec, (request.spec.worker_key, request.origin.code_key)
        if self._worker is None or self._setup != setup:
            self.close()
            allocation = self._allocation.with_environment(request.origin.environment)
            self._worker, self._setup = self._start_worker(spec, allocation), setup
        self._progress, self._is_hung = None, False
        self._limit_seconds = request.config.stall_limit()[0] + spec.stall_grace_seconds
        self.training = request if isinstance(request, Train) else None
        reply = self._worker.ask(request)
        self.training = None
        if reply.death or reply.is_spent or self._is_hung:
            self.close()
        if reply.death and self._is_hung:
            return Reply(death=describe_stall(request.config))
        return reply

    def tick(self, seconds: float) -> None:
        """Time is counted in ticks, so that a sweep that was suspended does not look hung."""
        training, worker = self.training, self._worker
        if training is None or worker is None:
            return
        progress, limit = training.folder.last_progress(), self._limit_seconds
        if progress != self._progress and not self._is_hung:
            self._progress, self._stalled_seconds = progress, 0.0
        self._stalled_seconds += seconds
        if self._stalled_seconds > limit + 1:
            worker.kill()
        elif self._stalled_seconds > limit and not self._is_hung:
            self._is_hung = True
            if isinstance(worker, WorkerProcess):
                worker.send_signal(DUMP_SIGNAL)

    def stop(self, number: signal.Signals) -> None:
        if worker := self._worker:
            worker.send_signal(number)

    def kill(self) -> None:
        if worker := self._worker:
            worker.kill()

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.close()


def describe_stall(config: Config) -> str:
    limit, key = config.stall_limit()
    return f"it hung: no progress in {key}={limit:g}"
