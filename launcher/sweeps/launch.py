"""What launching and resuming share: check in workers, then write the runs' folders."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from launcher.clusters.pool import Pool
from launcher.clusters.requests import Reply, Train
from launcher.config.inputs import input_files
from launcher.errors import InputError, refuse
from launcher.experiment.folder import Experiment, writing_to
from launcher.experiment.origin import Fingerprints, Origin
from launcher.experiment.run import RunFolder
from launcher.plan.planning import make_plan
from launcher.sweeps.checking import check_in_workers, disk_bytes, disk_warnings, length_of
from launcher.sweeps.points import Point, by_program
from launcher.sweeps.problems import Problems


@dataclass
class Launch:
    """Checking writes nothing. Without a name, there is no experiment until it is made."""

    command: Sequence[str]
    output_dir: Path
    experiment: Experiment | None
    adopt: bool = False
    skip_invalid: bool = False
    problems: Problems = field(default_factory=Problems)
    code_files: set[str] = field(default_factory=set)  # the user's, as far as checking has shown
    _adopted: list[str] = field(default_factory=list)
    _files: set[str] = field(default_factory=set)
    _fingerprints: Fingerprints = field(default_factory=Fingerprints)
    _disk_bytes: int = 0
    _warnings: list[str] = field(default_factory=list)

    @property
    def planned_experiment(self) -> Experiment:
        return self.experiment or Experiment.if_made_now(self.output_dir)

    def refuse_changed_files(self, origins: Collection[Origin]) -> None:
        """`origins` are those of the runs in question. What their snapshots hold may change."""
        if not (self.experiment and self.experiment.exists):
            return
        changed = self._fingerprints.changes(self.experiment.record()["files"])
        frozen = [f for f in changed if origins and all(o.holds_copy_of(f) for o in origins)]
        if frozen:
            self._warnings.append(
                f"{frozen[0]} has changed, and the runs keep to their snapshot; --adopt takes the "
                "code as it is now"
            )
        changed = [file for file in changed if file not in frozen]
        self._adopt_or_refuse(changed)
        self._files.update(changed)

    def check(self, pool: Pool, points: Sequence[Point], runs_each: float = 1) -> list[Point]:
        """Return the sound points, with those that share a program next to each other."""
        rebuild_cache = any(point.config.rebuild_cache for point in points)
        points = by_program([*map(_without_rebuild, points)] if rebuild_cache else points)
        sound = []
        for point, reply in zip(points, check_in_workers(pool, points, rebuild_cache), strict=True):
            problems = reply.problems or list(_shortening(point, reply))
            self.problems.add(point.swept, problems)
            if not problems:
                sound.append(self._accept(point, reply))
                if not (point.earlier and point.earlier.saved_steps()):
                    self._disk_bytes += int(runs_each * disk_bytes(point.config, reply))
        if self.problems and not (self.skip_invalid and sound):
            raise InputError(*self.problems.describe())
        return sound

    def warnings(self) -> Iterator[str]:
        yield from self._warnings
        yield from disk_warnings(self.output_dir, self._disk_bytes)

    def record_adoption(self) -> None:
        """For a launch that has nothing to run."""
        if self._adopted:
            self.freeze([])

    def make_experiment(self) -> Experiment:
        self.experiment = self.experiment or Experiment.dated(self.output_dir)
        return self.experiment

    def freeze(self, points: Sequence[Point], tickets: Mapping[str, str] = {}) -> Experiment:
        """`tickets` has the job of each run that is to be queued."""
        experiment = self.make_experiment()
        recorded = experiment.record()["files"] if experiment.exists else {}
        files = self._fingerprints.of(self._files | self.code_files, recorded)
        with experiment.editing() as writer:
            writer.note_launch(self.command, files, self._adopted)
            new = (point for point in points if not point.earlier)
            writer.add_runs((p.name, p.plan, p.provenance, tickets.get(p.name)) for p in new)
        for point in points:
            if point.earlier:
                with writing_to(point.earlier.path), point.earlier.take() as run:
                    run.freeze(point.plan, point.provenance, tickets.get(point.name))
        return experiment

    def _accept(self, point: Point, checked: Reply) -> Point:
        data = checked.data or point.provenance.data
        if point.earlier and not self._adopted and point.provenance.data not in (None, data):
            self._adopt_or_refuse(["the task's data"])
        if (
            point.earlier
            and _starts_over(point.earlier)
            and not (point.plan.is_script or point.plan.is_inference)
        ):
            self._warnings.append(f"{point.name} has no checkpoint, and starts again from step 0")
        self._files.update(input_files(point.config))
        self.code_files.update(() if point.origin.snapshot else checked.code_files)
        provenance = dataclasses.replace(point.provenance, data=data)
        return dataclasses.replace(point, provenance=provenance)

    def _adopt_or_refuse(self, changes: Sequence[str]) -> None:
        refuse(
            f"{change}: has changed since the experiment began; put it back, use another name, "
            "or go on with --adopt"
            for change in changes
            if not self.adopt
        )
        self._adopted += changes


def train_request(experiment: Experiment, point: Point, is_quiet: bool) -> Train:
    return Train(point.config, point.provenance.origin, experiment.run(point.name), is_quiet)


def _starts_over(run: RunFolder) -> bool:
    return run.recorded_status().state == "finished" and not run.saved_steps()


def _without_rebuild(point: Point) -> Point:
    # It is an order for this launch, and no part of the run.
    config = point.config.model_copy(update={"rebuild_cache": False})
    return dataclasses.replace(point, plan=make_plan(config, remarks=point.plan.remarks))


def _shortening(point: Point, checked: Reply) -> Iterator[str]:
    if point.earlier and (length := length_of(point, checked)):
        saved = max(point.earlier.saved_steps(), default=0)
        if length.steps < saved:
            yield (
                f"train: the run would now be {length.steps} steps long, but it has saved {saved}; "
                f"ask for at least train.steps={saved}"
            )
