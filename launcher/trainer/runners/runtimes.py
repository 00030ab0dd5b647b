"""The runtimes, by the names that backends give them."""

from typing import Any

from launcher.trainer.plan.run_plan import RunPlan
from launcher.trainer.runners.ipu.runner import PopartRuntime
from launcher.trainer.runners.protocol import Runtime
from launcher.trainer.runners.xla.runner import XlaRuntime

RUNTIMES: dict[str, Runtime[Any]] = {"xla": XlaRuntime(), "popart": PopartRuntime()}


def runtime_of(plan: RunPlan) -> Runtime[Any]:
    return RUNTIMES[plan.layout.machine.backend.runtime]
