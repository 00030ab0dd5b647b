"""The worker process. It checks and runs what the launcher sends it, and dies with the launcher."""

import logging
import os
import queue
import signal
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from types import FrameType

from launcher.clusters.requests import Check, Reply, Request
from launcher.config.targets import allow_imports_from
from launcher.errors import InputError, RunError
from launcher.plan.run_plan import make_plan
from launcher.runners.xla.devices import configure_jax
from launcher.training.attempt import run_attempt
from launcher.training.display import ConsoleHandler, logging_to
from launcher.training.workload import Workload, load_workload


class Worker:
    def __init__(self) -> None:
        self._workload: Workload | None = None
        self._stop_reason: str | None = None
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._note_signal)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})

    def _note_signal(self, number: int, frame: FrameType | None) -> None:
        self._stop_reason = self._stop_reason or f"stopped by {signal.Signals(number).name}"

    def serve(self, request: Request) -> Reply:
        allow_imports_from(request.import_dirs)
        try:
            with logging_to(ConsoleHandler(), request.config.log.level):
                workload = self._load(request)
                if not isinstance(request, Check):
                    run_attempt(request.folder, workload, lambda: self._stop_reason)
        except InputError as error:
            return Reply(problems=error.problems)
        except RunError as error:
            return Reply(failure=str(error))
        return Reply(steps=workload.curves.length.steps)

    def _load(self, request: Request) -> Workload:
        if self._workload is None or self._workload.plan.config != request.config:
            plan = make_plan(request.config)
            if self._workload is None:
                configure_jax(plan.program, Path(str(request.config.cache_dir)))
            rebuild = isinstance(request, Check) and request.rebuild_cache
            self._workload = load_workload(plan, rebuild)
        return self._workload


def _listen(connection: Connection, requests: "queue.Queue[Request]") -> None:
    try:
        while True:
            requests.put(connection.recv())
    except (EOFError, OSError):
        # The launcher is done with us, or was killed. Files are safe to leave at any moment.
        os._exit(0)


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    requests: queue.Queue[Request] = queue.Queue()
    threading.Thread(target=_listen, args=(connection, requests), daemon=True).start()
    logging.getLogger("absl").setLevel(logging.ERROR)
    worker = Worker()
    while True:
        reply = worker.serve(requests.get())
        sys.stdout.flush()
        connection.send(reply)


if __name__ == "__main__":
    main()
