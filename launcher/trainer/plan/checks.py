"""Rules that span several keys. Each yields problems, and names every key that it read."""

import math
import re
from collections.abc import Collection, Iterator, Sequence

from launcher.config.fields import Key, invalid, one_of, unused, unused_without
from launcher.config.schema import keys_with
from launcher.config.task import LAYERS, TaskSettings
from launcher.config.values import format_value, is_under
from launcher.errors import Problem
from launcher.trainer.config.layout import Staged
from launcher.trainer.config.schedule import (
    DecayToEnd,
    LossScaleSettings,
    Piecewise,
    ScheduleSettings,
)
from launcher.trainer.config.schema import TrainerConfig
from launcher.trainer.config.sections import InferenceSettings, TuningSettings
from launcher.trainer.plan.batch import divisors

MAX_BUCKETS = 16  # each compiles the model once more


def check_config(config: TrainerConfig) -> Iterator[str]:
    yield from one_of(config.train, "train", "steps", "epochs")
    if config.train.steps is None and config.train.epochs is None:
        yield invalid("train.steps", None, "the run has no length; set train.steps or train.epochs")
    yield from one_of(config.eval, "eval", "every_steps", "every_epochs")
    if isinstance(config.execution_mode, Staged):
        yield from one_of(config.execution_mode, "execution_mode", "layers_per_stage", "stages")
    if config.infeed.skip_enqueue:
        yield from unused(config.infeed, "infeed", ["benchmark_only"], "with infeed.skip_enqueue")
    if config.debug.eager and not (
        config.cluster.kind == "local" and config.hardware.hosts in (None, 1)
    ):
        reason = "needs this terminal; use cluster=local and one host"
        yield invalid("debug.eager", True, reason, "cluster", "hardware.hosts")
    if not config.train.shuffle:
        yield from unused(config.train, "train", ["shuffle_blocks"], "with train.shuffle=false")
    yield from _evaluation(config)
    yield from _checkpoints(config)
    yield from _schedule(config.schedule)
    if config.train.epochs and config.schedule.start_epoch >= config.train.epochs:
        yield invalid(
            "schedule.start_epoch",
            config.schedule.start_epoch,
            f"leaves nothing of train.epochs={config.train.epochs:g}; epochs count from 0, so "
            "raise that",
            "train.epochs",
        )
    if config.infeed.prefetch == 0:
        yield from unused(config.infeed, "infeed", ["parallelism"], "with infeed.prefetch=0")
    yield from _demo_data(config)


def check_loss_scale(settings: LossScaleSettings) -> Iterator[str]:
    """For settings whose `dynamic` has been decided."""
    key = "schedule.loss_scale"
    if settings.dynamic and settings.table:
        yield Problem(
            f"{key}.table: cannot go with {key}.dynamic=true; leave one out",
            f"{key}.table",
            f"{key}.dynamic",
        )
    if not settings.dynamic:
        yield from unused_without(settings, key, ["growth_interval"], f"{key}.dynamic=true")
    if not settings.table:
        yield from unused_without(settings, key, ["unit"], f"{key}.table")


def _evaluation(config: TrainerConfig) -> Iterator[str]:
    if config.eval.max_examples == 0:
        reason = "with eval.max_examples=0"
        yield from unused(
            config.eval, "eval", ["every_steps", "every_epochs", "metric", "patience"], reason
        )
        yield from unused(config.checkpoint, "checkpoint", ["keep_best"], reason)


def _checkpoints(config: TrainerConfig) -> Iterator[str]:
    if config.checkpoint.keep_last == 0:
        names = ["every_steps", "every_epochs", "every_minutes"]
        yield from unused(config.checkpoint, "checkpoint", names, "with checkpoint.keep_last=0")


def _schedule(settings: ScheduleSettings) -> Iterator[str]:
    yield from one_of(settings, "schedule", "warmup_steps", "warmup_epochs", "warmup_fraction")
    if isinstance(settings, DecayToEnd) and settings.end_learning_rate > settings.learning_rate:
        yield invalid(
            "schedule.end_learning_rate",
            settings.end_learning_rate,
            f"is above schedule.learning_rate={settings.learning_rate}; lower it",
            "schedule.learning_rate",
        )
    if isinstance(settings, Piecewise) and not settings.table:
        yield from unused_without(settings, "schedule", ["unit", "interpolate"], "schedule.table")


def check_overruled(schedule: ScheduleSettings, typed: Collection[str]) -> Iterator[str]:
    """A typed value would seem to beat the table of a file, and does not."""
    pairs = [
        ("schedule", "learning_rate", getattr(schedule, "table", None)),
        ("schedule.loss_scale", "value", schedule.loss_scale.table),
    ]
    for section, name, table in pairs:
        is_table_typed = any(is_under(key, f"{section}.table") for key in typed)
        if f"{section}.{name}" in typed and 0 in (table or {}) and not is_table_typed:
            yield Problem(
                f"{section}.{name}: does nothing, as {section}.table has a key 0; give a new "
                f"table, or add '~{section}.table'",
                f"{section}.{name}",
            )


