"""Talking to Slurm: sbatch, squeue, sacct, scancel and scontrol."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from launcher.clusters.job_script import TERMINATED
from launcher.clusters.scheduler import JobStatus, call, read_log
from launcher.clusters.slurm.batch_script import batch_script
from launcher.clusters.slurm.settings import SlurmSettings
from launcher.errors import InputError, describe_exit
from launcher.experiment.jobs import Job, JobArray
from launcher.experiment.run import State

# What a job is given with cluster.inherit_env=false, beside cluster.env.
BASIC_VARIABLES = ("HOME", "LANG", "LOGNAME", "PATH", "SHELL", "USER")
# The other SLURM_ variables describe a job that the user is in, and would leak into the new one.
CLIENT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
# Each of these would beat the script's line.
SBATCH_VARIABLES = {
    "SBATCH_ACCOUNT": "--account",
    "SBATCH_ARRAY_INX": "--array",
    "SBATCH_CONSTRAINT": "--constraint",
    "SBATCH_GRES": "--gres",
    "SBATCH_JOB_NAME": "--job-name",
    "SBATCH_MEM_PER_NODE": "--mem",
    "SBATCH_NO_REQUEUE": "--requeue",
    "SBATCH_OUTPUT": "--output",
    "SBATCH_PARTITION": "--partition",
    "SBATCH_QOS": "--qos",
    "SBATCH_SIGNAL": "--signal",
    "SBATCH_TIMELIMIT": "--time",
}

ENDINGS: dict[str, tuple[State, str]] = {
    "BOOT_FAIL": ("lost", "its node did not start"),
    "CANCELLED": ("cancelled", "it was cancelled"),
    "COMPLETED": ("lost", "it ended without a word"),
    "DEADLINE": ("failed", "it could not end before its deadline"),
    "NODE_FAIL": ("lost", "its node failed"),
    "OUT_OF_MEMORY": ("failed", "it ran out of memory; raise cluster.memory"),
    "PREEMPTED": ("lost", "it was preempted, and not requeued"),
    "TIMEOUT": ("lost", "its time ran out before it was requeued; raise cluster.warning_seconds"),
}
NO_OUTPUT_FILE = -53  # Slurm passes this failure off as a signal
STARTED = ("RUNNING", "COMPLETING", "RESIZING", "SIGNALING", "STAGE_OUT", "STOPPED", "SUSPENDED")
HELD = ("REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT")
# Others are sentences, such as "launch failed requeued held", with spaces or underscores.
HELD_REASON = re.compile(r"^Job(Held|Hold)|[ _]held([ _]state)?$")
COLUMNS = "Name:64,JobArrayID:64,State:32,exit_code:16,Reason:200"
ROW = re.compile(
    r"(?P<name>\S+) +(?P<id>(?P<array>\d+)(?:_(?P<index>\d+))?) +(?P<state>\S+)"
    r" +(?P<status>-?\d+|\d+:\d+)(?: +(?P<why>.*?))? *"
)


@dataclass(frozen=True)
class SlurmScheduler:
    cluster_name: str | None = None

    def render(self, array: JobArray) -> str:
        return batch_script(array)

    def pin(self) -> Mapping[str, object]:
        _ask("sbatch", "--version")  # where there is no Slurm, this is the program to name
        name, config = self._own_config()
        limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", config)
        return {"name": name, "max_array_size": max(min(map(int, limits), default=1), 1)}

    def check(self, arrays: Sequence[JobArray], paths: Sequence[Path]) -> None:
        if "\\" in str(folder := arrays[0].experiment.path):
            raise InputError(f"{folder}: Slurm cannot log to a path with a backslash; rename it")
        # Plain sbatch accepts some jobs that can never run.
        firsts = {(repr(each.settings), each.resources): each for each in reversed(arrays)}
        for array in firsts.values():
            _sbatch(array, ["--test-only"], folder=None)

    def submit(self, array: JobArray, earlier: Sequence[Job]) -> str:
        assert isinstance(array.settings, SlurmSettings)
        # Any of this name belong to a folder that stood here before, and was deleted.
        _ask("scancel", "--quiet", f"--user={os.getuid()}", f"--name={array.name}")
        folder = array.folder.parent
        own = dict.fromkeys(job.array.id for job in earlier if job.array.folder.parent == folder)
        others = _ids([job for job in earlier if job.array.folder.parent != folder])
        ending = "afterok" if array.settings.after_needs == "all" else "afterany"
        conditions = [f"{ending}:{':'.join(others)}"] if others else []
        # A throttle counts within one array, so throttled ones take turns.
        conditions += [f"afterany:{id}" for id in own if array.settings.max_parallel]
        options = ["--parsable", f"--output={str(array.folder).replace('%', '%%')}/log-%a.txt"]
        if conditions:
            options += [f"--dependency={','.join(conditions)}", "--kill-on-invalid-dep=yes"]
        (array.folder / "job.sh").write_text(batch_script(array), encoding="utf-8")
        # A site's wrapper may print a banner first, and a federation adds ";cluster".
        return _sbatch(array, options, array.folder).split()[-1].partition(";")[0]

    def look(self, arrays: Sequence[JobArray]) -> dict[str, JobStatus]:
        seen = _listed(arrays)
        jobs = (job for array in arrays if array.id for job in array.jobs)
        seen |= _accounted([job for job in jobs if job.ticket not in seen])
        if not seen:
            self._own_config()  # another cluster that shares the folder would know of none either
        return seen

    def cancel(self, jobs: Sequence[Job]) -> None:
        _ask("scancel", "--quiet", *_ids(jobs))

    def output(self, job: Job, last: int | None = None) -> str:
        return read_log(job.log_file, last)

    def _own_config(self) -> tuple[str, str]:
        """The name and the settings of this machine's cluster, which has to be the right one."""
        config = _ask("scontrol", "show", "config")
        name = "".join(re.findall(r"^ClusterName\s*= (\S+)", config, re.MULTILINE))
        if self.cluster_name not in (None, name):
            raise InputError(
                f"cluster.name={self.cluster_name}: this machine belongs to the Slurm cluster "
                f"{name}; go to a login node of {self.cluster_name}"
            )
        return name, config


