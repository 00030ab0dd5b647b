"""The batch script of a job array."""

import math
import shlex
from collections.abc import Iterator

from launcher.clusters.job_script import RUN_FAILED, job_command, set_up_lines
from launcher.clusters.slurm.settings import SlurmSettings, time_in_seconds
from launcher.experiment.jobs import JobArray

# The script, not the job's Python, requeues: a container has no scontrol. It never does so after
# its own SIGTERM, which would bring a cancelled job back. A preemption with GraceTime signals only
# the step, and up to 23.11 Slurm does not requeue a job that has left within that time.
TEMPLATE = """\
#!/bin/bash
{directives}

launcher_job={folder}/$SLURM_ARRAY_TASK_ID
mkdir -p "$launcher_job"
rm -f "$launcher_job"/{{warned,again,exit}}
trap 'touch "$launcher_job/warned"' USR1 USR2
trap 'launcher_terminated=yes' TERM
trap 'echo $? > "$launcher_job/exit"' EXIT

{set_up}

srun {srun_options} bash -c 'exec "$@" "$SLURM_PROCID"' with-rank \\
    {command} "$launcher_job" &
# Each trapped signal ends a wait.
while kill -0 $! 2> /dev/null; do wait $!; done
wait $!
launcher_status=$?

launcher_id=${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID
launcher_is_preempted() {{
    ((launcher_status != 0 && launcher_status != {run_failed})) || return
    unset "${{!SQUEUE_@}}"
    local state since
    read -r state since < <(squeue --noheader --jobs="$launcher_id" --Format=State,PreemptTime)
    [[ $state = RUNNING && $since =~ [0-9] ]]
}}
if [[ -e $launcher_job/again ]] || launcher_is_preempted; then
    [[ ${{launcher_terminated-}} ]] || scontrol requeue "$launcher_id"
fi
exit $launcher_status
"""


def batch_script(array: JobArray) -> str:
    settings = array.settings
    assert isinstance(settings, SlurmSettings)
    srun_options = ["--kill-on-bad-exit=1", "--export=ALL"]
    if (tasks := array.resources.processes_per_host or 1) > 1:
        # One process on each node takes the node's whole share, and starts its ranks.
        srun_options += [f"--ntasks={array.resources.hosts}", "--ntasks-per-node=1"]
    # Since Slurm 22.05, srun does not always inherit it.
    if (cpus := _cpus_per_task(settings, tasks)) or tasks > 1:
        srun_options.append(f"--cpus-per-task={(cpus or 1) * tasks}")
    python = job_command(settings)
    return TEMPLATE.format(
        directives="\n".join(f"#SBATCH {option}" for option in _options(array, settings)),
        folder=shlex.quote(str(array.folder)),
        set_up="\n".join(set_up_lines(array)),
        run_failed=RUN_FAILED,
        srun_options=" ".join(srun_options),
        command=" ".join([*map(shlex.quote, settings.container), python]),
    )


def _options(array: JobArray, settings: SlurmSettings) -> Iterator[str]:
    resources, throttle = array.resources, settings.max_parallel
    gpus = resources.devices_per_host * math.ceil(settings.local_workers / settings.runs_per_gpu)
    gres = filter(None, ["gpu", settings.gpu_type, str(gpus)])
    tasks = resources.processes_per_host or 1
    values = {
        "job-name": array.name,
        "array": f"0-{len(array.runs) - 1}" + (f"%{throttle}" if throttle else ""),
        "nodes": resources.hosts,
        "ntasks-per-node": tasks,
        "cpus-per-task": _cpus_per_task(settings, tasks),
        "gres": ":".join(gres) if resources.devices == "gpu" else None,
        "mem": settings.memory and settings.memory.upper().removesuffix("B"),
        "time": settings.time and _as_slurm_time(time_in_seconds(settings.time)),
        "partition": settings.partition,
        "account": settings.account,
        "qos": settings.qos,
        "signal": f"B:USR1@{settings.seconds_of_warning}",
        "open-mode": "append",
    }
    yield from (f"--{name}={value}" for name, value in values.items() if value is not None)
    yield "--requeue"
    yield from settings.sbatch


def _cpus_per_task(settings: SlurmSettings, tasks: int) -> int | None:
    if settings.cpus:
        return math.ceil(settings.cpus / tasks)
    return settings.local_workers if settings.local_workers > 1 else None


def _as_slurm_time(seconds: int) -> str:
    return f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"
