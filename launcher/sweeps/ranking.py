"""Which of an experiment's runs is best: by what metric, in which direction, and over seeds."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from launcher.config.values import Values
from launcher.errors import InputError, nearest
from launcher.sweeps.results import Result

COSTS = ("loss", "error", "perplexity")


@dataclass(frozen=True)
class Ranking:
    metric: str
    goal: str

    def sort_key(self, value: float | None) -> float:
        return math.inf if value is None else value if self.goal == "min" else -value

    def sorted(self, results: Sequence[Result]) -> list[Result]:
        """Finished runs come first: the last value of any other is from an earlier step."""
        return sorted(
            results,
            key=lambda r: (r.status.state != "finished", self.sort_key(r.metric(self.metric))),
        )

    def best(self, results: Sequence[Result]) -> Result | None:
        first = self.sorted(results)[:1]
        is_scored = first and first[0].metric(self.metric) is not None
        return first[0] if is_scored and first[0].status.state == "finished" else None


@dataclass(frozen=True)
class OverSeeds:
    settings: dict[str, Any]
    results: list[Result]
    mean: float
    spread: float | None  # the sample standard deviation


def default_objective(config: Values, reported: Sequence[str]) -> Ranking:
    """What a config asks to be judged by, given the names of the metrics that there are."""
    search, evaluation = config["search"], config["eval"]
    if search["objective"]:
        return Ranking(search["objective"], search["goal"] or "min")
    held_out = (
        each + evaluation["metric"].removeprefix("eval_")
        for each in ("eval_", "validation_", "val_")
    )
    metric = next((name for name in held_out if name in reported), evaluation["metric"])
    return Ranking(metric, search["goal"] or evaluation["goal"] or "min")


def metric_names(results: Sequence[Result]) -> list[str]:
    names = dict.fromkeys(name for result in results for name in result.status.metrics)
    return [name for name in names if name != "step"]


def choose_ranking(results: Sequence[Result], metric: str | None, goal: str | None) -> Ranking:
    names = metric_names(results)
    default = default_objective(results[0].config, names) if results else Ranking("loss", "min")
    if metric is None and names and default.metric not in names:
        metric = max(names, key=_likeness_to_a_score)  # a script has names of its own
    if metric is None or metric == default.metric:
        return Ranking(default.metric, goal or default.goal)
    if names and metric not in names:
        raise InputError(
            f"--sort {metric}: no run has that metric; did you mean {nearest(metric, names)}? "
            f"They have: {', '.join(names)}"
        )
    is_cost = any(word in metric for word in (*COSTS, "wait", "skipped"))
    return Ranking(metric, goal or ("min" if is_cost else "max"))


def _likeness_to_a_score(name: str) -> tuple[bool, bool, bool]:
    is_held_out = name.startswith(("eval", "val", "dev"))
    is_cost = any(word in name for word in COSTS)
    return is_held_out, is_cost, name not in ("epoch", "lr", "learning_rate", "time")


def over_seeds(results: Sequence[Result], ranking: Ranking) -> list[OverSeeds]:
    """The finished runs that differ only in their seed, best first. Empty if no seed is swept."""
    keys = list(results[0].settings) if results else []
    others = [key for key in keys if key.rpartition(".")[2] != "seed"]
    if others == keys:
        return []
    groups: defaultdict[str, list[Result]] = defaultdict(list)
    for result in results:
        if result.status.state == "finished" and result.metric(ranking.metric) is not None:
            groups[repr([result.settings[key] for key in others])].append(result)
    summaries = []
    for group in groups.values():
        values = [result.metric(ranking.metric) or 0.0 for result in group]
        spread = statistics.stdev(values) if values[1:] else None
        settings = {key: group[0].settings[key] for key in others}
        summaries.append(OverSeeds(settings, group, statistics.fmean(values), spread))
    return sorted(summaries, key=lambda summary: ranking.sort_key(summary.mean))
