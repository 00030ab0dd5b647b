"""What the settings of the built-in tasks share, and how each task's are found."""

import functools
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict

from launcher.config.fields import (
    Key,
    Texts,
)
from launcher.config.task import TaskSettings


class BuiltInTask(TaskSettings):
    model_config = ConfigDict(extra="forbid")

    train_files: Annotated[Texts | None, Key.OF_THE_WEIGHTS] = None
    """The training data: files, folders or globs."""
    eval_files: Texts | None = None
    """The held-out data."""

    @property
    def lacks_files(self) -> bool:
        return self.data == "files" and not (self.train_files or self.eval_files)


@functools.cache
def built_in_tasks() -> dict[str, type[TaskSettings]]:
    """By name. A built-in task is a folder here whose `settings.py` names its schema `SETTINGS`."""
    names = sorted(file.parent.name for file in Path(__file__).parent.glob("*/settings.py"))
    modules = {name: import_module(f"launcher.tasks.{name}.settings") for name in names}
    return {name: each.SETTINGS for name, each in modules.items() if hasattr(each, "SETTINGS")}


def on_first_use(package: str, class_name: str) -> Callable[[str], Any]:
    """A `__getattr__` that gives a package the class in its `task.py`, so planning needs no JAX."""

    def attribute(name: str) -> Any:
        if name != class_name:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.task"), name)

    return attribute
