"""Freezing paths: a queued or resumed run must not depend on a working directory or a glob."""

import functools
import glob
import os
from collections.abc import Mapping
from pathlib import Path

from launcher.config.schema import Config
from launcher.config.values import Values


def is_path_key(key: str) -> bool:
    return key.endswith(("_file", "_files", "_dir"))


def input_files(config: Config) -> list[str]:
    """Every file that the task's `*_file` and `*_files` keys name."""
    files: list[str] = []
    for name, value in config.task.arguments.items():
        if value and name.endswith(("_file", "_files")):
            files += [value] if isinstance(value, str) else value
    return files


class Paths:
    """Each glob is searched once, so all the points of a sweep get the same files."""

    def __init__(self, working_dir: str, found: Mapping[str, list[str]] | None = None) -> None:
        self._working_dir = working_dir
        self.found = dict(found or {})
        self._file_problems = functools.cache(_file_problems)

    def freeze(self, values: Values, problems: list[str]) -> None:
        """Make paths absolute, and turn folders and globs into sorted lists of files."""
        if values.get("cache_dir") is None:
            home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
            values["cache_dir"] = str(Path(home, "launcher"))
        for name in ("output_dir", "cache_dir"):
            if isinstance(values.get(name), str) and values[name]:
                values[name] = self._absolute(values[name])

        task = values.get("task")
        for name, value in task.items() if isinstance(task, dict) else ():
            key = f"task.{name}"
            if key.endswith(("_file", "_dir")) and isinstance(value, str):
                values["task"][name] = path = self._absolute(value)
                problems += self._file_problems(key, path) if key.endswith("_file") else []
            elif key.endswith("_files") and isinstance(value, str | list):
                patterns = [value] if isinstance(value, str) else value
                values["task"][name] = self._expand(key, list(map(str, patterns)), problems)

    def _absolute(self, path: str) -> str:
        # Links stay as they are: the same mount may resolve differently on another node.
        return os.path.normpath(Path(self._working_dir, os.path.expanduser(path)))  # noqa: PTH111

    def _expand(self, key: str, patterns: list[str], problems: list[str]) -> list[str]:
        if not patterns or not all(patterns):
            problems.append(f"{key}: an empty path or list names no file; name one, or write null")
            return []
        for pattern in patterns:
            if pattern not in self.found:
                self.found[pattern] = self._matches(pattern)
            if not self.found[pattern]:
                place = self._absolute(pattern)
                problems.append(f"{key}={pattern}: no file is at {place}; check the path")
        files = sorted({file for pattern in patterns for file in self.found[pattern]})
        problems += [problem for file in files for problem in self._file_problems(key, file)]
        return files

    def _matches(self, pattern: str) -> list[str]:
        path = self._absolute(pattern)
        if Path(path).is_file():
            return [path]
        # The glob module, unlike Path.glob, passes over hidden files such as .DS_Store.
        search = f"{glob.escape(path)}/**" if Path(path).is_dir() else os.path.expanduser(pattern)  # noqa: PTH111
        found = glob.glob(search, root_dir=self._working_dir, recursive=True)  # noqa: PTH207
        return [file for file in map(self._absolute, found) if Path(file).is_file()]


def _file_problems(key: str, name: str) -> list[str]:
    file = Path(name)
    if not file.is_file():
        return [f"{key}={file}: there is no such file; check the path"]
    if not os.access(file, os.R_OK):
        return [f"{key}={file}: the file cannot be read; check its permissions"]
    if file.stat().st_size == 0:
        return [f"{key}={file}: the file is empty; fill it or leave it out"]
    return []
