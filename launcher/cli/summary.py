"""The closing summary of a run or a sweep."""

import shlex
from collections.abc import Sequence
from datetime import timedelta

from launcher.cli.tables import console, count_states, groups_table, number, reasons, runs_table
from launcher.config.goals import rules_of
from launcher.experiment.folder import Experiment
from launcher.experiment.groups import over_seeds
from launcher.experiment.ranking import Ranking, choose_ranking, metric_names
from launcher.experiment.results import Result, read_results
from launcher.experiment.run import RunFolder, describe
from launcher.experiment.run_result import BEST_STEPS, result_status
from launcher.experiment.search_record import SearchRecord
from launcher.wording import counted

MAX_ROWS = 20


def print_run_summary(folder: RunFolder) -> None:
    status = result_status(folder)
    is_partial = status.steps not in (None, status.steps_done)
    time = timedelta(seconds=round(status.seconds))
    rules, names = rules_of(folder.config_values()), list(status.metrics)
    noun = rules.step_noun(names)
    done = f"{status.steps_done:,} of " if is_partial else ""
    length = counted(status.steps if status.steps and is_partial else status.steps_done, noun)
    print(f"\n{status.state} after {done}{length}, in {time}")

    rows = {"reason": status.reason} if status.reason else {}
    rows |= {name: number(status.metrics[name]) for name in rules.in_summary(names)}
    if saved := folder.saved_steps():
        rows["checkpoint"] = folder.checkpoint(saved[-1]).name
    if best := status.metrics.get(BEST_STEPS):
        name = folder.checkpoint(int(best)).name
        rows["result"] = f"{name}, the best" + ("" if best in saved else ", which was not kept")
    rows["folder"] = str(folder.path)
    width = max(map(len, [*rows, "warning"]))
    warnings = [("warning", describe(x)) for x in status.findings if x["action"] == "warn"]
    for name, text in [*rows.items(), *warnings, *(("note", note) for note in status.notes)]:
        print(f"  {name:<{width}}  {text}")
    if status.state in ("cancelled", "lost") or (status.state == "failed" and saved):
        is_only_run = len(list(folder.path.parent.iterdir())) == 1
        target = folder.path.parents[1] if is_only_run else folder.path
        when = ", once that is mended" if status.state == "failed" else ""
        print(f"\nto continue{when}: {shlex.join(['launcher', 'resume', str(target)])}")


def print_sweep_summary(experiment: Experiment, runs: Sequence[RunFolder]) -> None:
    results = read_results(runs)
    ranking = choose_ranking(results, None, None)
    print_ranked(results, ranking, [], MAX_ROWS)
    search = SearchRecord.read(experiment)
    for problem in dict.fromkeys(
        p for trial in (search.trials if search else ()) for p in trial.problems
    ):
        print(f"a trial could not be planned: {problem}")
    drawn = [trial.run for trial in search.trials if trial.run] if search else []
    if repeats := len(drawn) - len(set(drawn)):
        print(f"{repeats:,} of the trials found no point left that had not been tried")
    print(f"{count_states(result.status for result in results)} in {experiment.path}")

    states = {result.status.state for result in results}
    resume = shlex.join(["launcher", "resume", str(experiment.path)])
    if states & {"pending", "cancelled", "lost"}:
        print(f"to continue: {resume}")
    if "failed" in states:
        print(f"to retry the failures: {resume} --failed")


def print_queued(experiment: Experiment) -> None:
    print(f"to see how it goes: {shlex.join(['launcher', 'status', str(experiment.path)])}")


def print_ranked(
    results: Sequence[Result], ranking: Ranking, metrics: Sequence[str], max_rows: int
) -> None:
    """Print the table of runs, best first. `metrics` are shown beside those of the ranking."""
    shown = list(dict.fromkeys([ranking.metric, *ranking.alternatives, *metrics]))
    has_paths = len({result.experiment for result in results}) > 1
    console.print(runs_table(ranking.sorted(results)[:max_rows], shown, has_paths))
    if results[max_rows:]:
        print(f"and {len(results) - max_rows:,} more")
    if groups := over_seeds(results, ranking):
        console.print(groups_table(groups[:max_rows], ranking, "seeds"))
    for reason in reasons(results, max_rows):
        print(reason)
    for note in dict.fromkeys(note for result in results for note in result.status.notes):
        print(f"note: {note}")
    if best := ranking.best(results):
        print(f"the {ranking.best_is} {ranking.metric} is from: {best.command()}")
    elif ranking.goal is None and metric_names(results):
        print(f"unranked: {ranking.why_unranked}")
