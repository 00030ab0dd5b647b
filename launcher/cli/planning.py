"""From a command line to planned points, for launching and for `plan`."""

import argparse
import itertools
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from launcher.config.sweep import (
    MAX_POINTS,
    Sweep,
    declared_sweeps,
    option_axes,
    with_declared_sweep,
)
from launcher.config.values import lookup
from launcher.errors import InputError, refuse, require_extra
from launcher.launch.points import PlannedPoints, Planner
from launcher.launch.problems import Problems
from launcher.wording import counted

MAX_LISTED = 50


@dataclass(frozen=True)
class PlannedCommand:
    """A command's sweep and its points. For a search, those are only probes of its space."""

    sweep: Sweep
    planned: PlannedPoints
    is_search: bool


def plan_command(planner: Planner, arguments: argparse.Namespace) -> PlannedCommand:
    composer = planner.composer
    composer.prepare(arguments.overrides)
    lines, is_multirun = with_declared_sweep(composer, arguments.overrides)
    is_zipped = arguments.zip or arguments.zip_keys
    if is_multirun or arguments.multirun:
        sweeps = declared_sweeps(composer, arguments.overrides)
    else:
        sweeps = [Sweep(tuple(lines), ())]  # planning names each sweep among them, and asks for -m
    sweep = sweeps[0]
    if is_zipped and not sweep.axes:
        raise InputError(
            "--zip: nothing is swept; add -m and lists of values, as in -m a=1,2 b=3,4"
        )

    is_search = any(_asks_for_search(planner, each) for each in sweeps)
    if sweeps[1:] and (is_search or is_zipped):
        keys = " and ".join(axis.key for axis in option_axes(composer, sweep))
        raise InputError(
            f"{keys}: the options declare different hydra.sweeper.params, which "
            f"{'one search' if is_search else '--zip'} cannot span; launch them one by one"
        )
    if is_search:
        refuse(["--zip: does not apply to a search; leave it out"] if is_zipped else [])
        planned = plan_search(planner, sweep)
    else:
        zipped = [[axis.key for axis in sweep.axes]] if arguments.zip else arguments.zip_keys
        planned = planner.points_of(_grids(sweeps, zipped))
    if planned.problems and not (arguments.skip_invalid and planned.points):
        raise InputError(*planned.problems.describe())
    print_warnings(w for point in planned.points for w in point.spec.context.warnings)
    return PlannedCommand(sweep, planned, is_search)


def _grids(
    sweeps: Sequence[Sweep], zipped: Sequence[Sequence[str]]
) -> list[tuple[Sweep, tuple[str, ...]]]:
    all_points = ((sweep, chosen) for sweep in sweeps for chosen in sweep.grid(zipped))
    points = list(itertools.islice(all_points, MAX_POINTS + 1))
    if len(points) > MAX_POINTS:
        raise InputError(
            f"-m: the options' sweeps together pass the limit of {MAX_POINTS:,} points; "
            "sweep fewer values"
        )
    return points


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in dict.fromkeys(warnings):
        print(f"warning: {warning}", file=sys.stderr)


def plan_search(planner: Planner, sweep: Sweep) -> PlannedPoints:
    if not sweep.axes:
        raise InputError(
            "search.trials: there is nothing to search; add -m and, say, "
            "'schedule.learning_rate=tag(log,interval(1e-4,1e-2))', or run one point with '~search'"
        )
    require_extra("search", "search", "optuna")
    from launcher.launch.study import probes

    return planner.points(sweep, probes(sweep))


def _asks_for_search(planner: Planner, sweep: Sweep) -> bool:
    """Whether `search.trials` is set, with the first of each group's swept options."""
    options = Sweep(sweep.lines, option_axes(planner.composer, sweep))
    lines = options.overrides([axis.at(0) for axis in options.axes])
    swept = {axis.line for axis in sweep.axes}
    try:
        values = planner.composer.compose([x for x in lines if x not in swept], [])
    except InputError:
        return False  # planning will say why
    return lookup(values, "search.trials") is not None


def print_left_out(problems: Problems) -> None:
    if points := problems.points:
        lines = [f"left out {counted(len(points), 'invalid point')}:"]
        lines += [f"  {' '.join(point)}" for point in points[:MAX_LISTED]]
        lines += [f"  and {len(points) - MAX_LISTED:,} more"] if points[MAX_LISTED:] else []
        lines += ["because:", *(f"  {problem}" for problem in problems.describe())]
        print("\n".join(lines), file=sys.stderr)
