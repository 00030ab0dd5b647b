"""`plan --compile`: build the real train step with the backend's compiler, and see if it fits."""

from collections.abc import Iterator
from dataclasses import replace

from launcher.config.values import format_bytes
from launcher.errors import InputError
from launcher.trainer.data.task_data import data_for_shapes
from launcher.trainer.debug.selection import tensor_bytes
from launcher.trainer.plan.batch import divisors
from launcher.trainer.plan.planning import make_plan
from launcher.trainer.plan.run_plan import RunPlan
from launcher.trainer.requests import MemoryReport
from launcher.trainer.runners.runtimes import runtime_of
from launcher.trainer.runners.xla.devices import described_mesh
from launcher.trainer.tracing import fit_to_task, mesh_of, trace


class MemoryCheck:
    def __init__(self, plan: RunPlan) -> None:
        self._plan, machine = plan, plan.layout.machine
        self._mesh = described_mesh(machine) if machine.is_described else mesh_of(plan)
        self._data = data_for_shapes(plan)

    def report(self) -> MemoryReport:
        """The step's memory. If it is too much, an `InputError` names a batch that would fit."""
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
        rest = f"batch.accumulation={batch.accumulation}"
        if self._plan.config.auto_layout.micro:  # its replicas are no factor of the global batch
            rest = f"batch.global_size={batch.global_size}"
        return f"batch.micro={batch.micro} {rest} keeps the global batch, and fits"

    def _smaller_plans(self) -> Iterator[RunPlan]:
        config, batch = self._plan.config, self._plan.layout.batch
        for micro in divisors(batch.micro * batch.accumulation):
            if micro < batch.micro:
                sizes = {"micro": micro, "accumulation": None, "replicas": batch.replicas}
                settings = config.batch.model_copy(
                    update=sizes | {"global_size": batch.global_size}
                )
                changes: dict[str, object] = {"batch": settings}
                if (auto := config.auto_layout).micro:
                    changes = {"auto_layout": auto.model_copy(update={"micro": micro})}
                try:
                    yield make_plan(config.model_copy(update=changes))
                except InputError:  # a micro batch that this infeed cannot cut
                    continue

    def _measure(self, plan: RunPlan) -> MemoryReport:
        plan = fit_to_task(plan, self._data)
        _, traced, _ = trace(plan, self._data, self._mesh)
        report = runtime_of(plan).measure_memory(traced, plan, self._data.held_out is not None)
        return replace(report, tensor_bytes=tensor_bytes(plan, traced))
