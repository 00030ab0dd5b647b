"""Which of an experiment's runs is best: by what metric, in which direction, and over seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from launcher.config import goals
from launcher.config.goals import Goal
from launcher.config.values import Values
from launcher.errors import InputError, nearest
from launcher.experiment.results import Result


@dataclass(frozen=True)
class Ranking:
    """A metric and its direction. Without a goal, runs keep their order and none is the best."""

    metric: str
    goal: Goal | None
    doubt: str = ""  # why there is no goal
    way_out: str = ""  # the flag that would settle that
    alternatives: tuple[str, ...] = ()  # other metrics that could be meant just as well

    @property
    def why_unranked(self) -> str:
        return f"{self.doubt}; {self.way_out}"

    @property
    def best_is(self) -> str:
        return "lowest" if self.goal == "min" else "highest"

    def sort_key(self, value: float | None) -> float:
        if self.goal is None:
            return 0.0
        if value is None or math.isnan(value):
            return math.inf
        return value if self.goal == "min" else -value

    def sorted(self, results: Sequence[Result]) -> list[Result]:
        """The runs, best first. Unfinished ones come last, since their values are not final."""
        return sorted(
            results,
            key=lambda r: (r.status.state != "finished", self.sort_key(r.metric(self.metric))),
        )

    def best(self, results: Sequence[Result]) -> Result | None:
        first = self.sorted(results)[:1] if self.goal else []
        is_scored = first and first[0].metric(self.metric) is not None
        return first[0] if is_scored and first[0].status.state == "finished" else None

    def refuse_if_unranked(self, flag: str) -> None:
        if self.goal is None:
            raise InputError(f"{flag}: needs ranked runs, and {self.why_unranked}")


def default_objective(config: Values, reported: Sequence[str]) -> Ranking:
    """What a config asks to be judged by, given the names of the metrics that there are."""
    search, evaluation = config["search"], config["eval"]
    if metric := search["objective"]:
        return Ranking(metric, goals.goal_of(metric, config))
    asked = evaluation["metric"]
    returned = goals.rules_of(config).returned_metric
    if returned and asked == "loss" and returned in reported:
        return Ranking(returned, goals.goal_of(returned, config))
    usual = [each + asked.removeprefix("eval_") for each in ("eval_", "validation_", "val_")]
    held_out = [name for name in usual if name in reported] or [
        name
        for name in reported
        if goals.is_held_out_form(name, asked) and not name.startswith("best_")
    ]
    metric = held_out[0] if held_out else asked
    if metric in reported:
        return Ranking(metric, goals.goal_of(metric, config))
    return Ranking(metric, search["goal"] or goals.evaluation_goal(asked, evaluation["goal"]))


def metric_names(results: Sequence[Result]) -> list[str]:
    names = dict.fromkeys(name for result in results for name in result.status.metrics)
    return [name for name in names if name != "step"]


def choose_ranking(results: Sequence[Result], metric: str | None, goal: Goal | None) -> Ranking:
    """How to rank these runs. `metric` and `goal` are the values of --sort and --goal."""
    names = metric_names(results)
    if metric is not None and names and metric not in names:
        raise InputError(
            f"--sort {metric}: no run has that metric; did you mean {nearest(metric, names)}? "
            f"They have: {', '.join(names)}"
        )
    metric, *others = [metric] if metric else _objectives(results, names)
    if others:
        why = f"any of {', '.join([metric, *others])} could be the score"
        return Ranking(metric, None, why, "choose one with --sort", tuple(others))
    if names and metric not in names:
        way_out = f"choose one of {', '.join(names)} with --sort"
        return Ranking(metric, None, f"no run has reported {metric}", way_out)
    configs = [result.config for result in results]
    declared = {goals.declared_goal(metric, config) for config in configs} - {None}
    found = {goal} if goal else declared or {goals.goal_of(metric, config) for config in configs}
    if len(found - {None}) == 1:
        return Ranking(metric, (found - {None}).pop())
    why = f"it is not known whether more {metric} is better or worse"
    return Ranking(metric, None, why, "say so with --goal max or min")


def _objectives(results: Sequence[Result], names: Sequence[str]) -> list[str]:
    """The metrics that these runs could be judged by. More than one leaves them unranked."""
    configs = [result.config for result in results]
    named = [c for c in configs if c["search"]["objective"] or c["eval"]["metric"] != "loss"]
    asked = list(dict.fromkeys(default_objective(c, names).metric for c in named or configs))
    if not asked or named or asked[0] in names:
        return asked or ["loss"]
    return goals.rules_of(*configs).other_objectives(names) or asked
