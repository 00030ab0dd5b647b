"""`python train.py -m hydra/launcher=accel`: the jobs of Hydra's sweeper become a launch."""

import inspect
import json
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus
from omegaconf import DictConfig, OmegaConf

from launcher.apps.hydra_app.client import AppServer
from launcher.apps.hydra_app.composer import DIRECTIONS, HydraAppComposer
from launcher.apps.hydra_app.inside.composing import PointComposer, sweeper_of
from launcher.apps.hydra_app.inside.in_place import fork_server
from launcher.apps.hydra_app.inside.messages import (
    OUTPUT_FOLDER,
    RETURNED_FILE,
    RETURNS_VARIABLE,
    new_address,
)
from launcher.cli.arguments import origin_of
from launcher.cli.launch import launch, launch_parser, options_of
from launcher.cli.main import print_problems
from launcher.cli.planning import PlannedCommand
from launcher.config.app_command import AppCommand, program_index, read_command
from launcher.config.app_lines import as_app_line
from launcher.config.fields import listed
from launcher.config.interpolation import unresolved
from launcher.config.override_lines import key_of, override_value, parse_line, without_secrets
from launcher.config.sweep import Axis, Sweep
from launcher.config.values import is_under
from launcher.errors import InputError, RunError
from launcher.experiment.folder import Experiment
from launcher.experiment.origin import Origin
from launcher.experiment.run import RunFolder
from launcher.launch.points import Planner, Point

DEFAULT = "default"  # the value of a key that has not been set
# The plugin's keys that are not the cluster's, with the launcher's names for them.
RENAMED = {
    **{key: key for key in ("cluster", "name", "output_dir", "hardware")},
    **{key: f"hardware.{key}" for key in ("hosts", "devices_per_host", "processes_per_host")},
    "unchecked": "task.unchecked",
    "cluster_name": "cluster.name",
}
# Hydra's keys that steer the sweep, and say nothing about one run.
CONTROLLERS = ("hydra/launcher", "hydra/sweeper")
OF_THE_SWEEP = ("hydra.launcher", "hydra.sweeper", "hydra.mode", "hydra.sweep", "hydra.run")


