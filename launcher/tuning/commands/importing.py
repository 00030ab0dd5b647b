"""`launcher tune import-configs`."""

import argparse
import shlex
from collections.abc import Sequence

import sqlalchemy as sa
from sqlalchemy import Connection

from launcher.cli.arguments import origin_of
from launcher.cli.tables import console, table
from launcher.config.sweep import read_sweep
from launcher.errors import InputError, refuse
from launcher.launch.points import Planner
from launcher.tasks.text_files import read_lines
from launcher.tuning import tables
from launcher.tuning.catalog import LineReader, Occurrence, import_problems, registered
from launcher.tuning.commands.flags import given, require_all
from launcher.tuning.database import Database, add_missing
from launcher.tuning.problems import Training
from launcher.tuning.problems.training import trainers_plan

MAX_LISTED = 100
OF_A_MODEL = ("framework", "fw_version", "model", "md_version")
OF_LINES = ("file_name", "driver", "config_type", "batches", "command", "gpu_count", "batchsize")
# The flags that each action reads. Without one, the lines are imported.
ACTIONS = {
    "add_framework": ("fw_version",),
    "add_model": ("md_version",),
    "print_models": (),
    "add_benchmark": (*OF_A_MODEL, *OF_LINES),
}
OF_AN_IMPORT = (*OF_A_MODEL, *OF_LINES, "tag", "tag_only", "mark_recurrent")


def import_configs(arguments: argparse.Namespace) -> int:
    action = next((flag[2:] for flag in given(arguments, *ACTIONS)), None)
    idle = {*ACTIONS, *OF_AN_IMPORT} - {action, *ACTIONS.get(action or "", OF_AN_IMPORT)}
    refuse(
        f"{flag}: does nothing with --{action}; leave it out"
        for flag in given(arguments, *sorted(idle))
    )
    if action == "print_models":
        _print_models(Database(arguments.db))
    elif action in ("add_framework", "add_model"):
        _register(arguments, action, ACTIONS[action][0])
    else:
        _import(arguments, is_only_linking=action is not None)
    return 0


def trainings_of(planner: Planner, overrides: Sequence[str]) -> list[Training]:
    """A training problem for each point of a sweep, in its untuned layout."""
    own = [line for line in overrides if not line.startswith("tuning.")]
    sweep = read_sweep(planner.composer, [*own, "~tuning.golden", "~tuning.db", "~tuning.arch"])
    planned = planner.points(sweep, sweep.grid())
    refuse(planned.problems.describe() if planned.problems else ())
    return [
        Training.of(
            trainers_plan(point.spec),
            planner.origin,
            shlex.join(x for x in point.provenance.overrides if not x.startswith("~tuning.")),
        )
        for point in planned.points
    ]


def _register(arguments: argparse.Namespace, action: str, version_flag: str) -> None:
    require_all(arguments, f"--{action}", version_flag)
    row = {"name": getattr(arguments, action), "version": getattr(arguments, version_flag)}
    with Database(arguments.db, may_create=True).writing() as connection:
        is_new = add_missing(connection, getattr(tables, action.removeprefix("add_")), [row])
    print(f"{row['name']} {row['version']}: {'added' if is_new else 'was there already'}")


def _print_models(database: Database) -> None:
    model, benchmark = tables.model, tables.benchmark
    counted = sa.select(model.c.name, model.c.version, sa.func.count(benchmark.c.config))
    with database.reading() as connection:
        rows = connection.execute(counted.outerjoin(benchmark).group_by(model.c.id)).all()
    console.print(table(["model", "version", "benchmarks"], (map(str, x) for x in sorted(rows))))


def _import(arguments: argparse.Namespace, is_only_linking: bool) -> None:
    file, bad = arguments.file_name, list[str]()
    if not (file or arguments.driver):
        raise InputError("--file_name: is missing; name a file, or give one line with --driver")
    if not (arguments.driver or file.is_file()):
        raise InputError(f"--file_name {file}: there is no such file; check the path")
    reason, needed = ("--add_benchmark", "gpu_count") if is_only_linking else ("an import", "tag")
    require_all(arguments, reason, needed)
    planner = Planner(origin_of(arguments))
    choices = arguments.config_type, arguments.batches or (), arguments.command
    reader = LineReader(lambda words: trainings_of(planner, words), *choices)
    lines, source = (
        ([arguments.driver], "--driver") if arguments.driver else (read_lines(file), file)
    )
    with Database(arguments.db, may_create=True).writing(alone=True) as connection:
        counts = import_problems(
            connection,
            reader.read_all(lines, source, bad),
            arguments.tag,
            arguments.mark_recurrent,
            may_add=not (is_only_linking or arguments.tag_only),
            occurrence=_occurrence(connection, arguments),
        )
    if not is_only_linking:
        print(f"New configs added: {counts.new}\nTagged configs: {counts.tagged}")
    if arguments.model:
        print(f"New benchmarks added: {counts.benchmarks}")
    if counts.unknown:
        print(f"Passed over, as they were never imported: {counts.unknown}")
    more = [f"and {len(bad) - MAX_LISTED:,} more"] if bad[MAX_LISTED:] else []
    refuse([*bad[:MAX_LISTED], *more])


def _occurrence(connection: Connection, arguments: argparse.Namespace) -> Occurrence | None:
    if not (flags := given(arguments, *OF_A_MODEL, "gpu_count", "batchsize")):
        return None
    require_all(arguments, flags[0], *OF_A_MODEL)
    return Occurrence(
        registered(connection, tables.framework, arguments.framework, arguments.fw_version),
        registered(connection, tables.model, arguments.model, arguments.md_version),
        arguments.gpu_count or 1,
        arguments.batchsize,
    )
