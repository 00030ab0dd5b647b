"""`launcher resume FOLDER [overrides]`."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.cli.arguments import add_continuing_flags, folder_parser
from launcher.cli.execute import Work, execute
from launcher.cli.planning import plan_search, require_optuna
from launcher.cli.workers import joined_hosts
from launcher.config.sweep import read_sweep
from launcher.errors import InputError, refuse
from launcher.experiment.folder import Experiment
from launcher.experiment.origin import Origin
from launcher.experiment.search_record import SearchRecord
from launcher.sweeps.launch import Launch
from launcher.sweeps.points import Planner
from launcher.sweeps.resuming import (
    CHANGEABLE,
    amended_lines,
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
    points = [
        amended_point(_planner(run.provenance().origin), run, arguments.overrides) for run in runs
    ]
    search = _search(experiment, record, arguments.overrides) if record else None
    refuse(
        f"{line}: this folder holds no search; leave it out"
        for line in arguments.overrides
        if line.lstrip("+~").startswith("search") and not search
    )
    to_run, kept = sort_out(points, arguments.failed, is_named_alone=len(runs) == 1 and not search)
    launch = Launch(["launcher", "resume", *words], experiment.path, experiment, arguments.adopt)
    return execute(launch, Work(to_run, kept, search))[0]


@functools.cache
def _planner(origin: Origin) -> Planner:
    still_there = [folder for folder in origin.config_dirs if Path(folder).is_dir()]
    has_own_top = still_there == list(origin.config_dirs)
    return Planner(
        origin if has_own_top else Origin(origin.working_dir), joined_hosts(), still_there
    )


def _search(experiment: Experiment, record: SearchRecord, overrides: Sequence[str]) -> "Search":
    require_optuna()
    from launcher.sweeps.search import Search, planner_for

    planner = planner_for(experiment, record, joined_hosts())
    sweep = read_sweep(planner.composer, amended_lines(record.overrides, overrides))
    if sweep.axes != read_sweep(planner.composer, record.overrides).axes:
        raise InputError(f"{' '.join(overrides)}: would change what is searched; launch anew")
    planned = plan_search(planner, sweep)
    if not planned.points:
        raise InputError(*planned.problems.describe())
    return Search(planner, sweep, planned.points, record, is_resumed=True)