def _ids(jobs: Sequence[Job]) -> list[str]:
    """An array's own id stands for all its jobs."""
    counts = Counter(job.array.id for job in jobs)
    ids = (
        str(job.array.id) if counts[job.array.id] == len(job.array.runs) else _id(job)
        for job in jobs
    )
    return list(dict.fromkeys(ids))


def _id(job: Job) -> str:
    return f"{job.array.id}_{job.index}"


def _listed(arrays: Sequence[JobArray]) -> dict[str, JobStatus]:
    by_name = {array.name: array for array in arrays}
    options = ["--array", "--noheader", "--all", "--states=all", f"--Format={COLUMNS}"]
    lines = _ask("squeue", *options, f"--name={','.join(by_name)}").splitlines()
    seen, if_unlisted = {}, {}
    for line in lines:
        if (array := by_name.get(line.partition(" ")[0])) is None:
            continue  # a site's wrapper may print a banner
        if (row := ROW.fullmatch(line)) is None:
            # A job that was passed over would count as gone, and be submitted a second time.
            raise InputError(
                f"cluster: squeue gave a row of unknown form: {' '.join(line.split())}"
            )
        if array.id not in (None, row["array"]):
            continue
        why = row["why"] or ""
        if row["index"]:
            job, code = Job(array, int(row["index"])), _exit_code(row["status"])
            seen[job.ticket], why = _job_status(row["id"], row["state"], code, why), ""
        if_unlisted[array.name] = _job_status(row["array"], "CANCELLED", 0, why)
    # While Slurm knows an array, its jobs that were cancelled before they started have no row.
    for name, cancelled in if_unlisted.items():
        for job in by_name[name].jobs:
            if job.ticket not in seen and not job.log_file.exists():
                seen[job.ticket] = cancelled
    return seen


