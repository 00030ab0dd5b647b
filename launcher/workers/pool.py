"""Workers on this machine, side by side. Each has a thread here that waits for its replies."""

import dataclasses
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Protocol, Self

from launcher.experiment.run import PAUSE
from launcher.workers.allocation import Allocation
from launcher.workers.requests import Check, Reply, Request, Train
from launcher.workers.signals import PAUSE_SIGNAL, handling_stop_signals
from launcher.workers.slot import Slot, StartWorker

TICK_SECONDS = 0.2


class Watcher(Protocol):
    def on_tick(self, running: Sequence[Train]) -> None: ...

    def on_end(self, request: Train, failure: str | None) -> None:
        """`failure` is one that the run's own status cannot tell."""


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
        """As if this signal had come."""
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
