"""A command line with a preset, as the text of an experiment that needs no preset."""

from collections.abc import Sequence

import yaml

from launcher.config.compose import Composer
from launcher.config.context import PlanContext
from launcher.config.fields import Key
from launcher.config.hardware import HardwareSettings
from launcher.config.schema import keys_with, kind_of
from launcher.config.values import Values, is_under, store
from launcher.tasks.settings import BuiltInTask, built_in_tasks
from launcher.trainer.runners.ipu.settings import Ipu


def as_experiment(composer: Composer, lines: Sequence[str], planned: HardwareSettings) -> str:
    """The experiment's YAML, for valid overrides and the hardware that they were planned on."""
    is_pod = isinstance(planned, Ipu) and not planned.model_version
    if is_pod and not any(line.startswith("hardware") for line in lines):
        lines = [*lines, f"hardware=ipu_pod{planned.devices_per_host}"]
    choices, values = composer.merge(lines, [], context := PlanContext())
    files = composer.merge_files(choices, [])
    inherited = built_in_tasks().get(kind_of(values["task"]), BuiltInTask).INHERITED_KEYS
    for key in [*context.from_preset, *context.typed] if values["task"]["init_from"] else ():
        if key.startswith("task.") and is_under(key.removeprefix("task."), *inherited):
            store(files, key, ...)  # left out, it would give way to the checkpoint's
    changes = _changes(files, values | {"preset": None})
    pairs = (choice.partition("=")[::2] for choice in choices)
    defaults = [{f"override /{group}": option} for group, option in pairs if group != "experiment"]
    text = yaml.safe_dump({"defaults": defaults, **changes}, sort_keys=False, allow_unicode=True)
    return f"# @package _global_\n{text}"


def _changes(old: Values, new: Values, prefix: str = "") -> Values:
    changes = {}
    for name, value in new.items():
        key, before = f"{prefix}{name}", old.get(name, ...)
        if value != before:
            is_section = (
                isinstance(value, dict)
                and isinstance(before, dict)
                and key not in keys_with(Key.TABLE)
            )
            changes[name] = _changes(before, value, f"{key}.") if is_section else value
    return changes
