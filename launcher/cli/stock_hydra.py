"""What is addressed to Hydra itself: `--info`, shell completion, launchers and sweepers."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.plugins.search_path_plugin import SearchPathPlugin

from launcher.cli.arguments import config_parser, origin_of, plan_overrides
from launcher.cli.launch import launch
from launcher.config.compose import Composer
from launcher.config.sources import built_in_conf
from launcher.config.targets import allow_imports_from
from launcher.errors import InputError, RunError
from launcher.experiment.origin import Origin
from launcher.plan.run_plan import make_plan


def main(words: Sequence[str]) -> int:
    origin = origin_of(config_parser("launcher", "").parse_known_args(words)[0])

    class UsersOptionsFirst(SearchPathPlugin):
        def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
            for folder in origin.config_dirs:
                search_path.prepend("user", f"file://{folder}", SearchPathQuery(provider="main"))

    @hydra.main(version_base="1.3", config_path=str(built_in_conf()), config_name="config")
    def job(_: Any) -> float | None:
        return run_point(origin)

    Plugins.instance().register(UsersOptionsFirst)
    sys.argv[1:] = words
    job()
    return 0


def run_point(origin: Origin) -> float | None:
    """Run the job that Hydra has set up, in Hydra's folder for it, and return its objective."""
    settings = HydraConfig.get()
    overrides, folder = list(settings.overrides.task), Path(settings.runtime.output_dir)
    sources = [
        source for source in settings.runtime.config_sources if "searchpath" in source.provider
    ]
    searched = [source.path for source in sources if source.schema == "file"]
    origin = Origin(origin.working_dir, (*origin.config_dirs, *searched))
    allow_imports_from(origin.import_dirs)
    try:
        composer = Composer(origin.config_dirs, str(settings.job.config_name))
        config = plan_overrides(composer, overrides).config
    except InputError as error:
        print(f"launcher: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    if config.name is None:
        config = config.model_copy(update={"output_dir": str(folder.parent), "name": folder.name})

    status, run = launch(make_plan(config), origin, ["launcher", *overrides])
    if status != 0:
        raise RunError(f"{run.path}: {run.status().reason}")
    metrics = run.status().metrics
    return metrics.get(f"eval_{config.eval.metric.removeprefix('eval_')}", metrics.get("loss"))
