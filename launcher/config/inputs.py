"""Freezing paths: a queued or resumed run must not depend on a working directory or a glob."""

import glob
import os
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


def freeze_paths(values: Values, problems: list[str]) -> None:
    """Make paths absolute, and turn folders and globs into sorted lists of files."""
    if values.get("cache_dir") is None:
        home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        values["cache_dir"] = str(Path(home, "launcher"))
    for name in ("output_dir", "cache_dir"):
        if isinstance(values.get(name), str) and values[name]:
            values[name] = str(_absolute(values[name]))

    task = values.get("task")
    for name, value in task.items() if isinstance(task, dict) else ():
        key = f"task.{name}"
        if key.endswith("_file") and isinstance(value, str):
            problems += _file_problems(key, _absolute(value))
            values["task"][name] = str(_absolute(value))
        elif key.endswith("_dir") and isinstance(value, str):
            values["task"][name] = str(_absolute(value))
        elif key.endswith("_files") and isinstance(value, str | list):
            patterns = [value] if isinstance(value, str) else value
            values["task"][name] = _expand(key, [str(each) for each in patterns], problems)


def _absolute(path: str) -> Path:
    # Links stay as they are: the same mount may resolve differently on another node.
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def _expand(key: str, patterns: list[str], problems: list[str]) -> list[str]:
    if not patterns or not all(patterns):
        problems.append(f"{key}: an empty path or list names no file; name one, or write null")
        return []
    files: set[Path] = set()
    for pattern in patterns:
        found = _matches(pattern)
        if not found:
            problems.append(f"{key}={pattern}: no file is at {_absolute(pattern)}; check the path")
        files.update(found)
    for file in sorted(files):
        problems += _file_problems(key, file)
    return sorted(map(str, files))


def _matches(pattern: str) -> list[Path]:
    path = _absolute(pattern)
    if path.is_file():
        return [path]
    # The glob module, unlike Path.glob, passes over hidden files such as .DS_Store.
    search = f"{glob.escape(str(path))}/**" if path.is_dir() else os.path.expanduser(pattern)  # noqa: PTH111
    found = map(_absolute, glob.glob(search, recursive=True))  # noqa: PTH207
    return [file for file in found if file.is_file()]


def _file_problems(key: str, file: Path) -> list[str]:
    if not file.is_file():
        return [f"{key}={file}: there is no such file; check the path"]
    if not os.access(file, os.R_OK):
        return [f"{key}={file}: the file cannot be read; check its permissions"]
    if file.stat().st_size == 0:
        return [f"{key}={file}: the file is empty; fill it or leave it out"]
    return []
