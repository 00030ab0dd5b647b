"""What the settings of the built-in tasks share, and how each task's are found.

A built-in task is a folder here. Its `settings.py` imports no JAX, and names as `SETTINGS` a
subclass of `BuiltInTask` with the task's keys, checks and notes.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, ClassVar

import yaml
from pydantic import ConfigDict

from launcher.config import pretrained
from launcher.config.fields import (
    Key,
    Texts,
    unused,
)
from launcher.config.schema import kind_of
from launcher.config.task import ModelSize, TaskSettings
from launcher.config.values import Values, format_value, is_under, leaves, lookup, store
from launcher.errors import InputError, Problem


class BuiltInTask(TaskSettings):
    model_config = ConfigDict(extra="forbid")

    # Tasks of one family can start from each other's runs. Without one, a task is on its own.
    FAMILY: ClassVar[str | None] = None
    # The keys that a new run takes from the run in `init_from` ...
    INHERITED_KEYS: ClassVar[tuple[str, ...]] = ("model",)
    # ... and those of them that may differ without a note, as that is harmless or is found later.
    FREE_KEYS: ClassVar[tuple[str, ...]] = (
        "model.dropout",
        "model.attention_dropout",
        "model.init_std",
    )
    # Keys that, if left null, name the first of these files that lies beside the weights.
    SIDECAR_FILES: ClassVar[Mapping[str, tuple[str, ...]]] = {}

    train_files: Annotated[Texts | None, Key.OF_THE_WEIGHTS] = None
    """The training data: files, folders or globs."""
    eval_files: Texts | None = None
    """The held-out data."""

    @property
    def lacks_files(self) -> bool:
        return self.data == "files" and not (self.train_files or self.eval_files)

    @property
    def has_demo_data(self) -> bool:
        """Whether the task brings data to train on when `train_files` is null."""
        return False

    @property
    def holds_out_data(self) -> bool:
        """Whether the task holds out part of its training data when `eval_files` is null."""
        return False

    def problems(self, is_inference: bool) -> Iterator[str]:
        if self.eval_files and not (self.train_files or is_inference or self.has_demo_data):
            yield Problem(
                "task.train_files=null: there is only task.eval_files; name files to train on, or "
                "add inference.enabled=true",
                *("task.train_files", "task.eval_files", "inference.enabled"),
            )
        if is_inference and self.train_files and not (self.eval_files or self.holds_out_data):
            yield Problem(
                "task.eval_files=null: inference needs held-out data; name the files to score",
                "task.eval_files",
            )
        yield from unused(self, "task", ["skip_padding"], "with a built-in task")
        if self.eval_files and hasattr(self, "held_out_fraction"):
            yield from unused(self, "task", ["held_out_fraction"], "with task.eval_files")

    @classmethod
    def complete(cls, task: Values, chosen: Collection[str], is_source_there: bool) -> list[str]:
        source = task.get("init_from")
        if not (source and isinstance(source, str) and is_source_there):
            return []
        with pretrained.small_files(source) as folder:
            return cls.adopt(task, cls.inherited_from_run(folder), chosen, "task.init_from")

    @classmethod
    def inherited_from_run(cls, folder: Path) -> Values:
        """The inherited keys of the run in this folder, by dotted name. Empty if it is no run."""
        task = task_of_run(folder)
        other = built_in_tasks().get(kind_of(task), cls)
        if (other.FAMILY or other.TARGET) != (cls.FAMILY or cls.TARGET):
            raise InputError(
                Problem(
                    f"task.init_from={folder}: is a run of task={kind_of(task)}, which is another "
                    "model; name a run of this one",
                    "task.init_from",
                )
            )
        return {key: value for key, value in leaves(task) if is_under(key, *cls.INHERITED_KEYS)}

    @classmethod
    def adopt(cls, task: Values, found: Values, chosen: Collection[str], origin: str) -> list[str]:
        """Put the values found in `origin` in place of defaults that nobody has chosen.

        Returns notes on what was taken, and on what still differs.
        """
        defaults, taken, kept = cls.model_construct(target="").model_dump(mode="json"), [], []
        for key, value in found.items():
            own = lookup(task, key, ...)
            if own is ... or own == value:
                continue
            if own == lookup(defaults, key) and not is_under(f"task.{key}", *chosen):
                store(task, key, value)
                is_section = isinstance(value, dict)
                shown = f" ({', '.join(value)})" if is_section else f"={format_value(value)}"
                taken.append(f"task.{key}{shown}")
            elif key not in cls.FREE_KEYS and value is not None:
                ours, theirs = format_value(own)[:80], format_value(value)[:80]
                kept.append(f"task.{key}={ours} (there {theirs})")
        notes = {f"taken from {origin}": taken, f"unlike in {origin}": kept}
        return [f"{title}: {', '.join(keys)}" for title, keys in notes.items() if keys]


def task_of_run(folder: Path) -> Values:
    """The `task` section of a run's frozen config. Empty if the folder is no run's."""
    if not (file := folder / pretrained.RUN_CONFIG).is_file():
        return {}
    try:
        return dict(yaml.load(file.read_bytes(), yaml.CSafeLoader)["task"])
    except (yaml.YAMLError, KeyError, TypeError, ValueError):
        return {}  # another program's file of this name


def transformer_size(parameters: int, multiplied: int, width_in_all: int, length: int) -> ModelSize:
    """`multiplied` counts the parameters in products. `width_in_all` sums the layers' widths."""
    return ModelSize(parameters, length * (6 * multiplied + 12 * width_in_all * length), length)


def check_heads(section: str, heads: int, width: int) -> Iterator[str]:
    """A problem if a section's `num_heads` does not divide its `hidden_size`."""
    if width % heads:
        closest = min((n for n in range(1, 257) if width % n == 0), key=lambda n: abs(n - heads))
        yield Problem(
            f"{section}.num_heads={heads}: does not divide {section}.hidden_size={width}; use "
            f"{closest}, say",
            *(f"{section}.num_heads", f"{section}.hidden_size"),
        )


def check_positions(key: str, length: int, max_positions: int) -> Iterator[str]:
    """A problem if the length in this key exceeds the model's table of positions."""
    if length > max_positions:
        yield Problem(
            f"{key}={length}: is longer than task.model.max_positions={max_positions}; raise that",
            *(key, "task.model.max_positions"),
        )


@functools.cache
def built_in_tasks() -> dict[str, type[BuiltInTask]]:
    """The settings of each built-in task, by the name of its folder."""
    names = sorted(file.parent.name for file in Path(__file__).parent.glob("*/settings.py"))
    modules = {name: import_module(f"launcher.tasks.{name}.settings") for name in names}
    return {name: each.SETTINGS for name, each in modules.items() if hasattr(each, "SETTINGS")}


def sidecar_files() -> dict[str, tuple[str, ...]]:
    """The `SIDECAR_FILES` of all built-in tasks, which also hold for a user's own task."""
    return {key: x for task in built_in_tasks().values() for key, x in task.SIDECAR_FILES.items()}


def on_first_use(package: str, class_name: str) -> Callable[[str], Any]:
    """A `__getattr__` that gives a package the class in its `task.py`, so planning needs no JAX."""

    def attribute(name: str) -> Any:
        if name != class_name:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.task"), name)

    return attribute
