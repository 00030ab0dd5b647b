"""The failures that are reported in words, with no traceback."""

import difflib
import errno
import importlib.util
import os
import signal
from collections.abc import Iterable

from launcher.distribution import has_trainer, install_command


class Problem(str):
    """The text of a problem, with the config keys that it is about. The first is its subject."""

    keys: tuple[str, ...]

    def __new__(cls, text: str, *keys: str) -> "Problem":
        problem = super().__new__(cls, text)
        problem.keys = keys
        return problem


class MachineProblem(Problem):
    """A problem with the machine that a run was given. Another start may get a better one."""


def keys_of(problem: str) -> tuple[str, ...]:
    """There are none for a problem with a file, or one that the user's code has raised."""
    return problem.keys if isinstance(problem, Problem) else ()


class InputError(Exception):
    """A bad config or input file. The command prints every problem and exits with status 2.

    Each problem names the key or the file and line, the value, and the way out.
    """

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = list(dict.fromkeys(problems))

    def __str__(self) -> str:
        return "\n".join(self.problems)


class RunError(Exception):
    """A run cannot go on, and the message says all there is to know. Exit status 1."""


class Diverged(RunError):
    """The loss or the gradient is no longer finite."""


def refuse(problems: Iterable[str]) -> None:
    """Raise all the problems at once, if there are any."""
    if found := list(problems):
        raise InputError(*found)


def needs_extra(extra: str) -> str:
    return f"needs the {extra} extra; run {install_command(extra)}"


def require_extra(subject: str, extra: str, *modules: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise InputError(f"{subject}: {needs_extra(extra)}")


def require_trainer(subject: str) -> None:
    if not has_trainer():
        raise InputError(f"{subject}: {needs_extra('trainer')}")


def refuse_newer_format(source: object, version: int, newest: int) -> None:
    if version > newest:
        raise InputError(
            f"{source}: has format version {version}, and this release reads up to {newest}; "
            "upgrade accel-launcher"
        )


def nearest(word: str, candidates: Iterable[str]) -> str:
    """The candidate most like a mistyped word."""
    return max(candidates, key=lambda other: difflib.SequenceMatcher(None, word, other).ratio())


def disk_fault(error: BaseException | None) -> str | None:
    """What is wrong with the disk, if that is behind this error. Libraries keep only its words."""
    if error is None:
        return None
    faults = map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EROFS))
    if fault := next((each for each in faults if each in str(error)), None):
        return f"a file cannot be written ({fault}); mend that and resume, from the last checkpoint"
    return disk_fault(error.__cause__ or error.__context__)


def describe_exit(subject: str, code: int) -> str:
    if code >= 0:
        return f"{subject} exited with status {code}"
    hint = ", which often means that memory ran out" if -code == signal.SIGKILL else ""
    name = {each.value: each.name for each in signal.Signals}.get(-code, f"signal {-code}")
    return f"{subject} was killed by {name}{hint}"
