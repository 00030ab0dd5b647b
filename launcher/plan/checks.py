"""Rules that span several keys. Each yields problems, and names every key that it read."""

from collections.abc import Iterator

from launcher.config.fields import Settings
from launcher.config.layout import Staged
from launcher.config.schedule import DecayToEnd, LossScaleSettings, Piecewise, ScheduleSettings
from launcher.config.schema import Config, SearchSettings
from launcher.config.task import LAYERS, BertPretrainingSettings, ScriptSettings, TaskSettings
from launcher.config.values import spell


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
    yield from _task(config.task)
    if isinstance(config.task, BertPretrainingSettings):
        yield from _bert(config.task)
    if isinstance(config.task, ScriptSettings):
        yield from _script(config)
    yield from _search(config.search)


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
            value = spell(getattr(settings, name))
            yield f"{section}.{name}={value}: does nothing {reason}; change one of the two"


def _one_of(settings: Settings, section: str, *names: str) -> Iterator[str]:
    values = {name: getattr(settings, name) for name in names}
    given = [
        f"{section}.{name}={spell(value)}" for name, value in values.items() if value is not None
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
    if config.eval.goal is None and "loss" not in config.eval.metric:
        yield f"eval.metric={config.eval.metric}: is more better or worse? Add eval.goal=max or min"


def _checkpoints(config: Config) -> Iterator[str]:
    if config.checkpoint.keep_last == 0:
        names = ["every_steps", "every_epochs", "every_minutes"]
        yield from unused(config.checkpoint, "checkpoint", names, "with checkpoint.keep_last=0")


def _search(settings: SearchSettings) -> Iterator[str]:
    if settings.trials is None:
        yield from unused(
            settings, "search", list(SearchSettings.model_fields), "without search.trials"
        )
        return
    if not settings.prune:
        yield from unused(settings, "search", ["prune_after_steps"], "without search.prune=true")
        if settings.sampler == "random":
            yield from unused(settings, "search", ["startup_trials"], "with search.sampler=random")
    if settings.goal is None and "loss" not in (settings.objective or "loss"):
        yield (
            f"search.objective={settings.objective}: is more better or worse? Add search.goal=max "
            "or min"
        )


def _script(config: Config) -> Iterator[str]:
    reason = "with task=script"
    yield from unused(config.task, "task", ["data", "parts"], reason)
    yield from unused(config.task, "task", ["frozen", "passthrough"], reason)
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


def _task(settings: TaskSettings) -> Iterator[str]:
    if settings.data == "files":
        yield from unused(settings, "task", ["generated_examples"], "with task.data=files")
    else:
        for name in ("train_files", "eval_files"):
            if settings.arguments.get(name):
                yield f"task.{name}: is not read with task.data={settings.data}; leave one out"


def check_parts(settings: TaskSettings) -> Iterator[str]:
    if (parts := settings.parts) is None:
        return
    names = [*parts.before, *parts.after]
    if not (parts.before and parts.after) or len({*names, LAYERS, "layer"}) != len(names) + 2:
        yield (
            f"task.parts: before and after each need a part, and {spell(names)} must differ from "
            f"one another, from layer and from {LAYERS}"
        )
    for part, owner in parts.ties.items():
        if part not in parts.after or owner not in parts.before:
            yield (
                f"task.parts.ties.{part}={owner}: should tie one of {spell(parts.after)} to one "
                f"of {spell(parts.before)}"
            )
    if type(settings.num_layers) is not int or settings.num_layers < 1:
        yield (
            f"task.model.num_layers={spell(settings.num_layers)}: a task with parts gives its "
            "number of layers here; use 1 or more"
        )


def _bert(settings: BertPretrainingSettings) -> Iterator[str]:
    model = settings.model
    if model.hidden_size % model.num_heads:
        fitting = [n for n in range(1, 257) if model.hidden_size % n == 0]
        closest = min(fitting, key=lambda heads: abs(heads - model.num_heads))
        yield (
            f"task.model.num_heads={model.num_heads}: does not divide "
            f"task.model.hidden_size={model.hidden_size}; use {closest}, say"
        )
    if settings.sequence_length > model.max_positions:
        yield (
            f"task.sequence_length={settings.sequence_length}: is longer than "
            f"task.model.max_positions={model.max_positions}; raise that too"
        )
    if settings.eval_files:
        yield from unused(settings, "task", ["held_out_fraction"], "with task.eval_files")
