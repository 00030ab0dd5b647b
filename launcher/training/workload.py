"""Everything a run needs before it has a folder: its task, its data and its traced program."""

import dataclasses
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from launcher.config.targets import blaming, instantiate
from launcher.config.task import TaskSettings
from launcher.errors import InputError, refuse
from launcher.peers import Peers
from launcher.plan.run_plan import RunPlan
from launcher.plan.schedules import Curves, Length
from launcher.runners.xla.devices import find_mesh, own_devices, peak_flops
from launcher.runners.xla.runner import XlaRunner
from launcher.runners.xla.traced import TracedProgram
from launcher.tasks.protocol import Task, overrides
from launcher.training.cache import DataCache
from launcher.training.downloads import with_local_copies
from launcher.training.evaluation import Evaluator, metric_name
from launcher.training.infeed.batcher import Batcher, Blocks
from launcher.training.infeed.feeder import Feeder
from launcher.training.infeed.order import DataOrder
from launcher.training.infeed.splits import Split, load_splits


@dataclass(frozen=True)
class TaskData:
    task: Task
    cache: DataCache
    training: Split
    held_out: Split | None


@dataclass(frozen=True)
class Workload:
    plan: RunPlan
    data: TaskData
    batcher: Batcher
    order: DataOrder
    curves: Curves
    traced: TracedProgram
    runner: XlaRunner
    feeder: Feeder
    evaluator: Evaluator | None

    def build(self, steps: range) -> Blocks:
        return self.batcher.for_training(self.data.training, self.order, steps)

    def efficiency(self, examples_per_second: float) -> dict[str, float]:
        flops = self.traced.steps.flops_per_example * examples_per_second
        peak = peak_flops(self.plan.layout.machine, self.traced.mesh)
        figures = {"input_wait_share": self.feeder.wait_share(), "tflops_per_second": flops / 1e12}
        return figures | ({"flops_utilization": flops / peak} if peak else {})


def make_task(settings: TaskSettings, cache: DataCache) -> Task:
    task = instantiate("task", settings.target, with_local_copies(settings.arguments, cache))
    if not isinstance(task, Task):
        raise InputError(f"task._target_={settings.target}: should subclass launcher.Task")
    return task


def load_data(task: Task, settings: TaskSettings, cache: DataCache, is_generated: bool) -> TaskData:
    with blaming(f"task._target_={settings.target}"):
        if not is_generated:
            task.prepare(cache)
        return TaskData(task, cache, *load_splits(task, settings, is_generated))


def data_for_shapes(plan: RunPlan) -> TaskData:
    """A task that can generate an example is spared its preparation."""
    settings, cache = plan.config.task, DataCache(Path(str(plan.config.cache_dir)))
    task = make_task(settings, cache)
    return load_data(task, settings, cache, settings.data != "files" or overrides(task, "generate"))


def trace(plan: RunPlan, data: TaskData, mesh: Mesh) -> tuple[Batcher, TracedProgram]:
    settings = plan.config.task
    hosts = [host for host, _ in own_devices(plan.layout.machine, mesh)]
    with blaming(f"task._target_={settings.target}"):
        first = data.training.example(0, [0])
        batcher = Batcher(data.task, settings.passthrough, plan.layout, hosts, first)
        traced = TracedProgram(plan.program, plan.hyperparameters, data.task, batcher.example, mesh)
    return batcher, traced


class Workloads:
    """Runs that follow each other share their prepared data, and their program if they can."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._data: dict[str, TaskData] = {}
        self._traced: dict[str, tuple[Batcher, TracedProgram]] = {}

    def load(self, plan: RunPlan, rebuild_cache: bool = False) -> Workload:
        """Compiles nothing. A mistake in the data or the task's code is an `InputError`."""
        settings, mesh = plan.config.task, find_mesh(plan.layout.machine)
        if (task := repr(settings)) not in self._data or rebuild_cache:
            self._data, self._traced = {}, {}
            cache = DataCache(Path(str(plan.config.cache_dir)), rebuild_cache)
            is_generated = settings.data != "files"
            self._data[task] = load_data(make_task(settings, cache), settings, cache, is_generated)
        data = self._data[task]
        if (program := plan.program.key) not in self._traced:
            self._traced = {program: trace(plan, data, mesh)}
        return assemble(plan, data, *self._traced[program], self._peers)


def assemble(
    plan: RunPlan, data: TaskData, batcher: Batcher, traced: TracedProgram, peers: Peers
) -> Workload:
    config, layout = plan.config, plan.layout
    held_out = None if config.eval.max_examples == 0 else data.held_out
    refuse(_data_problems(plan, len(data.training), has_held_out=held_out is not None))
    order = DataOrder(
        len(data.training), layout.batch.global_size, config.seed, config.train.shuffle
    )
    curves = plan.curves(Length.of(config.train, order.steps_per_epoch))
    runner = XlaRunner(traced, plan.hyperparameters, curves.loss_scale(0), peers)
    feeder = Feeder(config.infeed, runner, peers)

    evaluator = None
    with blaming(f"task._target_={config.task.target}"):
        batcher.for_training(data.training, order, range(1))
        if held_out is not None:
            size = min(len(held_out), config.eval.max_examples or len(held_out))
            evaluator = Evaluator(
                held_out,
                size,
                batcher,
                layout,
                peers,
                feeder.build_ahead,
                lambda blocks: runner.evaluate(feeder.deliver(blocks)),
            )
            if peers.is_leader:
                _rehearse_evaluation(plan, evaluator, traced)
    return Workload(plan, data, batcher, order, curves, traced, runner, feeder, evaluator)


def _rehearse_evaluation(plan: RunPlan, evaluator: Evaluator, traced: TracedProgram) -> None:
    """Score blank predictions for one batch, to meet a slip in `score` before the training."""

    def blank_outputs(blocks: Blocks) -> Any:
        return jax.tree.map(
            lambda x: np.zeros(x.shape, x.dtype), traced.traced["evaluate"].out_info
        )

    # Scoring needs all rows, so this process plays every host.
    batcher = evaluator.batcher.for_hosts(range(plan.layout.machine.hosts))
    size = min(evaluator.size, plan.layout.batch.global_size)
    batcher.for_evaluation(evaluator.split, range(size))
    alone = dataclasses.replace(
        evaluator, size=size, batcher=batcher, peers=Peers(), run=blank_outputs
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            scores = alone()
    except (AttributeError, ImportError, KeyError, NameError, TypeError):
        raise
    except Exception:
        return  # a sound metric may well be undefined for a few blank predictions
    metric_name(plan.config.eval, scores)


def _data_problems(plan: RunPlan, examples: int, has_held_out: bool) -> list[str]:
    problems = []
    config, size = plan.config, plan.layout.batch.global_size
    if examples < size:
        problems.append(
            f"batch: the data gives {examples} training examples, fewer than one global batch of "
            f"{size}; give more data, or lower batch.micro or batch.global_size"
        )
    needs = {
        "eval.patience": config.eval.patience,
        "checkpoint.keep_best": config.checkpoint.keep_best,
    }
    for key, value in needs.items():
        if value and not has_held_out:
            problems.append(f"{key}: needs held-out examples, and the task has none; give it some")
    return problems
