"""The `Cluster` of Slurm, Kubernetes and TPU VMs: it freezes the code, submits, and returns."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from launcher.clusters.pool import Pool
from launcher.clusters.queues import scheduler_for
from launcher.clusters.queues.job_script import code_script
from launcher.clusters.queues.tracking import track
from launcher.clusters.requests import Reply, Request
from launcher.clusters.shares import Share
from launcher.clusters.worker_process import WorkerProcess
from launcher.config import remote
from launcher.config.cluster import Kubernetes, Queue, Slurm
from launcher.config.inputs import input_files
from launcher.config.task import ScriptSettings
from launcher.config.values import leaves
from launcher.errors import InputError, RunError, refuse
from launcher.experiment.folder import Experiment
from launcher.experiment.jobs import Job, JobArray
from launcher.experiment.origin import Origin
from launcher.experiment.snapshot import Selection, Uses
from launcher.sweeps.arrays import arrange
from launcher.sweeps.cluster import Work
from launcher.sweeps.launch import Launch
from launcher.sweeps.points import Point
from launcher.wording import counted


class Submission:
    def __init__(self, settings: Queue) -> None:
        self._settings = settings
        self._pinned: Mapping[str, object] = {}
        self._awaited: list[Job] = []

    def preview(self, work: Work, experiment: Experiment) -> list[str]:
        arrays = (array for array, _ in arrange(work, experiment, {}))
        return [scheduler_for(array.settings).render(array) for array in arrays]

    def open_pool(self, work: Work) -> Pool:
        settings = self._settings
        refuse(
            f"cluster.env={name}: no such variable is set in this shell; export it"
            for name in settings.env
            if name not in os.environ and not isinstance(settings, Kubernetes)
        )
        self._pinned = scheduler_for(settings).pin()
        if isinstance(settings, Slurm) and settings.after:
            self._awaited = _unfinished_jobs(settings.after)
        return Pool([Share()], lambda plan, share: _Rehearsal(share))

    def start(self, launch: Launch, work: Work, pool: Pool) -> int:
        selections = dict(self._select_code(launch, work))
        trial = [array for array, _ in arrange(work, launch.planned_experiment, self._pinned)]
        links = [link for selection in selections.values() for link in selection.links]
        paths = [*_folders([*work.points, *work.probes]), *_inputs(work), *links]
        scheduler_for(trial[0].settings).check(trial, list(dict.fromkeys(paths)))

        experiment = launch.make_experiment()
        with experiment.editing() as writer:
            frozen = {o: o.with_snapshot(each.copy(writer)) for o, each in selections.items()}
            arranged = arrange(work, experiment, self._pinned)
            for array, origin in arranged:
                array.folder.mkdir(parents=True)
                array.code_file.write_text(code_script(frozen.get(origin, origin)), "utf-8")
                array.write()
        arrays = [array for array, _ in arranged]
        tickets = {n: job.ticket for a in arrays for job in a.jobs for n in a.runs[job.index]}
        launch.freeze([p.moved(frozen.get(p.origin, p.origin)) for p in work.points], tickets)
        if work.search:
            work.search.begin(experiment, frozen.get(work.search.probes[0].origin))
        self._send(arrays, [*self._awaited, *work.queued.jobs.values()])
        return 0

    def _select_code(self, launch: Launch, work: Work) -> Iterator[tuple[Origin, Selection]]:
        points = [*work.points, *work.probes]
        words = {word for point in points for word in _command_words(point)}
        if isinstance(self._settings, Slurm):  # only there does a job see the original folder
            words |= {word for line in self._settings.setup for word in line.split()}
            words |= {*self._settings.container, self._settings.python or ""}
        code = [Path(file) for file in launch.code_files]
        uses = Uses(code, set(_inputs(work)), list(_folders(points)), words)
        for origin in dict.fromkeys(point.origin for point in points):
            if origin.snapshot is None:
                yield origin, Selection.choose(origin, self._settings.snapshot, uses)

    def _send(self, arrays: Sequence[JobArray], earlier: list[Job]) -> None:
        same_kind = [job for job in earlier if job.array.settings.kind == self._settings.kind]
        for number, array in enumerate(arrays):
            try:
                id = scheduler_for(array.settings).submit(array, same_kind)
            except InputError as error:
                resume = shlex.join(["launcher", "resume", str(array.experiment.path)])
                news = (
                    f"{number} of {len(arrays)} job arrays are submitted; {resume} sends the rest"
                )
                if number:
                    raise RunError(f"{error}\n{news}") from None
                raise InputError(f"{error}\n  {news}") from None
            same_kind += array.accepted_as(id).jobs
            count = counted(len(array.runs), "job")
            print(f"submitted {count} to {array.settings.kind}: {id}", flush=True)


class _Rehearsal(WorkerProcess):
    """A login node has no accelerators, so it checks on virtual devices."""

    def ask(self, request: Request) -> Reply:
        return super().ask(request.simulated())


def _unfinished_jobs(folder: str) -> list[Job]:
    try:
        experiment, runs = Experiment.find(Path(folder))
    except InputError as error:
        raise InputError(f"cluster.after={error}\n  cluster.after=null waits for nothing") from None
    queued = track(experiment)
    refuse(queued.problems)
    is_search = (experiment.path / "search.json").exists()
    good = ("finished", "pruned", *(["failed"] if is_search else []))
    in_slurm = {t: job for t, job in queued.jobs.items() if isinstance(job.array.settings, Slurm)}
    for run in runs:
        if (state := run.status().state) not in good and not (in_slurm and queued.will_run(run)):
            raise InputError(
                f"cluster.after={folder}: its run {run.path.name} is {state}, and no Slurm job "
                "will finish it; resume that first"
            )
    tickets = {run.recorded_status().job for run in runs if queued.will_run(run)}
    return [job for ticket, job in in_slurm.items() if ticket in tickets or job.array.is_search]


def _command_words(point: Point) -> Iterator[str]:
    if isinstance(task := point.config.task, ScriptSettings):
        yield from (word.rpartition("=")[2] for word in task.command)
        for _, value in leaves(task.args):
            yield from map(str, value if isinstance(value, list) else [value])


def _inputs(work: Work) -> Iterator[Path]:
    tasks = {repr(point.config.task): point for point in [*work.points, *work.probes]}
    files = (file for point in tasks.values() for file in input_files(point.config))
    return (Path(file) for file in files if not remote.is_address(file))


def _folders(points: Sequence[Point]) -> Iterator[Path]:
    names: dict[object, None] = {}
    for config in (point.config for point in points):
        own = (value for key, value in config.task if key.endswith("_dir"))
        names |= dict.fromkeys([config.output_dir, config.cache_dir, *own])
    return (Path(name) for name in names if isinstance(name, str) and not remote.is_address(name))
