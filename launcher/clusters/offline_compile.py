"""Compiling in a process of its own, in which libtpu looks for no TPU."""

import tempfile
from contextlib import closing

from launcher.clusters.requests import Compile, MemoryReport
from launcher.clusters.shares import Share
from launcher.clusters.worker_process import WorkerProcess
from launcher.errors import InputError, RunError, refuse
from launcher.experiment.origin import Origin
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


def compile_plan(plan: RunPlan, origin: Origin) -> MemoryReport:
    platform = plan.layout.machine.platform
    if plan.is_script:
        raise InputError("--compile: task=script has no step to compile; leave it out")
    with tempfile.TemporaryDirectory() as logs:
        environment = OFFLINE_TPU | {"TPU_LOG_DIR": logs} if platform == "tpu" else {}
        with closing(WorkerProcess(Share(environment=environment))) as worker:
            reply = worker.ask(Compile(plan.config, origin))
    if reply.death:
        raise RunError(f"{reply.death} while compiling")
    refuse(reply.problems)
    if reply.failure:
        raise RunError(reply.failure)
    assert reply.memory is not None
    return reply.memory
