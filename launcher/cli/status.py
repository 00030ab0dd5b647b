"""`launcher status FOLDER`."""

import dataclasses
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rich.console import Group
from rich.live import Live

from launcher.cli.arguments import folder_parser
from launcher.cli.tables import console, count_states, reasons, runs_table
from launcher.cli.watching import JobPoller, current_results
from launcher.clusters.queued_jobs import QueuedJobs
from launcher.experiment.files import to_json
from launcher.experiment.folder import Experiment
from launcher.experiment.ranking import choose_ranking
from launcher.experiment.results import Result

REFRESH_SECONDS = 1.0
MAX_REASONS = 10
STATES_BY_URGENCY = ["running", "failed", "lost", "cancelled", "pending", "finished", "pruned"]


def main(words: Sequence[str]) -> int:
    parser = folder_parser("status", "Show each run's state. A terminal's table stays live.")
    parser.add_argument("--once", action="store_true", help="print the table, and do not wait")
    parser.add_argument("--json", action="store_true", help="print one JSON object per run")
    arguments = parser.parse_args(words)

    poller = JobPoller(Experiment.find(arguments.folder)[0])
    results, is_active = _look(arguments.folder, queued := poller.look())
    if arguments.json:
        for result in results:
            job_status = queued.job_statuses.get(result.status.job or "")
            own: dict[str, object] = {"run": result.run.path.name, "folder": str(result.run.path)}
            own["job_id"] = job_status.id if job_status else None
            print(
                to_json(own | {"settings": result.settings} | dataclasses.asdict(result.status)),
                end="",
            )
        return 0
    if is_active and console.is_terminal and not arguments.once:
        with Live(console=console, auto_refresh=False, transient=True) as live:
            while is_active and not queued.is_stuck:
                view = _view(results, queued, is_active, max(console.height - 8, 1))
                live.update(Group(view, *_holds(queued)), refresh=True)
                time.sleep(REFRESH_SECONDS + len(results) / 1000)
                results, is_active = _look(arguments.folder, queued := poller.look())
    console.print(_view(results, queued, is_active, len(results)))
    for line in _holds(queued):
        console.print(line, soft_wrap=True)  # so that its command can be copied
    return 0


def _holds(queued: QueuedJobs) -> list[str]:
    lines = queued.hold_advice()
    if more := len(lines[MAX_REASONS:]):
        lines[MAX_REASONS:] = [f"and {more:,} more are held; --json gives the command for each"]
    return lines


def _look(folder: Path, queued: QueuedJobs) -> tuple[list[Result], bool]:
    experiment, runs = Experiment.find(folder)
    has_launcher = bool(experiment.launchers())
    results = current_results(experiment, runs, queued)
    states = {result.status.state for result in results}
    is_whole = folder.absolute() == experiment.path
    is_queued = any(map(queued.will_run, runs)) or (is_whole and queued.is_searching)
    is_local = has_launcher and (is_whole or "pending" in states)
    return results, "running" in states or is_local or is_queued


def _view(results: Sequence[Result], queued: QueuedJobs, is_active: bool, most: int) -> Group:
    ordered = sorted(results, key=lambda result: STATES_BY_URGENCY.index(result.status.state))
    metrics = dict.fromkeys(["loss", choose_ranking(results, None, None).metric])
    shown = [name for name in metrics if any(name in each.status.metrics for each in results)]
    footer = count_states(result.status for result in results)
    pending = [result for result in results if result.status.state == "pending"]
    if unsent := sum(bool(r.status.job) and r.status.job not in queued.jobs for r in pending):
        footer += f"; {unsent:,} did not reach the scheduler, so resume to submit them"
    elif pending and not is_active:
        footer += "; no launcher is at work, so resume to start the pending runs"
    elif not is_active and any(result.status.state == "lost" for result in results):
        footer += "; resume to continue the lost runs"
    told_apart = {None, *queued.hold_advice()}
    waits = Counter(r.status.reason for r in pending if r.status.reason not in told_apart)
    footer += "".join(f"\n{count:,} {reason}" for reason, count in waits.most_common(MAX_REASONS))
    footer += "".join(f"\nin {array.settings.kind} as {array.id}" for array in queued.arrays)
    notes = dict.fromkeys(f"note: {note}" for result in results for note in result.status.notes)
    context = [*reasons(results, MAX_REASONS), *list(notes)[:MAX_REASONS]]
    return Group(runs_table(ordered[:most], shown), *context, footer)
