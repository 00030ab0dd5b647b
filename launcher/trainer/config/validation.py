"""The config of the validation that follows training: the run's own, with some keys changed."""

from collections.abc import Iterator

from launcher.config.fields import Key, invalid
from launcher.config.overrides import assign, choose_alternatives
from launcher.config.schema import has_mark
from launcher.config.values import Values, leaves, lookup
from launcher.errors import Problem, keys_of, refuse
from launcher.trainer.backends import backend_of
from launcher.trainer.config.schema import TrainerConfig, trainer_config

# Groups of which the validation may choose another option.
GROUPS = ("execution_mode", "infeed")


def may_change(key: str) -> bool:
    return has_mark(key, Key.FOR_VALIDATION) and not has_mark(key, Key.OF_THE_WEIGHTS)


def validation_config(config: TrainerConfig, group_size: int | None) -> TrainerConfig:
    """`group_size` is that of a BatchTask in training, which another batch must not change."""
    values, changes = config.to_values(), config.to_values()["validation"]
    refuse(_forbidden(changes))
    values |= {"validation": {}, "eval": {}, "checkpoint": {}, "debug": {}, "profile": {}}
    values["auto_layout"] = {}
    values["log"]["histograms"] = False
    values["inference"]["enabled"] = True
    values["task"]["group_size"] = group_size or config.task.group_size
    if "batch" in changes:
        values["batch"]["global_size"] = None  # scores do not depend on it, so it need not hold
    if lookup(changes, "execution_mode.kind") not in (None, "phased"):
        for name in backend_of(config.hardware).phased_keys:
            values["hardware"].pop(name, None)
    for name, section in changes.items():
        if name in GROUPS and lookup(changes, f"{name}.kind"):
            values[name] = {}
        assign(values, name, name, section)
    choose_alternatives(values, {key for key, _ in leaves(changes)})
    return trainer_config(values)


def problem_of_validation(config: TrainerConfig, problem: str) -> Problem:
    """A problem of the validation's config, with the keys under which the user gave the values."""
    keys = (
        key if lookup(config.validation, key, ...) is ... else f"validation.{key}"
        for key in keys_of(problem)
    )
    return Problem(f"validation: {problem}", *keys)


def _forbidden(changes: Values) -> Iterator[str]:
    for key, value in leaves(changes):
        if not may_change(key):
            yield invalid(
                key,
                value,
                "cannot differ from the training; change only the held-out data, batch, layout, "
                "precision, inference keys or eval.max_examples",
            )
