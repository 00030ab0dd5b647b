"""Workers on this machine, side by side. Each has a thread here that waits for its replies."""

import dataclasses
import math
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Protocol, Self

from launcher.experiment.run import PAUSE
from launcher.experiment.spec import RunSpec
from launcher.workers.allocation import Allocation
from launcher.workers.requests import Check, Reply, Request, Train, Worker
from launcher.workers.signals import DUMP_SIGNAL, PAUSE_SIGNAL, handling_stop_signals
from launcher.workers.watchdog import describe_stall
from launcher.workers.worker_process import WorkerProcess

TICK_SECONDS = 0.2
StartWorker = Callable[[RunSpec, Allocation], Worker]


class Watcher(Protocol):
    """Is told several times a second which runs are under way, and when each ends."""

    def on_tick(self, running: Sequence[Train]) -> None: ...

    def on_end(self, request: Train, failure: str | None) -> None:
        """`failure` says why the run failed, if that could not be written to its status."""


class Pool:
    def __init__(self, allocations: Sequence[Allocation], start_worker: StartWorker) -> None:
        self._slots = [Slot(allocation, start_worker) for allocation in allocations]
        self._threads = ThreadPoolExecutor(len(allocations), thread_name_prefix="slot")
        self._busy: dict[Future[Reply], tuple[Slot, Request]] = {}
        self._signals: list[signal.Signals] = []
        self._waited_seconds = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        while self._busy:  # a thread may be about to start a worker, so once is not enough
            self.kill()
            list(self._replies())
        for slot in self._slots:
            slot.close()
        self._threads.shutdown()

    def check(self, requests: Sequence[Check]) -> list[Reply]:
        """Workers that would stand idle repeat the first check, and so are warm for training."""
        spare = max(len(self._slots) - len(requests), 0) if requests else 0
        repeats = [dataclasses.replace(requests[0], rebuild_cache=False) for _ in range(spare)]
        waiting = iter([*requests, *repeats])
        replies: dict[int, Reply] = {}
        while self._hand_out(lambda: next(waiting, None)):
            replies |= {id(request): reply for request, reply in self._replies()}
        return [replies[id(request)] for request in requests]

    def train(self, next_run: Callable[[], Train | None], watchers: Sequence[Watcher]) -> int:
        """Run until there is nothing left. Return the signal that stopped it, or 0."""
        with handling_stop_signals(lambda number: self.stop(signal.Signals(number))):
            while self._hand_out(lambda: None if self._signals else next_run()):
                for request, reply in self._replies():
                    assert isinstance(request, Train)
                    self._record_end(request, reply)
                    for watcher in watchers:
                        watcher.on_end(request, reply.failure)
                self._watch_workers()
                running = [each for _, each in self._busy.values() if isinstance(each, Train)]
                for watcher in watchers:
                    watcher.on_tick(running)
        return next((each for each in self._signals if each != PAUSE_SIGNAL), 0)

    def stop(self, number: signal.Signals) -> None:
        """Stop the runs, and start no more, as if this signal had come."""
        self._signals.append(number)

    def kill(self) -> None:
        for slot, _ in self._busy.values():
            slot.kill()

    def _hand_out(self, next_request: Callable[[], Request | None]) -> bool:
        """Return whether any worker is busy."""
        taken = {slot for slot, _ in self._busy.values()}
        for slot in self._slots:
            if slot not in taken:
                if (request := next_request()) is None:
                    break
                self._busy[self._threads.submit(slot.ask, request)] = slot, request
        return bool(self._busy)

    def _replies(self) -> Iterator[tuple[Request, Reply]]:
        done, _ = wait(self._busy, TICK_SECONDS, FIRST_COMPLETED)
        self._waited_seconds = 0.0 if done else TICK_SECONDS
        for future in done:
            yield self._busy.pop(future)[1], future.result()

    def _watch_workers(self) -> None:
        for slot, _ in self._busy.values():
            slot.tick(self._waited_seconds)
            # The first signal asks to save and stop. A second Ctrl-C does not wait.
            if self._signals.count(signal.SIGINT) > 1:
                slot.kill()
            elif self._signals:
                slot.stop(self._signals[0])

    def _record_end(self, request: Train, reply: Reply) -> None:
        if reply.death and self._signals[:1] == [PAUSE_SIGNAL]:
            request.folder.record_unwatched_end(PAUSE.state, PAUSE.reason)
        elif reply.death and self._signals:
            request.folder.record_unwatched_end("cancelled", "stopped at once, without a last save")
        elif reason := reply.death or "; ".join(reply.problems):
            request.folder.record_unwatched_end("failed", reason, reply.failure_kind)


class Slot:
    """A place for one worker, which stays warm for as long as it suits the requests.

    One thread asks, and the main thread watches over it with `tick`, `stop` and `kill`.
    """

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
