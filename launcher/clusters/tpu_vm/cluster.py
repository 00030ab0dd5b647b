"""`cluster=tpu_vm`. A slice has no queue: it runs one job, which works through all the runs."""

import json
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from launcher.clusters.job_script import job_script
from launcher.clusters.protocol import QueueCluster
from launcher.clusters.scheduler import JobStatus, call, read_log
from launcher.config.cluster import CloudName, QueueSettings
from launcher.config.fields import Key, Texts
from launcher.config.hardware import Resources
from launcher.config.schema import Config
from launcher.errors import InputError, Problem, refuse
from launcher.experiment.jobs import Job, JobArray
from launcher.experiment.mounts import PUBLISH_EVERY_SECONDS

CALLS_AT_ONCE = 16
MAX_PATHS_CHECKED = 50

PROLOGUE = (
    'echo $$ > "${TMPDIR:-/tmp}/launcher-$UID.pid"',
    "# A mounted bucket shows other hosts what is in the log only when a descriptor of it is",
    "# closed, as each sleep does on ending.",
    f"(while sleep {PUBLISH_EVERY_SECONDS:g} && kill -0 $$; do :; done < /dev/null 2> /dev/null &)",
)
# Colleagues log in to a slice under their own names, so the pids are not kept in a home folder.
EACH_PID = 'for pid in $(cat "${TMPDIR:-/tmp}"/launcher-*.pid 2> /dev/null); do'
# Prints the job's name, unless the pid has since become another's.
JOB_OF_PID = "tr '\\0' '\\n' 2> /dev/null < /proc/$pid/cmdline | sed -n 's/^launcher-job=//p'"
RUNNING_JOB = f"{EACH_PID} {JOB_OF_PID}; done"


class TpuVmSettings(QueueSettings):
    kind: Literal["tpu_vm"]
    slice: Annotated[CloudName, Key.WHOLE_SWEEP]
    """The name of the slice."""
    zone: Annotated[CloudName, Key.WHOLE_SWEEP]
    """Such as us-west4-a."""
    project: Annotated[CloudName | None, Key.WHOLE_SWEEP] = None
    """null is gcloud's current one."""
    ssh_flags: Texts = ()
    """More for gcloud's ssh, such as --internal-ip."""

    def problems(self, config: Config) -> Iterator[str]:
        if config.hardware.kind != "tpu":
            yield Problem(
                "cluster=tpu_vm: hardware must describe the slice; add hardware=tpu_v5e_16, say",
                "cluster",
            )


class TpuVmCluster(QueueCluster):
    schema = TpuVmSettings
    settings: TpuVmSettings
    search_takes_unfinished = True

    def scheduler(self) -> "TpuVmScheduler":
        settings = self.settings
        return TpuVmScheduler(settings.slice, settings.zone, settings.project, settings.ssh_flags)

    def runs_per_job(self, runs: int) -> int:
        return runs


