"""A worker's side of a JAX task. It keeps the last data set and program for the next run."""

import gc
import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path

import jax
from jax.extend.backend import clear_backends

from launcher.config.targets import as_problem, locate, users_code_files
from launcher.config.task import ModelSize
from launcher.errors import InputError, refuse
from launcher.experiment.run import RunFolder
from launcher.trainer.checkpoints.saver import silence_repeats_of_save_errors
from launcher.trainer.data.padding import full_length, sampled_lengths
from launcher.trainer.data.task_data import data_for_shapes
from launcher.trainer.debug.eager import breakpoints
from launcher.trainer.debug.selection import tensor_bytes
from launcher.trainer.inference import run_inference
from launcher.trainer.memory_check import MemoryCheck
from launcher.trainer.onnx.model_file import export_run
from launcher.trainer.outputs import running
from launcher.trainer.plan.auto_layout import Measured, is_open
from launcher.trainer.plan.planning import make_plan
from launcher.trainer.plan.run_plan import RunPlan
from launcher.trainer.plan.schedules import host_calls
from launcher.trainer.requests import Checked, Compile, Export, MemoryReport
from launcher.trainer.runners.protocol import TracedModel
from launcher.trainer.runners.runtimes import runtime_of
from launcher.trainer.runners.xla.devices import configure_jax
from launcher.trainer.runners.xla.failures import machine_fault
from launcher.trainer.tracing import fit_to_task, mesh_of, trace
from launcher.trainer.training import Training
from launcher.trainer.workload import TrainingWorkload, Workload, Workloads
from launcher.workers.attempt import Attempt, Ending
from launcher.workers.process_group import ProcessGroup
from launcher.workers.requests import Check, Reply, Request, Train

logger = logging.getLogger(__name__)


class TrainerWorker:
    def __init__(self, process_group: ProcessGroup) -> None:
        self._process_group = process_group
        self._is_configured = False
        silence_repeats_of_save_errors()
        self._workloads = Workloads(process_group)
        self._workload: Workload | None = None

    def prepare(self, request: Request) -> Reply:
        plan = request.spec
        assert isinstance(plan, RunPlan)
        with _breakpoints_for(plan):
            return self._prepare(request, plan)

    def _prepare(self, request: Request, plan: RunPlan) -> Reply:
        if isinstance(request, Compile):
            return Reply(result=self._measure_memory(plan))
        if isinstance(request, Export):
            jax.config.update("jax_platforms", "cpu")
            export_run(plan, request)
            return Reply()
        assert isinstance(request, Check | Train)
        if request.is_for_another_machine:
            plan = _on_virtual_devices(plan)
        else:
            runtime_of(plan).require_software(plan)
        run, cluster = request.folder, plan.config.cluster
        if isinstance(request, Train):
            return self._load(plan, False, run)
        if request.lacks_inputs:
            return self._check_without_inputs(plan)
        if not cluster.prepares_data_at_launch:
            return self._trace_on_shapes(plan, run)
        return self._load(plan, request.rebuild_cache, run)

    def _measure_memory(self, plan: RunPlan) -> MemoryReport:
        self._configure(plan, is_offline=True)
        return MemoryCheck(plan).report()

    def _check_without_inputs(self, plan: RunPlan) -> Reply:
        """A built-in task can be traced without its files. The user's own may need them."""
        locate("task", plan.config.task.target)
        try:
            return self._trace_on_shapes(plan, None)
        except InputError as error:
            if plan.config.task.TARGET is not None:
                raise
            logger.warning("the task is checked when its inputs exist; without them: %s", error)
            return Reply(code_files=users_code_files(), result=Checked(0, 0))

    def _trace_on_shapes(self, plan: RunPlan, run: RunFolder | None) -> Reply:
        self._configure(plan, is_offline=False)
        data = data_for_shapes(plan, run)
        _, traced, _ = trace(fit_to_task(plan, data), data, mesh_of(plan))
        return Reply(
            code_files=users_code_files(),
            result=Checked(_checkpoint_bytes(traced), tensor_bytes(plan, traced)),
        )

    def _load(self, plan: RunPlan, rebuild_cache: bool, run: RunFolder | None) -> Reply:
        self._configure(plan, is_offline=False)
        self._workload, problems = None, []
        gc.collect()  # the last run's state must leave the devices before the next one's comes
        try:
            rebuilds = rebuild_cache and self._process_group.is_leader
            self._workload = self._workloads.load(plan, rebuilds, run)
        except InputError as error:
            problems = error.problems
        # A problem that only one rank has must stop them all.
        refuse(problem for found in self._process_group.all_gather(problems) for problem in found)
        workload = self._workload
        assert workload is not None
        return Reply(
            data={"examples": workload.data.examples, "prepared": workload.data.cache.entries},
            code_files=users_code_files(),
            result=Checked(
                _checkpoint_bytes(workload.traced),
                tensor_bytes(workload.plan, workload.traced, workload),
                _measured(workload) if is_open(plan) else None,
            ),
        )

    def machine_fault(self, error: Exception) -> str | None:
        return machine_fault(error)

    def run(self, attempt: Attempt) -> Ending:
        assert self._workload is not None
        return run_workload(self._workload, attempt)

    def _configure(self, plan: RunPlan, is_offline: bool) -> None:
        if not self._is_configured:
            # Under a user's mpiexec this process has also planned, which runs their own schedule.
            clear_backends()
            cache_dir = Path(str(plan.config.cache_dir))
            configure_jax(plan.layout.machine, cache_dir, self._process_group, is_offline)
            self._is_configured = True


