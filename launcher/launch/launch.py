"""What launching and resuming share: check in workers, then write the runs' folders."""

import dataclasses
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.apps.protocol import App, Apps
from launcher.clusters.queued_jobs import QueuedJobs
from launcher.config.values import format_bytes
from launcher.errors import InputError, RunError
from launcher.experiment.folder import (
    Experiment,
    ExperimentWriter,
    FileChanges,
    installed_packages,
    writing_to,
)
from launcher.experiment.origin import Origin, Provenance
from launcher.experiment.run import RunFolder, RunWriter
from launcher.experiment.run_inputs import local_paths
from launcher.experiment.search_record import SearchRecord
from launcher.experiment.snapshot import FileUsage, Selection
from launcher.launch.points import Point, by_program
from launcher.launch.problems import Problems
from launcher.launch.versions import Versions
from launcher.workers.pool import Pool
from launcher.workers.requests import Check, Reply, Train

if TYPE_CHECKING:
    from launcher.launch.search import Search


@dataclass(frozen=True)
class PendingRuns:
    """What a command has left to run: points, and the trials of a search."""

    points: Sequence[Point]  # to be run
    kept: Sequence[RunFolder] = ()  # asked for too, and left as they are
    search: "Search | None" = None
    queued: QueuedJobs = field(default_factory=QueuedJobs)  # the jobs of earlier launches

    @property
    def trials(self) -> int:
        """The number of trials left to draw, or 0 if queued jobs are drawing them."""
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


@dataclass
class Launch:
    """One command's checks and writes. Checking writes nothing, not even the experiment."""

    command: Sequence[str]
    output_dir: Path
    experiment: Experiment | None
    versions: Versions
    skip_invalid: bool = False
    problems: Problems = field(default_factory=Problems)
    replaced: Sequence[Path] = ()  # what --restart sets aside
    _apps: Apps = field(default_factory=Apps)
    _disk_bytes: int = 0
    _warnings: list[str] = field(default_factory=list)

    @property
    def planned_experiment(self) -> Experiment:
        return self.experiment or Experiment.if_made_now(self.output_dir)

    def check(self, pool: Pool, points: Sequence[Point], runs_each: float = 1) -> list[Point]:
        """Return the sound points, with those that share a program next to each other."""
        rebuild_cache = any(point.config.rebuild_cache for point in points)
        points = by_program([*map(_without_rebuild, points)] if rebuild_cache else points)
        sound = []
        replies = _check_in_workers(pool, points, rebuild_cache)
        points, replies = self._refined(pool, points, replies)
        for point, reply in zip(points, replies, strict=True):
            app = self._apps.named(point.spec.app)
            problems = reply.problems or self._own_problems(app, point, reply)
            if snapshot := point.origin.snapshot:
                problems = [snapshot.with_original_paths(problem) for problem in problems]
            self.problems.add(point.swept, problems)
            if not problems:
                sound.append(self._accept(point, reply))
                if not (point.earlier and point.earlier.saved_steps()):
                    self._disk_bytes += int(runs_each * app.disk_bytes(point.spec, reply))
        if self.problems and not (self.skip_invalid and sound):
            raise InputError(*self.problems.describe())
        return sound

    def _refined(
        self, pool: Pool, points: Sequence[Point], replies: Sequence[Reply]
    ) -> tuple[list[Point], list[Reply]]:
        """Let the apps use what the checks have found. A point that changes is checked again."""

        def refined(point: Point, reply: Reply) -> Point:
            app = self._apps.named(point.spec.app)
            if point.earlier or reply.problems or not app.is_refined_by_check(point.spec):
                return point
            spec = app.refine_checked(point.spec, reply)
            return point if spec is point.spec else dataclasses.replace(point, spec=spec)

        new = [*map(refined, points, replies)]
        changed = [n for n, point in enumerate(new) if point is not points[n]]
        again = dict(
            zip(changed, _check_in_workers(pool, [new[n] for n in changed], False), strict=True)
        )
        return new, [again.get(n, reply) for n, reply in enumerate(replies)]

    def _own_problems(self, app: App, point: Point, checked: Reply) -> list[str]:
        """What the app has to say once a worker has found no fault."""
        try:
            if point.earlier:
                self._warnings += app.review_resume(point.spec, point.earlier, checked)
        except InputError as error:
            return error.problems
        if _lacks_inputs(point) and point.config.task.TARGET is None:
            return []  # the user's own code may not even start without them
        is_queued = point.config.cluster.is_queued
        return app.problems_before_submitting(point.spec, point.origin) if is_queued else []

    def warnings(self) -> Iterator[str]:
        yield from self.versions.warnings
        yield from self._warnings
        yield from disk_warnings(self.output_dir, self._disk_bytes)

    def make_experiment(self) -> Experiment:
        self.experiment = self.experiment or Experiment.dated(self.output_dir)
        with writing_to(self.experiment.path):
            self.experiment.path.mkdir(parents=True, exist_ok=True)
        return self.experiment

    def select_code(
        self, points: Sequence[Point], choose: Callable[[Origin, FileUsage], Selection]
    ) -> dict[Origin, Selection]:
        """What to copy for each origin of these checked points that has no snapshot yet."""
        self.versions.file_changes()  # it refuses before anything is written
        inputs = [*{id(each): each for each in map(self.versions.inputs_of, points)}.values()]
        selections = {}
        for origin in dict.fromkeys(x.origin for x in points if x.origin.snapshot is None):
            used, named = self.versions.used_code(origin), {f for x in inputs for f in x.code}
            words = {word for each in inputs for word in each.words}
            uses = FileUsage(used.files, self.data_paths(points), words, named, used.read_in_place)
            selections[origin] = choose(origin, uses)
        return selections

    def data_paths(self, points: Sequence[Point]) -> list[Path]:
        """What is used where it is. The files that a command names may be in the snapshot."""
        names: dict[str, None] = {}
        for point in points:
            inputs, config = self.versions.inputs_of(point), point.config
            own = () if inputs.command else (*inputs.data, *inputs.outputs)
            names |= dict.fromkeys([config.output_dir, str(config.cache_dir), *own])
        return local_paths(list(names))

    def freeze(self, points: Sequence[Point], tickets: Mapping[str, str] = {}) -> Experiment:
        """`tickets` has the job of each run that is to be queued."""
        changes = self.versions.file_changes()
        experiment = self.make_experiment()
        self._record(experiment, changes, points, tickets)
        for point in points:
            if point.earlier:
                with writing_to(point.earlier.path), point.earlier.take() as run:
                    _put_away_unsaved_metrics(run, point)
                    run.freeze(point.spec, point.provenance, tickets.get(point.name))
        return experiment

    def _record(
        self,
        experiment: Experiment,
        changes: FileChanges,
        points: Sequence[Point],
        tickets: Mapping[str, str],
    ) -> None:
        packages = installed_packages(
            x for y in points for x in self.versions.inputs_of(y).command[:1]
        )
        with experiment.editing() as writer:
            number = writer.note_launch(self.command, self.versions.working_dir, changes, packages)
            for path in filter(Path.exists, self.replaced):
                print(f"{path.name} is set aside in {writer.set_aside(path)}", flush=True)
            new = (point for point in points if not point.earlier)
            writer.add_runs(
                (x.name, x.spec, _launched(x, number), tickets.get(x.name)) for x in new
            )

    def _accept(self, point: Point, checked: Reply) -> Point:
        data = checked.data or point.provenance.data
        if point.earlier and point.provenance.data not in (None, data):
            self.versions.note_other_data(point)
        self.versions.note_checked(point, checked.code_files)
        provenance = dataclasses.replace(point.provenance, data=data)
        return dataclasses.replace(point, provenance=provenance)


