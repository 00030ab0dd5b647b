"""Freezing paths: a queued or resumed run must not depend on a working directory or a glob."""

import functools
import glob
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from launcher.config import pretrained, remote
from launcher.config.fields import Key, listed
from launcher.config.schema import cluster_schema, keys_with
from launcher.config.values import Values, lookup, store
from launcher.errors import InputError, Problem

MOUNT_ADVICE = (
    "must be a folder that all machines share; mount the bucket (with gcsfuse, say) and name "
    "the mount"
)


def _names_files(key: str) -> bool:
    return is_path_key(key) or key == "task.init_from"


def is_path_key(key: str) -> bool:
    return key.endswith(("_file", "_files", "_dir"))


def home_cache_dir() -> str:
    return f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/launcher"


class Paths:
    """Freezes a config's paths. A glob is searched once, so all points get the same files."""

    def __init__(self, working_dir: str, found: Mapping[str, list[str]] | None = None) -> None:
        self.working_dir = working_dir
        self.found = dict(found or {})
        self.spent_weights: set[str] = set()  # sources that a run no longer needs
        self._file_problems = functools.cache(_file_problems)

    def freeze(
        self,
        values: Values,
        problems: list[str],
        may_be_missing: Collection[str] = (),
        awaited: str | None = None,
    ) -> list[str]:
        """Make paths absolute, and turn folders and globs into sorted lists of files.

        Returns the files that are missing from the keys which allow that. While an `awaited`
        experiment is unfinished all keys do, and whatever lies in its folder counts as missing.
        """
        self._freeze_folders(values, problems)
        for key in keys_with(Key.PROGRAM):  # any other command is looked up where the run starts
            if isinstance(command := lookup(values, key), str) and "/" in command:
                is_one_word = " " not in command or Path(self.absolute(command)).exists()
                store(values, key, [self.absolute(command)] if is_one_word else command)
        missing: list[str] = []
        for section in ("task", "validation.task"):
            task = lookup(values, section)
            for name, value in task.items() if isinstance(task, dict) else ():
                key = f"{section}.{name}"
                try:
                    is_optional = awaited or key in may_be_missing
                    if is_optional and (absent := self._absent(key, value, awaited)):
                        missing += absent
                        task[name] = self._all_absolute(value)
                    else:
                        own: list[str] = []
                        task[name] = self._frozen(key, value, own)
                        problems += [Problem(each, key) for each in own]
                except InputError as error:
                    problems += [Problem(f"{key}={each}", key) for each in error.problems]
        return list(dict.fromkeys(missing))

    def _absent(self, key: str, value: Any, awaited: str | None) -> list[str]:
        return [
            self.absolute(path)
            for path in (listed(value) if value and _names_files(key) else ())
            if (awaited and Path(self.absolute(path)).is_relative_to(awaited))
            or not (self._is_hub_name(key, path) or self._is_there(path))
        ]

    def _is_there(self, path: str) -> bool:
        return pretrained.is_here(Path(self.absolute(path))) or bool(self._matches(path))

    def _is_hub_name(self, key: str, value: str) -> bool:
        return key == "task.init_from" and pretrained.is_hub_name(value, self.working_dir)

    def _all_absolute(self, value: str | list[str]) -> str | list[str]:
        return self.absolute(value) if isinstance(value, str) else sorted(map(self.absolute, value))

    def _freeze_folders(self, values: Values, problems: list[str]) -> None:
        shares_home = cluster_schema(values).shares_home
        if values.get("cache_dir") is None:
            beside_runs = f"{values.get('output_dir')}/.cache"
            values["cache_dir"] = home_cache_dir() if shares_home else beside_runs
        keys = [key for key in keys_with(Key.PATH) if lookup(values, key)]
        addresses = [key for key in keys if remote.is_address(lookup(values, key))]
        problems += [f"{key}={lookup(values, key)}: {MOUNT_ADVICE}" for key in addresses[:1]]
        for key in keys:
            if isinstance(path := lookup(values, key), str) and path:
                store(values, key, self.absolute(path))

    def _frozen(self, key: str, value: Any, problems: list[str]) -> Any:
        if key.endswith("_files") and isinstance(value, str | list):
            patterns = [value] if isinstance(value, str) else value
            return self._expand(key, list(map(str, patterns)), problems)
        if remote.is_address(value) and _names_files(key):
            found = self._expand(key, [value], problems)
            if key.endswith("_file") and found and found != [value]:
                problems.append(f"{key}={value}: is a folder or a pattern; name one file")
        elif key == "task.init_from" and isinstance(value, str) and value:
            if not (self._is_hub_name(key, value) or value in self.spent_weights):
                value = self.absolute(value)
                pretrained.refuse_if_no_weights(Path(value))
        elif key.endswith(("_file", "_dir")) and isinstance(value, str):
            value = self.absolute(value)
            problems += self._file_problems(key, value) if key.endswith("_file") else []
        return value

    def absolute(self, path: str) -> str:
        if remote.is_address(path):
            return path
        # Links stay as they are: the same mount may resolve differently on another node.
        return os.path.normpath(Path(self.working_dir, os.path.expanduser(path)))  # noqa: PTH111

    def _expand(self, key: str, patterns: list[str], problems: list[str]) -> list[str]:
        if not patterns or not all(patterns):
            problems.append(f"{key}: an empty path or list names no file; name one, or write null")
            return []
        for pattern in patterns:
            if pattern not in self.found:
                matches = self._matches(pattern)
                self.found[pattern] = [x for x in matches if not _is_done_marker(key, x)]
            if not self.found[pattern]:
                place = self.absolute(pattern)
                problems.append(f"{key}={pattern}: no file is at {place}; check the path")
        files = sorted({file for pattern in patterns for file in self.found[pattern]})
        problems += [problem for file in files for problem in self._file_problems(key, file)]
        return files

    def _matches(self, pattern: str) -> list[str]:
        if remote.is_address(pattern):
            return remote.find(pattern)
        path = self.absolute(pattern)
        if Path(path).is_file():
            return [path]
        # The glob module, unlike Path.glob, passes over hidden files such as .DS_Store.
        search = f"{glob.escape(path)}/**" if Path(path).is_dir() else os.path.expanduser(pattern)  # noqa: PTH111
        found = glob.glob(search, root_dir=self.working_dir, recursive=True)  # noqa: PTH207
        return [file for file in map(self.absolute, found) if Path(file).is_file()]


def _is_done_marker(key: str, name: str) -> bool:
    """Spark and Hadoop leave an empty _SUCCESS beside the data that they have written."""
    is_named_so = key.endswith("_files") and name.endswith("/_SUCCESS")
    return is_named_so and (remote.is_address(name) or Path(name).stat().st_size == 0)


def _file_problems(key: str, name: str) -> list[str]:
    if remote.is_address(name):
        return []  # it was found by listing
    file = Path(name)
    if not file.is_file():
        return [f"{key}={file}: there is no such file; check the path"]
    if not os.access(file, os.R_OK):
        return [f"{key}={file}: the file cannot be read; check its permissions"]
    if file.stat().st_size == 0:
        return [f"{key}={file}: the file is empty; fill it or leave it out"]
    return []
