"""Configs in the database: importing and tagging them, and the models that they occur in."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import sqlalchemy as sa
from more_itertools import chunked
from sqlalchemy import Connection, Table

from launcher.errors import InputError, nearest
from launcher.tuning import tables
from launcher.tuning.database import ROWS_AT_ONCE, add_missing, digest_of
from launcher.tuning.problems import Problem
from launcher.tuning.tables import config, tag


@dataclass(frozen=True)
class Occurrence:
    """Where some configs come from: MITuna's benchmark."""

    framework: int
    model: int
    gpu_count: int
    batchsize: int | None


@dataclass
class Imported:
    new: int = 0
    tagged: int = 0
    benchmarks: int = 0
    unknown: int = 0


def import_problems(
    connection: Connection,
    problems: Iterable[Problem],
    tag_name: str | None,
    is_recurrent: bool = False,
    may_add: bool = True,
    occurrence: Occurrence | None = None,
) -> Imported:
    counts = Imported()
    for group in chunked(problems, ROWS_AT_ONCE):
        by_digest = {digest_of(problem.identity): problem for problem in reversed(group)}
        if may_add:
            rows = (_row(digest, by_digest[digest]) for digest in reversed(by_digest))
            counts.new += add_missing(connection, config, rows)
            _refresh(connection, by_digest)
        known = sa.select(config.c.id, config.c.digest).where(config.c.digest.in_(by_digest))
        found = {number: by_digest[digest] for number, digest in connection.execute(known)}
        counts.unknown += len(by_digest) - len(found)
        if tag_name:
            counts.tagged += _tag(connection, list(found), tag_name, is_recurrent)
        if occurrence:
            rows = (
                vars(occurrence) | {"config": n, "batchsize": occurrence.batchsize or x.batchsize}
                for n, x in found.items()
            )
            counts.benchmarks += add_missing(connection, tables.benchmark, rows)
    return counts


def _refresh(connection: Connection, by_digest: Mapping[str, Problem]) -> None:
    """A training's paths, code and given layout are those of its latest import."""
    for digest, problem in by_digest.items():
        if problem.kind == "training":
            own = config.update().where(config.c.digest == digest)
            connection.execute(own.values(fields=problem.fields))


def _row(digest: str, problem: Problem) -> dict[str, object]:
    own = {"kind": problem.kind, "precision": problem.precision, "fields": problem.fields}
    return own | {"digest": digest}


def _tag(connection: Connection, configs: Sequence[int], name: str, is_recurrent: bool) -> int:
    rows = ({"name": name, "config": each, "recurrent": is_recurrent} for each in configs)
    added = add_missing(connection, tag, rows)
    if is_recurrent:
        own = tag.update().where(tag.c.name == name, tag.c.config.in_(configs))
        connection.execute(own.values(recurrent=True))
    return added


def tagged(connection: Connection, name: str) -> sa.ColumnElement[bool]:
    """A condition on configs."""
    known = connection.scalars(sa.select(tag.c.name).distinct()).all()
    if name not in known:
        hint = f"did you mean {nearest(name, known)}?" if known else "import some configs first"
        raise InputError(f"the tag {name} is on no config; {hint}")
    return config.c.id.in_(sa.select(tag.c.config).where(tag.c.name == name))


def registered(connection: Connection, table: Table, name: str, version: str) -> int:
    """The id of a model or a framework."""
    own = sa.select(table.c.id).where(table.c.name == name, table.c.version == version)
    if (number := connection.scalar(own)) is None:
        raise InputError(
            f"the {table.name} {name} {version} is not registered; use --add_{table.name} first"
        )
    return number