def _on_virtual_devices(plan: RunPlan) -> RunPlan:
    """The plan for a check on this host. What JAX does not run needs no devices to be checked."""
    hardware = plan.config.hardware
    if hardware.kind == "cpu" or not plan.layout.machine.backend.uses_xla:
        return plan
    simulated = hardware.model_copy(update={"simulate": True})
    return make_plan(plan.config.model_copy(update={"hardware": simulated}))


def _measured(workload: Workload) -> Measured:
    traced, data = workload.traced, workload.data
    padding = workload.plan.config.task.skippable_padding
    positions = full_length(workload.batcher.example.fields, padding) if padding else None
    size = ModelSize(traced.parameters.count, traced.flops_per_example, positions)
    with as_problem(f"task._target_={workload.plan.config.task.target}"):
        lengths = sampled_lengths(data.main, workload.batcher, padding) if padding else ()
    return Measured(size, data.examples, lengths)


def _checkpoint_bytes(traced: TracedModel) -> int:
    if traced.program.update_rule is None:
        return 0
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(traced.plain_shapes))


def run_workload(workload: Workload, attempt: Attempt) -> Ending:
    with running(workload, attempt.writer, "reports"), _breakpoints_for(workload.plan):
        return _run(workload, attempt)


def _breakpoints_for(plan: RunPlan) -> AbstractContextManager[None]:
    """Under `debug.eager`, only the eager passes stop at a breakpoint."""
    return breakpoints(are_on=False) if plan.config.debug.eager else nullcontext()


def _run(workload: Workload, attempt: Attempt) -> Ending:
    infeed = workload.plan.config.infeed
    if infeed.skip_enqueue:
        return _compile_only(workload)
    if not isinstance(workload, TrainingWorkload):
        return run_inference(workload, attempt)
    if infeed.benchmark_only:
        return _measure_input(workload, attempt.check_in)
    return Training(workload, attempt).run()


def _compile_only(workload: Workload) -> Ending:
    """The dry run of `infeed.skip_enqueue`, which compiles the step and feeds nothing."""
    workload.runner.compile()
    reason = "infeed.skip_enqueue: the step was compiled on shapes, and nothing was fed"
    return {"state": "finished", "reason": reason}


def _measure_input(workload: TrainingWorkload, is_asked_to_stop: Callable[[], bool]) -> Ending:
    """The dry run of `infeed.benchmark_only`, which times the input and trains nothing."""
    batch, steps = workload.plan.layout.batch, workload.schedules.length.steps
    calls = host_calls(0, steps, batch.device_iterations)
    started, done = time.perf_counter(), 0
    with closing(workload.feeder.build_ahead(workload.build, workload.read(calls))) as built:
        for call, _ in built:
            done = call.stop
            if is_asked_to_stop():
                break
    rate = done * batch.global_size / (time.perf_counter() - started)
    logger.info("the input gives %s examples/s", f"{rate:,.0f}")
    return {
        "state": "finished" if done == steps or workload.is_out_of_data(done) else "cancelled",
        "reason": "infeed.benchmark_only: batches were built, and nothing was trained",
        "steps_done": done,
        "metrics": {"input_examples_per_second": rate},
    }
