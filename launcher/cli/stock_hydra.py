"""What is addressed to Hydra itself: `--info`, shell completion, launchers and sweepers."""

import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig

from launcher.cli.arguments import config_parser, origin_of
from launcher.cli.launch import launch
from launcher.cli.planning import PlannedCommand
from launcher.config.hiding import by_reference
from launcher.config.interpolation import unresolved
from launcher.config.overrides import lines_as_typed
from launcher.config.resolvers import references_to_secrets
from launcher.config.sources import built_in_conf, explaining_hydra, register_search_path
from launcher.config.sweep import Sweep
from launcher.config.targets import FULL_ERRORS
from launcher.config.values import Values
from launcher.errors import InputError, RunError
from launcher.experiment.origin import Origin
from launcher.experiment.ranking import default_objective
from launcher.experiment.run_result import result_status
from launcher.launch.points import PlannedPoints, Planner, with_search_path

UNFIT_FOLDER = (FileExistsError, FileNotFoundError, NotADirectoryError, PermissionError)


def main(words: Sequence[str]) -> int:
    origin = with_search_path(origin_of(config_parser("launcher", "").parse_known_args(words)[0]))
    # Hydra takes only one such folder, and the plugin below puts all of them on its path.
    words = [word for word in words if not word.startswith("--config-dir=")]
    # Hydra resolves the task's overrides too, if they name its folders.
    words = [x if x.lstrip("+~").startswith("hydra") else by_reference(x) for x in words]
    typed = lines_as_typed(words)

    @hydra.main(version_base="1.3", config_path=str(built_in_conf()), config_name="config")
    def job(_: Any) -> float | None:
        os.environ[FULL_ERRORS] = users_choice  # a script of theirs may use Hydra too
        try:
            return run_point(origin, typed)
        finally:
            os.environ[FULL_ERRORS] = "1"

    register_search_path(origin.config_dirs)
    sys.argv[1:] = words
    users_choice = os.environ.get(FULL_ERRORS, "0")
    os.environ[FULL_ERRORS] = "1"  # or Hydra would print its errors, and exit with status 1
    with explaining_hydra(*UNFIT_FOLDER), references_to_secrets(is_printing="--resolve" in words):
        job()
    return 0


def run_point(origin: Origin, typed: Mapping[str, str]) -> float | None:
    """Run the job that Hydra has set up, in Hydra's folder for it, and return its objective."""
    settings = HydraConfig.get()
    overrides, folder = unresolved(settings.overrides.task), Path(settings.runtime.output_dir)
    overrides = [typed.get(line, line) for line in overrides]
    origin = Origin(origin.working_dir, origin.config_dirs, str(settings.job.config_name))
    try:
        planner, sweep = Planner(origin), Sweep(tuple(overrides), ())
        point = planner.point(sweep, (), _job_number(settings))
        _refuse_other_direction(settings.sweeper.get("direction"), point.config.to_values())
        if point.config.name is None:
            place = {"output_dir": str(folder.parent), "name": folder.name}
            spec = dataclasses.replace(point.spec, config=point.config.model_copy(update=place))
            point = dataclasses.replace(point, spec=spec)
        request = PlannedCommand(sweep, PlannedPoints([point]), is_search=False)
        status, (run,), _ = launch(planner, request, ["launcher", *overrides])
    except InputError as error:
        print(f"launcher: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    if status != 0:
        raise RunError(f"{run.path}: {run.status().reason}")
    metrics = result_status(run).metrics
    return metrics.get(default_objective(point.config.to_values(), list(metrics)).metric)


def _refuse_other_direction(direction: Any, config: Values) -> None:
    """Hydra's Optuna sweeper minimises unless it is told otherwise."""
    objective = default_objective(config, ())
    given = str(getattr(direction, "name", direction))  # an enum, or text
    wanted = f"{objective.goal}imize"
    if given in ("minimize", "maximize") and objective.goal and given != wanted:
        raise InputError(
            f"hydra.sweeper.direction={given}: the best {objective.metric} is the "
            f"{objective.best_is}; set hydra.sweeper.direction={wanted}"
        )


def _job_number(settings: Any) -> int:
    """Only a job of a sweep has one."""
    return settings.job.num if "num" in settings.job else 0
