"""Schemas of the sections that are no groups."""

import functools
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, create_model

from launcher import plugins
from launcher.config.fields import Count, Index, Key, NonNegative, Settings, Text
from launcher.errors import InputError

LogLevel = Annotated[
    Literal["debug", "info", "warning", "error"], BeforeValidator(lambda level: str(level).lower())
]


class EvalSettings(Settings):
    every_steps: Annotated[Count | None, Key.ALTERNATIVE | Key.TRAINING_ONLY] = 250
    """Score the held-out data this often, and always at the end."""
    every_epochs: Annotated[Count | None, Key.ALTERNATIVE | Key.TRAINING_ONLY] = None
    """Score the held-out data after this many epochs, in place of every_steps."""
    max_examples: Annotated[Index | None, Key.FOR_VALIDATION] = None
    """Score only the first so many; 0 turns evaluation off."""
    metric: Text = "loss"
    """Decides which evaluation is the best."""
    goal: Literal["min", "max"] | None = None
    """min or max; null will do for a well-known name, such as loss or accuracy."""
    patience: Annotated[Count | None, Key.TRAINING_ONLY] = None
    """Stop after this many evaluations in a row without a new best; the best is kept as the
    result."""
    min_delta: Annotated[NonNegative, Key.TRAINING_ONLY] = 0.0
    """A smaller gain than this is no new best."""


class LogSettings(Settings):
    """The keys of `log` that belong to no tracker. `log_schema` has them all."""

    every_steps: Annotated[Count, Key.TRAINING_ONLY] = 10
    """A line in metrics.jsonl this often."""
    window: Annotated[Count, Key.TRAINING_ONLY] = 1
    """Logged losses are averaged over this many steps."""
    level: LogLevel = "info"
    """debug, info, warning or error."""
    histograms: Annotated[bool, Key.TRAINING_ONLY | Key.TRAINER_ONLY] = False
    """Add the weights' histograms and L2 norms to TensorBoard at each checkpoint."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle cannot find the class of `log_schema` by its name."""
        return _unpickled_log, (dict(self),)


@functools.cache
def log_schema() -> type[LogSettings]:
    """`LogSettings` with a key for each installed tracker, named after its entry point."""
    fields: dict[str, Any] = {}
    for name, target in plugins.entry_points(plugins.TRACKERS).items():
        if name in LogSettings.model_fields:
            raise InputError(f"{plugins.TRACKERS}: log.{name} is taken; rename that of {target}")
        tracker = plugins.load(plugins.TRACKERS, name)
        key_type = tracker.key_type
        if tracker.key_is_path:
            key_type = Annotated[key_type, Key.PATH]
        fields[name] = key_type, Field(tracker.key_default, description=tracker.key_help)
    return create_model("LogSettings", __base__=LogSettings, **fields)


def _unpickled_log(values: dict[str, Any]) -> LogSettings:
    return log_schema().model_construct(**values)


class SearchSettings(Settings):
    trials: Annotated[Count, Field(le=100_000)] | None = None
    """With -m, try this many points chosen by Optuna in place of all; needs the search extra."""
    objective: Text | None = None
    """A metric from metrics.jsonl; null is the held-out eval.metric, or else the loss."""
    goal: Literal["min", "max"] | None = None
    """min or max; null will do for eval.metric, or a well-known name."""
    sampler: Literal["tpe", "random"] = "tpe"
    """tpe or random."""
    seed: Index = 0
    """The seed of the sampler."""
    startup_trials: Index = 5
    """Trials that must finish before any is modelled or pruned."""
    prune: bool = False
    """Stop a trial that is worse than the median of the finished ones at the same step."""
    prune_after_steps: Index = 0
    """Prune no trial before this step."""
