"""Launching experiments and reading their results from Python. Nothing here imports JAX."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from launcher.cli.selection import Selection, select
from launcher.config.app_lines import APP_CONFIG
from launcher.config.values import lookup
from launcher.errors import InputError, RunError, describe_exit
from launcher.experiment.metrics import read_metrics
from launcher.experiment.results import Result
from launcher.experiment.run import RunFolder, State


@dataclass(frozen=True)
class Run:
    """One run. It reads its folder anew at each use, and stands for that folder as a path."""

    folder: Path

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def config(self) -> dict[str, Any]:
        """The resolved config, as nested dicts. For a Hydra app, it is the app's own."""
        values = RunFolder(self.folder).config().to_values()
        return lookup(values, APP_CONFIG, values)

    @property
    def state(self) -> State:
        return select([self.folder]).results[0].status.state

    @property
    def reason(self) -> str | None:
        """Why it has failed or stopped, or what it waits for."""
        return select([self.folder]).results[0].status.reason

    def metrics(self) -> list[dict[str, Any]]:
        """Each line that it has logged so far, with its `step`. What was not finite is None."""
        return read_metrics(RunFolder(self.folder))


class Experiment:
    """The runs in an experiment's folder, or in several. Each call reads the files anew.

    A folder may also be one run's, or one with experiments under it.
    """

    def __init__(self, folder: str | os.PathLike[str], *others: str | os.PathLike[str]) -> None:
        self._folders = [Path(each).expanduser().absolute() for each in (folder, *others)]
        self.folder = self._folders[0]
        select(self._folders)

    def __repr__(self) -> str:
        return f"Experiment({', '.join(repr(str(each)) for each in self._folders)})"

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def runs(self) -> list[Run]:
        """All of them, in the order of their folders' names."""
        return [Run(result.run.path) for result in select(self._folders).results]

    def best(
        self,
        sort: str | None = None,
        goal: Literal["min", "max"] | None = None,
        where: str | Sequence[str] = (),
    ) -> Run:
        """The finished run that `launcher results` puts first. The arguments are its flags.

        Raises an `InputError` if none has finished, or if it is not known what is better.
        """
        selection = self._select(sort, goal, where)
        ranking = selection.ranking
        if not any(result.status.state == "finished" for result in selection.results):
            raise InputError(f"{self.folder}: has no such run that has finished")
        if ranking.goal is None:
            advice = 'call best("METRIC", "max") or best("METRIC", "min")'
            raise InputError(f"{self.folder}: its runs are unranked, as {ranking.doubt}; {advice}")
        if (best := ranking.best(selection.results)) is None:
            raise InputError(f"{self.folder}: no finished run has a finite {ranking.metric}")
        return Run(best.run.path)

    def results(
        self,
        sort: str | None = None,
        goal: Literal["min", "max"] | None = None,
        where: str | Sequence[str] = (),
    ) -> list[dict[str, Any]]:
        """A flat dict for each run, best first, with the keys that differ and the last metrics."""
        selection = self._select(sort, goal, where)
        return [*map(_flat, selection.ranking.sorted(selection.results))]

    def _select(self, sort: str | None, goal: Any, where: str | Sequence[str]) -> Selection:
        if goal not in (None, "min", "max"):
            raise InputError(f'goal={goal!r}: should be "min" or "max"')
        return select(self._folders, [where] if isinstance(where, str) else where, sort, goal)


def _flat(result: Result) -> dict[str, Any]:
    """A key or a metric whose name is taken gets a prefix."""
    status, path = result.status, result.run.path
    row = {"run": path.name, "state": status.state, "steps_done": status.steps_done}
    last = {"reason": status.reason, "folder": str(path)}
    for prefix, values in ("config", result.settings), ("metrics", status.metrics):
        row |= {f"{prefix}.{k}" if k in row or k in last else k: x for k, x in values.items()}
    return row | last


def run(overrides: str | Sequence[str] = (), multirun: bool = False) -> Experiment:
    """Do what `launcher` does with these words, and print what it prints.

    It returns when the runs have ended, or on a queue when they are submitted. A run that fails
    raises nothing, and has its `state` and `reason`. A bad config raises an `InputError`. An
    interrupt makes the runs save and stop.
    """
    try:
        words = shlex.split(overrides) if isinstance(overrides, str) else list(overrides)
    except ValueError as error:
        raise InputError(f"overrides: has {str(error).lower()}; quote as in a shell") from None
    if isinstance(overrides, dict) or not all(isinstance(word, str) for word in words):
        raise InputError(f'overrides={overrides!r}: should be texts, as in ["seed=1"]')
    with tempfile.TemporaryDirectory() as scratch:
        # Planning runs the user's code, and a process of its own always sees that as it is now.
        file = Path(scratch, "answer.json")
        command = [sys.executable, "-P", "-u", "-m", "launcher.cli.from_python", str(file)]
        status, last_line = _run_and_show([*command, *["-m"] * bool(multirun), *words])
        answer = json.loads(file.read_bytes()) if file.exists() else {}
    if "folder" in answer:
        return Experiment(answer["folder"])
    if status == 2 or "problems" in answer:
        raise InputError(*answer.get("problems", [last_line]))
    raise RunError(answer.get("failure") or f"{describe_exit('the launcher', status)}: {last_line}")


def _run_and_show(command: Sequence[str]) -> tuple[int, str]:
    """The exit status and the last line. Output goes through `sys.stdout`, as a notebook needs."""
    last_line, is_interrupted = "", False
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as process:
        while process.returncode is None:
            try:
                for last_line in process.stdout or ():
                    print(last_line, end="", flush=True)
                process.wait()
            except KeyboardInterrupt:
                # It may have had the SIGINT too, and would take a second one as an order to kill.
                process.send_signal(signal.SIGINT if is_interrupted else signal.SIGTERM)
                is_interrupted = True
    if is_interrupted:
        raise KeyboardInterrupt
    return process.returncode, last_line.strip()
