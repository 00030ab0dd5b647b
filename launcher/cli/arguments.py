"""The flags that launching and planning share, and the way from them to a plan."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from launcher.cli.workers import joined_peers
from launcher.config.compose import Composer
from launcher.config.inputs import freeze_paths
from launcher.config.targets import allow_imports_from
from launcher.config.validate import validate
from launcher.config.values import Values
from launcher.errors import InputError
from launcher.experiment.origin import Origin
from launcher.plan.run_plan import RunPlan, make_plan


def config_parser(prog: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=prog,
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        add_help=False,
    )
    parser.add_argument("overrides", nargs="*", help="group=option or key=value, as in Hydra")
    parser.add_argument("-h", "--help", action="store_true", help="show this help")
    parser.add_argument(
        "-cd",
        "--config-dir",
        action="append",
        default=[],
        type=Path,
        metavar="DIR",
        help="a folder of your own options; they win over built-in ones",
    )
    parser.add_argument(
        "-cn", "--config-name", default="config", metavar="NAME", help="another top-level config"
    )
    return parser


def add_adopt_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--adopt", action="store_true", help="continue although code or input files have changed"
    )


def origin_of(arguments: argparse.Namespace) -> Origin:
    folders = (str(folder.expanduser().resolve()) for folder in arguments.config_dir)
    origin = Origin(str(Path.cwd()), tuple(folders))
    allow_imports_from(origin.import_dirs)
    return origin


def plan_overrides(composer: Composer, overrides: Sequence[str]) -> RunPlan:
    problems: list[str] = []
    return plan_values(composer.compose(overrides, problems), problems)


def plan_values(values: Values, problems: list[str]) -> RunPlan:
    freeze_paths(values, problems)
    hardware = values.get("hardware")
    if (peers := joined_peers()) and isinstance(hardware, dict) and hardware.get("hosts") is None:
        hardware["hosts"] = peers.size
    config = validate(values, problems)
    if config is None:
        raise InputError(*problems)
    return make_plan(config, problems)
