"""Checks and runs what the launcher asks for. Each process of a run has one worker."""

import functools
import os
import signal
from contextlib import nullcontext
from typing import TYPE_CHECKING

from launcher.apps.script.worker import ScriptWork
from launcher.config.cluster import Queue
from launcher.errors import InputError, RunError, require_extra
from launcher.experiment.run import PAUSE, Stop
from launcher.trainer.checkpoints.quiet_failures import hide_echoes_of_failed_saves
from launcher.trainer.plan.planning import make_plan
from launcher.workers.attempt import Attempt
from launcher.workers.display import ConsoleHandler, logging_to
from launcher.workers.process_group import Peers
from launcher.workers.requests import Check, Compile, Export, Reply, Request, Train
from launcher.workers.signals import PAUSE_SIGNAL, handle_stop_signals

if TYPE_CHECKING:
    from launcher.trainer.worker import JaxWork


class Worker:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._stop: Stop | None = None
        hide_echoes_of_failed_saves()
        handle_stop_signals(self.note_signal)

    def note_signal(self, number: int) -> None:
        stop = Stop("cancelled", f"stopped by {signal.Signals(number).name}")
        self._stop = self._stop or (PAUSE if number == PAUSE_SIGNAL else stop)

    def serve(self, request: Request) -> Reply:
        os.environ.update(request.secrets)
        request.origin.enter()
        is_quiet = isinstance(request, Compile) or (isinstance(request, Train) and request.is_quiet)
        is_shown, level = self._peers.is_leader and not is_quiet, request.config.log.level
        try:
            with logging_to(ConsoleHandler(), level) if is_shown else nullcontext():
                return self._answer(request)
        except InputError as error:
            return Reply(problems=error.problems)
        except RunError as error:
            return Reply(failure=str(error))

    @functools.cached_property
    def _jax_work(self) -> "JaxWork":
        from launcher.trainer.worker import JaxWork  # a script's worker does without JAX

        return JaxWork(self._peers)

    def _answer(self, request: Request) -> Reply:
        plan, cluster = make_plan(request.config), request.config.cluster
        if isinstance(request, Compile):
            return Reply(memory=self._jax_work.measure_memory(plan))
        if isinstance(request, Export):
            self._jax_work.export(plan, request)
            return Reply()
        if not (plan.is_script or request.is_for_another_machine):
            self._jax_work.require_devices(plan)
        if request.config.log.wandb:
            require_extra("log.wandb", "wandb", "wandb")
        is_data_for_later = isinstance(cluster, Queue) and not cluster.prepare_data
        if isinstance(request, Check) and is_data_for_later and not plan.is_script:
            return self._jax_work.trace_on_shapes(plan, request.folder)
        assert isinstance(request, Check | Train)
        rebuild_cache = isinstance(request, Check) and request.rebuild_cache
        work: ScriptWork | JaxWork
        if plan.is_script:
            work = ScriptWork(request)
            checked = work.load(plan, rebuild_cache)
        else:
            work = self._jax_work
            checked = work.load(plan, rebuild_cache, request.folder)
        if not isinstance(request, Train):
            return checked
        attempt = Attempt(request, self._peers, lambda: self._stop)
        try:
            attempt.run(work.run)
        finally:
            self._stop = None  # a signal to this process alone is meant for this run alone
        return Reply(is_spent=attempt.has_crashed)
