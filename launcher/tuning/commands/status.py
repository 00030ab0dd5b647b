"""`launcher tune status`."""

import argparse
import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from launcher.cli.tables import cell, console, table
from launcher.config.values import format_bytes
from launcher.experiment.files import to_json
from launcher.tuning.database import Database
from launcher.tuning.problems import stored_problem
from launcher.tuning.sessions import all_sessions, find_session
from launcher.tuning.solvers import as_overrides
from launcher.tuning.tables import config, golden, job, result, tag

Record = dict[str, Any]


def status(arguments: argparse.Namespace) -> int:
    with Database(arguments.db).reading() as connection:
        if (number := arguments.session_id) is not None:
            find_session(connection, number)
        if arguments.json:
            records = _overview(connection) if number is None else _jobs(connection, number, [])
            for record in records:
                print(to_json(record), end="")
        elif number is None:
            _print_overview(connection)
        else:
            print_jobs(connection, number, [])
    return 0


def print_jobs(connection: Connection, session: int, conditions: Sequence[Any]) -> None:
    def row(each: Record) -> list[str]:
        time = "" if each["milliseconds"] is None else f"{each['milliseconds']:.4g}"
        workspace = "" if each["workspace"] is None else format_bytes(each["workspace"])
        context = " ".join(filter(None, [each["params"], each["message"]]))
        return [each["solver"], each["state"], time, workspace, cell(context)]

    records = _jobs(connection, session, conditions)
    for (number, line), own in itertools.groupby(records, lambda x: (x["config"], x["line"])):
        console.print(f"config {number}: {line or 'the defaults'}", soft_wrap=True)
        console.print(table(["solver", "state", "ms", "workspace", ""], map(row, own)))


def _jobs(connection: Connection, session: int, conditions: Sequence[Any]) -> Iterator[Record]:
    same = sa.and_(*(job.c[name] == result.c[name] for name in ("session", "config", "solver")))
    measured = result.c.params, result.c.time, result.c.workspace
    rows = sa.select(job, config.c.kind, config.c.fields, *measured).select_from(job).join(config)
    rows = rows.outerjoin(result, same).where(job.c.session == session, *conditions)
    for row in connection.execute(rows.order_by(job.c.config, result.c.time.nulls_last())):
        problem = stored_problem(row.kind, row.fields)
        is_full = row.state == "evaluated" and row.time is None
        yield {
            "config": row.config,
            "line": problem.key or problem.line,
            "solver": row.solver,
            "label": row.label,
            "state": "out_of_memory" if is_full else row.state,
            "attempts": row.attempts,
            "worker": row.worker,
            "milliseconds": row.time,
            "workspace": row.workspace,
            "params": as_overrides(row.params or {}),
            "message": row.message,
        }


def _overview(connection: Connection) -> Iterator[Record]:
    def counted(*columns: Any) -> Sequence[Any]:
        rows = sa.select(*columns, sa.func.count()).group_by(*columns).order_by(*columns)
        return connection.execute(rows).all()

    states = counted(job.c.session, job.c.state)
    for each in all_sessions(connection).values():
        jobs = {state: count for session, state, count in states if session == each.id}
        described = dataclasses.asdict(each.environment)
        yield {"session": each.id, "label": each.label, **described, "jobs": jobs}
    tags: dict[str, Counter[bool]] = {}
    for name, is_recurrent, count in counted(tag.c.name, tag.c.recurrent):
        tags.setdefault(name, Counter())[is_recurrent] = count
    for name, own in tags.items():
        yield {"tag": name, "configs": own.total(), "recurrent": own[True]}
    for version, arch, num_cu, count in counted(golden.c.version, golden.c.arch, golden.c.num_cu):
        yield {"golden": version, "arch": arch, "num_cu": num_cu, "rows": count}


def _print_overview(connection: Connection) -> None:
    for kind, group in itertools.groupby(_overview(connection), lambda record: next(iter(record))):
        records = list(group)
        for record in records if kind == "session" else ():
            record["jobs"] = ", ".join(f"{n:,} {state}" for state, n in record["jobs"].items())
            record["jax"] = record["versions"]["jax"]
        names = [x for x in records[0] if x not in ("versions", "variables", "cpu_threads")]
        console.print(table(names, ([cell(each[name]) for name in names] for each in records)))
