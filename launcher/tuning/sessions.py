"""A session is one campaign of measurements, on one kind of machine."""

import dataclasses
from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy import Connection

from launcher.errors import InputError
from launcher.tuning.database import add_missing, digest_of
from launcher.tuning.environment import Environment
from launcher.tuning.tables import session


@dataclass(frozen=True)
class Session:
    id: int
    label: str
    environment: Environment


def open_session(connection: Connection, environment: Environment, label: str) -> Session:
    """The session of this environment and label, which is added if it is new."""
    described = dataclasses.asdict(environment)
    digest = digest_of([described, label])
    own = sa.select(session.c.id).where(session.c.digest == digest)
    if connection.scalar(own) is None:  # a refused insert would use a number up
        row = {"digest": digest, "label": label, "environment": described}
        add_missing(connection, session, [row])
    return Session(connection.execute(own).scalar_one(), label, environment)


def all_sessions(connection: Connection) -> dict[int, Session]:
    rows = connection.execute(session.select().order_by(session.c.id))
    return {row.id: Session(row.id, row.label, Environment(**row.environment)) for row in rows}


def find_session(connection: Connection, number: int) -> Session:
    if number not in (known := all_sessions(connection)):
        there = f"there are: {', '.join(map(str, known))}" if known else "run launcher tune session"
        raise InputError(f"--session_id {number}: there is no such session; {there}")
    return known[number]
