"""`launcher resume FOLDER [overrides]`."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.cli.arguments import add_continuing_flags, folder_parser
from launcher.cli.execute import execute
from launcher.cli.planning import require_optuna
from launcher.clusters.mpiexec import joined_hosts
from launcher.clusters.tracking import track
from launcher.config.fields import Key
from launcher.config.schema import keys_with
from launcher.errors import InputError, refuse
from launcher.experiment.folder import SET_ASIDE, Experiment
from launcher.experiment.origin import Origin
from launcher.experiment.relocation import follow_move
from launcher.experiment.search_record import SearchRecord
from launcher.launch.launch import Launch, PendingRuns
from launcher.launch.points import Planner
from launcher.launch.resuming import Changes, amended_point, sort_out, swept_keys_among
from launcher.launch.versions import Versions

if TYPE_CHECKING:
    from launcher.launch.search import Search


def main(words: Sequence[str]) -> int:
    return resume(words)


def resume(words: Sequence[str], stop_after_steps: int | None = None) -> int:
    parser = folder_parser("resume", "Continue what is unfinished, from its newest checkpoint.")
    parser.add_argument(
        "overrides", nargs="*", help=f"changes to {', '.join(keys_with(Key.RESUMABLE))}"
    )
    add_continuing_flags(parser)
    arguments = parser.parse_intermixed_args(words)

    experiment, runs = Experiment.find(arguments.folder)
    refuse(
        f"{run.path}: was set aside by --restart; to go on with it, move it back to runs/"
        for run in runs
        if run.path.parent.name == SET_ASIDE
    )
    follow_move(experiment)
    is_whole = arguments.folder.absolute() == experiment.path
    record = SearchRecord.read(experiment) if is_whole else None
    refuse(swept_keys_among(arguments.overrides, runs) if runs[1:] and not record else ())
    queued = track(experiment)

    changes = Changes(arguments.overrides, arguments.adopt, stop_after_steps)
    points = [amended_point(_planner(run.provenance().origin), run, changes) for run in runs]
    search = _search(experiment, record, arguments.overrides) if record else None
    refuse(
        f"{line}: this folder holds no search; leave it out"
        for line in arguments.overrides
        if line.lstrip("+~").startswith("search") and not search
    )
    to_run, kept = sort_out(points, queued, arguments.failed, len(runs) == 1 and not search)
    if (like := next(iter([*points, *(search.probes if search else ())]), None)) is None:
        raise InputError(f"{arguments.folder}: has no runs; launch some")
    versions = Versions(experiment, like, arguments.adopt, is_resume=True)
    launch = Launch(["launcher", "resume", *words], experiment.path, experiment, versions)
    return execute(launch, PendingRuns(to_run, kept, search, queued), points)[0]


@functools.cache
def _planner(origin: Origin) -> Planner:
    still_there = [folder for folder in origin.config_dirs if Path(folder).is_dir()]
    has_own_top = still_there == list(origin.config_dirs)
    return Planner(
        origin
        if has_own_top
        else dataclasses.replace(origin, config_dirs=(), config_name="config"),
        joined_hosts(),
        still_there,
    )


def _search(experiment: Experiment, record: SearchRecord, overrides: Sequence[str]) -> "Search":
    require_optuna()
    from launcher.launch.search import continued_search

    return continued_search(experiment, record, overrides, joined_hosts())
