"""The mean and spread of a metric: over seeds, or over the runs that share some keys' values."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from launcher.config.app_lines import APP_CONFIG
from launcher.config.hiding import Hider
from launcher.experiment.filters import refuse_unknown, values_by_name
from launcher.experiment.ranking import Ranking
from launcher.experiment.results import Result


@dataclass(frozen=True)
class Group:
    """Finished runs, best first, with the statistics of the ranked metric."""

    settings: dict[str, Any]
    results: list[Result]
    mean: float
    spread: float | None  # the sample standard deviation


def over_seeds(results: Sequence[Result], ranking: Ranking) -> list[Group]:
    """The runs that differ only in their seed, best first. Empty if no seed is swept."""
    keys = list(results[0].settings) if results else []
    others = [key for key in keys if key.rpartition(".")[2] != "seed"]
    if others == keys:
        return []
    rows = [(x, {key: x.settings[key] for key in others}) for x in _scored(results, ranking)]
    return _summarized(rows, ranking)


def grouped_by(results: Sequence[Result], ranking: Ranking, keys: Sequence[str]) -> list[Group]:
    """Runs of different versions are never averaged, so the version is always among the keys."""
    values = {result.run: values_by_name(result) for result in results}
    for key in keys:
        refuse_unknown(f"--group-by {key}", key, list(values.values()))
    own_version = f"{APP_CONFIG}.version"
    if any(own_version in each for each in values.values()):
        keys = [own_version if key == "version" else key for key in keys]
    scored = results if "folder" in keys else _scored(results, ranking)
    rows = [
        (x, {key: Hider().in_value(values[x.run].get(key), key) for key in keys} | _version(x))
        for x in scored
        if _has_score(x, ranking)
    ]
    return _summarized(rows, ranking)


def _version(result: Result) -> dict[str, Any]:
    return {key: value for key, value in result.settings.items() if key == "version"}


def _has_score(result: Result, ranking: Ranking) -> bool:
    return result.status.state == "finished" and result.metric(ranking.metric) is not None


def _scored(results: Sequence[Result], ranking: Ranking) -> list[Result]:
    """A run that another experiment has repeated, with the same seed, counts once."""
    firsts: dict[str, Result] = {}
    scored = [result for result in results if _has_score(result, ranking)]
    return [
        result
        for result in scored
        if firsts.setdefault(repr(result.settings), result).experiment == result.experiment
    ]


def _summarized(rows: Sequence[tuple[Result, dict[str, Any]]], ranking: Ranking) -> list[Group]:
    members: defaultdict[str, list[Result]] = defaultdict(list)
    for result, settings in rows:
        members[repr(settings)].append(result)
    groups = []
    for name, settings in {repr(settings): settings for _, settings in rows}.items():
        values = [result.metric(ranking.metric) or 0.0 for result in members[name]]
        spread = statistics.stdev(values) if values[1:] else None
        mean = statistics.fmean(values)
        groups.append(Group(settings, ranking.sorted(members[name]), mean, spread))
    return sorted(groups, key=lambda group: ranking.sort_key(group.mean))
