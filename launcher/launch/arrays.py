"""Sorting the points of a launch into job arrays."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from more_itertools import chunked

from launcher.config.cluster import Kubernetes, Queue, Slurm, TpuVm
from launcher.errors import InputError
from launcher.experiment.folder import Experiment
from launcher.experiment.jobs import JobArray, array_name, next_array_number
from launcher.experiment.origin import Origin
from launcher.launch.cluster import PendingRuns
from launcher.launch.points import Point, by_program

Runs = list[Sequence[str]]

USUAL_MAX_ARRAY_SIZE = 1001  # Slurm's default


def arrange(
    work: PendingRuns, experiment: Experiment, pinned: Mapping[str, object]
) -> list[tuple[JobArray, Origin]]:
    """Each array, and the code that it runs. `pinned` fills in the settings that are null."""
    numbers, arrays = itertools.count(next_array_number(experiment)), []
    for like, runs, is_search in _groups(work):
        settings = _settings_of(like, pinned)
        limit = settings.max_array_size if isinstance(settings, Slurm) else None
        for part in chunked(runs, limit or USUAL_MAX_ARRAY_SIZE):
            folder = experiment.path / "jobs" / str(next(numbers))
            resources = like.spec.resources
            array = JobArray(
                folder, array_name(folder, settings), settings, resources, part, is_search
            )
            arrays.append((array, like.origin))
    return arrays


def _groups(work: PendingRuns) -> Iterator[tuple[Point, Runs, bool]]:
    """A point of the group, the runs of each of its jobs, and whether these draw trials."""
    groups: dict[object, list[Point]] = {}
    for point in by_program(work.points):
        groups.setdefault(_needs(point), []).append(point)
    if len(set(map(_needs, work.probes))) > 1:
        raise InputError(
            "search: its trials would need jobs of different sizes; fix hardware.hosts, "
            "hardware.devices_per_host and the cluster's keys"
        )
    if work.probes and isinstance(work.probes[0].config.cluster, TpuVm):
        unfinished = groups.pop(_needs(work.probes[0]), [])
        yield work.probes[0], [[point.name for point in unfinished]], True
    elif work.probes:
        settings = work.probes[0].config.cluster
        assert isinstance(settings, Slurm | Kubernetes)
        yield work.probes[0], [()] * min(settings.search_workers, work.trials), True
    for points in groups.values():
        settings = points[0].config.cluster
        size = settings.points_per_job if isinstance(settings, Slurm) else 1
        size = len(points) if isinstance(settings, TpuVm) else size
        yield points[0], [*chunked((point.name for point in points), size)], False


def _needs(point: Point) -> object:
    return repr(point.config.cluster), point.spec.resources, point.origin


def _settings_of(point: Point, pinned: Mapping[str, object]) -> Queue:
    settings = point.config.cluster
    assert isinstance(settings, Queue)
    known = {**pinned, "mount_path": point.config.output_dir}
    left_open = (key for key, value in settings if value is None)
    return settings.model_copy(update={key: known[key] for key in left_open if key in known})
