"""The Bash that the jobs of all schedulers share. Only `cluster.setup` enters it as code."""

import os
import shlex
from collections.abc import Sequence

from launcher.config.cluster import QueueSettings
from launcher.experiment.jobs import Job, JobArray
from launcher.experiment.origin import Origin

# How a job's process ends, unless all its runs have finished.
RUN_FAILED = 42  # or was cancelled; starting again would not help
START_AGAIN = os.EX_TEMPFAIL
TERMINATED = 143  # by SIGTERM, whose sender decides whether it starts again

TEMPLATE = """\
#!/bin/bash
# Every host of the job runs this, with its rank as the first argument.
launcher_job={folder}
launcher_rank=${{1:-0}}
mkdir -p "$launcher_job"
trap 'launcher_terminated=yes' TERM
trap 'launcher_status=$?; ((launcher_status)) && echo $launcher_status > "$launcher_job/exit"' EXIT

{set_up}

while true; do
    {command} "$launcher_job" "$launcher_rank"
    launcher_status=$?
    [[ $launcher_status = {again} && -z ${{launcher_terminated-}} ]] || exit $launcher_status
done
"""


def job_script(job: Job, prologue: Sequence[str] = ()) -> str:
    """A job as a Bash script, for a scheduler that does not start jobs again by itself.

    Each host runs it, with its rank as the argument. SIGTERM to its process group makes the
    current run save and stop. `prologue` has lines to run before `cluster.setup`.
    """
    return TEMPLATE.format(
        folder=shlex.quote(str(job.folder)),
        set_up="\n".join([*prologue, *set_up_lines(job.array)]),
        command=job_command(job.array.settings),
        again=START_AGAIN,
    )


def set_up_lines(array: JobArray) -> list[str]:
    return [
        "set -e",
        f"source {shlex.quote(str(array.code_file))}",
        *array.settings.setup,
        "set +e",
    ]


def job_command(settings: QueueSettings) -> str:
    """The command of a job's process, which takes the job's folder and the host's rank."""
    return shlex.join([settings.job_python, "-P", "-m", "launcher.jobs"])


def code_script(origin: Origin) -> str:
    """The content of code.sh, which leads a job into its snapshot."""
    lines = [f"cd {shlex.quote(origin.start_dir)}"]
    if origin.snapshot and origin.snapshot.python_path:
        folders = shlex.quote(os.pathsep.join(origin.snapshot.python_path))
        lines.append(f'export PYTHONPATH={folders}"${{PYTHONPATH:+:$PYTHONPATH}}"')
    return "\n".join([*lines, ""])