def _launched(point: Point, number: int) -> Provenance:
    interpolations = point.spec.context.interpolations
    return dataclasses.replace(point.provenance, launch=number, interpolations=interpolations)


def _put_away_unsaved_metrics(run: RunWriter, point: Point) -> None:
    """A run that starts afresh with other code keeps the old code's metrics out of its own."""
    old = run.folder.provenance().origin.version
    if old != point.origin.version and not point.provenance.earlier_versions:
        for path in filter(Path.exists, (run.folder.metrics_file, run.folder.tensorboard)):
            run.commit(path, path.with_stem(f"{path.stem}-version-{old}"))
        run.update(metrics={}, steps_done=0)


def train_request(experiment: Experiment, point: Point, is_quiet: bool) -> Train:
    return Train(point.spec, point.origin, experiment.run(point.name), is_quiet=is_quiet)


def _without_rebuild(point: Point) -> Point:
    # It is an order for this launch, and no part of the run.
    config = point.config.model_copy(update={"rebuild_cache": False})
    return dataclasses.replace(point, spec=dataclasses.replace(point.spec, config=config))


def _check_in_workers(pool: Pool, points: Sequence[Point], rebuild_cache: bool) -> list[Reply]:
    """One reply for each point. Points with the same `check_key` share a check."""
    firsts: dict[object, Point] = {}
    for point in points:
        firsts.setdefault(_check_key(point), point)
    requests, tasks = [], set()
    for point in firsts.values():
        task = repr(point.config.task)
        rebuild = rebuild_cache and task not in tasks
        lacks_inputs = _lacks_inputs(point)
        requests.append(Check(point.spec, point.origin, rebuild, _resumed(point), lacks_inputs))
        tasks.add(task)
    replies = dict(zip(firsts, map(_with_death_as_problem, pool.check(requests)), strict=True))
    return [replies[_check_key(point)] for point in points]


def _lacks_inputs(point: Point) -> bool:
    return bool(point.provenance.waiting and point.provenance.waiting.missing)


def _check_key(point: Point) -> object:
    return point.spec.check_key, point.origin, _resumed(point)


def _resumed(point: Point) -> RunFolder | None:
    """The run, if it goes on from its own checkpoint in place of task.init_from."""
    run = point.earlier
    return run if run and point.config.task.init_from and run.saved_steps() else None


def _with_death_as_problem(reply: Reply) -> Reply:
    if reply.failure:
        raise RunError(reply.failure)
    if reply.death:
        return dataclasses.replace(reply, problems=[f"task: {reply.death} while checking it"])
    return reply


def disk_warnings(output_dir: Path, needed: int) -> Iterator[str]:
    existing = next(folder for folder in (output_dir, *output_dir.parents) if folder.exists())
    if needed > (free := shutil.disk_usage(existing).free):
        yield (
            f"the checkpoints and saved tensors will take at least {format_bytes(needed)}, and "
            f"{existing} has {format_bytes(free)} free; keep fewer, or set another output_dir"
        )
