"""`cluster=background`: jobs run on this machine, and go on after the launcher has returned.

Locks stand in for a scheduler's server. A job holds its own from being submitted until it ends,
and waits for that of a slot before it starts.
"""

import fcntl
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from launcher import (
    InputError,
    Job,
    JobArray,
    JobStatus,
    QueueCluster,
    QueueSettings,
    job_script,
)


class BackgroundSettings(QueueSettings):
    slots: int = Field(2, ge=1)
    """The jobs of one array that may run at once."""
    niceness: int = Field(10, ge=0, le=19)
    """How readily the jobs give way to other processes."""
    host: str | None = None
    """The machine that has the jobs; null is this one."""

    def problems(self, config: Any) -> Iterator[str]:
        if (config.hardware.hosts or 1) > 1:
            yield f"hardware.hosts={config.hardware.hosts}: cluster=background has only one"

    @property
    def job_python(self) -> str:
        return self.python or sys.executable


class BackgroundCluster(QueueCluster):
    schema = BackgroundSettings

    def scheduler(self) -> "BackgroundScheduler":
        return BackgroundScheduler(self.settings.host)

    def search_jobs(self) -> int:
        return self.settings.slots


@dataclass(frozen=True)
class BackgroundScheduler:
    host: str | None

    def render(self, array: JobArray) -> str:
        return "\n".join(map(_script, array.jobs))

    def pin(self) -> Mapping[str, object]:
        self._refuse_another_host()
        return {"host": socket.gethostname()}

    def check(self, arrays: Sequence[JobArray], paths: Sequence[Path]) -> None:
        if shutil.which("flock") is None:
            raise InputError("cluster=background: there is no flock on PATH; install util-linux")

    def submit(self, array: JobArray, earlier: Sequence[Job]) -> str:
        for job in array.jobs:
            job.folder.mkdir()
            (script := job.folder / "job.sh").write_text(_script(job), encoding="utf-8")
            with (job.folder / "lock").open("w") as lock, job.log_file.open("a") as log:
                fcntl.flock(lock, fcntl.LOCK_EX)
                process = subprocess.Popen(
                    ["nice", "-n", str(array.settings.niceness), "bash", script],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[lock.fileno()],
                    start_new_session=True,
                )
                lock.write(str(process.pid))
        return array.name

    def look(self, arrays: Sequence[JobArray]) -> dict[str, JobStatus]:
        """A job that has ended is left out, and the launcher goes by its files."""
        self._refuse_another_host()
        return {
            job.ticket: JobStatus("running", "", str(pid))
            if (job.folder / "started").exists()
            else JobStatus("pending", "waiting for a slot", str(pid))
            for array in arrays
            for job in array.jobs
            if (pid := _live_pid(job))
        }

    def cancel(self, jobs: Sequence[Job]) -> None:
        for pid in filter(None, map(_live_pid, jobs)):
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGTERM)

    def output(self, job: Job, last: int | None = None) -> str:
        return job.log_file.read_text(errors="replace") if job.log_file.exists() else ""

    def _refuse_another_host(self) -> None:
        if self.host not in (None, socket.gethostname()):
            raise InputError(f"cluster.host={self.host}: is not this machine; log in there")


def _script(job: Job) -> str:
    slot = job.array.folder / f"slot-{job.index % job.array.settings.slots}"
    wait_for_the_slot = [f"exec {{slot}}> {shlex.quote(str(slot))}", "flock $slot || exit"]
    return job_script(job, [*wait_for_the_slot, f"touch {shlex.quote(str(job.folder))}/started"])


def _live_pid(job: Job) -> int | None:
    """The lock proves that the pid is still the job's."""
    with suppress(FileNotFoundError), (job.folder / "lock").open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(lock.read() or 0)
    return None
