"""`launcher results FOLDER...`."""

import csv
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from launcher.cli.arguments import count
from launcher.cli.selection import Selection, selection_of, selection_parser
from launcher.cli.summary import print_ranked
from launcher.cli.tables import console, groups_table
from launcher.config.values import format_value
from launcher.experiment.files import to_json
from launcher.experiment.ranking import metric_names
from launcher.experiment.results import with_differing_settings

Record = dict[str, Any]


def main(words: Sequence[str]) -> int:
    parser = selection_parser("results", "Rank the runs by a metric, best first.")
    parser.add_argument("--top", type=count, metavar="N", help="only the best N")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print one JSON object per row")
    form.add_argument("--csv", action="store_true", help="print the rows as CSV")
    arguments = parser.parse_intermixed_args(words)

    selection, top = selection_of(arguments), arguments.top
    ranking, names = selection.ranking, metric_names(selection.results)
    if top and names:
        ranking.refuse_if_unranked("--top")
    if arguments.where and not selection.results:
        print("No run meets the conditions.", file=sys.stderr)
        return 0
    if not (arguments.json or arguments.csv):
        (_print_groups if arguments.group_by else _print_runs)(selection, top)
        return 0
    if ranking.goal is None and names:
        print(f"unranked: {ranking.why_unranked}", file=sys.stderr)
    records = list((_group_records if arguments.group_by else _run_records)(selection))[:top]
    if arguments.json:
        print("".join(map(to_json, records)), end="")
    else:
        rows = (_group_rows if arguments.group_by else _run_rows)(selection, records)
        csv.writer(sys.stdout, lineterminator="\n").writerows(map(_as_cell, row) for row in rows)
    return 0


def _print_runs(selection: Selection, top: int | None) -> None:
    results, ranking = with_differing_settings(selection.results), selection.ranking
    names, validated = metric_names(results), "validation_" + ranking.metric.removeprefix("eval_")
    timings = ("examples_per_second", "latency_p99_ms") if "latency_p99_ms" in names else ()
    usual = [name for name in ("loss", "eval_loss", validated, *timings) if name in names]
    print_ranked(results, ranking, usual, len(results) if top is None else top)


def _print_groups(selection: Selection, top: int | None) -> None:
    groups, ranking = selection.groups, selection.ranking
    if groups[:top]:
        console.print(groups_table(groups[:top], ranking, "runs"))
    if left_out := len(selection.results) - sum(len(group.results) for group in groups):
        print(f"left out: {left_out:,} unfinished, repeated or without a finite {ranking.metric}")
    if ranking.goal is None:
        print(f"unranked: {ranking.why_unranked}")


def _run_records(selection: Selection) -> Iterator[Record]:
    groups = {
        result.run: {"seeds": len(group.results), "mean": group.mean, "std": group.spread}
        for group in selection.groups
        for result in group.results
    }
    for result in selection.ranking.sorted(selection.results):
        yield {
            "run": result.run.path.name,
            "folder": str(result.run.path),
            "state": result.status.state,
            "reason": result.status.reason,
            "notes": result.status.notes,
            "steps_done": result.status.steps_done,
            "settings": result.settings,
            "metrics": result.status.metrics,
            "over_seeds": groups.get(result.run),
            "command": result.command(),
        }


def _group_records(selection: Selection) -> Iterator[Record]:
    for group in selection.groups:
        yield {
            "settings": group.settings,
            "metric": selection.ranking.metric,
            "mean": group.mean,
            "std": group.spread,
            "runs": [str(result.run.path) for result in group.results],
        }


def _run_rows(selection: Selection, records: Sequence[Record]) -> Iterator[Iterable[Any]]:
    plain, keys = ["run", "state", "steps_done"], list(records[0]["settings"] if records else ())
    metrics, folder = metric_names(selection.results), ["folder"] * bool(selection.experiments[1:])
    spread = ["mean", "std"] if any(record["over_seeds"] for record in records) else []
    of_seeds = (f"{selection.ranking.metric}_{name}" for name in spread)
    yield [*plain, *keys, *metrics, *of_seeds, "reason", "notes", "command", *folder]
    for record in records:
        row = [*(record[name] for name in plain), *record["settings"].values()]
        row += [record["metrics"].get(name) for name in metrics]
        row += [(record["over_seeds"] or {}).get(name) for name in spread]
        row += [record["reason"], "; ".join(record["notes"]), record["command"]]
        yield row + [record[name] for name in folder]


def _group_rows(selection: Selection, records: Sequence[Record]) -> Iterator[Iterable[Any]]:
    keys, metric = records[0]["settings"] if records else (), selection.ranking.metric
    yield [*keys, "runs", f"{metric}_mean", f"{metric}_std"]
    for record in records:
        yield [*record["settings"].values(), len(record["runs"]), record["mean"], record["std"]]


def _as_cell(value: Any) -> Any:
    """A CSV cell. An apostrophe keeps a spreadsheet from running text as a formula."""
    if value is None or type(value) in (int, float):
        return value
    text = format_value(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
