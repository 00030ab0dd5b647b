"""The queue of jobs. A worker owns one for as long as it renews its lease."""

import hashlib
import os
import socket
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from more_itertools import chunked
from sqlalchemy import Connection

from launcher.errors import InputError, nearest
from launcher.tuning.database import NOW, ROWS_AT_ONCE, Database, add_missing, insert
from launcher.tuning.problems import stored_problem
from launcher.tuning.sessions import Session
from launcher.tuning.solvers import Params, Solver
from launcher.tuning.spaces import space_of
from launcher.tuning.tables import config, job, kernel, result
from launcher.tuning.trials import Outcome

MAX_ATTEMPTS = 3

# What each of MITuna's steps asks for. Applicability is worked out while jobs are loaded.
GOALS = ("none", "compile", "find", "perf")
STEPS = {
    **dict.fromkeys(["get_solvers", "get_applicability"], "none"),
    **dict.fromkeys(["find_compile", "miopen_find_compile", "miopen_perf_compile"], "compile"),
    **dict.fromkeys(["find_eval", "miopen_find_eval"], "find"),
    **dict.fromkeys(["miopen_perf_eval", "not_fin"], "perf"),
}


def goal_of(steps: str) -> str:
    names = [name.strip().lower() for name in steps.split(",") if name.strip()] or [steps]
    if unknown := [name for name in names if name not in STEPS]:
        raise InputError(f"--fin_steps {unknown[0]}: did you mean {nearest(unknown[0], STEPS)}?")
    if (goal := max((STEPS[name] for name in names), key=GOALS.index)) == "none":
        raise InputError(f"--fin_steps {steps}: is done while jobs are loaded; leave it out")
    return goal


def load_jobs(
    connection: Connection,
    session: Session,
    conditions: Sequence[sa.ColumnElement[bool]],
    solvers: Sequence[Solver],
    label: str,
    goal: str,
) -> int:
    """Add a job for each solver that applies to each of these configs. Returns the count."""

    def rows(numbers: Sequence[int]) -> Iterator[dict[str, Any]]:
        for row in connection.execute(config.select().where(config.c.id.in_(numbers))).all():
            problem = stored_problem(row.kind, row.fields)
            for solver in solvers:
                if space_of(problem, solver, session.environment) is not None:
                    yield shared | {"config": row.id, "solver": solver.name}

    shared = {"session": session.id, "label": label, "goal": goal, "state": "new", "attempts": 0}
    chosen = connection.scalars(sa.select(config.c.id).where(*conditions)).all()
    return sum(
        add_missing(connection, job, rows(numbers)) for numbers in chunked(chosen, ROWS_AT_ONCE)
    )


def raise_goals(
    connection: Connection,
    session: Session,
    conditions: Sequence[sa.ColumnElement[bool]],
    solvers: Sequence[Solver],
    label: str,
    goal: str,
) -> int:
    """JobQueue again the jobs that were loaded with a lesser goal. Returns how many."""
    lesser = job.update().where(
        job.c.session == session.id,
        job.c.config.in_(sa.select(config.c.id).where(*conditions)),
        job.c.solver.in_([solver.name for solver in solvers]),
        job.c.goal.in_(GOALS[: GOALS.index(goal)]),
    )
    again = lesser.values(goal=goal, label=label, state="new", claim=None, attempts=0)
    return connection.execute(again).rowcount


def adopt_jobs(connection: Connection, session: int, configs: sa.Select[Any], label: str) -> None:
    """Bring these configs' jobs under one label, and give those that have errored another go."""
    own = job.update().where(job.c.session == session, job.c.config.in_(configs))
    connection.execute(own.values(label=label))
    connection.execute(own.where(job.c.state == "errored").values(state="new", attempts=0))


@dataclass(frozen=True)
class Claim:
    token: str
    config: int
    solver: str
    goal: str
    attempts: int


class JobQueue:
    def __init__(
        self, database: Database, session: int, label: str | None, lease_seconds: float
    ) -> None:
        self._database, self._session, self.lease_seconds = database, session, lease_seconds
        self._own = [job.c.session == session, *[job.c.label == label] * (label is not None)]
        self._key = job.c.session, job.c.config, job.c.solver

    def claim(self) -> Claim | None:
        token, worker = uuid.uuid4().hex, f"{socket.gethostname()}:{os.getpid()}"
        waiting = sa.select(*self._key).where(*self._own, job.c.state == "new")
        first = waiting.order_by(job.c.attempts, job.c.config).limit(1)
        taken = {"state": "running", "claim": token, "worker": worker}
        with self._database.writing() as connection:
            lost = job.update().where(*self._own, job.c.state == "running", job.c.expires < NOW)
            connection.execute(lost.values(_failed("its worker fell silent", may_retry=True)))
            if (key := connection.execute(first.with_for_update(skip_locked=True)).first()) is None:
                return None
            own = job.update().where(sa.tuple_(*self._key) == tuple(key))
            own = own.values(**taken, attempts=job.c.attempts + 1, expires=self._expiry)
            columns = job.c.config, job.c.solver, job.c.goal, job.c.attempts
            return Claim(token, *connection.execute(own.returning(*columns)).one())

    def seconds_of_others_leases(self) -> float | None:
        """Seconds until the last running job's lease ends, or None if no job is running."""
        left = sa.select(sa.func.max(job.c.expires) - NOW)
        with self._database.reading() as connection:
            return connection.scalar(left.where(*self._own, job.c.state == "running"))

    def renew(self, claim: Claim) -> bool:
        return self._change(claim, {"expires": self._expiry})

    def release(self, claim: Claim) -> None:
        """Give a job back, without counting an attempt."""
        self._change(claim, {"state": "new", "claim": None, "attempts": claim.attempts - 1})

    def fail(self, claim: Claim, message: str, may_retry: bool) -> None:
        self._change(claim, _failed(message, may_retry))

    def finish(self, claim: Claim, params: Params, outcome: Outcome) -> None:
        """End a job and store its result, unless the lease has run out."""
        is_compiled = claim.goal == "compile" and outcome.kind == "done"
        state = "compiled" if is_compiled else "evaluated"
        with self._database.writing() as connection:
            ending = {"state": state, "claim": None, "message": outcome.message}
            if connection.execute(_update(claim, ending)).rowcount and not is_compiled:
                self._store(connection, claim, params, outcome)

    def _store(self, connection: Connection, claim: Claim, params: Params, found: Outcome) -> None:
        digest = found.program and hashlib.sha256(found.program).hexdigest()
        if digest:
            add_missing(connection, kernel, [{"hash": digest, "blob": found.program}])
        row = {"session": self._session, "config": claim.config, "solver": claim.solver}
        connection.execute(result.delete().filter_by(**row))  # that of a lesser goal
        row |= {"params": dict(params), "time": found.milliseconds, "workspace": found.workspace}
        connection.execute(insert(connection, result).values(**row, kernel=digest, updated=NOW))

    @property
    def _expiry(self) -> sa.ColumnElement[float]:
        return NOW + self.lease_seconds

    def _change(self, claim: Claim, values: dict[str, Any]) -> bool:
        with self._database.writing() as connection:
            return bool(connection.execute(_update(claim, values)).rowcount)


def _update(claim: Claim, values: dict[str, Any]) -> sa.Update:
    return job.update().where(job.c.claim == claim.token).values(values)


def _failed(message: str, may_retry: bool) -> dict[str, Any]:
    again = sa.case((job.c.attempts < MAX_ATTEMPTS, "new"), else_="errored")
    return {"state": again if may_retry else "errored", "claim": None, "message": message}
