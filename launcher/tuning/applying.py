"""`tuning.golden`: giving a run the fastest layout that is known for it."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from launcher.config.values import leaves
from launcher.errors import InputError
from launcher.trainer.config.schema import TrainerConfig
from launcher.trainer.plan.run_plan import RunPlan
from launcher.tuning.database import Database, digest_of
from launcher.tuning.environment import here
from launcher.tuning.golden import require_version, versions
from launcher.tuning.problems.training import identity_of, laid_out, why_not_tunable
from launcher.tuning.solvers import AS_GIVEN, as_overrides
from launcher.tuning.tables import config, golden

Rows = Sequence[sa.Row[Any]]


class GoldenLayouts:
    """One golden version's layouts. All the points of a launch see the same version."""

    def __init__(self, address: str, asked: int | str) -> None:
        self._database = Database(address)
        with self._database.reading() as connection:
            latest = max(versions(connection), default=0)
            self._version = asked if isinstance(asked, int) else latest
            require_version(connection, self._version, "tuning.golden=")
        self._rows = functools.cache(self._read)

    def applied(self, plan: RunPlan, typed: Collection[str]) -> RunPlan:
        """The plan in its fastest known layout. The `typed` keys and groups stay as they are."""
        if reason := why_not_tunable(plan):
            raise InputError(f"tuning.golden: nothing is tuned with {reason}; leave it out")
        context, untuned = plan.context, plan.config
        settings = untuned.tuning.model_copy(update={"golden": self._version})
        plan = dataclasses.replace(plan, config=untuned.model_copy(update={"tuning": settings}))
        known = self._rows(digest_of(identity_of(plan)))
        rows = _of_the_machine(known, untuned)
        source, own = f"golden version {self._version}", _layout_keys(plan)

        def overruled(row: sa.Row[Any]) -> list[str]:
            params = _measured_with(row)
            return [key for key in typed if key in params and params[key] != own.get(key)]

        # What was measured with the typed values says more than what was faster without them.
        for row in sorted(rows, key=lambda row: (len(overruled(row)), row.time)):
            try:
                tuned = laid_out(plan, row.params, typed)
            except InputError:
                continue
            if "execution_mode" in overruled(row):
                continue
            context.untuned = untuned
            context.notes += _change_notes(source, row, rows, own, _layout_keys(tuned))
            if kept := overruled(rows[0]):
                faster = as_overrides({key: _measured_with(rows[0])[key] for key in sorted(kept)})
                context.notes.append(f"{source}: the command line wins over the faster {faster}")
            return tuned
        context.notes.append(f"{source} {_why_none(known, rows, [x for x in typed if x in own])}")
        return plan

    def _read(self, digest: str) -> Rows:
        own = golden.c.version == self._version, config.c.digest == digest
        with self._database.reading() as connection:
            return connection.execute(
                golden.select().join(config).where(*own).order_by(golden.c.time)
            ).all()


def _measured_with(row: sa.Row[Any]) -> dict[str, Any]:
    """A row's parameters. One that sets the mode and names no tensor group had none."""
    return ({"execution_mode.tensor": 1} if "execution_mode" in row.params else {}) | row.params


def _why_none(known: Rows, of_the_machine: Rows, typed: Sequence[str]) -> str:
    if of_the_machine:
        return f"has no layout that goes with the command line's {', '.join(sorted(typed))}"
    if machines := sorted({f"{row.arch}_{row.num_cu}" for row in known}):
        return (
            f"has layouts only for {' and '.join(machines)}; name one in tuning.arch, or tune here"
        )
    return "has no layout for this config and hardware; launcher tune auto finds one"


def _of_the_machine(rows: Rows, config: TrainerConfig) -> Rows:
    """The rows of the machine that will run the config. For a queue, only `tuning.arch` tells."""
    if arch := config.tuning.arch:
        rows = [row for row in rows if arch in (row.arch, f"{row.arch}_{row.num_cu}")]
    elif config.hardware.kind == "cpu" and not config.cluster.is_queued:
        own, workers = here(), config.cluster.local_workers
        machine = own.arch, max(own.num_cu // workers, 1)
        rows = [row for row in rows if (row.arch, row.num_cu) == machine]
    if len(machines := sorted({f"{row.arch}_{row.num_cu}" for row in rows})) > 1:
        raise InputError(f"tuning.arch: is needed to choose a machine; use {' or '.join(machines)}")
    return rows


def _layout_keys(plan: RunPlan) -> dict[str, Any]:
    mode = plan.config.execution_mode.model_dump(mode="json")
    sections = {"execution_mode": mode, "batch": vars(plan.layout.batch)}
    keys = {"execution_mode": mode.pop("kind"), **dict(leaves(sections))}
    return keys | {"batch.global_size": plan.layout.batch.global_size}


def _change_notes(
    source: str, row: sa.Row[Any], rows: Rows, before: dict[str, Any], after: dict[str, Any]
) -> list[str]:
    shown = (key for key in after if key in row.params or key in before)
    changes = as_overrides({key: after[key] for key in shown if after[key] != before.get(key)})
    given = next((f", against {x.time:.4g} as imported" for x in rows if x.solver == AS_GIVEN), "")
    measured = f"{row.solver} took {row.time:.4g} ms a step on {row.arch}_{row.num_cu}{given}"
    return [f"{source} {f'sets {changes}' if changes else 'changes nothing'}: {measured}"]
