"""An experiment's runs side by side: what sets each apart, and how well it did."""

import dataclasses
import json
import math
import shlex
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.config.cluster import SEARCH_WORKERS
from launcher.config.sweep import key_of
from launcher.config.values import Values, is_under, lookup, spell
from launcher.errors import InputError, nearest
from launcher.experiment.folder import Experiment
from launcher.experiment.naming import INCIDENTAL_KEYS
from launcher.experiment.origin import Provenance
from launcher.experiment.run import RunFolder, Status
from launcher.experiment.search_record import SearchRecord

COSTS = ("loss", "error", "perplexity")


@dataclass(frozen=True)
class Result:
    run: RunFolder
    status: Status
    config: Values
    provenance: Provenance
    settings: dict[str, Any]  # the keys that differ between the runs

    @property
    def label(self) -> str:
        words = (f"{key}={spell(value)}" for key, value in self.settings.items())
        return " ".join(words) or self.run.path.name

    def metric(self, name: str) -> float | None:
        return self.status.metrics.get(name)

    def command(self) -> str:
        """Launches this run alone, into a new folder."""
        origin = self.provenance.origin
        words = origin.flags
        dropped = ("name", "search", "cluster.search_workers")
        words += [x for x in self.provenance.overrides if not is_under(key_of(x), *dropped)]
        words += ["~search"] if self.config["search"]["trials"] else []
        if self.config["cluster"].get("search_workers", SEARCH_WORKERS) != SEARCH_WORKERS:
            words.append(f"cluster.search_workers={SEARCH_WORKERS}")  # a file may have set it
        is_named_in_a_file = "name" not in map(key_of, self.provenance.overrides)
        words += ["name=null"] if self.config["name"] and is_named_in_a_file else []
        is_here = Path(origin.working_dir) == Path.cwd()
        place = "" if is_here else f"cd {shlex.quote(origin.working_dir)} && "
        return place + shlex.join(["launcher", *words])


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


def read_results(runs: Sequence[RunFolder]) -> list[Result]:
    search = SearchRecord.read(Experiment(runs[0].path.parents[1])) if runs else None
    newer = {"search": search.settings} if search else {}
    results = [Result(r, r.status(), _config(r) | newer, r.provenance(), {}) for r in runs]
    swept = {key_of(line) for result in results for line in result.provenance.swept}
    typed = dict.fromkeys(key_of(x) for result in results for x in result.provenance.overrides)
    keys = [key for key in typed if key in swept or not is_under(key, *INCIDENTAL_KEYS)]
    # Going by what was typed leaves out a key that only follows another, as a=${seed} does.
    keys = [key for key in keys if key in swept or len({_typed(r, key) for r in results}) > 1]
    return [
        dataclasses.replace(result, settings={key: _setting(result, key) for key in keys})
        for result in results
    ]


def _config(run: RunFolder) -> Values:
    try:
        return json.loads(run.plan_file.read_bytes())["config"]  # far quicker than the YAML
    except (OSError, ValueError, KeyError):
        return run.config().to_values()


def _setting(result: Result, key: str) -> Any:
    value = lookup(result.config, key, ...)
    return _typed(result, key) if value is ... or isinstance(value, dict) else value


def _typed(result: Result, key: str) -> str:
    lines = [line for line in result.provenance.overrides if key_of(line) == key]
    return lines[-1].partition("=")[2] if lines else "default"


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
