"""`launcher [overrides]`."""

import argparse
import dataclasses
import shlex
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import yaml

from launcher.cli.arguments import (
    add_continuing_flags,
    add_launching_flags,
    config_parser,
    origin_of,
    parse_launch,
)
from launcher.cli.main import COMMANDS
from launcher.cli.planning import PlannedCommand, plan_command
from launcher.clusters.mpiexec import joined_hosts
from launcher.config.compose import Composer
from launcher.config.resolvers import JOB_NUMBER
from launcher.config.schema import Config
from launcher.config.sweep import key_of
from launcher.config.values import lookup
from launcher.distribution import own_version
from launcher.errors import InputError, nearest
from launcher.launch.points import Planner, Point
from launcher.launch.preparing import Options, prepare_launch

if TYPE_CHECKING:
    from launcher.cli.execute import Outcome

HYDRA_FLAGS = {"--info", "-i", "--shell-completion", "-sc", "--hydra-help"}


def main(words: Sequence[str]) -> int:
    if "--" not in words and is_for_hydra(words):
        from launcher.cli.stock_hydra import main as stock_main

        if any(word.lstrip("+~").startswith(("hydra.run.", "hydra.sweep.")) for word in words):
            print(
                "note: a hydra.* key hands the command to stock Hydra, which checks no point "
                "ahead; to choose the folder without that, set output_dir and name",
                file=sys.stderr,
            )
        return stock_main(words)

    parser = launch_parser()
    arguments = parse_launch(parser, words)
    is_dry_run = bool(arguments.cfg or arguments.resolve)
    planner = Planner(origin_of(arguments), joined_hosts(), is_dry_run=is_dry_run)
    if arguments.help:
        print(parser.format_help() + _overview(planner.composer))
        return 0
    _refuse_mistyped_command(arguments.overrides)
    request = plan_command(planner, arguments)
    if is_dry_run:
        configs = (_as_yaml(point.config, arguments.package) for point in request.planned.points)
        print("---\n".join(configs), end="")
        return 0
    options = options_of(arguments)
    if arguments.resume_at:
        return _launch_and_resume(
            planner, request, ["launcher", *words], options, arguments.resume_at
        )
    return launch(planner, request, ["launcher", *words], options).status


def launch(
    planner: Planner,
    request: PlannedCommand,
    command: Sequence[str],
    options: Options | None = None,
) -> "Outcome":
    from launcher.cli.execute import execute

    searched = request.sweep if request.is_search else None
    return execute(
        prepare_launch(planner, request.planned, searched, command, options or Options())
    )


def _launch_and_resume(
    planner: Planner,
    request: PlannedCommand,
    command: Sequence[str],
    options: Options,
    stages: Sequence[Sequence[str]],
) -> int:
    """`--resume-at`: one run, which is stopped and resumed as an earlier one was."""
    from launcher.cli.resume import resume

    if request.sweep.axes:
        raise InputError("--resume-at: is for one run; leave out the sweep")
    (point,) = request.planned.points
    stops = [_stop_of(steps, point) for steps, _ in stages]
    if not point.config.cluster.waits_for_runs:
        raise InputError("--resume-at: has to see the run stop; add cluster.wait=true")
    provenance = dataclasses.replace(point.provenance, stop_after_steps=stops[0])
    request.planned.points = [dataclasses.replace(point, provenance=provenance)]
    status, (run,), _ = launch(planner, request, command, options)
    for (_, overrides), stop, next_stop in zip(stages, stops, [*stops[1:], None], strict=True):
        if status and not (status == 1 and stop in run.saved_steps()):
            break
        adopt = ["--adopt"] if not point.spec.has_step_checkpoints else []  # for its arguments
        status = resume([str(run.path), *shlex.split(overrides), *adopt], next_stop)
    return status


def _stop_of(steps: str, point: Point) -> int | None:
    if steps != "end" and (not point.spec.has_step_checkpoints or not steps.isdecimal()):
        allowed = "a number of steps, or end" if point.spec.has_step_checkpoints else "end"
        raise InputError(f"--resume-at {steps}: should be {allowed}")
    return None if steps == "end" else int(steps)


def options_of(arguments: argparse.Namespace) -> Options:
    return Options(arguments.adopt, arguments.skip_invalid, arguments.failed, arguments.restart)


def launch_parser() -> argparse.ArgumentParser:
    parser = config_parser("launcher", "Check a training run or a sweep, then start it.")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the config in place of running")
    parser.add_argument("--resolve", action="store_true", help="the same; it is always resolved")
    parser.add_argument("-p", "--package", metavar="KEY", help="with --cfg: only this section")
    add_continuing_flags(parser)
    add_launching_flags(parser)
    parser.add_argument("--version", action="version", version=f"launcher {own_version()}")
    return parser


def is_for_hydra(words: Sequence[str]) -> bool:
    shows_hydra = {"--cfg", "-c"} & set(words) and {"hydra", "all"} & set(words)
    keys = (key for key in map(key_of, words) if key != JOB_NUMBER)
    sets_hydra = any(key.startswith(("hydra/", "hydra.")) for key in keys)
    return bool(shows_hydra or sets_hydra or HYDRA_FLAGS & set(words))


def _refuse_mistyped_command(overrides: Sequence[str]) -> None:
    if overrides and overrides[0].isalpha():
        word = overrides[0]
        raise InputError(
            f"{word}: is neither key=value nor a command in first place; "
            f"did you mean launcher {nearest(word, COMMANDS)}?"
        )


def _overview(composer: Composer) -> str:
    lines = ["", "commands (each has its own --help):"]
    lines += [f"  {name:<16}{purpose}" for name, purpose in COMMANDS.items()]
    lines += ["", "config groups (choose with group=option; --cfg job shows every key):"]
    lines += [f"  {group:<16}{', '.join(composer.options(group))}" for group in composer.groups()]
    lines += ["", "examples:", "  launcher schedule=piecewise 'schedule.table={0:1e-4,100:1e-3}'"]
    lines += ["  launcher -m schedule.learning_rate=3e-4,1e-3 'seed=range(3)' cluster.workers=2"]
    lines += ["  launcher -m name=rates cluster=slurm -- python train.py model.lr=1e-3,1e-2"]
    return "\n".join(lines)


def _as_yaml(config: Config, package: str | None) -> str:
    values = config.to_values()
    shown = lookup(values, package, ...) if package else values
    if shown is ...:
        raise InputError(
            f"--package {package}: no such key; did you mean {nearest(str(package), values)}?"
        )
    return yaml.safe_dump(shown, sort_keys=False, allow_unicode=True).removesuffix("...\n")
