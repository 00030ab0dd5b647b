"""What the settings of all clusters share. Each cluster adds its own keys in its own folder."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, Field

from launcher.config.fields import (
    Count,
    Index,
    Key,
    Positive,
    Settings,
    Text,
    Texts,
    invalid,
    listed,
    unused,
)
from launcher.errors import Problem

if TYPE_CHECKING:
    from launcher.config.schema import Config

# The default of `cluster.search_workers`, on a cluster that has that key.
SEARCH_WORKERS = 4


def matching(pattern: str, advice: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(advice)
        return text

    return AfterValidator(check)


VariableName = Annotated[
    Text, matching(r"[A-Za-z_]\w*", "should be only a variable's name; its value is never written")
]
CloudName = Annotated[
    Text, matching(r"[a-z0-9][a-z0-9.:-]*", "should be lower-case letters, digits and hyphens")
]


class ClusterSettings(Settings):
    """The keys of a cluster, and what the rest of the launcher may want to know about it.

    The answers given here are those of a cluster whose runs start from this machine and shell.
    """

    # Whether its runs wait in a queue, and start after the launcher may have returned.
    is_queued: ClassVar[bool] = False
    # Whether its runs see this user's home folder, where the cache is by default.
    shares_home: ClassVar[bool] = True
    # Whether its runs get their secrets from this shell's variables.
    takes_secrets_from_shell: ClassVar[bool] = True

    kind: Annotated[str, Key.WHOLE_SWEEP]
    lease_seconds: Annotated[Positive, Field(ge=1)] = 30.0
    """A run whose owner is silent for this long may be taken over."""
    stall_seconds: Annotated[Positive, Field(ge=1)] | None = 3600.0
    """A run that makes no progress for this long is ended as hung; null waits for ever."""

    def problems(self, config: "Config") -> Iterator[str]:
        """What is wrong with these keys, given the rest of the config."""
        yield from ()

    @property
    def job_python(self) -> str:
        return sys.executable

    @property
    def has_local_programs(self) -> bool:
        """Whether a run is sure to find the programs and variables that this shell has."""
        return True

    @property
    def local_workers(self) -> int:
        """How many runs share the cores and GPUs of this machine, or of a job, at a time."""
        return 1

    @property
    def gpu_sharing(self) -> int:
        """How many of those use the same GPUs."""
        return 1

    @property
    def awaited_experiment(self) -> str | None:
        """The folder of an experiment that has to finish before the runs start."""
        return None

    @property
    def waits_for_runs(self) -> bool:
        """Whether the command stays until the runs have ended."""
        return True

    @property
    def allows_demo_data(self) -> bool:
        return True

    @property
    def prepares_data_at_launch(self) -> bool:
        return True

    @property
    def checks_memory_at_launch(self) -> bool:
        return False

    @property
    def passed_variables(self) -> Sequence[str]:
        """The variables that are handed to a job by name."""
        return ()

    def passing(self, variables: Sequence[str]) -> Self:
        """These settings, with the variables at the end of `passed_variables`."""
        return self

    def variable_in_run(self, name: str) -> str:
        """The value that a variable will have for a run, as far as it can be told here."""
        return os.environ.get(name, "")


class SideBySide(ClusterSettings):
    """The keys of a cluster on which several points can share a machine or a job."""

    workers: Annotated[Annotated[Count, Field(le=1024)] | None, Key.WHOLE_SWEEP] = None
    """Points of a sweep that run side by side, here or in one job, each on its own cores or GPUs;
    null is 1, or here one for each core if the points are small built-in models on a CPU."""
    runs_per_gpu: Annotated[Count, Key.WHOLE_SWEEP] = 1
    """How many of the workers share each GPU."""

    def problems(self, config: "Config") -> Iterator[str]:
        if config.hardware.kind != "gpu":
            yield from unused(self, "cluster", ["runs_per_gpu"], "without hardware=gpu")
        elif self.runs_per_gpu > self.local_workers:
            reason = f"needs as many runs at a time; add cluster.workers={self.runs_per_gpu}"
            yield invalid("cluster.runs_per_gpu", self.runs_per_gpu, reason, "cluster.workers")
        if (
            self.local_workers > 1
            and config.hardware.kind == "tpu"
            and not config.hardware.simulate
        ):
            yield Problem(
                "cluster.workers: one process takes a whole TPU host; use cluster.workers=1",
                "cluster.workers",
            )

    @property
    def local_workers(self) -> int:
        return self.workers or 1

    @property
    def gpu_sharing(self) -> int:
        return self.runs_per_gpu


class SnapshotSettings(Settings):
    exclude: Texts = ()
    """More to link in place of copying, as patterns like those of .gitignore."""
    include: Texts = ()
    """Files or folders to copy although they would be linked."""
    link: Texts = ()
    """Files or folders to link; the launch checks that the jobs can reach them."""
    max_megabytes: Positive = 100.0
    """A larger snapshot is refused."""


class QueueSettings(ClusterSettings):
    """The keys of every cluster that has a scheduler."""

    is_queued: ClassVar[bool] = True
    shares_home: ClassVar[bool] = False

    wait: Annotated[bool, Key.WHOLE_SWEEP | Key.OF_THE_COMMAND] = False
    """Stay until the runs have ended, and exit with their status."""
    setup: Annotated[Texts, Key.WHOLE_SWEEP | Key.SHELL] = ()
    """Bash lines that each job runs first, such as "module load cuda"."""
    python: Text | None = None
    """The job's Python; null is this one on Slurm without a container, and else python3."""
    env: Annotated[tuple[VariableName, ...], BeforeValidator(listed), Key.WHOLE_SWEEP] = ()
    """Names of variables that the job needs; their values are never written down."""
    max_retries: Index = 3
    """Starts that a run may lose to faults of the machine, with no new checkpoint between them."""
    demo_data: bool = False
    """Allow a job to train on the built-in demo data."""
    prepare_data: Annotated[bool, Key.WHOLE_SWEEP | Key.TRAINER_ONLY] = True
    """Prepare and check the data before submitting; false leaves that to the jobs."""
    check_memory: bool = True
    """Before submitting, compile for the GPUs or TPUs, where their compiler is installed, and
    refuse what will not fit."""
    snapshot: Annotated[SnapshotSettings, Key.WHOLE_SWEEP] = SnapshotSettings.model_construct()

    @property
    def job_python(self) -> str:
        return self.python or "python3"

    @property
    def has_local_programs(self) -> bool:
        return False

    @property
    def waits_for_runs(self) -> bool:
        return self.wait

    @property
    def allows_demo_data(self) -> bool:
        return self.demo_data

    @property
    def prepares_data_at_launch(self) -> bool:
        return self.prepare_data

    @property
    def checks_memory_at_launch(self) -> bool:
        return self.check_memory

    @property
    def passed_variables(self) -> Sequence[str]:
        return self.env

    def passing(self, variables: Sequence[str]) -> Self:
        others = (name for name in self.env if name not in variables)
        return self.model_copy(update={"env": (*others, *variables)})

    def variable_in_run(self, name: str) -> str:
        exported = rf"^[^#]*\bexport\b[^#]*\s{name}=[\"']?([\w.]+)"
        in_setup = [found[1] for line in self.setup if (found := re.search(exported, line))]
        return in_setup[-1] if in_setup else self.variable_before_setup(name)

    def variable_before_setup(self, name: str) -> str:
        """The value that a variable has when a job starts."""
        return os.environ.get(name, "") if name in self.env else ""
