"""Running on this machine."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from launcher.clusters.requests import Train, Worker
from launcher.clusters.signals import handle_stop_signals
from launcher.clusters.worker_process import WorkerDied
from launcher.errors import RunError, refuse


def train(worker: Worker, request: Train) -> int | None:
    """Wait for the run to end. Return the signal that stopped it, if one did."""
    with _passing_signals_to(worker) as signals:
        try:
            reply = worker.ask(request)
        except WorkerDied as death:
            if signals:
                request.folder.record_unwatched_end(
                    "cancelled", "stopped at once, without a last save"
                )
            else:
                request.folder.record_unwatched_end("failed", str(death))
        else:
            refuse(reply.problems)
            if reply.failure:
                raise RunError(reply.failure)
    return signals[0] if signals else None


@contextmanager
def _passing_signals_to(worker: Worker) -> Iterator[list[int]]:
    """The first signal asks the worker to save and stop. A second Ctrl-C does not wait."""
    received: list[int] = []

    def pass_on(number: int) -> None:
        if number == signal.SIGINT and number in received:
            worker.kill()
        worker.send_signal(number)
        received.append(number)

    previous = handle_stop_signals(pass_on)
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
