"""From a plan and its data to the traced program."""

import dataclasses
import math
from collections.abc import Sequence

from jax.sharding import Mesh

from launcher.config.targets import as_problem
from launcher.trainer.data.batcher import Batcher
from launcher.trainer.data.narrowing import refuse_ruined_fields
from launcher.trainer.data.task_data import TaskData
from launcher.trainer.onnx.exporter import Exporter
from launcher.trainer.plan.run_plan import RunPlan
from launcher.trainer.runners.model import Model
from launcher.trainer.runners.protocol import TracedModel
from launcher.trainer.runners.runtimes import runtime_of
from launcher.trainer.runners.xla.devices import own_devices

# What runs with the same program share.
Traced = tuple[Batcher, TracedModel, Exporter]


def fit_inference_batch(plan: RunPlan, data: TaskData) -> RunPlan:
    """The plan, with the steps of an inference call merged, since no update lies between them."""
    if not plan.is_inference:
        return plan
    batch, size = plan.layout.batch, min(len(data.main), plan.config.eval.max_examples or math.inf)
    micro_steps = min(
        batch.accumulation * batch.device_iterations, math.ceil(size / batch.rows_per_micro_step)
    )
    micro_steps = 1 if plan.config.inference.low_latency else micro_steps
    return plan.with_layout(
        batch=dataclasses.replace(batch, accumulation=micro_steps, device_iterations=1)
    )


def mesh_of(plan: RunPlan) -> Mesh | None:
    """The plan's devices, or None for devices that JAX knows nothing of."""
    return runtime_of(plan).mesh(plan.layout.machine)


def make_batcher(plan: RunPlan, data: TaskData, hosts: Sequence[int]) -> Batcher:
    first = data.main.example(0, [0])
    return Batcher(data.task, plan.config.task.passthrough, plan.layout, hosts, first)


def trace(plan: RunPlan, data: TaskData, mesh: Mesh | None) -> Traced:
    machine, program = plan.layout.machine, plan.program
    hosts = [host for host, _ in own_devices(machine, mesh)] if mesh else [0]
    with as_problem(f"task._target_={plan.config.task.target}"):
        batcher = make_batcher(plan, data, hosts)
        traced = runtime_of(plan).trace(plan, data.task, batcher.example, mesh)
        model = Model(data.task, traced.parameters, program, training=not plan.is_inference)
        for split in filter(None, [data.main, None if plan.is_inference else data.held_out]):
            refuse_ruined_fields(split, batcher, model)
    return batcher, traced, Exporter(program, data.task, traced.parameters, batcher.example)
