"""Rules that span several keys. Each yields problems, and names every key that it read."""

import re
from collections.abc import Collection, Iterator

from launcher.config.cluster import Queue
from launcher.config.fields import Key, one_of, unused
from launcher.config.schema import keys_with
from launcher.config.values import is_under
from launcher.trainer.config.layout import Staged
from launcher.trainer.config.schedule import (
    DecayToEnd,
    LossScaleSettings,
    Piecewise,
    ScheduleSettings,
)
from launcher.trainer.config.schema import TrainerConfig
from launcher.trainer.config.sections import InferenceSettings, TuningSettings


def check_config(config: TrainerConfig) -> Iterator[str]:
    yield from one_of(config.train, "train", "steps", "epochs")
    if config.train.steps is None and config.train.epochs is None:
        yield "train.steps=null: the run has no length; set train.steps or train.epochs"
    yield from one_of(config.eval, "eval", "every_steps", "every_epochs")
    if isinstance(config.execution_mode, Staged):
        yield from one_of(config.execution_mode, "execution_mode", "layers_per_stage", "stages")
    if config.infeed.skip_enqueue:
        yield from unused(config.infeed, "infeed", ["benchmark_only"], "with infeed.skip_enqueue")
    yield from _evaluation(config)
    yield from _checkpoints(config)
    yield from _schedule(config.schedule)
    if config.train.epochs and config.schedule.start_epoch >= config.train.epochs:
        yield (
            f"schedule.start_epoch={config.schedule.start_epoch}: leaves nothing of "
            f"train.epochs={config.train.epochs:g}; epochs count from 0, so raise that"
        )
    if config.infeed.prefetch == 0:
        yield from unused(config.infeed, "infeed", ["parallelism"], "with infeed.prefetch=0")
    yield from _demo_data(config)


def check_loss_scale(settings: LossScaleSettings) -> Iterator[str]:
    """For settings whose `dynamic` has been decided."""
    key = "schedule.loss_scale"
    if settings.dynamic and settings.table:
        yield f"{key}.table: cannot go with {key}.dynamic=true; leave one out"
    if not settings.dynamic:
        yield from unused(settings, key, ["growth_interval"], f"without {key}.dynamic=true")
    if not settings.table:
        yield from unused(settings, key, ["unit"], f"without {key}.table")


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
        yield (
            f"schedule.end_learning_rate={settings.end_learning_rate}: is above "
            f"schedule.learning_rate={settings.learning_rate}; lower it"
        )
    if isinstance(settings, Piecewise) and not settings.table:
        yield from unused(settings, "schedule", ["unit", "interpolate"], "without schedule.table")


def check_overruled(schedule: ScheduleSettings, typed: Collection[str]) -> Iterator[str]:
    """A typed value would seem to beat the table of a file, and does not."""
    pairs = [
        ("schedule", "learning_rate", getattr(schedule, "table", None)),
        ("schedule.loss_scale", "value", schedule.loss_scale.table),
    ]
    for section, name, table in pairs:
        is_table_typed = any(is_under(key, f"{section}.table") for key in typed)
        if f"{section}.{name}" in typed and 0 in (table or {}) and not is_table_typed:
            yield (
                f"{section}.{name}: does nothing, as {section}.table has a key 0; give a new "
                f"table, or add '~{section}.table'"
            )


def check_tuning(settings: TuningSettings) -> Iterator[str]:
    if settings.db and re.search(r"://[^/]*:.*@|password=", settings.db):
        yield "tuning.db: has a password, which the run's config would keep; set PGPASSWORD instead"
    elif settings.golden is None:
        yield from unused(settings, "tuning", ["db", "arch"], "without tuning.golden")


def check_inference(config: TrainerConfig, typed: Collection[str]) -> Iterator[str]:
    """A recipe may hold the keys of a training that inference leaves out. A command may not."""
    if config.inference.enabled:
        for key in sorted(typed):
            if is_under(key, *keys_with(Key.TRAINING_ONLY)) and key != "validation":
                yield f"{key}: does nothing with inference.enabled=true; leave one out"
        if config.eval.max_examples == 0:
            yield "eval.max_examples=0: leaves inference.enabled=true nothing to do; raise it"
        reason = "with inference.enabled=true"
        yield from unused(config.infeed, "infeed", ["benchmark_only"], reason)
    elif not config.validation:
        names, reason = list(InferenceSettings.model_fields), "without inference.enabled=true"
        yield from unused(config.inference, "inference", names, reason)


def _demo_data(config: TrainerConfig) -> Iterator[str]:
    task, cluster = config.task, config.cluster
    if not isinstance(cluster, Queue):
        return
    has_no_files = task.data == "files" and getattr(task, "train_files", ...) is None
    if config.inference.enabled and getattr(task, "eval_files", None):
        return
    if has_no_files and not cluster.demo_data:
        yield (
            "task.train_files=null: the job would spend its allocation on demo data; name your "
            "files, or ask for it with cluster.demo_data=true or task.data=generated"
        )
