"""What is addressed to Hydra itself: `--info`, shell completion, launchers and sweepers."""

import dataclasses
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.plugins.search_path_plugin import SearchPathPlugin

from launcher.cli.arguments import config_parser, origin_of
from launcher.cli.launch import launch
from launcher.cli.planning import Asked
from launcher.config.interpolation import unresolved
from launcher.config.sources import YamlFolder, built_in_conf, explaining_hydra
from launcher.config.sweep import Sweep
from launcher.errors import InputError, RunError
from launcher.experiment.origin import Origin
from launcher.plan.planning import make_plan
from launcher.sweeps.points import Planned, Planner
from launcher.sweeps.ranking import default_objective

# It makes Hydra raise its errors, instead of printing them and exiting with status 1.
FULL_ERRORS = "HYDRA_FULL_ERROR"
UNFIT_FOLDER = (FileExistsError, FileNotFoundError, NotADirectoryError, PermissionError)


def main(words: Sequence[str]) -> int:
    origin = origin_of(config_parser("launcher", "").parse_known_args(words)[0])

    class UsersOptionsFirst(SearchPathPlugin):
        def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
            for folder in origin.config_dirs:
                search_path.prepend("user", f"yaml://{folder}", SearchPathQuery(provider="main"))

    @hydra.main(version_base="1.3", config_path=str(built_in_conf()), config_name="config")
    def job(_: Any) -> float | None:
        os.environ[FULL_ERRORS] = users_choice  # a script of theirs may use Hydra too
        try:
            return run_point(origin)
        finally:
            os.environ[FULL_ERRORS] = "1"

    Plugins.instance().register(YamlFolder)
    Plugins.instance().register(UsersOptionsFirst)
    sys.argv[1:] = words
    users_choice = os.environ.get(FULL_ERRORS, "0")
    os.environ[FULL_ERRORS] = "1"
    with explaining_hydra(*UNFIT_FOLDER):
        job()
    return 0


def run_point(origin: Origin) -> float | None:
    """Run the job that Hydra has set up, in Hydra's folder for it, and return its objective."""
    settings = HydraConfig.get()
    overrides, folder = unresolved(settings.overrides.task), Path(settings.runtime.output_dir)
    sources = [
        source for source in settings.runtime.config_sources if "searchpath" in source.provider
    ]
    searched = [source.path for source in sources if source.schema == "file"]
    config_dirs = (*origin.config_dirs, *searched)
    origin = Origin(origin.working_dir, config_dirs, str(settings.job.config_name))
    try:
        planner, sweep = Planner(origin), Sweep(tuple(overrides), ())
        point = planner.point(sweep, ())
        if point.config.name is None:
            place = {"output_dir": str(folder.parent), "name": folder.name}
            point = dataclasses.replace(
                point, plan=make_plan(point.config.model_copy(update=place))
            )
        asked = Asked(sweep, Planned([point]), is_search=False)
        status, (run,) = launch(planner, asked, ["launcher", *overrides])
    except InputError as error:
        print(f"launcher: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    if status != 0:
        raise RunError(f"{run.path}: {run.status().reason}")
    metrics = run.status().metrics
    return metrics.get(default_objective(point.config.to_values(), list(metrics)).metric)
