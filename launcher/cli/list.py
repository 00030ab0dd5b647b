"""`launcher list [FOLDER]`."""

import argparse
import math
import shlex
import sys
import time
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, get_args

from launcher.cli.arguments import age
from launcher.cli.tables import cell, console, number, shown_path, table
from launcher.cli.watching import current_results
from launcher.config.override_lines import without_secrets
from launcher.errors import InputError
from launcher.experiment.files import to_json
from launcher.experiment.finding import experiments_under, reading
from launcher.experiment.folder import Experiment
from launcher.experiment.ranking import choose_ranking
from launcher.experiment.run import State
from launcher.wording import short_duration

UNREADABLE = "unreadable"
STATES = (*get_args(State), UNREADABLE)
Record = dict[str, Any]


def main(words: Sequence[str]) -> int:
    arguments = _parser().parse_args(words)
    folder = arguments.folder or Path("outputs" if Path("outputs").is_dir() else ".")
    if not folder.is_dir():
        raise InputError(f"{folder}: there is no such folder; check the path")

    records, wanted = [], set(arguments.state)
    for experiment in experiments_under(folder):
        record = _launch_record(experiment)
        if arguments.older_than <= record["age_seconds"] <= arguments.newer_than:
            record |= {} if record["problem"] else _runs_record(experiment)
            if not wanted or wanted & set([UNREADABLE] if record["problem"] else record["states"]):
                records.append(record)
    records.sort(key=lambda record: record["age_seconds"])

    if arguments.json:
        print("".join(map(to_json, records)), end="")
    elif records:
        console.print(table(["experiment", "age", "runs", "best", "command"], map(_row, records)))
    else:
        print(f"There is no such experiment under {folder}.", file=sys.stderr)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="launcher list", description="List experiments, newest first.", allow_abbrev=False
    )
    parser.add_argument("folder", nargs="?", type=Path, help="outputs, or else ., if left out")
    parser.add_argument(
        "--state",
        action="extend",
        default=[],
        type=_states,
        help=f"only those with a run in one of these states: {','.join(STATES)}",
    )
    parser.add_argument("--newer-than", type=age, default=math.inf, metavar="AGE", help="as in 7d")
    parser.add_argument("--older-than", type=age, default=0, metavar="AGE", help="as in 12h")
    parser.add_argument("--json", action="store_true", help="print one JSON object per experiment")
    return parser


def _states(text: str) -> list[str]:
    states = [word.strip() for word in text.lower().split(",")]
    if not set(states) <= set(STATES):
        raise argparse.ArgumentTypeError(f"{text} should be among {', '.join(STATES)}")
    return states


def _launch_record(experiment: Experiment) -> Record:
    record: Record = {"folder": str(experiment.path), "states": {}}
    record |= dict.fromkeys(["created", "command", "best", "problem"])
    try:
        with reading(experiment):
            first = experiment.launches()[0]
            created = datetime.fromisoformat(first["time"]).timestamp()
            record["created"] = first["time"]
            record["command"] = shlex.join(map(without_secrets, first["command"]))
    except InputError as error:
        created, record["problem"] = experiment.path.stat().st_mtime, str(error)
    return record | {"age_seconds": max(round(time.time() - created), 0)}


def _runs_record(experiment: Experiment) -> Record:
    try:
        with reading(experiment):
            results = current_results(experiment, experiment.runs())
            ranking = choose_ranking(results, None, None)
    except InputError as error:
        return {"problem": str(error)}
    counts = Counter(result.status.state for result in results)
    record: Record = {"states": {name: counts[name] for name in get_args(State) if counts[name]}}
    # One finished run needs no direction to be the result.
    is_alone = len(results) == 1 and counts["finished"] and not ranking.alternatives
    best = results[0] if is_alone else ranking.best(results)
    if best and (value := best.metric(ranking.metric)) is not None:
        record["best"] = {"metric": ranking.metric, "value": value, "run": str(best.run.path)}
    return record


def _row(record: Record) -> list[str]:
    states = ", ".join(f"{count:,} {state}" for state, count in record["states"].items())
    best = record["best"]
    return [
        shown_path(Path(record["folder"])),
        short_duration(record["age_seconds"]),
        UNREADABLE if record["problem"] else states or "no runs",
        cell(f"{best['metric']} {number(best['value'])}") if best else "",
        cell(record["problem"] or record["command"]),
    ]
