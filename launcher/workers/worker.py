"""Checks and runs what the launcher asks for. Each process of a run has one worker."""

import logging
import os
import signal
from contextlib import nullcontext
from typing import Protocol

from launcher import plugins
from launcher.errors import InputError, MachineProblem, RunError
from launcher.experiment.run import PAUSE, Stop
from launcher.workers.allocator import rare_collections
from launcher.workers.attempt import Attempt, Ending
from launcher.workers.logs import ConsoleHandler, logging_to
from launcher.workers.process_group import ProcessGroup
from launcher.workers.requests import Reply, Request, Train
from launcher.workers.signals import PAUSE_SIGNAL, handle_stop_signals


class AppWorker(Protocol):
    """An app's side of a worker process. It may keep what the next run can use again."""

    def prepare(self, request: Request) -> Reply:
        """Load and check what a run needs, or answer a request of the app's own.

        A mistake in the user's code or data is an `InputError`.
        """

    def run(self, attempt: Attempt) -> Ending:
        """Carry out the run that was prepared last."""

    def machine_fault(self, error: Exception) -> str | None:
        """The reason to record, if this error from the app's libraries is the machine's fault."""


class Worker:
    def __init__(self, process_group: ProcessGroup) -> None:
        self._process_group = process_group
        self._stop: Stop | None = None
        self._apps: dict[str, AppWorker] = {}
        logging.raiseExceptions = False  # the log may be on a full disk, which the run reports once
        handle_stop_signals(self.note_signal)

    def note_signal(self, number: int) -> None:
        stop = Stop("cancelled", f"stopped by {signal.Signals(number).name}")
        self._stop = self._stop or (PAUSE if number == PAUSE_SIGNAL else stop)

    def serve(self, request: Request) -> Reply:
        os.environ.update(request.secrets)
        request.origin.enter()
        is_quiet = request.is_quiet
        is_shown, level = self._process_group.is_leader and not is_quiet, request.config.log.level
        try:
            with logging_to(ConsoleHandler(), level) if is_shown else nullcontext():
                return self._answer(request)
        except InputError as error:
            is_fault = any(isinstance(each, MachineProblem) for each in error.problems)
            return Reply(error.problems, failure_kind="machine" if is_fault else "program")
        except RunError as error:
            return Reply(failure=str(error))

    def _answer(self, request: Request) -> Reply:
        with rare_collections():
            if (name := request.spec.app) not in self._apps:
                self._apps[name] = plugins.load(plugins.APPS, name)().worker(self._process_group)
            checked = self._apps[name].prepare(request)
        if not isinstance(request, Train):
            return checked
        app = self._apps[name]
        attempt = Attempt(request, self._process_group, lambda: self._stop, app.machine_fault)
        try:
            attempt.run(app.run)
        finally:
            self._stop = None  # a signal to this process alone is meant for this run alone
        return Reply(is_spent=attempt.has_crashed)
