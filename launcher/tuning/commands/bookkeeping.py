"""`launcher tune load-job`, `update-golden` and `export-db`."""

import argparse
import sys
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from launcher.errors import InputError
from launcher.tuning import exports, golden, solvers, tables
from launcher.tuning.catalog import tagged
from launcher.tuning.commands.flags import given, require_all, require_one
from launcher.tuning.database import Database
from launcher.tuning.jobs import goal_of, load_jobs, raise_goals
from launcher.tuning.problems.kernel import PRECISIONS
from launcher.tuning.sessions import find_session
from launcher.tuning.tables import config

FOR_AMD = "means something only on AMD hardware"
SUFFIXES = {"find_db": ".HIP.fdb.txt", "perf_db": ".db", "kern_db": ".kdb"}


def load_job(arguments: argparse.Namespace) -> int:
    require_one(arguments, "tag", "all_configs")
    if arguments.only_dynamic:
        raise InputError(f"--only_dynamic: {FOR_AMD}, as XLA compiles for each shape; leave it out")
    chosen = list(solvers.SOLVERS.values())
    if given(arguments, "algo", "solvers"):
        require_one(arguments, "algo", "solvers")
        is_named = arguments.algo is None
        chosen = (
            solvers.named(arguments.solvers) if is_named else solvers.of_algorithm(arguments.algo)
        )
    chosen = [each for each in chosen if each.is_tunable or not arguments.tunable]
    goal, conditions = goal_of(arguments.fin_steps), _of_the_kind(arguments)
    if arguments.cmd:
        conditions.append(config.c.precision == PRECISIONS[arguments.cmd.removeprefix("conv")])
    with Database(arguments.db).writing(alone=True) as connection:
        session = find_session(connection, arguments.session_id)
        conditions += [tagged(connection, arguments.tag)] if arguments.tag else []
        added = load_jobs(connection, session, conditions, chosen, arguments.label, goal)
        raised = raise_goals(connection, session, conditions, chosen, arguments.label, goal)
    print(f"New jobs added: {added}")
    if raised:
        print(f"Jobs queued again, to go further: {raised}")
    return 0


def update_golden(arguments: argparse.Namespace) -> int:
    version, base, number = arguments.golden_v, arguments.base_golden_v, arguments.session_id
    if not given(arguments, "base_golden_v", "session_id"):
        raise InputError("--golden_v: has nothing to copy; add --session_id or --base_golden_v")
    of_kind = sa.select(config.c.id).where(*_of_the_kind(arguments))
    with Database(arguments.db).writing(alone=True) as connection:
        session = None if number is None else find_session(connection, number)
        copied = golden.update_golden(
            connection, version, base, session, arguments.overwrite, of_kind
        )
        compared = arguments.create_perf_table and golden.create_perf_table(connection, version)
    for source, rows in copied.items():
        outcome = f"{rows.replaced} replaced, of which {rows.slower} got slower"
        outcome = outcome if arguments.overwrite else f"{rows.shadowed} shadowed by earlier rows"
        print(f"Golden version {version}, from {source}: {rows.added} rows added, {outcome}")
    if compared:
        print("The table {} has {} rows".format(*compared))
    return 0


def export_db(arguments: argparse.Namespace) -> int:
    require_one(arguments, "session_id", "golden_v")
    require_one(arguments, *SUFFIXES)
    if arguments.opencl:
        raise InputError(f"--opencl: {FOR_AMD}; leave it out")
    if "/" in (arguments.filename or ""):
        raise InputError(f"--filename {arguments.filename}: is only the stem; leave the folder out")
    with Database(arguments.db).reading() as connection:
        table, conditions, stem = _source(connection, arguments)
        conditions += [tagged(connection, arguments.config_tag)] if arguments.config_tag else []
        measured = exports.measurements(connection, table, conditions)
        suffix = SUFFIXES[given(arguments, *SUFFIXES)[0][2:]]
        file = exports.FOLDER / f"{arguments.filename or stem}{suffix}"
        if arguments.kern_db:
            exports.write_kern_db(file, measured, connection)
        else:
            (exports.write_find_db if arguments.find_db else exports.write_perf_db)(file, measured)
    print(file)
    return 0


def _source(
    connection: Connection, arguments: argparse.Namespace
) -> tuple[sa.Table, list[Any], str]:
    arch, num_cu, rows = arguments.arch, arguments.num_cu, tables.golden
    if arguments.session_id is not None:
        machine = find_session(connection, arguments.session_id).environment
        if arch not in (None, machine.arch) or num_cu not in (None, machine.num_cu):
            print(
                f"warning: the session's {machine.arch} and {machine.num_cu} hold", file=sys.stderr
            )
        own = tables.result.c.session == arguments.session_id
        return tables.result, [own], exports.file_stem(machine.arch, machine.num_cu)
    golden.require_version(connection, arguments.golden_v, "--golden_v ")
    require_all(arguments, "--golden_v", "arch")
    conditions = [rows.c.version == arguments.golden_v]
    known = connection.scalars(sa.select(rows.c.arch).where(*conditions).distinct()).all()
    if arch not in known:
        fault = FOR_AMD if arch.startswith("gfx") else "is not in this version"
        raise InputError(f"--arch {arch}: {fault}; use {' or '.join(known)}")
    conditions += [rows.c.arch == arch, *([rows.c.num_cu == num_cu] if num_cu else [])]
    return rows, conditions, exports.file_stem(arch, num_cu)


def _of_the_kind(arguments: argparse.Namespace) -> list[sa.ColumnElement[bool]]:
    return [config.c.kind == arguments.config_type] if arguments.config_type else []
