"""`launcher tune session`, `run` and `auto`: the subcommands that measure.

With a cluster among the overrides, each runs there, as the script of an ordinary launch.
"""

import argparse
import os
import shlex
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import sqlalchemy as sa

from launcher.cli.arguments import config_parser, origin_of
from launcher.cli.launch import launch
from launcher.cli.planning import plan_command
from launcher.config.overrides import as_text
from launcher.config.secrets import PASSWORD_VARIABLE
from launcher.config.sweep import key_of
from launcher.config.values import is_under
from launcher.errors import InputError, RunError, refuse
from launcher.launch.points import Planner
from launcher.tuning import golden
from launcher.tuning.address import address_of, is_a_server
from launcher.tuning.catalog import import_problems
from launcher.tuning.commands.importing import trainings_of
from launcher.tuning.commands.status import print_jobs
from launcher.tuning.database import Database, digest_of
from launcher.tuning.exports import KernelDatabase
from launcher.tuning.jobs import Claim, JobQueue, adopt_jobs, load_jobs
from launcher.tuning.problems.training import Training, is_placement_fixed, trainers_plan
from launcher.tuning.sessions import Session, find_session, open_session
from launcher.tuning.solvers import SOLVERS, Params, as_overrides
from launcher.tuning.tables import config, job, result
from launcher.tuning.trials import Measurer, Outcome
from launcher.tuning.worker import TuningWorker
from launcher.workers.signals import handling_stop_signals

LAUNCH_KEYS = ("cluster", "output_dir", "name")
FORWARDED_FLAGS = (
    "db",
    "label",
    "session_id",
    "kern_db",
    "lease_seconds",
    "job_seconds",
    "config_name",
)


def session(arguments: argparse.Namespace) -> int:
    _refuse_other_overrides(arguments, "hardware")
    if _is_for_a_cluster(arguments):
        return _launch_on_cluster("session", arguments)
    machine = trainers_plan(Planner(origin_of(arguments)).plan(arguments.overrides)).layout.machine
    if not machine.backend.uses_xla:
        raise InputError(
            f"hardware: {machine.kind.upper()}s cannot be tuned; use cpu, gpu or a TPU"
        )
    with closing(Measurer()) as measurer:
        environment = measurer.environment(machine.platform)
    with Database(arguments.db, may_create=True).writing(alone=True) as connection:
        print(open_session(connection, environment, arguments.label).id)
    return 0


def run(arguments: argparse.Namespace) -> int:
    _refuse_other_overrides(arguments)
    database = Database(arguments.db)
    with database.reading() as connection:
        own = find_session(connection, arguments.session_id)
        labels = connection.scalars(
            sa.select(job.c.label).filter_by(session=own.id).distinct()
        ).all()
    if labels and arguments.label not in (None, *labels):
        raise InputError(f"--label {arguments.label}: is on no job; there are: {', '.join(labels)}")
    if _is_for_a_cluster(arguments):
        return _launch_on_cluster("run", arguments)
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
    if _is_for_a_cluster(arguments):
        print(f"Once it has finished:\n  {_command(arguments, problems)}", flush=True)
        return _launch_on_cluster("auto", arguments)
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
        of_these = result.c.config.in_(numbers)
        timed = result.select().where(result.c.session == own.id, result.c.time > 0, of_these)
        if connection.execute(timed).first() is None:
            raise RunError("no layout could be measured, so there is no new golden version")
        version = golden.supersede(connection, own, numbers)
    print(f"Golden version {version} has these. To use the fastest:")
    print(f"  {_command(arguments, problems)}")
    return 0


