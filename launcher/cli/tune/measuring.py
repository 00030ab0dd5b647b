"""`launcher tune session`, `run` and `auto`: the subcommands that need the machine in question."""

import argparse
import shlex
from contextlib import closing

import sqlalchemy as sa

from launcher.cli.arguments import origin_of
from launcher.cli.tune.importing import trainings_of
from launcher.cli.tune.on_a_cluster import is_for_a_cluster, on_the_cluster, only_of_machines
from launcher.cli.tune.showing import print_jobs
from launcher.clusters.signals import handling_stop_signals
from launcher.config.overrides import as_text
from launcher.errors import InputError, RunError
from launcher.sweeps.points import Planner
from launcher.tuning import golden
from launcher.tuning.address import address_of
from launcher.tuning.catalog import import_problems
from launcher.tuning.database import Database, digest_of
from launcher.tuning.exports import KernelDatabase
from launcher.tuning.jobs import Claim, Queue, adopt_jobs, load_jobs
from launcher.tuning.sessions import Session, find_session, open_session
from launcher.tuning.solvers import SOLVERS, Params, as_overrides
from launcher.tuning.tables import config, job, result
from launcher.tuning.trials import Measurer, Outcome
from launcher.tuning.worker import TuningWorker


def session(arguments: argparse.Namespace) -> int:
    only_of_machines(arguments.overrides)
    if is_for_a_cluster(arguments):
        return on_the_cluster("session", arguments)
    machine = Planner(origin_of(arguments)).plan(arguments.overrides).layout.machine
    if machine.platform == "ipu":
        raise InputError("hardware: an IPU cannot be tuned; use cpu, gpu or a TPU")
    with closing(Measurer()) as measurer:
        environment = measurer.environment(machine.platform)
    with Database(arguments.db, may_create=True).writing(alone=True) as connection:
        print(open_session(connection, environment, arguments.label).id)
    return 0


def run(arguments: argparse.Namespace) -> int:
    only_of_machines(arguments.overrides)
    database = Database(arguments.db)
    with database.reading() as connection:
        own = find_session(connection, arguments.session_id)
    if is_for_a_cluster(arguments):
        return on_the_cluster("run", arguments)
    with closing(Measurer()) as measurer:
        environment = measurer.environment(own.environment.platform)
        if differences := [*environment.differences_from(own.environment)]:
            raise InputError(
                f"--session_id {own.id}: does not describe this machine, whose "
                f"{'; '.join(differences)}. Open one for it with launcher tune session"
            )
        kernels = KernelDatabase(arguments.kern_db, environment) if arguments.kern_db else None
        _work(database, own, measurer, arguments.label, arguments, kernels)
    labelled = [job.c.label == arguments.label] if arguments.label else []
    counted = sa.select(job.c.state, sa.func.count()).where(job.c.session == own.id, *labelled)
    with database.reading() as connection:
        states = {row[0]: row[1] for row in connection.execute(counted.group_by(job.c.state))}
    print(", ".join(f"{n:,} {state}" for state, n in states.items()) or "There are no such jobs.")
    return int("errored" in states)


def auto(arguments: argparse.Namespace) -> int:
    planner = Planner(origin_of(arguments))
    problems = trainings_of(planner, arguments.overrides)
    if typed := [line for line in arguments.overrides if line.startswith("tuning.db=")]:
        arguments.db = address_of(typed[-1].partition("=")[2])
    if is_for_a_cluster(arguments):
        return on_the_cluster("auto", arguments)
    database = Database(arguments.db, may_create=True)
    chosen = config.c.digest.in_([digest_of(problem.identity) for problem in problems])
    numbers = sa.select(config.c.id).where(chosen)
    label = f"auto-{digest_of([problem.identity for problem in problems])[:8]}"
    with closing(Measurer()) as measurer:
        environment = measurer.environment(problems[0].plan.layout.machine.platform)
        with database.writing(alone=True) as connection:
            import_problems(connection, problems, "auto")
            own = open_session(connection, environment, arguments.label)
            load_jobs(connection, own, [chosen], list(SOLVERS.values()), label, "perf")
            adopt_jobs(connection, own.id, numbers, label)
        _work(database, own, measurer, label, arguments)

    with database.writing(alone=True) as connection:
        print_jobs(connection, own.id, [chosen])
        base, of_these = (
            max(golden.versions(connection), default=None),
            result.c.config.in_(numbers),
        )
        timed = result.select().where(result.c.session == own.id, result.c.time > 0, of_these)
        if connection.execute(timed).first() is None:
            raise RunError("no layout could be measured, so there is no new golden version")
        golden.update_golden(connection, (base or 0) + 1, base, own, True, [of_these])
    print(f"Golden version {(base or 0) + 1} has these. To use the fastest:")
    print(f"  {_command(arguments)}")
    return 0


def _command(arguments: argparse.Namespace) -> str:
    words = origin_of(arguments).flags
    words += [line for line in arguments.overrides if not line.startswith("tuning.")]
    words += [f"tuning.db={as_text(arguments.db)}"] * (arguments.db != address_of(None))
    return shlex.join(["launcher", *words, "tuning.golden=latest"])


def _work(
    database: Database,
    session: Session,
    measurer: Measurer,
    label: str | None,
    arguments: argparse.Namespace,
    kernels: KernelDatabase | None = None,
) -> None:
    def leave(number: int) -> None:
        raise SystemExit(128 + number)

    queue = Queue(database, session.id, label, arguments.lease_seconds)
    worker = TuningWorker(
        database, session, queue, measurer, _report, arguments.job_seconds, kernels
    )
    with handling_stop_signals(leave):
        worker.work()


def _report(claim: Claim, params: Params, outcome: Outcome) -> None:
    tried = f"config {claim.config}, {claim.solver} {as_overrides(params)}".strip()
    found = f"{outcome.milliseconds:.4g} ms" if outcome.milliseconds else outcome.kind
    remark = f" ({outcome.message})" if outcome.message else ""
    print(f"{tried}: {found.replace('_', ' ')}{remark}", flush=True)
