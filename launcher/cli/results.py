"""`launcher results FOLDER`."""

import csv
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from launcher.cli.arguments import add_ranking_flags, count, folder_parser
from launcher.cli.summary import print_ranked
from launcher.cli.watching import current_results
from launcher.config.values import format_value
from launcher.experiment.files import to_json
from launcher.experiment.folder import Experiment
from launcher.experiment.ranking import Ranking, choose_ranking, metric_names, over_seeds
from launcher.experiment.results import Result


def main(words: Sequence[str]) -> int:
    parser = folder_parser("results", "Rank the runs by a metric, best first.")
    add_ranking_flags(parser)
    parser.add_argument("--top", type=count, metavar="N", help="only the best N")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print one JSON object per run")
    form.add_argument("--csv", action="store_true", help="print one row per run")
    arguments = parser.parse_args(words)

    results = current_results(*Experiment.find(arguments.folder))
    ranking = choose_ranking(results, arguments.sort, arguments.goal)
    max_rows, names = (
        len(results) if arguments.top is None else arguments.top,
        metric_names(results),
    )
    if arguments.top and names:
        ranking.refuse_if_unranked("--top")
    if ranking.goal is None and names and (arguments.json or arguments.csv):
        print(f"unranked: {ranking.why_unranked}", file=sys.stderr)
    if arguments.json:
        print("".join(map(to_json, list(_records(results, ranking))[:max_rows])), end="")
    elif arguments.csv:
        _print_csv(list(_records(results, ranking))[:max_rows], names, ranking)
    else:
        validated = "validation_" + ranking.metric.removeprefix("eval_")
        timings = ("examples_per_second", "latency_p99_ms") if "latency_p99_ms" in names else ()
        usual = [name for name in ("loss", "eval_loss", validated, *timings) if name in names]
        print_ranked(results, ranking, usual, max_rows)
    return 0


def _records(results: Sequence[Result], ranking: Ranking) -> Iterator[dict[str, Any]]:
    groups = {
        result.run: {"seeds": len(group.results), "mean": group.mean, "std": group.spread}
        for group in over_seeds(results, ranking)
        for result in group.results
    }
    for result in ranking.sorted(results):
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


def _print_csv(records: Sequence[dict[str, Any]], metrics: Sequence[str], ranking: Ranking) -> None:
    plain, keys = ["run", "state", "steps_done"], list(records[0]["settings"] if records else ())
    spread = ["mean", "std"] if any(record["over_seeds"] for record in records) else []
    writer = csv.writer(sys.stdout, lineterminator="\n")
    headings = [*plain, *keys, *metrics, *(f"{ranking.metric}_{name}" for name in spread)]
    writer.writerow(map(_as_cell, [*headings, "reason", "notes", "command"]))
    for record in records:
        row = [*(record[name] for name in plain), *record["settings"].values()]
        row += [record["metrics"].get(name) for name in metrics]
        row += [(record["over_seeds"] or {}).get(name) for name in spread]
        row += [record["reason"], "; ".join(record["notes"]), record["command"]]
        writer.writerow(map(_as_cell, row))


def _as_cell(value: Any) -> Any:
    """A CSV cell. An apostrophe keeps a spreadsheet from running text as a formula."""
    if value is None or type(value) in (int, float):
        return value
    text = format_value(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
