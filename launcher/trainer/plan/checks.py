"""Rules that span several keys. Each yields problems, and names every key that it read."""

import re
from collections.abc import Collection, Iterator

from launcher.config.fields import Settings
from launcher.config.goals import evaluation_goal, goal_of
from launcher.config.schema import TRAINING_KEYS, Config
from launcher.config.sections import InferenceSettings, SearchSettings, TuningSettings
from launcher.config.task import ScriptSettings
from launcher.config.values import format_value, is_under
from launcher.trainer.config.layout import Staged
from launcher.trainer.config.schedule import (
    DecayToEnd,
    LossScaleSettings,
    Piecewise,
    ScheduleSettings,
)


def check_config(config: Config) -> Iterator[str]:
    yield from _name(config.name)
    yield from _one_of(config.train, "train", "steps", "epochs")
    if config.train.steps is None and config.train.epochs is None:
        yield "train.steps=null: the run has no length; set train.steps or train.epochs"
    yield from _one_of(config.eval, "eval", "every_steps", "every_epochs")
    if isinstance(config.execution_mode, Staged):
        yield from _one_of(config.execution_mode, "execution_mode", "layers_per_stage", "stages")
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
    mode = config.execution_mode
    if config.hardware.kind != "ipu" and isinstance(mode, Staged) and mode.heads_return:
        yield "execution_mode.heads_return=true: only an IPU sends the heads back; leave it out"
    if config.infeed.prefetch == 0:
        yield from unused(config.infeed, "infeed", ["parallelism"], "with infeed.prefetch=0")
    if isinstance(config.task, ScriptSettings):
        yield from _script(config)
    yield from _search(config)


def check_loss_scale(settings: LossScaleSettings) -> Iterator[str]:
    """For settings whose `dynamic` has been decided."""
    key = "schedule.loss_scale"
    if settings.dynamic and settings.table:
        yield f"{key}.table: cannot go with {key}.dynamic=true; leave one out"
    if not settings.dynamic:
        yield from unused(settings, key, ["growth_interval"], f"without {key}.dynamic=true")
    if not settings.table:
        yield from unused(settings, key, ["unit"], f"without {key}.table")


def unused(settings: Settings, section: str, names: list[str], reason: str) -> Iterator[str]:
    for name in names:
        if settings.differs_from_default(name) and getattr(settings, name) is not None:
            value = format_value(getattr(settings, name))
            yield f"{section}.{name}={value}: does nothing {reason}; change one of the two"


def _one_of(settings: Settings, section: str, *names: str) -> Iterator[str]:
    values = {name: getattr(settings, name) for name in names}
    given = [
        f"{section}.{name}={format_value(value)}"
        for name, value in values.items()
        if value is not None
    ]
    if len(given) > 1:
        yield f"{' and '.join(given)}: are alternatives; keep one"


def _name(name: str | None) -> Iterator[str]:
    if name is None:
        return
    folders = name.split("/")
    if not name.isprintable() or any(folder in ("", ".", "..") for folder in folders):
        yield f"name={name}: should name a folder inside output_dir; set output_dir to go elsewhere"
    elif any(len(folder.encode()) > 255 for folder in folders):
        yield f"name={name[:40]}...: is too long for a folder; use at most 255 bytes"


def _evaluation(config: Config) -> Iterator[str]:
    if config.eval.max_examples == 0:
        reason = "with eval.max_examples=0"
        yield from unused(
            config.eval, "eval", ["every_steps", "every_epochs", "metric", "patience"], reason
        )
        yield from unused(config.checkpoint, "checkpoint", ["keep_best"], reason)
    if evaluation_goal(config.eval.metric, config.eval.goal) is None:
        yield f"eval.metric={config.eval.metric}: is more better or worse? Add eval.goal=max or min"


def _checkpoints(config: Config) -> Iterator[str]:
    if config.checkpoint.keep_last == 0:
        names = ["every_steps", "every_epochs", "every_minutes"]
        yield from unused(config.checkpoint, "checkpoint", names, "with checkpoint.keep_last=0")


def _search(config: Config) -> Iterator[str]:
    settings = config.search
    if settings.trials is None:
        yield from unused(
            settings, "search", list(SearchSettings.model_fields), "without search.trials"
        )
        return
    if not settings.prune:
        yield from unused(settings, "search", ["prune_after_steps"], "without search.prune=true")
        if settings.sampler == "random":
            yield from unused(settings, "search", ["startup_trials"], "with search.sampler=random")
    if settings.objective and goal_of(settings.objective, config.to_values()) is None:
        yield (
            f"search.objective={settings.objective}: is more better or worse? Add search.goal=max "
            "or min"
        )


def _script(config: Config) -> Iterator[str]:
    reason = "with task=script"
    yield from unused(config.task, "task", ["data", "parts"], reason)
    yield from unused(config.task, "task", ["frozen", "passthrough", "init_from"], reason)
    yield from unused(config.inference, "inference", ["enabled"], reason)
    if config.hardware.kind == "gpu":
        yield from unused(config.hardware, "hardware", ["deterministic"], reason)
    if not config.export:
        yield f"export=false: does nothing {reason}; leave it out"
    if config.validation:
        yield f"validation: does nothing {reason}; leave it out"
    yield from unused(config.infeed, "infeed", ["skip_enqueue", "benchmark_only"], reason)


def _schedule(settings: ScheduleSettings) -> Iterator[str]:
    yield from _one_of(settings, "schedule", "warmup_steps", "warmup_epochs", "warmup_fraction")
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


def check_inference(config: Config, typed: Collection[str]) -> Iterator[str]:
    """A recipe may hold the keys of a training that inference leaves out. A command may not."""
    if config.inference.enabled:
        for key in sorted(typed):
            if is_under(key, *TRAINING_KEYS) and key != "validation":
                yield f"{key}: does nothing with inference.enabled=true; leave one out"
        if config.eval.max_examples == 0:
            yield "eval.max_examples=0: leaves inference.enabled=true nothing to do; raise it"
        reason = "with inference.enabled=true"
        yield from unused(config.infeed, "infeed", ["benchmark_only"], reason)
    elif not config.validation:
        names, reason = list(InferenceSettings.model_fields), "without inference.enabled=true"
        yield from unused(config.inference, "inference", names, reason)