def check_tuning(settings: TuningSettings) -> Iterator[str]:
    if settings.db and re.search(r"://[^/]*:.*@|password=", settings.db):
        yield Problem(
            "tuning.db: has a password, which the run's config would keep; set PGPASSWORD instead",
            "tuning.db",
        )
    elif settings.golden is None:
        yield from unused_without(settings, "tuning", ["db", "arch"], "tuning.golden")


def check_inference(config: TrainerConfig, typed: Collection[str]) -> Iterator[str]:
    """A recipe may hold the keys of a training that inference leaves out. A command may not."""
    if config.inference.enabled:
        for key in sorted(typed):
            if is_under(key, *keys_with(Key.TRAINING_ONLY)) and key != "validation":
                yield Problem(
                    f"{key}: does nothing with inference.enabled=true; leave one out",
                    key,
                    "inference.enabled",
                )
        if config.eval.max_examples == 0:
            yield invalid(
                "eval.max_examples",
                0,
                "leaves inference.enabled=true nothing to do; raise it",
                "inference.enabled",
            )
        reason = "with inference.enabled=true"
        yield from unused(config.infeed, "infeed", ["benchmark_only"], reason)
    elif not config.validation:
        names, needed = list(InferenceSettings.model_fields), "inference.enabled=true"
        yield from unused_without(config.inference, "inference", names, needed)


def _demo_data(config: TrainerConfig) -> Iterator[str]:
    task, cluster = config.task, config.cluster
    if cluster.allows_demo_data:
        return
    has_no_files = task.data == "files" and getattr(task, "train_files", ...) is None
    if config.inference.enabled and getattr(task, "eval_files", None):
        return
    if has_no_files:
        yield invalid(
            "task.train_files",
            None,
            "the job would spend its allocation on demo data; name your files, or ask for it with "
            "cluster.demo_data=true or task.data=generated",
        )


def check_task(config: TrainerConfig) -> Iterator[str]:
    """The rules for the keys that every task has, and then the task's own."""
    task = config.task
    if not task.is_generated:
        yield from unused(task, "task", ["generated_examples"], "with task.data=files")
    for name in ("train_files", "eval_files"):
        if task.data != "files" and task.arguments.get(name):
            yield Problem(
                f"task.{name}: is not read with task.data={task.data}; leave one out",
                *(f"task.{name}", "task.data"),
            )
    if not task.init_from:
        yield from unused_without(task, "task", ["init_except"], "task.init_from")
    yield from task.problems(config.inference.enabled)
    if task.is_batch_task:
        yield from unused(task, "task", ["skip_padding"], "with a launcher.BatchTask")
    if (tensor := getattr(config.execution_mode, "tensor", 1)) > 1:
        yield from _tensor(config, tensor)
    if buckets := getattr(config.execution_mode, "length_buckets", ()):
        key = "execution_mode.length_buckets"
        for reason in _length_buckets(task, buckets):
            yield invalid(key, buckets, reason)


def _tensor(config: TrainerConfig, tensor: int) -> Iterator[str]:
    key, heads = "execution_mode.tensor", config.task.heads
    if config.hardware.kind == "ipu":
        yield invalid(key, tensor, "PopART has no such mode; leave it out", "hardware")
    if config.task.TARGET and not heads:
        yield invalid(key, tensor, "this task's layers cannot be split; leave it out")
    for name, count in heads.items():
        if count % tensor:
            sizes = " or ".join(map(str, divisors(math.gcd(*heads.values()))))
            yield invalid(key, tensor, f"does not divide {name}={count}; use {sizes}", name)
            break
    if hasattr(config.execution_mode, "length_buckets"):
        yield from unused(
            config.execution_mode, "execution_mode", ["length_buckets"], f"with {key}"
        )


def _length_buckets(task: TaskSettings, buckets: Sequence[int]) -> Iterator[str]:
    if (padding := task.skippable_padding) is None:
        yield (
            "this task has no padding that can be skipped; leave it out"
            if task.TARGET
            else "needs task.skip_padding, which says where the examples are padded; set that"
        )
    elif padding.needs:
        yield f"needs {padding.needs}; set that, or leave it out"
    elif max(buckets) >= (padding.full_length or math.inf) or len(buckets) > MAX_BUCKETS:
        length = f" of {padding.full_length}" if padding.full_length else ""
        yield f"give up to {MAX_BUCKETS}, all below the task's length{length}"


def check_parts(settings: TaskSettings) -> Iterator[str]:
    if (parts := settings.parts) is None:
        return
    names = [*parts.before, *parts.after]
    if not (parts.before and parts.after) or len({*names, LAYERS, "layer"}) != len(names) + 2:
        yield Problem(
            f"task.parts: before and after each need a part, and {format_value(names)} must "
            f"differ from one another, from layer and from {LAYERS}",
            "task.parts",
        )
    for part, owner in parts.ties.items():
        if part not in parts.after or owner not in parts.before:
            yield Problem(
                f"task.parts.ties.{part}={owner}: should tie one of {format_value(parts.after)} "
                f"to one of {format_value(parts.before)}",
                f"task.parts.ties.{part}",
            )
    if type(settings.num_layers) is not int or settings.num_layers < 1:
        yield Problem(
            f"task.model.num_layers={format_value(settings.num_layers)}: a task with parts gives "
            "its number of layers here; use 1 or more",
            "task.model.num_layers",
        )
