"""The keys of `cluster=slurm`."""

import os
import re
import sys
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from launcher.config.cluster import SEARCH_WORKERS, QueueSettings, SideBySide, matching
from launcher.config.fields import Count, Key, Text, Words, invalid, listed, unused, unused_without
from launcher.config.schema import Config
from launcher.errors import Problem

# What the batch script sets itself, and relies on.
OWN_SBATCH_OPTIONS = (
    *("array", "chdir", "dependency", "error", "job-name", "no-requeue", "nodes", "ntasks"),
    *("ntasks-per-node", "open-mode", "output", "signal", "wait", "wrap", "clusters", "export"),
)
# These have keys, which the warning, srun and the checks go by.
KEYS_OF_SBATCH_OPTIONS = {"time": "cluster.time", "cpus-per-task": "cluster.cpus"}


def time_in_seconds(time: str) -> int:
    if found := re.fullmatch(r"(\d+)([mhd]?)", time):
        return int(found[1]) * {"h": 3600, "d": 86400}.get(found[2], 60)
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", time):
        raise ValueError("should be minutes, a time such as 90m, 4h or 2d, or Slurm's D-HH:MM:SS")
    days, _, clock = time.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    # As Slurm reads it: 1:30 is minutes and seconds, but after a day, hours and minutes.
    hours, minutes, seconds = [*parts, 0, 0][:3] if days else [0, *parts][-3:]
    return ((int(days or 0) * 24 + hours) * 60 + minutes) * 60 + seconds


def _time_limit(time: str) -> str:
    if time_in_seconds(time) == 0:
        raise ValueError("should be more than 0; null takes the partition's limit")
    return time


def _sbatch_option(line: str) -> str:
    option = line.removeprefix("#SBATCH").strip()
    if not (option.startswith("--") and option.isprintable()):
        raise ValueError("should be one long option on one line, such as --constraint=a100")
    for name in re.findall(r"(?:^|\s)--([\w-]+)", option):
        if name in OWN_SBATCH_OPTIONS:
            raise ValueError(f"--{name} is the launcher's to set; leave it out")
        if name in KEYS_OF_SBATCH_OPTIONS:
            raise ValueError(f"set {KEYS_OF_SBATCH_OPTIONS[name]} in place of --{name}")
    return option


SlurmName = Annotated[
    Text, matching(r"[\w.,:@+/-]+", "should be a name, without spaces, quotes or the like")
]


class SlurmSettings(SideBySide, QueueSettings):
    shares_home: ClassVar[bool] = True

    kind: Literal["slurm"]
    name: Annotated[SlurmName | None, Key.TEXT] = None
    """Slurm's ClusterName; null is this machine's, and any other is refused."""
    partition: Annotated[SlurmName | None, Key.TEXT] = None
    """null is the cluster's default."""
    account: Annotated[SlurmName | None, Key.TEXT] = None
    """The account to charge."""
    qos: Annotated[SlurmName | None, Key.TEXT] = None
    """The quality of service."""
    time: Annotated[Text, AfterValidator(_time_limit)] | None = None
    """Per job: minutes, 90m, 4h, 2d or D-HH:MM:SS; a longer run is requeued."""
    warning_seconds: Annotated[Count, Field(le=65535)] | None = None
    """The time to save in before the limit; null is 120, or a quarter of a short job."""
    cpus: Count | None = None
    """Per node; null is one for each process, or for a single one Slurm's default."""
    memory: (
        Annotated[Text, matching(r"0|\d+[MGTmgt][Bb]?", "should have a unit, as in 32G")] | None
    ) = None
    """Per node, such as 32G."""
    gpu_type: SlurmName | None = None
    """As in Slurm's GRES, such as a100."""
    container: Annotated[Words, Key.COMMAND] = ()
    """A command that runs the rest inside one, such as apptainer exec --nv image.sif."""
    sbatch: Annotated[
        tuple[Annotated[Text, AfterValidator(_sbatch_option)], ...], BeforeValidator(listed)
    ] = ()
    """More #SBATCH lines, such as --constraint=ib."""
    inherit_env: bool = True
    """Jobs get all of this shell's variables; false gives only the basics and cluster.env."""
    max_parallel: Annotated[Count | None, Key.WHOLE_SWEEP] = None
    """The most jobs that may run at once."""
    points_per_job: Count = 1
    """Points that run one after another in a job, and share its compile."""
    search_workers: Count = SEARCH_WORKERS
    """Jobs that work on a search side by side."""
    max_array_size: Count | None = None
    """Longer arrays are split; null asks Slurm, and plan assumes 1001."""
    after: Annotated[Text | None, Key.WHOLE_SWEEP | Key.PATH] = None
    """An experiment's folder; the jobs start only when its runs have ended."""
    after_needs: Annotated[Literal["all", "any"], Key.WHOLE_SWEEP] = "all"
    """How many of those runs must have finished; with any, the others may fail."""

    def problems(self, config: Config) -> Iterator[str]:
        yield from super().problems(config)
        if self.local_workers > 1 and (config.hardware.hosts or 1) > 1:
            reason = "only runs on one host can share a job; leave it out"
            yield invalid("cluster.workers", self.local_workers, reason, "hardware.hosts")
        if config.hardware.kind != "gpu":
            yield from unused(self, "cluster", ["gpu_type"], "without hardware=gpu")
        if self.after is None:
            yield from unused_without(self, "cluster", ["after_needs"], "cluster.after")
        if config.search.trials is None:
            yield from unused_without(self, "cluster", ["search_workers"], "search.trials")
        else:
            yield from unused(self, "cluster", ["points_per_job"], "with search.trials")
        if self.time and self.seconds_of_warning >= time_in_seconds(self.time):
            yield Problem(
                f"cluster.warning_seconds={self.warning_seconds}: leaves nothing of "
                f"cluster.time={self.time} to train in; lower it",
                "cluster.warning_seconds",
                "cluster.time",
            )

    @property
    def seconds_of_warning(self) -> int:
        return self.warning_seconds or max(min(time_in_seconds(self.time or "8") // 4, 120), 1)

    @property
    def job_python(self) -> str:
        """The nodes share this one, but a container has its own."""
        return super().job_python if self.container else self.python or sys.executable

    @property
    def has_local_programs(self) -> bool:
        return not (self.setup or self.container)

    @property
    def awaited_experiment(self) -> str | None:
        return self.after

    def variable_before_setup(self, name: str) -> str:
        return os.environ.get(name, "") if self.inherit_env else super().variable_before_setup(name)
