"""What the launcher asks of a scheduler."""

import subprocess
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from launcher.errors import InputError
from launcher.experiment.files import last_lines_text
from launcher.experiment.jobs import Job, JobArray
from launcher.experiment.mounts import is_listed, retrying_stale
from launcher.experiment.run import State

ANSWER_SECONDS = 300


@dataclass(frozen=True)
class JobStatus:
    """A job as its scheduler sees it. If it has ended, `state` is for the runs that it left."""

    state: State
    reason: str
    id: str = ""
    is_held: bool = False  # it is pending, and will not start until someone acts
    release: str = ""  # the command with which its user can end the hold, if there is one


class Scheduler(Protocol):
    """All but `render` call the scheduler, and raise an `InputError` in its words."""

    @abstractmethod
    def render(self, array: JobArray) -> str:
        """Exactly what `submit` sends to a scheduler of a recent release."""

    @abstractmethod
    def pin(self) -> Mapping[str, object]:
        """Values for the settings that are left open, so that any shell finds the jobs later."""

    @abstractmethod
    def check(self, arrays: Sequence[JobArray], paths: Sequence[Path]) -> None:
        """Queue nothing. `paths` are what the jobs will read and write."""

    @abstractmethod
    def submit(self, array: JobArray, earlier: Sequence[Job]) -> str:
        """Return its id. `earlier` holds the jobs that it may have to wait for."""

    @abstractmethod
    def look(self, arrays: Sequence[JobArray]) -> dict[str, JobStatus]:
        """By ticket, in as few calls for many jobs as for one. An unknown job is left out."""

    @abstractmethod
    def cancel(self, jobs: Sequence[Job]) -> None: ...

    @abstractmethod
    def output(self, job: Job, last: int | None = None) -> str:
        """What the job has printed outside its runs' logs: the last lines of each host, or all."""


def call(
    command: Sequence[str],
    text: str = "",
    environment: Mapping[str, str] | None = None,
    folder: Path | None = None,
) -> str:
    """Run a scheduler's program with `text` as its input, and return its output."""
    try:
        done = subprocess.run(
            command,
            input=text,
            env=environment,
            cwd=folder,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            timeout=ANSWER_SECONDS,
        )
    except FileNotFoundError:
        raise InputError(
            f"cluster: there is no {command[0]} on PATH; go to a machine that has it"
        ) from None
    except subprocess.TimeoutExpired:
        raise InputError(f"cluster: {command[0]} gave no answer in {ANSWER_SECONDS} s") from None
    if done.returncode:
        lines = dict.fromkeys(filter(None, map(str.strip, done.stderr.splitlines())))
        words = "; ".join(lines)[:2000] or f"it exited with status {done.returncode}"
        raise InputError(f"cluster: {command[0]} says: {words}")
    return done.stdout


def read_log(file: Path, last: int | None = None) -> str:
    """The last lines, or all, of a log that another host may be writing."""
    return retrying_stale(lambda: last_lines_text(file, last) if is_listed(file) else "")
