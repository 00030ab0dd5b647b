"""Handing a launch to a scheduler: sort its points into job arrays, freeze the code, submit."""

import dataclasses
import itertools
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence

from more_itertools import chunked

from launcher.clusters.job_script import code_script
from launcher.clusters.protocol import QueueCluster, queue_for
from launcher.errors import InputError, RunError, refuse
from launcher.experiment.folder import Experiment
from launcher.experiment.jobs import Job, JobArray, array_name, next_array_number
from launcher.experiment.origin import Origin
from launcher.experiment.snapshot import FileUsage, Selection
from launcher.launch.foreground import ShowProgress
from launcher.launch.launch import Launch, PendingRuns
from launcher.launch.points import Point, by_program
from launcher.wording import counted
from launcher.workers.allocation import Allocation
from launcher.workers.pool import Pool


class Submission:
    """The `Starter` for a cluster with a queue. It returns once the jobs are submitted."""

    def __init__(self, cluster: QueueCluster) -> None:
        self._cluster, self._settings = cluster, cluster.settings
        self._pinned: Mapping[str, object] = {}
        self._awaited: Sequence[Job] = ()

    def preview(self, work: PendingRuns, experiment: Experiment) -> list[str]:
        arrays = (array for array, _ in arrange(work, experiment, {}))
        return [queue_for(array.settings).scheduler().render(array) for array in arrays]

    def open_pool(self, work: PendingRuns) -> Pool:
        refuse(
            f"cluster.env={name}: no such variable is set in this shell; export it"
            for name in self._settings.env
            if name not in os.environ and self._settings.takes_secrets_from_shell
        )
        self._pinned = self._cluster.scheduler().pin()
        self._awaited = self._cluster.awaited_jobs()
        return Pool([Allocation()], self._cluster.start_worker)

    def start(self, launch: Launch, work: PendingRuns, pool: Pool, show: ShowProgress) -> int:
        points = [*work.points, *work.probes]
        selections = launch.select_code(points, self._select)
        planned = [array for array, _ in arrange(work, launch.planned_experiment, self._pinned)]
        links = [link for selection in selections.values() for link in selection.needed_links]
        paths = [*launch.data_paths(points), *links]
        queue_for(planned[0].settings).scheduler().check(planned, list(dict.fromkeys(paths)))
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

    def _select(self, origin: Origin, uses: FileUsage) -> Selection:
        uses = dataclasses.replace(uses, words={*uses.words, *self._cluster.words_naming_files()})
        return Selection.for_a_queue(origin, self._settings.snapshot, uses)

    def _send(self, arrays: Sequence[JobArray], earlier: list[Job]) -> None:
        same_kind = [job for job in earlier if job.array.settings.kind == self._settings.kind]
        for number, array in enumerate(arrays):
            try:
                id = queue_for(array.settings).scheduler().submit(array, same_kind)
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


def arrange(
    work: PendingRuns, experiment: Experiment, pinned: Mapping[str, object]
) -> list[tuple[JobArray, Origin]]:
    """Each job array, and the code that it runs. `pinned` fills in the settings that are null."""
    numbers, arrays = itertools.count(next_array_number(experiment)), []
    for like, runs, is_search in _groups(work):
        cluster, resources = _completed_cluster(like, pinned), like.spec.resources
        for part in chunked(runs, cluster.max_array_size()):
            folder = experiment.path / "jobs" / str(next(numbers))
            name = array_name(folder, cluster.storage_name())
            array = JobArray(folder, name, cluster.settings, resources, part, is_search)
            arrays.append((array, like.origin))
    return arrays


def _groups(work: PendingRuns) -> Iterator[tuple[Point, Sequence[Sequence[str]], bool]]:
    """For points with the same needs: one of them, each job's runs, and whether it is a search."""
    groups: dict[object, list[Point]] = {}
    for point in by_program(work.points):
        groups.setdefault(_needs(point), []).append(point)
    if len(set(map(_needs, work.probes))) > 1:
        raise InputError(
            "search: its trials would need jobs of different sizes; fix hardware.hosts, "
            "hardware.devices_per_host and the cluster's keys"
        )
    for probe in work.probes[:1]:
        cluster = queue_for(probe.config.cluster)
        unfinished = groups.pop(_needs(probe), []) if cluster.search_takes_unfinished else []
        others = [()] * (min(cluster.search_jobs(), work.trials) - 1)
        yield probe, [[point.name for point in unfinished], *others], True
    for points in groups.values():
        size = queue_for(points[0].config.cluster).runs_per_job(len(points))
        yield points[0], [*chunked((point.name for point in points), size)], False


def _needs(point: Point) -> object:
    return repr(point.config.cluster), point.spec.resources, point.origin


def _completed_cluster(point: Point, pinned: Mapping[str, object]) -> QueueCluster:
    """The point's cluster, with values for the settings that were left open."""
    settings = point.config.cluster
    known = {**pinned, **queue_for(settings).implied_settings(point.config)}
    left_open = (key for key, value in settings if value is None and key in known)
    return queue_for(settings.model_copy(update={key: known[key] for key in left_open}))
