"""Checks and runs what the launcher asks for. Each process of a run has one worker."""

import logging
import os
import signal
from contextlib import nullcontext, suppress
from pathlib import Path

from launcher.clusters.requests import Check, Compile, Reply, Request, Train
from launcher.clusters.signals import handle_stop_signals
from launcher.config.targets import allow_imports_from, users_code_files
from launcher.errors import InputError, RunError, refuse
from launcher.peers import Peers
from launcher.plan.run_plan import make_plan
from launcher.runners.xla.devices import configure_jax
from launcher.training.attempt import run_attempt
from launcher.training.display import ConsoleHandler, logging_to
from launcher.training.memory_check import MemoryCheck
from launcher.training.workload import Workload, load_workload


class Worker:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._is_configured = False
        self._workload: Workload | None = None
        self._stop_reason: str | None = None
        logging.getLogger("absl").setLevel(logging.ERROR)
        handle_stop_signals(self.note_signal)

    def note_signal(self, number: int) -> None:
        self._stop_reason = self._stop_reason or f"stopped by {signal.Signals(number).name}"

    def serve(self, request: Request) -> Reply:
        allow_imports_from(request.origin.import_dirs)
        with suppress(OSError):  # a task may open relative paths of its own
            os.chdir(request.origin.working_dir)
        is_shown = self._peers.is_leader and not isinstance(request, Compile)
        try:
            with (
                logging_to(ConsoleHandler(), request.config.log.level)
                if is_shown
                else nullcontext()
            ):
                return self._answer(request)
        except InputError as error:
            return Reply(problems=error.problems)
        except RunError as error:
            return Reply(failure=str(error))

    def _answer(self, request: Request) -> Reply:
        plan = make_plan(request.config)
        if not self._is_configured:
            cache_dir, is_offline = Path(str(plan.config.cache_dir)), isinstance(request, Compile)
            configure_jax(plan.layout.machine, cache_dir, self._peers, is_offline)
            self._is_configured = True
        if isinstance(request, Compile):
            return Reply(memory=MemoryCheck(plan).report())

        problems = []
        if self._workload is None or self._workload.plan.config != plan.config:
            rebuild = isinstance(request, Check) and request.rebuild_cache and self._peers.is_leader
            try:
                self._workload = load_workload(plan, self._peers, rebuild)
            except InputError as error:
                problems = error.problems
        # A problem that only one rank has must stop them all.
        refuse(problem for found in self._peers.all_gather(problems) for problem in found)
        assert self._workload is not None
        if isinstance(request, Train):
            run_attempt(request.folder, self._workload, self._peers, lambda: self._stop_reason)
        data = {
            "examples": self._workload.order.examples,
            "prepared": self._workload.data.cache.entries,
        }
        return Reply(
            steps=self._workload.curves.length.steps, data=data, code_files=users_code_files()
        )
