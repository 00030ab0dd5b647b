"""Golden versions: approved copies of results, across machines."""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from launcher.errors import InputError
from launcher.tuning.database import insert
from launcher.tuning.sessions import Session
from launcher.tuning.tables import config, golden, result

KEY = ("config", "solver", "arch", "num_cu")
MEASURED = ("session", "params", "time", "workspace", "kernel", "updated")


@dataclass
class Copied:
    added: int = 0
    replaced: int = 0
    slower: int = 0  # of those that were replaced
    shadowed: int = 0  # left out, as the version had a row for them


def versions(connection: Connection) -> list[int]:
    return sorted(connection.scalars(sa.select(golden.c.version).distinct()))


def require_version(connection: Connection, number: int, flag: str) -> None:
    if number not in (known := versions(connection)):
        there = f"there are: {', '.join(map(str, known))}" if known else "there is none yet"
        raise InputError(f"{flag}{number}: is no golden version; {there}")


def update_golden(
    connection: Connection,
    version: int,
    base: int | None,
    session: Session | None,
    overwrite: bool,
    configs: sa.Select[Any],
) -> dict[str, Copied]:
    """Copy a base version and then a session into a version. Without `overwrite` the base wins."""
    if version in versions(connection) and not overwrite:
        raise InputError(f"--golden_v {version}: has rows already; add --overwrite, or use another")
    sources = {}
    if base is not None:
        require_version(connection, base, "--base_golden_v ")
        columns = (golden.c[name] for name in (*KEY, *MEASURED))
        sources[f"version {base}"] = sa.select(*columns).where(
            golden.c.version == base, golden.c.config.in_(configs)
        )
    if session:
        machine = (sa.literal(getattr(session.environment, x)).label(x) for x in KEY[2:])
        own = sa.select(
            result.c.config, result.c.solver, *machine, *(result.c[x] for x in MEASURED)
        )
        own = own.where(
            result.c.session == session.id, result.c.time.is_not(None), result.c.config.in_(configs)
        )
        if connection.execute(own.limit(1)).first() is None:
            raise InputError(f"session {session.id} has no times yet; run launcher tune run")
        sources[f"session {session.id}"] = own
    return {name: _copy(connection, rows, version, overwrite) for name, rows in sources.items()}


def supersede(connection: Connection, session: Session, configs: sa.Select[Any]) -> int:
    """Make the next version, in which these configs have only this session's rows on its machine.

    So a layout that has since turned out wrong, or too large, loses its old time.
    """
    base = max(versions(connection), default=None)
    version, machine = (base or 0) + 1, session.environment
    if base is not None:
        update_golden(connection, version, base, None, False, sa.select(config.c.id))
    outdated = golden.delete().where(golden.c.version == version, golden.c.config.in_(configs))
    connection.execute(
        outdated.where(golden.c.arch == machine.arch, golden.c.num_cu == machine.num_cu)
    )
    update_golden(connection, version, None, session, True, configs)
    return version


def _copy(connection: Connection, rows: sa.Select[Any], version: int, overwrite: bool) -> Copied:
    def count(*conditions: Any) -> int:
        return (
            connection.scalar(sa.select(sa.func.count()).select_from(source).where(*conditions))
            or 0
        )

    source = rows.subquery()
    same = golden.c.version == version, *(golden.c[name] == source.c[name] for name in KEY)
    total, met, slower = count(), count(*same), count(*same, source.c.time > golden.c.time)
    # Without a WHERE, SQLite would take the ON CONFLICT for a join's.
    new = sa.select(sa.literal(version), source).where(source.c.time.is_not(None))
    statement = insert(connection, golden).from_select(["version", *KEY, *MEASURED], new)
    if not overwrite:
        connection.execute(statement.on_conflict_do_nothing())
        return Copied(total - met, shadowed=met)
    changes = {name: statement.excluded[name] for name in MEASURED}
    key = ["version", *KEY]
    connection.execute(statement.on_conflict_do_update(index_elements=key, set_=changes))
    return Copied(total - met, met, slower)


def create_perf_table(connection: Connection, version: int) -> tuple[str, int]:
    """The best times of the last three versions, side by side. Returns its name and length."""
    name = "conv_gv" + {0: "0", 1: "10"}.get(version, f"{version - 2}{version - 1}{version}")
    times = [
        sa.func.min(sa.case((golden.c.version == version - back, golden.c.time)))
        for back in (2, 1, 0)
    ]
    machine = golden.c.config, golden.c.arch, golden.c.num_cu
    rows = sa.select(*machine, *times, times[1] - times[0], times[2] - times[1]).group_by(*machine)
    table = sa.Table(
        name,
        sa.MetaData(),
        *(sa.Column(each.name, each.type) for each in machine),
        *(sa.Column(each, sa.Double) for each in ("k1", "k2", "k3", "k2_k1", "k3_k2")),
    )
    table.drop(connection, checkfirst=True)
    table.create(connection)
    in_all = rows.having(*(time.is_not(None) for time in times))
    connection.execute(table.insert().from_select(table.c.keys(), in_all))
    return name, connection.scalar(sa.select(sa.func.count()).select_from(table)) or 0
