"""What every cluster does with the points of a launch."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from launcher.clusters.tracking import Queued
from launcher.experiment.folder import Experiment, ExperimentWriter
from launcher.experiment.origin import Origin
from launcher.experiment.run import RunFolder
from launcher.experiment.search_record import SearchRecord
from launcher.experiment.snapshot import Selection
from launcher.launch.launch import Launch
from launcher.launch.points import Point
from launcher.workers.pool import Pool

if TYPE_CHECKING:
    from launcher.launch.search import Search


@dataclass(frozen=True)
class PendingRuns:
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

    def with_points(self, change: Callable[[Sequence[Point]], Sequence[Point]]) -> "PendingRuns":
        """The work with its points changed, and likewise those that stand for a search's trials."""
        changed = change([*self.points, *self.probes])
        if self.search and self.probes:
            self.search.probes = changed[len(self.points) :]
        return dataclasses.replace(self, points=changed[: len(self.points)])

    def with_snapshots(
        self, selections: Mapping[Origin, Selection], writer: ExperimentWriter
    ) -> "PendingRuns":
        frozen = {old: old.with_snapshot(each.copy(writer)) for old, each in selections.items()}
        return self.with_points(lambda xs: [x.moved(frozen.get(x.origin, x.origin)) for x in xs])

    def begin_search(self, experiment: Experiment) -> None:
        if self.search and self.probes:
            self.search.begin(experiment, self.probes[0].origin)
        elif self.search:  # no trial is left to draw, so what is recorded stands
            record = SearchRecord.read(experiment)
            self.search.begin(experiment, record.origin if record else None)


class Cluster(Protocol):
    def preview(self, work: PendingRuns, experiment: Experiment) -> list[str]:
        """The scripts, manifests or commands that would start the work. No scheduler is asked."""

    def open_pool(self, work: PendingRuns) -> Pool:
        """Workers on this machine, to check the points in. What is quick to refuse comes first."""

    def start(self, launch: Launch, work: PendingRuns, pool: Pool) -> int:
        """Freeze checked work, and run or submit it. Return the signal that stopped it, or 0."""