class PluginLaunch:
    """All the batches of one sweep. They go into one experiment."""

    def __init__(self, keys: Mapping[str, Any], function: Any, config: DictConfig) -> None:
        self._config, self._sweeper = config, sweeper_of(config)
        hydra, name = GlobalHydra.instance().hydra, config.hydra.job.config_name
        self._composer = PointComposer(hydra, name)
        with _reporting():
            self._arguments = launch_parser().parse_intermixed_args(launcher_words(keys))
            self._lines: list[str] = self._arguments.overrides
            self._is_queued = keys["cluster"] != "local"
            if self._is_queued and "BasicSweeper" not in self._sweeper["_target_"]:
                self._lines.append("cluster.wait=true")  # the sweeper needs the results
            self._command = _own_command()
            words = self._command.words
            flags = words[program_index(words) + 1 :] if words else None
            fork_server(self._composer, function, address := new_address(), flags)
            server = AppServer.greet(address, _start_of_this_process(), os.environ, lambda: None)
            self._arguments.app_command = (self._python(), *words[1:])
            self._planner = Planner(origin := origin_of(self._arguments))
            composer = HydraAppComposer(self._planner.origin.config_dirs, origin, server)
            composer.unchecked_key = "hydra.launcher.unchecked"
            self._planner.composer = composer
            composer.prepare(self._lines)

    def launch(self, jobs: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
        with _reporting(), tempfile.TemporaryDirectory() as returns:
            if not self._is_queued:
                os.environ[RETURNS_VARIABLE] = returns
            try:
                runs = self._run(jobs, first_number)
            finally:
                os.environ.pop(RETURNS_VARIABLE, None)
            return [_job_return(*each, Path(returns)) for each in zip(jobs, runs, strict=True)]

    def _run(self, jobs: Sequence[Sequence[str]], first_number: int) -> list[RunFolder]:
        planner, shared = self._planner, self._hydra_overrides(jobs[0])
        choices = [self._sweep_of(shared, job) for job in jobs]
        planned = planner.points_of(choices)
        if planned.problems:
            raise InputError(*planned.problems.describe())
        self._refuse_what_cannot_run(planned.points[0])
        points = [planner.point(*each) for each in choices]  # with the duplicates
        folders = [self._hydras_folder(job, n) for n, job in enumerate(jobs, first_number)]
        by_name = {x.name: folder for x, folder in reversed([*zip(points, folders, strict=True)])}
        for point in planned.points:
            point.config.task.app_launch.update(  # type: ignore[attr-defined]
                direction=DIRECTIONS.get(str(self._sweeper.get("direction"))),
                output_dir=str(by_name[point.name]) if self._works_in_own_folder else None,
            )
        request = PlannedCommand(choices[0][0], planned, is_search=False)
        command = self._command.as_typed or ["launcher", *self._lines]
        status, launched, _ = launch(planner, request, command, options_of(self._arguments))
        if status > 128:
            raise SystemExit(status)
        experiment = Experiment(launched[0].path.parents[1])
        if points[0].config.name is None:
            name = experiment.path.relative_to(points[0].config.output_dir)
            self._lines = [*self._lines, f"name={override_value(str(name))}"]
        stored = experiment.runs_by_hash()
        runs = [run for point in points if (run := point.run_among(stored))]
        for run, folder in zip(runs, folders, strict=True):
            _link(folder, run)
        return runs

    def _python(self) -> str:
        if not self._is_queued:
            return sys.executable
        lines = [line for line in self._lines if key_of(line).startswith("cluster")]
        spec = Planner(Origin(str(Path.cwd()))).plan(["task=script", "task.command=true", *lines])
        return spec.config.cluster.job_python

    def _hydra_overrides(self, job: Sequence[str]) -> list[str]:
        """Those that each run needs. A file may set keys that only the chosen sweeper has."""
        typed = unresolved(self._config.hydra.overrides.hydra)
        lines = [line for line in typed if not is_under(key_of(line), *OF_THE_SWEEP)]
        of_a_run = [line for line in lines if not is_under(key_of(line), *CONTROLLERS)]
        try:
            self._composer.compose([*of_a_run, *job])
        except InputError:
            return lines
        return of_a_run

    def _sweep_of(self, shared: Sequence[str], job: Sequence[str]) -> tuple[Sweep, tuple[str, ...]]:
        """A job as a sweep of one point, whose axes are the keys that the sweeper has chosen."""
        typed = unresolved(self._config.hydra.overrides.task)
        fixed = {key_of(line) for line in [*shared, *typed] if not _is_sweep(line)}
        lines = {line: without_secrets(as_app_line(line)) for line in [*shared, *job]}
        chosen = tuple(line for as_typed, line in lines.items() if key_of(as_typed) not in fixed)
        axes = (Axis(x, x.partition("=")[0], (x.partition("=")[2],), False) for x in chosen)
        return Sweep((*self._lines, *lines.values()), tuple(axes)), chosen

    def _refuse_what_cannot_run(self, point: Point) -> None:
        resources = point.spec.resources
        if point.config.search.trials:
            raise InputError("search.trials: under the plugin, Hydra's sweeper chooses the points")
        needs_a_command = (
            self._is_queued or resources.hosts * (resources.processes_per_host or 1) > 1
        )
        if needs_a_command and not self._command.words:
            raise InputError(
                "hydra/launcher: a queue or several processes have to start the app again, and "
                "this sweep did not come from a command; run it as python train.py -m ..."
            )

    @property
    def _works_in_own_folder(self) -> bool:
        """Whether the app changes into an output folder that it has named itself.

        A link would not do then, since a working directory is always the real one.
        """
        names = unresolved(self._config.hydra.sweep)
        is_usual = (
            names["dir"].startswith("multirun/${now:") and names["subdir"] == "${hydra.job.num}"
        )
        return bool(self._config.hydra.job.chdir) and not (is_usual or self._is_queued)

    def _hydras_folder(self, job: Sequence[str], number: int) -> Path:
        """Where Hydra's basic launcher would put the job's output."""
        lines = [*unresolved(self._config.hydra.overrides.hydra), *job]
        config = self._composer.compose(lines)
        self._composer.record_overrides(config, lines)
        config.hydra.job.num, config.hydra.job.id = number, str(number)
        OmegaConf.copy_cache(self._config, config)
        HydraConfig.instance().cfg = config  # type: ignore[assignment]
        return Path(str(config.hydra.sweep.dir), str(config.hydra.sweep.subdir)).absolute()


def launcher_words(keys: Mapping[str, Any]) -> list[str]:
    """The plugin's keys, as the words that would stand before `--`."""
    values: dict[str, Any] = {
        key: OmegaConf.to_container(x, resolve=True) if OmegaConf.is_config(x) else x
        for key, x in keys.items()
    }
    values |= {f"snapshot.{key}": x for key, x in values.pop("snapshot", {}).items()}
    given = {str(key): value for key, value in values.items() if value != DEFAULT}
    if "devices_per_host" in given:
        given.setdefault("hardware", "gpu")
    words = given.pop("args", [])
    lines = [f"{RENAMED.get(k, f'cluster.{k}')}={override_value(x)}" for k, x in given.items()]
    return [*map(without_secrets, [*lines, *map(str, listed(words))])]


def _own_command() -> AppCommand:
    """The command that has started this process. It is empty unless that leads to this sweep."""
    frames = inspect.stack(context=0)
    is_from_main = any(frame.function == "_run_hydra" for frame in frames)
    has_file = Path(getattr(sys.modules["__main__"], "__file__", "")).is_file()
    return read_command(sys.orig_argv) if is_from_main and has_file else AppCommand()


def _start_of_this_process() -> float:
    age = (
        time.clock_gettime(time.CLOCK_BOOTTIME)
        - psutil.Process().create_time()
        + psutil.boot_time()
    )
    return time.time() - age + 2 / os.sysconf("SC_CLK_TCK")  # the kernel rounds it down


def _is_sweep(line: str) -> bool:
    return parse_line(line, False).is_sweep_override()


def _link(folder: Path, run: RunFolder) -> None:
    """Tools that look where Hydra would have written find the run's output there."""
    with suppress(OSError):  # the place is taken, or a mounted bucket has no links
        folder.parent.mkdir(parents=True, exist_ok=True)
        if folder.is_symlink() and folder.readlink().name == OUTPUT_FOLDER:
            folder.unlink()  # an earlier sweep's
        folder.symlink_to(run.path / OUTPUT_FOLDER)


def _job_return(job: Sequence[str], run: RunFolder, returns: Path) -> JobReturn:
    status = run.status()
    with suppress(Exception):  # it has run earlier or elsewhere, or its value cannot be pickled
        returned: JobReturn = pickle.loads((returns / run.path.name).read_bytes())
        if (returned.status == JobStatus.COMPLETED) == (status.state == "finished"):
            return returned
    if status.state in ("failed", "lost", "cancelled"):
        error = RunError(f"{run.path}: {status.state}: {status.reason}")
        return JobReturn(list(job), status=JobStatus.FAILED, _return_value=error)
    value = None
    if status.state == "finished" and (file := run.path / RETURNED_FILE).exists():
        value = json.loads(file.read_bytes())
    return JobReturn(list(job), status=JobStatus.COMPLETED, _return_value=value)


@contextmanager
def _reporting() -> Iterator[None]:
    """Ends as the command would at a problem, and leaves Hydra's global config as it was."""
    before = HydraConfig.instance().cfg
    try:
        yield
    except InputError as error:
        print_problems(error)
        raise SystemExit(2) from None
    finally:
        HydraConfig.instance().cfg = before
