"""Compiling in a process of its own, which looks for no TPU or GPU if the config describes them."""

import importlib.util
import os
import re
import tempfile
from contextlib import closing

from launcher.clusters.requests import Compile, MemoryReport
from launcher.clusters.shares import Share
from launcher.clusters.worker_process import WorkerProcess
from launcher.config.cluster import ClusterSettings, Kubernetes, Queue, pod_variables
from launcher.errors import InputError, RunError, needs_extra, refuse
from launcher.experiment.origin import Origin
from launcher.plan.gpu import ALLOCATOR_VARIABLE, FRACTION_VARIABLES
from launcher.plan.machine import Machine
from launcher.plan.run_plan import RunPlan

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


def can_compile_offline(machine: Machine) -> bool:
    """Whether the config names the devices, and their compiler is installed."""
    modules = COMPILER_MODULES[machine.kind] if machine.is_described else []
    return any(map(importlib.util.find_spec, modules))


def compile_plan(plan: RunPlan, origin: Origin) -> MemoryReport:
    machine = plan.layout.machine
    if plan.is_script:
        raise InputError("--compile: task=script has no step to compile; leave it out")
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
        with closing(WorkerProcess(Share(environment=environment))) as worker:
            reply = worker.ask(Compile(plan.config, origin))
    if reply.death:
        raise RunError(f"{reply.death} while compiling")
    refuse(reply.problems)
    if reply.failure:
        raise RunError(reply.failure)
    assert reply.memory is not None
    return reply.memory


def _allocator_variables(cluster: ClusterSettings) -> dict[str, str]:
    """What limits JAX's memory where the run will be, which for a job need not be as it is here."""
    if not isinstance(cluster, Queue):
        return {}
    variables = {}
    in_pod = pod_variables(cluster.pod) if isinstance(cluster, Kubernetes) else {}
    for name in (*FRACTION_VARIABLES, ALLOCATOR_VARIABLE):
        is_passed = name in cluster.env or getattr(cluster, "inherit_env", False)
        exported = rf"^[^#]*\bexport\b[^#]*\s{name}=[\"']?([\w.]+)"
        in_setup = [found[1] for line in cluster.setup if (found := re.search(exported, line))]
        at_start = in_pod.get(name, os.environ.get(name, "") if is_passed else "")
        variables[name] = in_setup[-1] if in_setup else at_start
    variables[ALLOCATOR_VARIABLE] = variables[ALLOCATOR_VARIABLE] or "default"
    return variables
