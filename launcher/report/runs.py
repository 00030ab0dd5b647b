"""What the page knows of each run."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from launcher.config.values import format_value
from launcher.errors import InputError
from launcher.experiment.differences import shown_config
from launcher.experiment.files import last_lines_text
from launcher.experiment.folder import Experiment
from launcher.experiment.jobs import job_arrays
from launcher.experiment.metrics import read_metrics, series
from launcher.experiment.results import Result
from launcher.report.curves import MAX_POINTS, thinned

# Over all runs and metrics, which makes some 25 MB. Each curve gets its share.
MAX_POINTS_IN_ALL, MIN_POINTS = 2_000_000, 20
LOG_LINES, MAX_LOG_LENGTH = 25, 4000


def describe_runs(results: Sequence[Result], objective: str) -> dict[str, Any]:
    """The runs, and the config's usual values. A run lists only those that it has otherwise."""
    configs = [{k: format_value(x) for k, x in shown_config(each).items()} for each in results]
    counts = Counter(pair for config in configs for pair in config.items())
    usual = {key: text for (key, text), count in counts.items() if 2 * count > len(configs)}
    curves = sum(len(result.status.metrics) for result in results)
    points = min(max(MAX_POINTS_IN_ALL // (curves or 1), MIN_POINTS), MAX_POINTS)
    launches, jobs = functools.cache(Experiment.launches), functools.cache(_job_ids)

    def describe(result: Result, config: dict[str, str]) -> dict[str, Any]:
        status, lines = result.status, read_metrics(result.run)
        names = dict.fromkeys(name for line in lines for name in line if name != "step")
        has_diverged = status.failure_kind == "divergence" or any(
            status.metrics.get(name, 0) is None for name in ("loss", objective)
        )
        has_failed = status.state in ("failed", "lost")
        log = last_lines_text(result.run.log_file, LOG_LINES) if has_failed else ""
        return {
            "name": result.run.path.name,
            "label": result.label,
            "folder": str(result.run.path),
            "settings": [*map(shown, result.settings.values())],
            "state": "diverged" if has_diverged and status.state != "running" else status.state,
            "steps": status.steps_done,
            "seconds": status.seconds,
            "job": jobs(result.experiment).get(status.job or ""),
            "commit": launches(result.experiment)[result.provenance.launch or 0]["git_commit"],
            "command": result.command(),
            "reason": status.reason,
            "log": log[-MAX_LOG_LENGTH:],
            "notes": status.notes,
            "findings": status.findings,
            "metrics": status.metrics,
            "curves": {name: thinned(series(lines, name), points) for name in names},
            "config": {k: config.get(k) for k in usual | config if config.get(k) != usual.get(k)},
        }

    return {"runs": [*map(describe, results, configs)], "usualConfig": usual}


def shown(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else format_value(value)


def as_numbers(settings: Iterable[Any]) -> list[float] | None:
    """A key's values on a number line. A script's text 0.10 is one, unless 0.1 is beside it."""
    values = list(settings)
    with suppress(TypeError, ValueError):
        numbers = [float(x) for x in values if not isinstance(x, bool)]
        is_faithful = len(set(numbers)) == len(set(map(format_value, values)))
        if is_faithful and len(numbers) == len(values) and all(map(math.isfinite, numbers)):
            return numbers
    return None


def _job_ids(experiment: Experiment) -> dict[str, str]:
    """By ticket, what the scheduler calls each job."""
    with suppress(InputError):  # the status has warned of that
        return {
            job.ticket: f"{array.settings.kind} {array.id}, task {job.index}"
            for array in job_arrays(experiment)
            for job in array.jobs
            if array.id
        }
    return {}
