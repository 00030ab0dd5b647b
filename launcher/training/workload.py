"""Everything a run needs before it has a folder: its task, its data and its traced program."""

from dataclasses import dataclass
from pathlib import Path

from launcher.config.targets import blaming, instantiate
from launcher.errors import InputError, refuse
from launcher.plan.run_plan import RunPlan
from launcher.plan.schedules import Curves, Length
from launcher.runners.xla.runner import XlaRunner
from launcher.tasks.protocol import Task
from launcher.training.cache import DataCache
from launcher.training.data import Batcher, Split, load_splits
from launcher.training.evaluation import evaluate, metric_name
from launcher.training.order import DataOrder


@dataclass(frozen=True)
class Workload:
    plan: RunPlan
    cache: DataCache
    training: Split
    held_out: Split | None
    batcher: Batcher
    order: DataOrder
    curves: Curves
    runner: XlaRunner

    def evaluate(self) -> dict[str, float]:
        assert self.held_out is not None
        size = min(len(self.held_out), self.plan.config.eval.max_examples or len(self.held_out))
        return evaluate(
            self.runner.evaluate, self.batcher, self.held_out, size, self.order.global_batch
        )


def load_workload(plan: RunPlan, rebuild_cache: bool = False) -> Workload:
    """Compiles nothing, and reports a mistake in the data or the task's code as an `InputError`."""
    config, batch = plan.config, plan.program.batch
    task = instantiate("task", config.task.target, config.task.arguments)
    if not isinstance(task, Task):
        raise InputError(f"task._target_={config.task.target}: should subclass launcher.Task")

    with blaming(f"task._target_={config.task.target}"):
        cache = DataCache(Path(str(config.cache_dir)), rebuild_cache)
        if config.task.data == "files":
            task.prepare(cache)
        training, held_out = load_splits(task, config.task)
        if config.eval.max_examples == 0:
            held_out = None
        refuse(_data_problems(plan, len(training), has_held_out=held_out is not None))

        order = DataOrder(len(training), batch.global_size, config.seed, config.train.shuffle)
        curves = plan.curves(Length.of(config.train, order.steps_per_epoch))
        batcher = Batcher(task, training.example(0, [0]), batch)
        batcher.for_training(training, order, range(1))
        first_scale = curves.loss_scale(0)
        runner = XlaRunner(plan.program, plan.hyperparameters, first_scale, task, batcher.example)
        if held_out is not None and config.eval.differs_from_default("metric"):
            # Only a scoring tells the metrics' names, so score blank predictions of one batch.
            size = min(len(held_out), batch.global_size)
            scores = evaluate(runner.blank_evaluation, batcher, held_out, size, batch.global_size)
            metric_name(config.eval, scores)
    return Workload(plan, cache, training, held_out, batcher, order, curves, runner)


def _data_problems(plan: RunPlan, examples: int, has_held_out: bool) -> list[str]:
    problems = []
    config, size = plan.config, plan.program.batch.global_size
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
