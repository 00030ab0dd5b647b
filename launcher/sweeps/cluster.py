"""What every cluster does with the points of a launch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from launcher.clusters.pool import Pool
from launcher.clusters.queues.tracking import Queued
from launcher.experiment.folder import Experiment
from launcher.experiment.run import RunFolder
from launcher.sweeps.launch import Launch
from launcher.sweeps.points import Point

if TYPE_CHECKING:
    from launcher.sweeps.search import Search


@dataclass(frozen=True)
class Work:
    points: Sequence[Point]  # to be run
    kept: Sequence[RunFolder] = ()  # asked for too, and left as they are
    search: "Search | None" = None
    queued: Queued = field(default_factory=Queued)  # the jobs of earlier launches

    @property
    def trials(self) -> int:
        """Those that are left to draw, unless queued jobs are seeing to that."""
        return self.search.trials_left if self.search and not self.queued.is_searching else 0

    @property
    def probes(self) -> Sequence[Point]:
        return self.search.probes if self.search and self.trials else ()

    @property
    def size(self) -> int:
        return len(self.points) + self.trials

    @property
    def is_one_run(self) -> bool:
        return self.search is None and len(self.points) + len(self.kept) == 1


class Cluster(Protocol):
    def preview(self, work: Work, experiment: Experiment) -> list[str]:
        """The scripts, manifests or commands that would start the work. No scheduler is asked."""

    def open_pool(self, work: Work) -> Pool:
        """Workers on this machine, to check the points in. What is quick to refuse comes first."""

    def start(self, launch: Launch, work: Work, pool: Pool) -> int:
        """Freeze checked work, and run or submit it. Return the signal that stopped it, or 0."""
