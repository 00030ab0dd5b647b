"""Opening the database, and the little in which SQLite and PostgreSQL differ."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from more_itertools import chunked
from sqlalchemy import Connection, Table
from sqlalchemy.dialects import postgresql, sqlite

from launcher.errors import InputError, refuse_newer_format
from launcher.tuning.address import is_a_server

FORMAT_VERSION = "1"  # Alembic's revision
VERSION_TABLE = "launcher_version"
ROWS_AT_ONCE = 2000
WAIT_SECONDS = 120
LOCK_NUMBER = 0x74756E65

# By the database's clock, so that hosts need not agree on the time.
NOW = sa.cast(sa.extract("epoch", sa.func.now()), sa.Double)


class Database:
    def __init__(self, address: str, may_create: bool = False) -> None:
        self.address, self._is_a_server = address, is_a_server(address)
        if not (self._is_a_server or may_create or Path(address).exists()):
            raise InputError(f"{address}: there is no tuning database; run launcher tune auto")
        with self._explaining():
            self._engine = self._server() if self._is_a_server else self._file()
        with self.reading() as connection:
            is_current = self._version(connection) == FORMAT_VERSION
        if not is_current:
            self._migrate()

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with self._explaining(), self._engine.connect() as connection:
            yield connection

    @contextmanager
    def writing(self, alone: bool = False) -> Iterator[Connection]:
        """One transaction. Those that are `alone` wait for each other, as all do in SQLite."""
        with self._explaining(), self._engine.begin() as connection:
            if not self._is_a_server:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            elif alone:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(LOCK_NUMBER)))
            yield connection

    def _server(self) -> sa.Engine:
        try:
            url = sa.make_url(self.address).set(drivername="postgresql+psycopg")
        except ValueError:
            raise InputError("the tuning database: its port should be a number") from None
        return sa.create_engine(url, pool_pre_ping=True, connect_args={"connect_timeout": 10})

    def _file(self) -> sa.Engine:
        Path(self.address).parent.mkdir(parents=True, exist_ok=True)
        url = sa.URL.create("sqlite", database=self.address)
        return sa.create_engine(url, connect_args={"timeout": WAIT_SECONDS})

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.DBAPIError, sa.exc.ArgumentError, OSError) as error:
            words = " ".join(str(getattr(error, "orig", error)).split())
            raise InputError(f"{self.address}: {words}; check the database") from None

    def _version(self, connection: Connection) -> str | None:
        tables = sa.inspect(connection).get_table_names()
        if VERSION_TABLE in tables:
            return connection.scalar(sa.text(f"SELECT version_num FROM {VERSION_TABLE}"))
        if tables:
            raise InputError(f"{self.address}: is another program's database; name an empty one")
        return None

    def _migrate(self) -> None:
        from alembic import command, config

        settings = config.Config()
        settings.set_main_option("script_location", "launcher.tuning:migrations")
        with self.writing(alone=True) as connection:
            version = int(self._version(connection) or 0)
            refuse_newer_format(self.address, version, int(FORMAT_VERSION))
            settings.attributes["connection"] = connection
            command.upgrade(settings, FORMAT_VERSION)


def insert(connection: Connection, table: Table) -> postgresql.Insert | sqlite.Insert:
    """An INSERT in the connection's dialect, which can be told what to do on a conflict."""
    return (sqlite if connection.dialect.name == "sqlite" else postgresql).insert(table)


def add_missing(connection: Connection, table: Table, rows: Iterable[dict[str, Any]]) -> int:
    """Insert the rows that the table lacks. Returns how many were new."""
    first = next(iter(table.primary_key))
    statement = insert(connection, table).on_conflict_do_nothing().returning(first)
    return sum(
        len(connection.execute(statement, some).all()) for some in chunked(rows, ROWS_AT_ONCE)
    )


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