@dataclass(frozen=True)
class TpuVmScheduler:
    slice: str
    zone: str
    project: str | None
    ssh_flags: tuple[str, ...]

    def render(self, array: JobArray) -> str:
        return job_script(array.jobs[0], PROLOGUE)

    def pin(self) -> Mapping[str, object]:
        return {"project": self._describe()["name"].split("/")[1]}

    def check(self, arrays: Sequence[JobArray], paths: Sequence[Path]) -> None:
        if arrays[1:]:
            raise InputError(
                "cluster=tpu_vm: a slice runs one job, and these points differ in hardware, "
                "cluster settings or code; launch or resume them one after another"
            )
        refuse(self._mismatches(arrays[0].resources, self._describe()))
        there = (next(each for each in (p, *p.parents) if each.exists()) for p in paths)
        samples = [*{path.parent: str(path) for path in there}.values()][:MAX_PATHS_CHECKED]
        look = f'for path in {shlex.join(samples)}; do [ -e "$path" ] || echo "missing $path"; done'
        report = self._ssh("all", f"{look}; {RUNNING_JOB} | sed 's/^/busy /'")
        advice = {
            "missing": "{}: a worker of {} does not have it; mount it there at the same path",
            "busy": "the job {} is running on cluster.slice={}; wait for it, or cancel it",
        }
        lines = (line.partition(" ") for line in report.splitlines())
        refuse(advice[word].format(rest, self.slice) for word, _, rest in lines if word in advice)

    def submit(self, array: JobArray, earlier: Sequence[Job]) -> str:
        (array.folder / "job.sh").write_text(self.render(array), encoding="utf-8")
        try:
            with ThreadPoolExecutor(CALLS_AT_ONCE) as threads:
                list(threads.map(lambda n: self._start(array, n), range(array.resources.hosts)))
        except BaseException:
            with suppress(InputError):
                self.cancel(array.jobs)  # those that did start would wait for the others
            raise
        return self.slice

    def look(self, arrays: Sequence[JobArray]) -> dict[str, JobStatus]:
        try:
            state = self._describe()["state"]
        except InputError as error:
            if "NOT_FOUND" not in str(error):
                raise
            state = "deleted"
        if state != "READY":
            lost = JobStatus("lost", f"the slice {self.slice} is {state.lower()}", self.slice)
            return {array.jobs[0].ticket: lost for array in arrays if array.id}
        names, running = self._ssh("0", RUNNING_JOB).split(), JobStatus("running", "", self.slice)
        return {array.jobs[0].ticket: running for array in arrays if array.name in names}

    def cancel(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            kill = f'if [ "$({JOB_OF_PID})" = {job.array.name} ]; then kill -TERM -$pid; fi'
            self._ssh("all", f"{EACH_PID} {kill}; done")

    def output(self, job: Job, last: int | None = None) -> str:
        others = sorted(job.array.folder.glob("log-worker*.txt"))
        return "".join(read_log(file, last) for file in [*others, job.log_file])

    def _start(self, array: JobArray, rank: int) -> None:
        """Values travel on standard input, so that no file and no command line holds them."""
        log = array.folder / f"log-worker{rank}.txt" if rank else array.jobs[0].log_file
        script = ["bash", str(array.folder / "job.sh"), str(rank), f"launcher-job={array.name}"]
        lines = [f"export {name}={shlex.quote(os.environ[name])}" for name in array.settings.env]
        lines += [
            f"ls {shlex.quote(str(array.folder))} > /dev/null",  # past the mount's cache
            f"test -r {shlex.quote(script[1])} || exit",
            f"setsid {shlex.join(script)} < /dev/null >> {shlex.quote(str(log))} 2>&1 &",
            f'for _ in {{1..100}}; do [ "$({RUNNING_JOB})" ] && break; sleep 0.05; done',
            "echo started",
        ]
        if "started" not in self._ssh(str(rank), "bash -s", "\n".join([*lines, ""])):
            raise InputError(f"cluster: worker {rank} of {self.slice} did not take the job")

    def _mismatches(self, wanted: Resources, found: Mapping[str, Any]) -> Iterator[str]:
        subject, workers = f"cluster.slice={self.slice}", len(found.get("networkEndpoints", ()))
        kind = found.get("acceleratorType", "").replace("v5litepod", "v5e")
        if found["state"] != "READY":
            yield f"{subject}: is {found['state']}, not READY; wait for it, or create it anew"
        elif workers != wanted.hosts or not kind.startswith(f"{wanted.generation}-"):
            yield (
                f"{subject}: is a {kind} with {workers} workers, and hardware is a "
                f"{wanted.generation} {wanted.topology} with {wanted.hosts}; make them agree"
            )

    def _describe(self) -> dict[str, Any]:
        return json.loads(self._gcloud("describe", "--format=json"))

    def _ssh(self, workers: str, command: str, text: str = "") -> str:
        options = [f"--worker={workers}", f"--command={command}", *self.ssh_flags]
        return self._gcloud("ssh", *options, text=text)

    def _gcloud(self, verb: str, *options: str, text: str = "") -> str:
        place = [f"--zone={self.zone}", *([f"--project={self.project}"] if self.project else [])]
        command = ["gcloud", "compute", "tpus", "tpu-vm", verb, self.slice, *place, "--quiet"]
        return call([*command, *options], text)