def _command(arguments: argparse.Namespace, problems: Sequence[Training]) -> str:
    """The launch that uses the results. It has no layout keys, which would override them."""
    dropped = ["tuning", "batch", "execution_mode"]
    if any(is_placement_fixed(problem.config) for problem in problems):
        sizes = ("micro", "accumulation", "global_size", "device_iterations")
        dropped = ["tuning", "execution_mode.recompute", *(f"batch.{name}" for name in sizes)]
    words = origin_of(arguments).flags + (["-m"] if problems[1:] else [])
    words += [line for line in arguments.overrides if not is_under(key_of(line), *dropped)]
    words.append(f"batch.global_size={','.join(dict.fromkeys(str(x.batchsize) for x in problems))}")
    if arguments.db != address_of(None):
        words.append(f"tuning.db={as_text(arguments.db)}")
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

    queue = JobQueue(database, session.id, label, arguments.lease_seconds)
    worker = TuningWorker(
        database, session, queue, measurer, _report, arguments.job_seconds, kernels
    )
    with handling_stop_signals(leave):
        worker.work()


def _report(claim: Claim, params: Params, outcome: Outcome) -> None:
    tried = f"config {claim.config}, {claim.solver} {as_overrides(params)}".strip()
    found = f"{outcome.milliseconds:.4g} ms" if outcome.milliseconds else outcome.kind
    detail = f" ({outcome.message})" if outcome.message else ""
    print(f"{tried}: {found.replace('_', ' ')}{detail}", flush=True)


def _refuse_other_overrides(arguments: argparse.Namespace, *without_a_cluster: str) -> None:
    allowed = ("hardware", *LAUNCH_KEYS) if _is_for_a_cluster(arguments) else without_a_cluster
    refuse(
        f"{line}: does nothing here; only a cluster and its hardware can be chosen"
        for line in arguments.overrides
        if not is_under(key_of(line), *allowed)
    )


def _is_for_a_cluster(arguments: argparse.Namespace) -> bool:
    has_cluster = any(is_under(key_of(line), "cluster") for line in arguments.overrides)
    if not has_cluster and getattr(arguments, "workers", 1) > 1:
        raise InputError("--workers: here they would disturb each other's times; add a cluster")
    return has_cluster


def _launch_on_cluster(name: str, arguments: argparse.Namespace) -> int:
    planner, workers = Planner(origin_of(arguments)), getattr(arguments, "workers", 1)
    outer = [x for x in arguments.overrides if is_under(key_of(x), "hardware", *LAUNCH_KEYS)]
    inner = [x for x in arguments.overrides if not is_under(key_of(x), *LAUNCH_KEYS)]
    if name == "run":  # the session says what the hardware is
        inner = []
    script = ["task=script", "task.command=launcher", "log.tensorboard=false", *outer]
    plan = planner.plan(script)
    cluster, is_a_file = plan.config.cluster, not is_a_server(arguments.db)
    if plan.resources.hosts > 1:
        raise InputError("hardware: has several hosts, and a tuning worker has one; use --workers")
    if cluster.is_queued and workers > 1 and is_a_file:
        raise InputError(
            "--workers: hosts cannot share an SQLite file safely; use a PostgreSQL --db"
        )
    if cluster.is_queued and PASSWORD_VARIABLE in os.environ and not is_a_file:
        script = [line for line in script if key_of(line) != "cluster.env"]
        variables = cluster.passing([PASSWORD_VARIABLE]).passed_variables
        script.append(f"cluster.env=[{','.join(variables)}]")

    values = {flag: getattr(arguments, flag, None) for flag in FORWARDED_FLAGS}
    values["kern_db"] = values["kern_db"] and Path(values["kern_db"]).absolute()
    flags = [f"--{flag}={value}" for flag, value in values.items() if value is not None]
    flags += [f"--config-dir={folder}" for folder in planner.origin.config_dirs]
    python = cluster.job_python
    command = ["launcher", "tune", name, *flags, *inner]
    words = (as_text(word.replace("${", r"\${")) for word in (python, "-P", "-m", *command))
    script[1] = f"task.command=[{','.join(words)}]"
    # The seed is of no use to a worker, and only tells them apart.
    script += ["-m", f"seed=range({workers})"] * (workers > 1)
    asked = plan_command(planner, config_parser("", "").parse_intermixed_args(script))
    return launch(planner, asked, [*command, *outer]).status
