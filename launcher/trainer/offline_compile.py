"""Compiling in a process of its own, which looks for no TPU or GPU if the config describes them."""

import importlib.util
import os
import tempfile
from contextlib import closing

from launcher.config.cluster import ClusterSettings
from launcher.errors import InputError, RunError, needs_extra, refuse
from launcher.experiment.origin import Origin
from launcher.trainer.plan.gpu import ALLOCATOR_VARIABLE, FRACTION_VARIABLES
from launcher.trainer.plan.machine import Machine
from launcher.trainer.plan.run_plan import RunPlan
from launcher.trainer.requests import Compile, MemoryReport
from launcher.workers.allocation import Allocation
from launcher.workers.worker_process import WorkerProcess

WAY_PAST = "cluster.check_memory=false submits without compiling"

# Without these, libtpu asks a cloud metadata server, and refuses to be loaded twice at once.
# The type and the host name only silence its complaints, and need not match the target.
OFFLINE_TPU = {
    "TPU_SKIP_MDS_QUERY": "1",
    "NO_GCE_CHECK": "true",
    "JAX_PLATFORMS": "cpu",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
# XLA would log at length that a step is too large, which the report says better.
OFFLINE_GPU = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "TF_CPP_MIN_LOG_LEVEL": "3"}

COMPILER_MODULES = {"tpu": ["libtpu"], "gpu": ["jax_cuda12_plugin", "jax_cuda13_plugin"]}


class MemoryChecks:
    """Compiles each program once, to see whether it fits its devices."""

    def __init__(self) -> None:
        self._outcomes: dict[tuple[str, Origin], MemoryReport | InputError] = {}

    def report(self, plan: RunPlan, origin: Origin) -> MemoryReport:
        """Raises an `InputError` if the step, or that of the validation after it, does not fit."""
        report = self._of_program(plan, origin)
        if plan.validation and plan.layout.machine.is_described:
            try:
                self._of_program(plan.validation, origin)
            except InputError as error:
                raise InputError(*(f"validation: {each}" for each in error.problems)) from None
        return report

    def problems_before_submitting(self, plan: RunPlan, origin: Origin) -> list[str]:
        """There are none also where this machine cannot tell."""
        is_wanted = plan.config.cluster.checks_memory_at_launch
        if not (is_wanted and can_compile_offline(plan.layout.machine)):
            return []
        if (plan.program.key, origin) not in self._outcomes:
            print("compiling a program to check its memory", flush=True)
        try:
            self.report(plan, origin)
        except InputError as error:
            return [f"{problem}\n    {WAY_PAST}" for problem in error.problems]
        except RunError as error:
            raise RunError(f"{error}\n{WAY_PAST}") from None
        return []

    def _of_program(self, plan: RunPlan, origin: Origin) -> MemoryReport:
        if (key := (plan.program.key, origin)) not in self._outcomes:
            try:
                self._outcomes[key] = compile_plan(plan, origin)
            except InputError as error:
                self._outcomes[key] = error
        if isinstance(outcome := self._outcomes[key], InputError):
            raise outcome
        return outcome


def can_compile_offline(machine: Machine) -> bool:
    """Whether the config names the devices, and their compiler is installed."""
    modules = COMPILER_MODULES[machine.kind] if machine.is_described else []
    return any(map(importlib.util.find_spec, modules))


def compile_plan(plan: RunPlan, origin: Origin) -> MemoryReport:
    machine = plan.layout.machine
    with tempfile.TemporaryDirectory() as logs:
        environment = OFFLINE_TPU | {"TPU_LOG_DIR": logs} if machine.platform == "tpu" else {}
        if machine.gpu:
            environment = _allocator_variables(plan.config.cluster)
        if machine.gpu and machine.is_described:
            if not can_compile_offline(machine):
                raise InputError(f"hardware: compiling for a GPU {needs_extra('gpu-compiler')}")
            # Triton's matrix products need autotuning, and so a GPU.
            flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_enable_triton_gemm=false"
            environment |= OFFLINE_GPU | {"XLA_FLAGS": flags.strip()}
        with closing(WorkerProcess(Allocation(environment=environment))) as worker:
            reply = worker.ask(Compile(plan, origin, is_quiet=True))
    if reply.death:
        raise RunError(f"{reply.death} while compiling")
    refuse(reply.problems)
    if reply.failure:
        raise RunError(reply.failure)
    return reply.result


def _allocator_variables(cluster: ClusterSettings) -> dict[str, str]:
    """What limits JAX's memory where the run will be, which for a job need not be as it is here."""
    if not cluster.is_queued:
        return {}
    names = (*FRACTION_VARIABLES, ALLOCATOR_VARIABLE)
    variables = {name: cluster.variable_in_run(name) for name in names}
    variables[ALLOCATOR_VARIABLE] = variables[ALLOCATOR_VARIABLE] or "default"
    return variables
