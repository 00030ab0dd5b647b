"""The `Cluster` of Slurm, Kubernetes and TPU VMs: it freezes the code, submits, and returns."""

import dataclasses
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from launcher.clusters.job_script import code_script
from launcher.clusters.registry import scheduler_for
from launcher.clusters.tracking import track
from launcher.config.cluster import Kubernetes, Queue, Slurm
from launcher.errors import InputError, RunError, refuse
from launcher.experiment.folder import Experiment
from launcher.experiment.jobs import Job, JobArray
from launcher.experiment.origin import Origin
from launcher.experiment.snapshot import Selection, Uses
from launcher.launch.arrays import arrange
from launcher.launch.cluster import PendingRuns
from launcher.launch.launch import Launch
from launcher.wording import counted
from launcher.workers.allocation import Allocation
from launcher.workers.pool import Pool
from launcher.workers.requests import Reply, Request
from launcher.workers.worker_process import WorkerProcess


class Submission:
    def __init__(self, settings: Queue) -> None:
        self._settings = settings
        self._pinned: Mapping[str, object] = {}
        self._awaited: list[Job] = []

    def preview(self, work: PendingRuns, experiment: Experiment) -> list[str]:
        arrays = (array for array, _ in arrange(work, experiment, {}))
        return [scheduler_for(array.settings).render(array) for array in arrays]

    def open_pool(self, work: PendingRuns) -> Pool:
        settings = self._settings
        refuse(
            f"cluster.env={name}: no such variable is set in this shell; export it"
            for name in settings.env
            if name not in os.environ and not isinstance(settings, Kubernetes)
        )
        self._pinned = scheduler_for(settings).pin()
        if isinstance(settings, Slurm) and settings.after:
            self._awaited = _unfinished_jobs(settings.after)
        return Pool([Allocation()], lambda plan, allocation: _Rehearsal(allocation))

    def start(self, launch: Launch, work: PendingRuns, pool: Pool) -> int:
        points = [*work.points, *work.probes]
        selections = launch.select_code(points, self._select)
        trial = [array for array, _ in arrange(work, launch.planned_experiment, self._pinned)]
        links = [link for selection in selections.values() for link in selection.needed_links]
        paths = [*launch.data_paths(points), *links]
        scheduler_for(trial[0].settings).check(trial, list(dict.fromkeys(paths)))
        experiment = launch.make_experiment()
        with experiment.editing() as writer:
            work = work.with_snapshots(selections, writer)
            arranged = arrange(work, experiment, self._pinned)
            for array, origin in arranged:
                array.folder.mkdir(parents=True)
                array.code_file.write_text(code_script(origin), "utf-8")
                array.write()
        arrays = [array for array, _ in arranged]
        tickets = {n: job.ticket for a in arrays for job in a.jobs for n in a.runs[job.index]}
        launch.freeze(work.points, tickets)
        work.begin_search(experiment)
        self._send(arrays, [*self._awaited, *work.queued.jobs.values()])
        return 0

    def _select(self, origin: Origin, uses: Uses) -> Selection:
        if isinstance(settings := self._settings, Slurm):  # only its jobs see the original folder
            words = {word for line in settings.setup for word in line.split()}
            words |= {*uses.words, *settings.container, settings.python or ""}
            uses = dataclasses.replace(uses, words=words)
        return Selection.for_a_queue(origin, settings.snapshot, uses)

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
