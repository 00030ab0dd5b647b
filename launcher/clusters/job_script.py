"""The Bash that the jobs of all schedulers share. Only `cluster.setup` enters it as code."""

import os
import shlex
import sys

from launcher.config.cluster import ClusterSettings, Queue, Slurm
from launcher.experiment.jobs import JobArray
from launcher.experiment.origin import Origin

# How a job's process ends, unless all its runs have finished.
RUN_FAILED = 42  # or was cancelled; starting again would not help
START_AGAIN = 75
TERMINATED = 143  # by SIGTERM, whose sender decides whether it starts again


def set_up_lines(array: JobArray) -> list[str]:
    return [
        "set -e",
        f"source {shlex.quote(str(array.code_file))}",
        *array.settings.setup,
        "set +e",
    ]


def python_on(cluster: ClusterSettings) -> str:
    """A container, a pod or a TPU VM has its own. Slurm's nodes share this one."""
    if not isinstance(cluster, Queue):
        return sys.executable
    is_shared = isinstance(cluster, Slurm) and not cluster.container
    return cluster.python or (sys.executable if is_shared else "python3")


def job_command(settings: Queue) -> str:
    """The job's folder and the host's rank follow it."""
    return shlex.join([python_on(settings), "-P", "-m", "launcher.jobs"])


def code_script(origin: Origin) -> str:
    lines = [f"cd {shlex.quote(origin.start_dir)}"]
    if origin.snapshot and origin.snapshot.python_path:
        folders = shlex.quote(os.pathsep.join(origin.snapshot.python_path))
        lines.append(f'export PYTHONPATH={folders}"${{PYTHONPATH:+:$PYTHONPATH}}"')
    return "\n".join([*lines, ""])
