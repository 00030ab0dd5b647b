"""Putting the report together: its text, its data, and the scripts that draw it."""

import os
import shlex
from collections.abc import Callable, Iterable, Sequence
from importlib.resources import files
from pathlib import Path

import jinja2

from launcher.config.goals import rules_of
from launcher.config.override_lines import without_secrets
from launcher.errors import require_extra
from launcher.experiment.folder import Experiment
from launcher.experiment.groups import Group
from launcher.experiment.ranking import Ranking, metric_names
from launcher.experiment.results import Result, with_differing_settings
from launcher.experiment.run import RunFolder
from launcher.report.curves import Chart
from launcher.report.runs import as_numbers, describe_runs, shown

MAX_NORMS = 8
SCRIPTS = ("filter.js", "charts.js", "page.js")

# The charts of the norms that a run has saved.
Norms = Callable[[RunFolder], Iterable[Chart]]


def render(
    experiments: Sequence[Experiment],
    results: Sequence[Result],
    ranking: Ranking,
    groups: Sequence[Group],
    norms: Norms,
) -> str:
    require_extra("report", "report", "plotly")
    from plotly.offline import get_plotlyjs

    ranked = ranking.sorted(with_differing_settings(results))
    keys = list(ranked[0].settings) if ranked else []
    rows = {result.run: row for row, result in enumerate(ranked)}
    columns = rules_of(*(each.config for each in results)).in_report(metric_names(results))
    debugged = [result for result in ranked if result.run.tensors.exists()]
    debugged.sort(key=lambda result: not result.status.findings)
    data = describe_runs(ranked, ranking.metric) | {
        "objective": ranking.metric,
        "goal": ranking.goal,
        "columns": list(dict.fromkeys([ranking.metric, *columns])),
        "keys": [{"name": k, "numbers": as_numbers(x.settings[k] for x in ranked)} for k in keys],
        "groupKeys": list(groups[0].settings) if groups else [],
        "groups": [
            {
                "settings": [*map(shown, x.settings.values())],
                "runs": [rows[r.run] for r in x.results],
            }
            for x in groups
        ],
        "norms": [
            {"run": rows[each.run], "charts": [*map(vars, norms(each.run))]}
            for each in debugged[:MAX_NORMS]
        ],
    }
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("launcher.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    paths = [each.path for each in experiments]
    return templates.get_template("page.html.jinja").render(
        title=Path(os.path.commonpath(paths)).name if paths else "no experiment",
        commands=[shlex.join(map(without_secrets, x.record()["command"])) for x in experiments],
        ranking=ranking,
        best=ranking.best(results),
        has_runs=bool(results),
        without_norms=len(debugged[MAX_NORMS:]),
        data=data,
        plotly=get_plotlyjs(),
        script="\n".join(files("launcher.report").joinpath(x).read_text("utf-8") for x in SCRIPTS),
    )
