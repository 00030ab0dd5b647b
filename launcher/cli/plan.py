"""`launcher plan [overrides]`."""

import dataclasses
import json
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from launcher.apps.protocol import App
from launcher.cli.arguments import config_parser, origin_of, parse_launch
from launcher.cli.planning import PlannedCommand, plan_command, print_left_out
from launcher.clusters.mpiexec import joined_hosts
from launcher.clusters.protocol import cluster_for
from launcher.config.app_lines import as_typed
from launcher.errors import InputError
from launcher.experiment.folder import Experiment
from launcher.launch.points import PlannedPoints, Planner, Point


def main(words: Sequence[str]) -> int:
    parser = config_parser("launcher plan", "Check and show what would run. Nothing is written.")
    parser.add_argument("--json", action="store_true", help="print one JSON object per run")
    parser.add_argument(
        "--compile", action="store_true", help="compile the train step, and check its memory"
    )
    arguments = parse_launch(parser, words)
    if arguments.help:
        parser.print_help()
        return 0

    planner = Planner(origin_of(arguments), joined_hosts(), is_dry_run=True)
    request = plan_command(planner, arguments)
    planned = request.planned
    memory = _compile(planner, planned, arguments.skip_invalid) if arguments.compile else {}
    print_left_out(planned.problems)
    if arguments.json:
        for point in planned.points:
            report = memory.get(point.spec.program_key)
            swept = [*map(as_typed, point.swept)]
            own = {"run": point.name, "swept": swept, "program": point.spec.program_key}
            print(json.dumps(own | point.spec.to_json() | (vars(report) if report else {})))
    elif request.sweep.axes:
        from launcher.cli.show_sweep import show_sweep

        show_sweep(request, memory)
    else:
        from rich.console import Console

        console, spec = Console(highlight=False, markup=False, emoji=False), planned.points[0].spec
        planner.apps.named(spec.app).show(spec, console, memory.get(spec.program_key))
    if not arguments.json and cluster_for(planned.points[0].config.cluster).has_preview:
        _show_what_is_sent(planner, request)
    return 0


def _show_what_is_sent(planner: Planner, request: PlannedCommand) -> None:
    from launcher.launch.launch import PendingRuns
    from launcher.launch.starting import starter_for

    config, work = request.planned.points[0].config, PendingRuns(request.planned.points)
    if request.is_search:
        from launcher.launch.search import Search

        work = PendingRuns([], search=Search(planner, request.sweep, request.planned.points, None))
    folder = Path(config.output_dir)
    experiment = Experiment(folder / config.name) if config.name else Experiment.if_made_now(folder)
    texts = starter_for(config.cluster).preview(work, experiment)
    for number, text in enumerate(texts, 1):
        print(f"\n==> {config.cluster.kind}: {number} of {len(texts)} <==\n{text}", end="")


def _compile(planner: Planner, planned: PlannedPoints, skip_invalid: bool) -> dict[str | None, Any]:
    """The memory report of each program, by its key. The points that do not fit are dropped."""
    reports, fitting = {}, []
    for point in planned.points:
        try:
            app = planner.apps.named(point.spec.app)
            point = _as_at_the_launch(app, point)
            reports[point.spec.program_key] = app.compile(point.spec, point.origin)
            fitting.append(point)
        except InputError as error:
            planned.problems.add(point.swept, error.problems)
    if len(fitting) < len(planned.points) and not (skip_invalid and fitting):
        raise InputError(*planned.problems.describe())
    planned.points = fitting
    return reports


def _as_at_the_launch(app: App, point: Point) -> Point:
    """The point with the choices that need its data, if that can be read."""
    from launcher.workers.allocation import Allocation
    from launcher.workers.requests import Check
    from launcher.workers.worker_process import WorkerProcess

    if not app.is_refined_by_check(point.spec) or point.spec.context.missing_files:
        return point
    with closing(WorkerProcess(Allocation())) as worker:
        reply = worker.ask(Check(point.spec, point.origin, is_quiet=True))
    if reply.result is None:  # compiling says what is wrong, if it is not the data
        return point
    return dataclasses.replace(point, spec=app.refine_checked(point.spec, reply))
