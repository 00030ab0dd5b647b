"""Running a subcommand on a cluster, as the script of an ordinary launch."""

import argparse
import os
from pathlib import Path

from launcher.cli.arguments import config_parser, origin_of
from launcher.cli.launch import launch
from launcher.cli.planning import plan_command
from launcher.clusters.job_script import python_on
from launcher.config.cluster import Queue
from launcher.config.overrides import as_text
from launcher.config.secrets import PASSWORD_VARIABLE
from launcher.config.sweep import key_of
from launcher.config.values import is_under
from launcher.errors import InputError, refuse
from launcher.launch.points import Planner
from launcher.tuning.address import is_a_server

OF_THE_LAUNCH = ("cluster", "output_dir", "name")
HANDED_ON = ("db", "label", "session_id", "kern_db", "lease_seconds", "job_seconds", "config_name")


def only_of_machines(arguments: argparse.Namespace, *without_a_cluster: str) -> None:
    allowed = ("hardware", *OF_THE_LAUNCH) if is_for_a_cluster(arguments) else without_a_cluster
    refuse(
        f"{line}: does nothing here; only a cluster and its hardware can be chosen"
        for line in arguments.overrides
        if not is_under(key_of(line), *allowed)
    )


def is_for_a_cluster(arguments: argparse.Namespace) -> bool:
    has_cluster = any(is_under(key_of(line), "cluster") for line in arguments.overrides)
    if not has_cluster and getattr(arguments, "workers", 1) > 1:
        raise InputError("--workers: here they would disturb each other's times; add a cluster")
    return has_cluster


def on_the_cluster(name: str, arguments: argparse.Namespace) -> int:
    planner, workers = Planner(origin_of(arguments)), getattr(arguments, "workers", 1)
    outer = [x for x in arguments.overrides if is_under(key_of(x), "hardware", *OF_THE_LAUNCH)]
    inner = [x for x in arguments.overrides if not is_under(key_of(x), *OF_THE_LAUNCH)]
    if name == "run":  # the session says what the hardware is
        inner = []
    script = ["task=script", "task.command=launcher", "log.tensorboard=false", *outer]
    plan = planner.plan(script)
    cluster, is_a_file = plan.config.cluster, not is_a_server(arguments.db)
    if plan.resources.hosts > 1:
        raise InputError("hardware: has several hosts, and a tuning worker has one; use --workers")
    if isinstance(cluster, Queue) and workers > 1 and is_a_file:
        raise InputError(
            "--workers: hosts cannot share an SQLite file safely; use a PostgreSQL --db"
        )
    if isinstance(cluster, Queue) and PASSWORD_VARIABLE in os.environ and not is_a_file:
        script = [line for line in script if key_of(line) != "cluster.env"]
        script.append(f"cluster.env=[{','.join(dict.fromkeys([*cluster.env, PASSWORD_VARIABLE]))}]")

    values = {flag: getattr(arguments, flag, None) for flag in HANDED_ON}
    values["kern_db"] = values["kern_db"] and Path(values["kern_db"]).absolute()
    flags = [f"--{flag}={value}" for flag, value in values.items() if value is not None]
    flags += [f"--config-dir={folder}" for folder in planner.origin.config_dirs]
    python = python_on(cluster)
    command = ["launcher", "tune", name, *flags, *inner]
    words = (as_text(word.replace("${", r"\${")) for word in (python, "-P", "-m", *command))
    script[1] = f"task.command=[{','.join(words)}]"
    # The seed is of no use to a worker, and only tells them apart.
    script += ["-m", f"seed=range({workers})"] * (workers > 1)
    asked = plan_command(planner, config_parser("", "").parse_intermixed_args(script))
    return launch(planner, asked, [*command, *outer])[0]
