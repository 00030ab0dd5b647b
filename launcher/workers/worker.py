"""Checks and runs what the launcher asks for. Each process of a run has one worker."""

import functools
import os
import signal
from contextlib import nullcontext
from typing import TYPE_CHECKING

from launcher.apps.script.worker import ScriptWorker
from launcher.config.cluster import Queue
from launcher.errors import InputError, RunError, require_extra
from launcher.experiment.run import PAUSE, Stop
from launcher.trainer.checkpoints.quiet_failures import silence_repeats_of_save_errors
from launcher.trainer.plan.planning import make_plan
from launcher.workers.attempt import Attempt
from launcher.workers.display import ConsoleHandler, logging_to
from launcher.workers.process_group import ProcessGroup
from launcher.workers.requests import Check, Compile, Export, Reply, Request, Train
from launcher.workers.signals import PAUSE_SIGNAL, handle_stop_signals

if TYPE_CHECKING:
    from launcher.trainer.worker import TrainerWorker


class Worker:
    def __init__(self, process_group: ProcessGroup) -> None:
        self._process_group = process_group
        self._stop: Stop | None = None
        silence_repeats_of_save_errors()
        handle_stop_signals(self.note_signal)

    def note_signal(self, number: int) -> None:
        stop = Stop("cancelled", f"stopped by {signal.Signals(number).name}")
        self._stop = self._stop or (PAUSE if number == PAUSE_SIGNAL else stop)

    def serve(self, request: Request) -> Reply:
        os.environ.update(request.secrets)
        request.origin.enter()
        is_quiet = isinstance(request, Compile) or (isinstance(request, Train) and request.is_quiet)
        is_shown, level = self._process_group.is_leader and not is_quiet, request.config.log.level
        try:
            with logging_to(ConsoleHandler(), level) if is_shown else nullcontext():
                return self._answer(request)
        except InputError as error:
            return Reply(problems=error.problems)
        except RunError as error:
            return Reply(failure=str(error))

    @functools.cached_property
    def _jax_work(self) -> "TrainerWorker":
        from launcher.trainer.worker import TrainerWorker  # a script's worker does without JAX

        return TrainerWorker(self._process_group)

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
        work: ScriptWorker | TrainerWorker
        if plan.is_script:
            work = ScriptWorker(request)
            checked = work.load(plan, rebuild_cache)
        else:
            work = self._jax_work
            checked = work.load(plan, rebuild_cache, request.folder)
        if not isinstance(request, Train):
            return checked
        attempt = Attempt(request, self._process_group, lambda: self._stop)
        try:
            attempt.run(work.run)
        finally:
            self._stop = None  # a signal to this process alone is meant for this run alone
        return Reply(is_spent=attempt.has_crashed)
