"""From a plan and its data to the traced program."""

import dataclasses
import math
from collections.abc import Sequence

from jax.sharding import Mesh

from launcher.config.targets import as_problem
from launcher.errors import InputError, refuse
from launcher.tasks.protocol import BatchTask
from launcher.trainer.data.batcher import Batcher
from launcher.trainer.data.narrowing import refuse_ruined_fields
from launcher.trainer.data.padding import padding_problems, reads_padding
from launcher.trainer.data.splits import StreamSplit
from launcher.trainer.data.task_data import TaskData
from launcher.trainer.debug.eager import looking_at_a_failure
from launcher.trainer.onnx.exporter import Exporter
from launcher.trainer.plan.infeed import check_data_shards
from launcher.trainer.plan.planning import make_plan
from launcher.trainer.plan.run_plan import RunPlan
from launcher.trainer.runners.batch_model import make_model
from launcher.trainer.runners.model import wants_step
from launcher.trainer.runners.protocol import TracedModel
from launcher.trainer.runners.runtimes import runtime_of
from launcher.trainer.runners.xla.devices import own_devices

# What runs with the same program share.
Traced = tuple[Batcher, TracedModel, Exporter]


def fit_to_task(plan: RunPlan, data: TaskData) -> RunPlan:
    """The plan, with what only the task's class and its data can tell."""
    config, is_batch_task = plan.config, isinstance(data.task, BatchTask)
    if config.task.is_batch_task != is_batch_task:
        task = config.task.model_copy(update={"is_batch_task": is_batch_task})
        plan = make_plan(config.model_copy(update={"task": task}), plan.context)
    if isinstance(data.main, StreamSplit):
        infeed, size = plan.layout.infeed, plan.layout.batch.global_size
        refuse(check_data_shards(infeed, data.main.shards, size))
        plan = plan.with_layout(infeed=dataclasses.replace(infeed, is_interleaved=True))
    if 0 < (scored := scored_examples(plan, data)) < (plan.layout.batch.group or 0):
        plan = plan.with_layout(held_out_group=scored)
    return _with_merged_steps(plan, data) if plan.is_inference else plan


def scored_examples(plan: RunPlan, data: TaskData) -> int:
    held_out = len(data.held_out or ())
    return min(held_out, plan.config.eval.max_examples or held_out)


def _with_merged_steps(plan: RunPlan, data: TaskData) -> RunPlan:
    """The plan, with the steps of an inference call merged, since no update lies between them."""
    batch, size = plan.layout.batch, scored_examples(plan, data)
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


def own_hosts(plan: RunPlan, mesh: Mesh | None) -> list[int]:
    """The hosts that this process plays."""
    return [host for host, _ in own_devices(plan.layout.machine, mesh)] if mesh else [0]


def make_batcher(plan: RunPlan, data: TaskData, hosts: Sequence[int]) -> Batcher:
    task, settings, first = data.task, plan.config.task, data.main.example(0, [0])
    has_step = isinstance(task, BatchTask) or wants_step(task, settings)
    return Batcher(task, settings.passthrough, plan.layout, hosts, first, has_step)


def trace(plan: RunPlan, data: TaskData, mesh: Mesh | None) -> Traced:
    program, hosts = plan.program, own_hosts(plan, mesh)
    with as_problem(f"task._target_={plan.config.task.target}"):
        batcher = make_batcher(plan, data, hosts)
        refuse(
            f"task: a row of {name} from collate() depends on the other rows or on chance, so the "
            "layout would change the answer; mix examples in the predict() of a "
            "launcher.BatchTask, and draw noise in augment()"
            for name in batcher.dependent_fields(data.main)[:1]
        )
        padding = plan.config.task.skip_padding and plan.config.task.skippable_padding
        if padding:
            refuse(padding_problems(batcher.example.fields, padding, plan.layout.length_buckets))
        with looking_at_a_failure(plan, data.task, batcher.example):
            traced = runtime_of(plan).trace(plan, data.task, batcher.example, mesh)
        model = make_model(data.task, traced.parameters, program, training=not plan.is_inference)
        for split in filter(None, [data.main, None if plan.is_inference else data.held_out]):
            refuse_ruined_fields(split, batcher, model)
        if padding and (buckets := plan.layout.length_buckets):
            wide = dataclasses.replace(program, precision="float32")
            tried = make_model(data.task, traced.parameters.in_float32(), wide, training=True)
            if reads_padding(tried, data.main, batcher, padding, buckets):
                raise InputError(
                    "task.skip_padding: an example's losses change when its padding is cut off; "
                    "pad at the end, mask the padding in the model and in losses(), and draw any "
                    "noise at the full length, or leave the key out"
                )
    return batcher, traced, Exporter(program, data.task, traced.parameters, batcher.example)
