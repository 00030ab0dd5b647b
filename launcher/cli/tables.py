"""Tables of runs, for the terminal."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, get_args

from rich import box
from rich.console import Console
from rich.table import Table

from launcher.config.values import format_value
from launcher.experiment.groups import Group
from launcher.experiment.ranking import Ranking
from launcher.experiment.results import Result
from launcher.experiment.run import State, Status, describe

console = Console(highlight=False, markup=False, emoji=False)
if not console.is_terminal:
    console.width = 10_000  # a pipe has no edge to fold at


def number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.5g}"


def cell(value: Any) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else format_value(value)
    return text if text.isprintable() else repr(text)


def table(headings: Iterable[str], rows: Iterable[Iterable[str]]) -> Table:
    built = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in headings:
        built.add_column(heading, overflow="fold")
    for row in rows:
        built.add_row(*row)
    return built


def count_states(statuses: Iterable[Status]) -> str:
    counts = Counter(status.state for status in statuses)
    return ", ".join(f"{counts[s]:,} {s}" for s in get_args(State) if counts[s]) or "no runs"


def shown_path(path: Path) -> str:
    """Relative to the working folder, if it lies there."""
    return cell(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))


def runs_table(results: Sequence[Result], metrics: Sequence[str], has_paths: bool = False) -> Table:
    def row(result: Result) -> list[str]:
        status = result.status
        length = f"/{status.steps:,}" if status.steps not in (None, status.steps_done) else ""
        scores = [number(status.metrics[m]) if m in status.metrics else "" for m in metrics]
        settings = map(cell, result.settings.values())
        return [
            *settings,
            status.state,
            f"{status.steps_done:,}{length}",
            *scores,
            shown_path(result.run.path) if has_paths else result.run.path.name,
        ]

    keys = results[0].settings if results else ()
    return table([*keys, "state", "steps", *metrics, "run"], map(row, results))


def groups_table(groups: Sequence[Group], ranking: Ranking, noun: str) -> Table:
    """`noun` says what a group's members are: seeds, or runs."""

    def row(group: Group) -> list[str]:
        spread = "" if group.spread is None else f"{group.spread:.2g}"
        best = [number(group.results[0].metric(ranking.metric))] * has_best
        settings = map(cell, group.settings.values())
        return [*settings, str(len(group.results)), number(group.mean), spread, *best]

    has_best = noun == "runs" and ranking.goal is not None
    headings = [*groups[0].settings, noun, f"mean {ranking.metric}", "std", *["best"] * has_best]
    return table(headings, map(row, groups))


def reasons(results: Sequence[Result], max_rows: int) -> list[str]:
    """Why runs have ended unasked, and what rules have warned of. Runs alike share a line."""
    by_reason: dict[str, list[str]] = {}
    for result in results:
        status = result.status
        by_scheduler = (
            status.state == "cancelled" and status.job and not result.run.requested_stop()
        )
        if status.state in ("failed", "lost") or by_scheduler:
            reason = f"{status.state}: {status.reason}"
            by_reason.setdefault(reason, []).append(result.label)
    for result in results:
        for finding in (each for each in result.status.findings if each["action"] == "warn"):
            by_reason.setdefault(f"warning: {describe(finding)}", []).append(result.label)
    return [
        f"{reason}\n  in {'; '.join(labels[:3])}"
        + (f"; and {len(labels) - 3} more" if labels[3:] else "")
        for reason, labels in list(by_reason.items())[:max_rows]
    ]
