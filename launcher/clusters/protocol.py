"""`Cluster`: where runs are started. One is found by its entry point in `launcher.clusters`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

from launcher import plugins
from launcher.clusters.scheduler import Scheduler
from launcher.config.cluster import ClusterSettings, QueueSettings
from launcher.config.schema import Config
from launcher.experiment.jobs import Job
from launcher.experiment.spec import RunSpec
from launcher.workers.allocation import Allocation
from launcher.workers.requests import Train, Worker
from launcher.workers.worker_process import DryRunWorker, WorkerProcess

# Slurm's default limit, and a sensible size for one request to any scheduler.
DEFAULT_MAX_ARRAY_SIZE = 1001


class Cluster:
    """A place for runs. Unless it is a `QueueCluster`, the launcher stays while they run.

    The entry point's name is the `kind` in its `schema`, and what follows `cluster=`.
    """

    schema: ClassVar[type[ClusterSettings]]
    # Whether `plan` shows what would be sent or started: a job's script, or `command_line`.
    has_preview: ClassVar[bool] = False

    def __init__(self, settings: ClusterSettings) -> None:
        self.settings = settings

    def start_worker(self, spec: RunSpec, allocation: Allocation) -> Worker:
        """A worker for runs like this one, with that share of this machine."""
        return WorkerProcess(allocation)

    def command_line(self, request: Train) -> str | None:
        """For a cluster with `has_preview`: the command that would start this run."""
        return None


class QueueCluster(Cluster, ABC):
    """A cluster whose runs are handed to a scheduler, as arrays of jobs of one size.

    Only `scheduler` is required. The other methods say how runs are sorted into arrays, and what
    else is peculiar to the scheduler.
    """

    schema: ClassVar[type[QueueSettings]]
    settings: QueueSettings
    has_preview = True
    # How the lines begin that the scheduler adds to a job's log, after the job's own last words.
    log_prefixes: ClassVar[tuple[str, ...]] = ()
    # Whether a search's job also takes the trials that an earlier one left unfinished.
    search_takes_unfinished: ClassVar[bool] = False

    @abstractmethod
    def scheduler(self) -> Scheduler:
        """Two that lead to the same place must be equal, so that it is asked only once."""

    def start_worker(self, spec: RunSpec, allocation: Allocation) -> Worker:
        """It only checks the points. Each job starts its own workers."""
        return DryRunWorker(allocation)

    def runs_per_job(self, runs: int) -> int:
        """How many, of so many runs that need the same resources, one job works through."""
        return 1

    def search_jobs(self) -> int:
        """How many jobs draw a search's trials side by side."""
        return 1

    def max_array_size(self) -> int:
        return DEFAULT_MAX_ARRAY_SIZE

    def implied_settings(self, config: Config) -> Mapping[str, object]:
        """Values for settings that are null, which follow from the rest of the config."""
        return {}

    def storage_name(self) -> str | None:
        """What tells apart two file systems that jobs would see at the same path."""
        return None

    def words_naming_files(self) -> set[str]:
        """Words of the settings that may be paths in the project, which a job has to find."""
        return set()

    def awaited_jobs(self) -> Sequence[Job]:
        """Jobs of other experiments that the new ones have to wait for."""
        return ()

    def array_id(self, job_id: str) -> str:
        """What `Scheduler.submit` returned for the array that this job belongs to."""
        return job_id

    def seconds_after_warning(self) -> float:
        """The time that a job has left once it is warned of its limit."""
        return math.inf


def cluster_for(settings: ClusterSettings) -> Cluster:
    return plugins.load(plugins.CLUSTERS, settings.kind)(settings)


def queue_for(settings: ClusterSettings) -> QueueCluster:
    cluster = cluster_for(settings)
    assert isinstance(cluster, QueueCluster)
    return cluster
