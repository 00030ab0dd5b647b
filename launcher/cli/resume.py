"""`launcher resume FOLDER [overrides]`."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.cli.arguments import add_continuing_flags, folder_parser
from launcher.cli.execute import execute
from launcher.cli.planning import require_optuna
from launcher.cli.workers import joined_hosts
from launcher.clusters.queues.tracking import track
from launcher.errors import refuse
from launcher.experiment.folder import Experiment
from launcher.experiment.origin import Origin
from launcher.experiment.search_record import SearchRecord
from launcher.sweeps.cluster import Work
from launcher.sweeps.launch import Launch
from launcher.sweeps.points import Planner
from launcher.sweeps.resuming import (
    CHANGEABLE,
    amended_point,
    sort_out,
    swept_keys_among,
)

if TYPE_CHECKING:
    from launcher.sweeps.search import Search


def main(words: Sequence[str]) -> int:
    parser = folder_parser("resume", "Continue what is unfinished, from its newest checkpoint.")
    parser.add_argument("overrides", nargs="*", help=f"changes to {', '.join(CHANGEABLE)}")
    add_continuing_flags(parser)
    arguments = parser.parse_intermixed_args(words)

    experiment, runs = Experiment.find(arguments.folder)
    is_whole = arguments.folder.absolute() == experiment.path
    record = SearchRecord.read(experiment) if is_whole else None
    refuse(swept_keys_among(arguments.overrides, runs) if runs[1:] and not record else ())
    queued = track(experiment)

    def code_of(origin: Origin) -> Origin:
        return origin.with_snapshot(None) if arguments.adopt else origin

    origins = [code_of(run.provenance().origin) for run in runs]
    points = [
        amended_point(_planner(origin), origin, run, arguments.overrides)
        for origin, run in zip(origins, runs, strict=True)
    ]
    search = None
    if record:
        record.origin = code_of(record.origin)
        search = _search(experiment, record, arguments.overrides)
    refuse(
        f"{line}: this folder holds no search; leave it out"
        for line in arguments.overrides
        if line.lstrip("+~").startswith("search") and not search
    )
    to_run, kept = sort_out(points, queued, arguments.failed, len(runs) == 1 and not search)
    launch = Launch(["launcher", "resume", *words], experiment.path, experiment, arguments.adopt)
    return execute(launch, Work(to_run, kept, search, queued), points)[0]


@functools.cache
def _planner(origin: Origin) -> Planner:
    still_there = [folder for folder in origin.config_dirs if Path(folder).is_dir()]
    has_own_top = still_there == list(origin.config_dirs)
    return Planner(
        origin if has_own_top else Origin(origin.working_dir, snapshot=origin.snapshot),
        joined_hosts(),
        still_there,
    )


def _search(experiment: Experiment, record: SearchRecord, overrides: Sequence[str]) -> "Search":
    require_optuna()
    from launcher.sweeps.search import continued_search

    return continued_search(experiment, record, overrides, joined_hosts())