def _exit_code(text: str) -> int:
    """An exit status, or minus a signal's number.

    sacct prints exit:signal, as does squeue from 23.02. Before that it prints a wait status.
    """
    status, colon, signal = text.partition(":")
    if colon:
        return -int(signal) or int(status)
    return -(int(status) & 0x7F) or int(status) >> 8


def _job_status(id: str, state: str, code: int, why: str) -> JobStatus:
    why = "" if why == "None" else why
    if state == "FAILED" and code == NO_OUTPUT_FILE:
        reason = f"Slurm job {id} could not open its log; is output_dir shared with the nodes?"
        return JobStatus("failed", reason, id)
    if state == "FAILED" and code == TERMINATED:
        return JobStatus("cancelled", f"Slurm job {id} was stopped by SIGTERM", id)
    if state == "FAILED":
        return JobStatus("failed", describe_exit(f"Slurm job {id}", code), id)
    if state in ENDINGS:
        outcome, reason = ENDINGS[state]
        reason += ", since an earlier experiment failed" if why.startswith("Dependency") else ""
        return JobStatus(outcome, f"Slurm job {id}: {reason}", id)
    if state in STARTED:
        return JobStatus("running", "", id)
    if state in HELD or HELD_REASON.search(why):
        return _held(id, why or state)
    return JobStatus("pending", why, id)


def _held(id: str, why: str) -> JobStatus:
    if re.fullmatch(r"JobHoldMax\w*Requeue", why):
        why = f"it was requeued as often as Slurm allows ({why})"
    # Other holds may take an administrator to release, and a new job does not.
    release = f"scontrol release {id}" if why == "JobHeldUser" else ""
    return JobStatus("pending", why, id, is_held=True, release=release)


def _accounted(jobs: Sequence[Job]) -> dict[str, JobStatus]:
    """squeue forgets a job after some minutes. Accounting, where there is any, does not."""
    tickets = {_id(job): job.ticket for job in jobs}
    ids, seen = ",".join({str(job.array.id) for job in jobs}), {}
    options = ["--noheader", "--parsable2", "--allocations", "--format=JobID,State,ExitCode"]
    options.append(f"--name={','.join({job.array.name for job in jobs})}")  # ids are used again
    with suppress(InputError):
        for line in _ask("sacct", *options, f"--jobs={ids}").splitlines() if jobs else ():
            found = re.fullmatch(r"(\d+_\d+)\|(\w+)[^|]*\|(\d+:\d+)", line)
            if found and found[1] in tickets and found[2] in ("FAILED", *ENDINGS):
                seen[tickets[found[1]]] = _job_status(found[1], found[2], _exit_code(found[3]), "")
    return seen


def _ask(*command: str) -> str:
    # SQUEUE_USERS and its like would hide jobs, and SCANCEL_INTERACTIVE would ask.
    hidden = ("SQUEUE_", "SCANCEL_", "SACCT_")
    return call(command, "", {k: v for k, v in os.environ.items() if not k.startswith(hidden)})


def _sbatch(array: JobArray, options: Sequence[str], folder: Path | None) -> str:
    settings, script = array.settings, batch_script(array)
    assert isinstance(settings, SlurmSettings)
    given = re.findall(r"^#SBATCH (--[\w-]+)", script, re.MULTILINE)

    def is_passed(name: str) -> bool:
        if name in (*settings.env, *BASIC_VARIABLES, *CLIENT_VARIABLES):
            return True
        if name.startswith("SBATCH_"):
            return SBATCH_VARIABLES.get(name) not in given
        return settings.inherit_env and not name.startswith(("SLURM_", "SRUN_"))

    environment = {name: value for name, value in os.environ.items() if is_passed(name)}
    return call(["sbatch", "--export=ALL", *options], script, environment, folder)
