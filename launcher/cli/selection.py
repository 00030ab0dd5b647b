"""The runs that `results` and `report` are asked about: folders, filters, ranking and groups."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from launcher.cli.arguments import add_ranking_flags
from launcher.cli.watching import current_results
from launcher.config.goals import Goal
from launcher.errors import InputError
from launcher.experiment.filters import matching
from launcher.experiment.finding import experiments_under, reading
from launcher.experiment.folder import Experiment
from launcher.experiment.groups import Group, grouped_by, over_seeds
from launcher.experiment.merging import merged
from launcher.experiment.ranking import Ranking, choose_ranking
from launcher.experiment.results import Result
from launcher.experiment.run import RunFolder


@dataclass(frozen=True)
class Selection:
    experiments: list[Experiment]
    results: list[Result]
    ranking: Ranking
    groups: list[Group]  # by `--group-by`, or else over seeds


def selection_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"launcher {command}", description=description, allow_abbrev=False
    )
    parser.add_argument(
        "folders",
        nargs="+",
        type=Path,
        metavar="FOLDER",
        help="an experiment, one run, or a folder with experiments under it",
    )
    add_ranking_flags(parser)
    parser.add_argument(
        "--where",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="only such runs; also != < <= > >=, and a,b for either; may be repeated",
    )
    parser.add_argument(
        "--group-by",
        action="extend",
        default=[],
        type=lambda keys: [key.strip() for key in keys.split(",")],
        metavar="KEY,KEY",
        help="average the runs that share these keys' values",
    )
    return parser


def select(
    folders: Sequence[Path],
    where: Sequence[str] = (),
    sort: str | None = None,
    goal: Goal | None = None,
    group_by: Sequence[str] = (),
) -> Selection:
    """Of several experiments, one that cannot be read is left out with a warning."""
    found, results, experiments = _runs_by_experiment(folders), [], []
    for experiment, runs in found.items():
        try:
            with reading(experiment):
                experiment.launches()
                results += current_results(experiment, runs)
            experiments.append(experiment)
        except InputError as error:
            if len(found) == 1:
                raise
            print(f"warning: left out {error}", file=sys.stderr)
    everything = merged(results)
    results = matching(everything, where)
    ranking = choose_ranking(results or everything, sort, goal)
    groups = grouped_by(results, ranking, group_by) if group_by else over_seeds(results, ranking)
    return Selection(experiments, results, ranking, groups)


def selection_of(arguments: argparse.Namespace) -> Selection:
    return select(
        arguments.folders, arguments.where, arguments.sort, arguments.goal, arguments.group_by
    )


def _runs_by_experiment(folders: Sequence[Path]) -> dict[Experiment, list[RunFolder]]:
    """Each run once, by whatever paths it was named."""
    firsts: dict[Path, Experiment] = {}
    names: dict[Experiment, dict[str, RunFolder]] = {}
    for folder in folders:
        try:
            found = [Experiment.find(folder)]
        except InputError:
            if not (found := [(each, each.runs()) for each in experiments_under(folder)]):
                raise
        for experiment, runs in found:
            first = firsts.setdefault(experiment.path.resolve(), experiment)
            places = (first.path.joinpath(*run.path.parts[-2:]) for run in runs)
            names.setdefault(first, {}).update({str(x): RunFolder(x) for x in places})
    return {experiment: list(runs.values()) for experiment, runs in names.items()}
