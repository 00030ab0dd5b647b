"""Starting from an earlier experiment: `${best:FOLDER}`, and the files that it has yet to write."""

import copy
import dataclasses
import functools
import shlex
from pathlib import Path
from typing import Any, cast

from launcher.config import best
from launcher.config.context import PlanContext, Waiting
from launcher.config.fields import Key
from launcher.config.goals import Goal, goal_of
from launcher.config.inputs import Paths
from launcher.config.schema import has_mark
from launcher.config.values import Values, is_under, lookup, map_leaves
from launcher.errors import InputError, Problem, nearest
from launcher.experiment.folder import Experiment
from launcher.experiment.ranking import choose_ranking, metric_names
from launcher.experiment.results import read_results
from launcher.experiment.run import RunFolder
from launcher.wording import counted

FORM = "${best:FOLDER,METRIC,max} or ${best:FOLDER,METRIC,min}"


class Chains:
    """Chooses the best runs for one command, so that all of its points get the same ones."""

    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self.kept: dict[str, str] = {}  # by `${best:...}`, the choices that stand
        self._is_at_work = functools.cache(is_at_work)
        self._best_run = functools.cache(_best_run)

    def waiting_for(self, values: Values) -> Waiting | None:
        """For a new point, if `cluster.after` names an experiment that is still at work."""
        if not (after := lookup(values, "cluster.after")) or not isinstance(after, str):
            return None
        folder = self._paths.absolute(after)
        try:
            return Waiting(folder) if self._is_at_work(folder) else None
        except InputError:  # submitting says what is wrong with it
            return None

    def choose_runs(self, values: Values, context: PlanContext) -> None:
        """Replace each stand-in by its run's folder, unless the point waits for that experiment."""
        after = lookup(values, "cluster.after") if context.has_waited else None

        def in_value(key: str, value: Any) -> Any:
            if not (isinstance(value, str) and best.has_stand_in(value)):
                return value
            if has_mark(key, Key.COMMAND) and key.endswith("command"):  # it is yet to be split
                return shlex.join(in_value(f"{key}.0", word) for word in shlex.split(value))
            try:
                choose = functools.partial(self._choose, context, after)
                return best.with_stand_ins_replaced(value, choose)
            except InputError as error:
                raise InputError(*(Problem(each, key) for each in error.problems)) from None

        if best.has_stand_in(repr(values)):
            values |= map_leaves(in_value, values)

    def _choose(self, context: PlanContext, waited_for: str | None, *arguments: str) -> str:
        subject, (typed, *ranking) = best.as_interpolation(*arguments), arguments
        if not typed or ranking[2:] or ranking[1:] not in ([], ["min"], ["max"]):
            raise InputError(f"{subject}: should be ${{best:FOLDER}}, or {FORM}")
        folder = self._paths.absolute(typed)
        in_full = best.as_interpolation(folder, *ranking)
        if kept := self.kept.get(subject) or self.kept.get(in_full):
            return _noted(context, subject, Path(kept), "as for the search's earlier trials")
        try:
            is_unfinished = folder != waited_for and self._is_at_work(folder)
            if is_unfinished and context.waiting:
                return _for_later(context, folder, ranking)
            if is_unfinished:
                raise InputError(
                    "runs of it are still running or queued, so its best is not known; wait for "
                    f"them, or on Slurm add cluster.after={typed}"
                )
            run, why = self._best_run(folder, *ranking)
        except InputError as error:
            raise InputError(*(f"{subject}: {each}" for each in error.problems)) from None
        return _noted(context, subject, run.path, why)


def _noted(context: PlanContext, subject: str, run: Path, why: str) -> str:
    context.chosen[subject] = str(run)
    if (note := f"{subject} is {run.name}, {why}") not in context.notes:
        context.notes.append(note)
    return str(run)


def is_at_work(folder: str) -> bool:
    """Whether any run of an experiment is running, or will be started without a command."""
    from launcher.clusters.queued_jobs import look_up_jobs

    experiment, runs = Experiment.find(Path(folder))
    states = {run.status().state for run in runs}
    is_whole = experiment.path == Path(folder)
    if "running" in states or (experiment.launchers() and (is_whole or "pending" in states)):
        return True
    queued = look_up_jobs(experiment)
    return (is_whole and queued.is_searching) or any(map(queued.will_run, runs))


def _best_run(folder: str, metric: str | None = None, goal: Any = None) -> tuple[RunFolder, str]:
    """The run, and in words what makes it the best."""
    results = read_results(Experiment.find(Path(folder))[1])
    if not (finished := [each for each in results if each.status.state == "finished"]):
        raise InputError(f"none of its {counted(len(results), 'run')} has finished; resume it")
    names = metric_names(finished)
    if not names or (metric and metric not in names):
        advice = f"did you mean {nearest(metric, names)}?" if metric and names else "name a run"
        raise InputError(f"no finished run has reported {metric or 'a metric'}; {advice}")
    ranking = choose_ranking(results, metric, cast(Goal | None, goal))
    if ranking.goal is None:
        raise InputError(f"its runs are unranked, as {ranking.doubt}; write {FORM}")
    if (found := ranking.best(results)) is None:
        raise InputError(f"no finished run has a finite {ranking.metric}; name a run's folder")
    others = f" (of {len(results):,})" if len(finished) < len(results) else ""
    score = f"{ranking.best_is} {ranking.metric} ({found.metric(ranking.metric):.5g})"
    return found.run, f"with the {score} of {counted(len(finished), 'finished run')}{others}"


def _for_later(context: PlanContext, folder: str, ranking: list[str]) -> str:
    """A stand-in with the absolute folder. What is sure to fail later is refused now."""
    runs, stand_in = Experiment.find(Path(folder))[1], best.stand_in(folder, *ranking)
    if runs and len(ranking) == 1 and goal_of(ranking[0], runs[0].config_values()) is None:
        raise InputError(f"is more {ranking[0]} better or worse? Write {FORM}")
    if runs:
        context.examples[stand_in] = str(runs[0].path)
    return stand_in


def task_before_freezing(values: Values, context: PlanContext) -> Values:
    return copy.deepcopy(values.get("task") or {}) if context.waiting else {}


def note_what_waits(values: Values, context: PlanContext, task_before: Values) -> None:
    """Complete a new point's `Waiting`, once its paths are frozen."""
    if (waiting := context.waiting) is None:
        return
    task, missing = values.get("task") or {}, context.missing_files
    context.waiting = dataclasses.replace(
        waiting,
        missing=missing,
        task={name: old for name, old in task_before.items() if repr(task.get(name)) != repr(old)},
        chosen_keys=sorted(key for key in context.chosen_keys if is_under(key, "task")),
    )
    context.warnings += [
        f"{path}: is not there yet, so the run fails unless {waiting.experiment} writes it"
        for path in missing
        if not (best.has_stand_in(path) or Path(path).is_relative_to(waiting.experiment))
    ]
