"""Gathering what the report shows."""

import math
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jinja2

from launcher.config.goals import rules_of
from launcher.config.values import format_value
from launcher.experiment.folder import Experiment
from launcher.experiment.metrics import read_metrics, series
from launcher.experiment.ranking import Ranking, metric_names, over_seeds
from launcher.experiment.results import Result
from launcher.experiment.run import RunFolder
from launcher.report import charts
from launcher.report.charts import Chart, Series, lay_out

# More lines than this in one chart show nothing, and make the page slow.
MAX_CURVES = 50
MAX_NORMS = 8

# The charts of the norms that a run has saved.
Norms = Callable[[RunFolder], Iterable[Chart]]


def render(
    experiment: Experiment, results: Sequence[Result], ranking: Ranking, norms: Norms
) -> str:
    ranked = ranking.sorted(results)
    columns = rules_of(*(each.config for each in results)).in_report(metric_names(results))
    debugged = [result for result in ranked if result.run.tensors.exists()]
    debugged.sort(key=lambda result: not result.status.findings)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("launcher.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["shown"] = _shown
    return templates.get_template("page.html.jinja").render(
        title=experiment.path.name,
        command=shlex.join(experiment.record()["command"]),
        ranking=ranking,
        results=ranked,
        best=ranking.best(results),
        metrics=list(dict.fromkeys([ranking.metric, *columns])),
        groups=over_seeds(results, ranking),
        curves=list(filter(None, _curves(ranked[:MAX_CURVES], ranking))),
        max_curves=MAX_CURVES,
        effects=list(filter(None, _effects(ranked, ranking))),
        findings=[(each, finding) for each in ranked for finding in each.status.findings],
        norms=[(each, list(norms(each.run))) for each in debugged[:MAX_NORMS]],
        runs_with_tensors=len(debugged),
        frame=charts,
    )


def _shown(value: Any) -> str:
    return f"{value:.5g}" if isinstance(value, float) else format_value(value)


def _curves(results: Sequence[Result], ranking: Ranking) -> Iterator[Chart | None]:
    names = dict.fromkeys(
        ["loss", ranking.metric.removeprefix("best_"), "learning_rate", "loss_scale"]
    )
    drawn: dict[str, list[Series]] = {name: [] for name in names}
    for number, result in enumerate(results):
        lines = read_metrics(result.run)
        for name in names:
            drawn[name].append(Series(number, result.label, list(series(lines, name).items())))
    if {value for each in drawn["loss_scale"] for _, value in each.points} == {1}:
        del drawn["loss_scale"]
    return (lay_out(name, "step", each) for name, each in drawn.items())


def _effects(results: Sequence[Result], ranking: Ranking) -> Iterator[Chart | None]:
    """The metric of the finished runs against each key that differs."""
    for key in results[0].settings if results else ():
        places = _as_numbers([result.settings[key] for result in results])
        dots = [
            Series(number, result.label, [(places[number], value)])
            for number, result in enumerate(results)
            if result.status.state == "finished"
            and (value := result.metric(ranking.metric)) is not None
        ]
        yield lay_out(ranking.metric, key, dots)


def _as_numbers(settings: list[Any]) -> list[Any]:
    """A script's 0.10 is kept as text. It is drawn as a number, unless 0.1 is swept beside it."""
    texts = list(map(format_value, settings))
    try:
        numbers = [float(x) if isinstance(x, str) else x for x in settings]
        is_faithful = all(map(math.isfinite, numbers)) and len(set(numbers)) == len(set(texts))
    except (TypeError, ValueError):
        return settings
    return numbers if is_faithful else settings
