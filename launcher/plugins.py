"""Finding apps, clusters and trackers by their entry points. The built-in ones are found so too."""

import functools
import importlib.metadata
import pkgutil
import tomllib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from launcher.errors import InputError

APPS, CLUSTERS, TRACKERS = "launcher.apps", "launcher.clusters", "launcher.trackers"
# By name, since their modules import this one.
BASE_CLASSES = {
    APPS: "launcher.apps.protocol:App",
    CLUSTERS: "launcher.clusters.protocol:Cluster",
    TRACKERS: "launcher.trackers.tracker:Tracker",
}

Value = TypeVar("Value")


@functools.cache
def entry_points(group: str) -> dict[str, str]:
    """Each name in a group, with the `module:attribute` that it stands for."""
    installed = {each.name: each.value for each in _installed().select(group=group)}
    return installed | _of_the_checkout().get(group, {})


def not_installed(group: str, name: str) -> str:
    return f"{group}: {name} is not installed here; install its package"


@functools.cache
def load(group: str, name: str) -> Any:
    if (target := entry_points(group).get(name)) is None:
        raise InputError(not_installed(group, name))
    try:
        plugin = pkgutil.resolve_name(target)
    except Exception as error:
        raise InputError(
            f"{group}: {name} cannot be loaded from {target} ({type(error).__name__}: {error}); "
            "install its package again, or remove it"
        ) from None
    base = pkgutil.resolve_name(BASE_CLASSES[group])
    if not (isinstance(plugin, type) and issubclass(plugin, base)):
        raise InputError(
            f"{group}: {name} names {target}, which is no subclass of {base.__name__}; "
            "write the entry point as module:Class"
        )
    if missing := sorted(getattr(plugin, "__abstractmethods__", ())):
        raise InputError(f"{group}: {target} should define {', '.join(missing)}")
    if "schema" in base.__annotations__ and not hasattr(plugin, "schema"):
        raise InputError(f"{group}: {target} should name the class of its settings in schema")
    return plugin


class Lazy(Mapping[str, Value]):
    """A mapping that loads a value only when it is asked for, so unused plugins cost no import."""

    def __init__(self, names: Callable[[], Mapping[str, object]], load: Callable[[str], Value]):
        self._names, self._load = names, load

    def __getitem__(self, name: str) -> Value:
        if name not in self:
            raise KeyError(name)
        return self._load(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names()

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __len__(self) -> int:
        return len(self._names())


_installed = functools.cache(importlib.metadata.entry_points)


@functools.cache
def _of_the_checkout() -> dict[str, dict[str, str]]:
    """An editable install's metadata is as old as the install, so pyproject.toml is read."""
    if not (file := Path(__file__).parents[1] / "pyproject.toml").is_file():
        return {}
    project = tomllib.loads(file.read_text(encoding="utf-8")).get("project", {})
    return project["entry-points"] if project.get("name") == "accel-launcher" else {}
