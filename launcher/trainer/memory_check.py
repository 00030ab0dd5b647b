"""`plan --compile`: build the real train step with the backend's compiler, and see if it fits."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax

from launcher.config.values import format_bytes
from launcher.errors import InputError, RunError
from launcher.trainer.data.task_data import data_for_shapes
from launcher.trainer.debug.tensor_space import tensor_bytes
from launcher.trainer.plan.batch import divisors
from launcher.trainer.plan.planning import make_plan
from launcher.trainer.plan.run_plan import RunPlan
from launcher.trainer.requests import MemoryReport
from launcher.trainer.runners.ipu.program import IpuProgram
from launcher.trainer.runners.ipu.runner import IpuRunner
from launcher.trainer.runners.xla.devices import described_mesh, find_mesh, memory_limit
from launcher.trainer.runners.xla.traced import TracedProgram
from launcher.trainer.tracing import as_called, trace
from launcher.wording import first_line

UNITS = {"B": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


class MemoryCheck:
    def __init__(self, plan: RunPlan) -> None:
        self._plan, machine = plan, plan.layout.machine
        self._mesh = described_mesh(machine) if machine.is_described else find_mesh(machine)
        self._data = data_for_shapes(plan)

    def report(self) -> MemoryReport:
        """Raises an `InputError`, with a batch that would fit, if this one does not."""
        report = self._measure(self._plan)
        if report.fits:
            return report
        needed, limit = report.peak_memory_bytes, report.memory_limit_bytes
        raise InputError(
            f"batch.micro={self._plan.layout.batch.micro}: the step needs {needed:,} bytes "
            f"({format_bytes(needed)}) per device, and {limit:,} ({format_bytes(limit)}) are "
            f"available; {self._way_out(report)}"
        )

    def _way_out(self, too_large: MemoryReport) -> str:
        smaller = list(self._smaller_plans())
        fitting = smaller[0] if smaller else None
        if fitting is None or not (least := self._measure(fitting)).fits:
            return (
                "no smaller micro batch fits either. Try execution_mode=fsdp, pipeline or phased, "
                "execution_mode.recompute=true, or larger hardware"
            )
        # A compile can take a minute, so only try the sizes that a straight line says will fit.
        low, high = fitting.layout.batch.micro, self._plan.layout.batch.micro
        slope = max(too_large.peak_memory_bytes - least.peak_memory_bytes, 1) / (high - low)
        largest = low + (least.memory_limit_bytes - least.peak_memory_bytes) / slope
        likely = [plan for plan in reversed(smaller[1:]) if plan.layout.batch.micro <= largest]
        batch = next((plan for plan in likely if self._measure(plan).fits), fitting).layout.batch
        return (
            f"batch.micro={batch.micro} batch.accumulation={batch.accumulation} keeps the global "
            "batch, and fits"
        )

    def _smaller_plans(self) -> Iterator[RunPlan]:
        config, batch = self._plan.config, self._plan.layout.batch
        for micro in divisors(batch.micro * batch.accumulation):
            if micro < batch.micro:
                sizes = {"micro": micro, "accumulation": None, "replicas": batch.replicas}
                settings = config.batch.model_copy(
                    update=sizes | {"global_size": batch.global_size}
                )
                try:
                    yield make_plan(config.model_copy(update={"batch": settings}))
                except InputError:  # a micro batch that this infeed cannot cut
                    continue

    def _measure(self, plan: RunPlan) -> MemoryReport:
        _, traced, _ = trace(as_called(plan, self._data), self._data, self._mesh)
        assert isinstance(traced, TracedProgram)
        limit, parameters = memory_limit(plan.layout.machine, self._mesh), traced.parameters.count
        try:
            figures = traced.compiled(traced.main_step).memory_analysis()
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                words = first_line(error)[:300]
                raise InputError(
                    f"hardware: the compiler cannot build this plan: {words}"
                ) from None
            return MemoryReport(max(_bytes_named_in(str(error)), limit + 1), limit, 0, parameters)

        on_host = figures.host_argument_size_in_bytes + figures.host_temp_size_in_bytes
        peak = traced.peak_bytes(figures)
        return MemoryReport(
            peak, limit, on_host, parameters, tensor_bytes=tensor_bytes(plan, traced)
        )


def check_for_an_ipu(plan: RunPlan) -> MemoryReport:
    """Lowering checks the graphs and the least memory they take. Only an SDK can compile them."""
    data = data_for_shapes(plan)
    plan = as_called(plan, data)
    _, lowered, _ = trace(plan, data, None)
    assert isinstance(lowered, IpuProgram) and plan.program.ipu
    if data.held_out is not None:
        lowered.scoring()
    if has_sdk := plan.program.ipu.python is not None:
        runner = IpuRunner(lowered, plan)
        with tempfile.TemporaryDirectory() as reports, runner.running(Path(reports)):
            try:
                runner.compile()
            except RunError as error:
                raise InputError(f"hardware: {error}") from None
    least, count = max(lowered.least_bytes.values()), lowered.parameters.count
    saved = tensor_bytes(plan, lowered)
    return MemoryReport(least, lowered.chip_bytes, 0, count, True, has_sdk, saved)


def _bytes_named_in(message: str) -> int:
    """The largest size in the first lines of the compiler's refusal, which is what it wanted."""
    sizes = re.findall(r"(\d+(?:\.\d+)?)([BKMGT])i?B?\b", message[:400])
    sizes += [(number, "B") for number in re.findall(r"size=(\d+)", message[:400])]
    return max((int(float(number) * UNITS[unit]) for number, unit in sizes), default=0)
