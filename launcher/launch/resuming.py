"""Which runs of an experiment go on, and what may change when they do."""

import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.apps.protocol import plan_stored
from launcher.clusters.queued_jobs import QueuedJobs
from launcher.config.app_lines import as_typed, is_app_line
from launcher.config.context import PlanContext
from launcher.config.fields import Key
from launcher.config.hiding import Hider
from launcher.config.interpolation import interpolations_in
from launcher.config.schema import Config, has_mark, keys_with
from launcher.config.sweep import key_of
from launcher.config.validate import parse_config
from launcher.config.values import Values, format_value, is_under, leaves, lookup
from launcher.errors import InputError, refuse
from launcher.experiment.folder import Experiment
from launcher.experiment.naming import config_hash
from launcher.experiment.origin import Provenance, Resume
from launcher.experiment.relocation import project_moves
from launcher.experiment.run import RunFolder
from launcher.experiment.spec import RunSpec
from launcher.launch.points import Planner, Point


def matched_with_runs(experiment: Experiment, points: Sequence[Point]) -> list[Point]:
    """For a repeated command: a point that has a folder takes its plan from there."""
    pairs = list(zip(points, _runs_of(experiment, points), strict=True))
    for point, run in pairs:
        if run and point.provenance.waiting:
            _refuse_if_chosen(run, point.provenance.waiting.experiment)
    return [_continued(run, x.config, x.spec) if run else x for x, run in pairs]


def _refuse_if_chosen(run: RunFolder, awaited: str) -> None:
    """A run that has waited keeps its name, so a point that waits anew would be taken for it."""
    provenance = run.provenance()
    for chosen in (provenance.chosen or {}).values() if provenance.has_waited else ():
        if Path(chosen).is_relative_to(awaited):
            raise InputError(
                f"{run.path}: has started from {chosen}, and {awaited} is at work again; repeat "
                "the command when that has ended, or use another name or --restart"
            )


def to_restart(
    experiment: Experiment, points: Sequence[Point] | None, queued: QueuedJobs
) -> list[Path]:
    """The folders of these points, or for a search (None) all of its runs and its record."""
    runs = experiment.runs() if points is None else [*filter(None, _runs_of(experiment, points))]
    for run in runs:
        run.refuse_if_live()
    if any(map(queued.will_run, runs)) or (points is None and queued.is_searching):
        raise InputError(f"--restart: {experiment.path} has runs in the queue; cancel them first")
    return [*(run.path for run in runs), *([experiment.path / "search.json"] * (points is None))]


def _runs_of(experiment: Experiment, points: Sequence[Point]) -> list[RunFolder | None]:
    runs, moves = experiment.runs_by_hash(), project_moves(experiment)
    waiting: dict[tuple[str, ...], RunFolder] = {}
    if any(x.provenance.chosen or x.config.cluster.awaited_experiment for x in points):
        # The first stage may have ended, and so changed the point's config, while its run waits.
        waiting = {x.overrides: run for run in runs.values() if (x := run.provenance()).waiting}
        runs = _settled_runs(experiment) | runs

    def run_of(point: Point) -> RunFolder | None:
        """The point's folder. Its name comes from the paths as they were at its launch."""
        run, values = point.run_among(runs), point.spec.identity.to_values() if moves else {}
        for move in reversed(moves):
            values = move.undone(values)
            run = run or runs.get(config_hash(parse_config(values), map(key_of, point.swept)))
        return run or (
            None if point.provenance.waiting else waiting.get(point.provenance.overrides)
        )

    return [*map(run_of, points)]


def _settled_runs(experiment: Experiment) -> dict[str, RunFolder]:
    """The runs that were named while they waited, by the hash of the config that they got."""
    return {
        config_hash(run.config(), map(key_of, provenance.swept)): run
        for run in experiment.runs()
        if (provenance := run.provenance()).has_waited
    }


def stored_points(runs: Sequence[RunFolder], like: Config) -> list[Point]:
    return [_continued(run, like) for run in runs]


def _continued(run: RunFolder, requested: Config, planned: RunSpec | None = None) -> Point:
    # A resume may have changed the length or the layout since, and that stands.
    incidental = {
        key: getattr(requested, key)
        for key in keys_with(Key.INCIDENTAL)
        if not has_mark(key, Key.PLANNED_ONCE)
    }
    config = run.config().model_copy(update=incidental)
    context = PlanContext(app_server=planned.context.app_server if planned else None)
    if planned and repr(config.to_values()) == repr(planned.config.to_values()):
        spec = dataclasses.replace(planned, context=context)
    else:
        spec = plan_stored(config, context)
    point = Point(spec, run.provenance(), run)
    # The command was composed from the files as they are now, and so it takes that code too.
    return point.moved(point.origin.with_snapshot(None))


def split_runnable(
    points: Sequence[Point], queued: QueuedJobs, retry_failed: bool, is_named_alone: bool
) -> tuple[list[Point], list[RunFolder]]:
    """The points to run, and the runs to leave as they are."""
    to_run, kept = [], []
    for point in points:
        run = point.earlier
        if run and (queued.will_run(run) or not _goes_on(run, point, retry_failed, is_named_alone)):
            kept.append(run)
        else:
            to_run.append(point)
    if queued.problems and (queued.is_searching or any(map(queued.will_run, kept))):
        advice = "so it is not known which runs are still queued; try again, or cancel them first"
        raise InputError(f"{queued.problems[0]}\n  {advice}")
    if len({point.config.cluster.kind for point in to_run}) > 1:
        raise InputError("cluster: the runs were on different ones; choose one, as cluster=local")
    return to_run, kept


def _goes_on(run: RunFolder, point: Point, retry_failed: bool, is_named_alone: bool) -> bool:
    """A run that is requested for by itself goes on even if it has failed or was pruned."""
    run.refuse_if_live()
    match run.status().state:
        case "finished":
            return _extent(run.config()) != _extent(point.config)
        case "failed":
            return retry_failed or is_named_alone
        case "pruned":
            return is_named_alone
    return True


def _extent(config: Config) -> str:
    values = config.to_values()
    return repr([lookup(values, key) for key in keys_with(Key.EXTENDS)])


def changes_to_queued(points: Sequence[Point], queued: QueuedJobs) -> Iterator[str]:
    """Warnings for changes that miss their run, since a queued job keeps its config."""
    for point in points:
        if point.earlier and queued.will_run(point.earlier):
            sent = dict(leaves(point.earlier.config().to_values()))
            for key, value in leaves(point.config.to_values()):
                if _differ(value, sent.get(key)) and not has_mark(key, Key.OF_THE_COMMAND):
                    yield (
                        f"{key}={format_value(value)}: "
                        "does not reach runs that are queued or running; "
                        "cancel them, and then resume"
                    )
                    return


def swept_keys_among(overrides: Sequence[str], runs: Sequence[RunFolder]) -> Iterator[str]:
    swept = {key_of(line) for run in runs for line in run.provenance().swept} if overrides else ()
    for line in overrides:
        if key_of(line) in swept:
            yield f"{as_typed(line)}: is swept, so this would make the points alike; resume one run"


@dataclass(frozen=True)
class Changes:
    """What a resume asks for."""

    overrides: Sequence[str]
    adopt: bool = False
    stop_after_steps: int | None = None


def amended_point(planner: Planner, run: RunFolder, changes: Changes) -> Point:
    planner.recall_secrets(run)
    provenance = dataclasses.replace(run.provenance(), stop_after_steps=changes.stop_after_steps)
    before, overrides = plan_stored(run.config()), changes.overrides
    if not overrides:
        return Point(before, provenance, run)
    if run.saved_steps() and before.config.task.init_from:
        planner.paths.spent_weights.add(before.config.task.init_from)
    app, problems, context = planner.apps.named(before.app), list[str](), PlanContext()
    interpolations = _interpolations(planner, provenance)

    def apply(values: Values, lines: Sequence[str]) -> Values:
        return planner.composer.amend(values, lines, problems, interpolations, context)

    amended, overrides = app.amend(before, provenance.overrides, overrides, apply)
    typed = PlanContext(typed=set(map(key_of, overrides)), waiting=provenance.waiting)
    after = planner.plan_amended(amended, problems, typed)
    carried = context.carried if app.may_carry(overrides) else set()
    forbidden = _forbidden_changes(before.config, after.config, changes.adopt, carried)
    refuse([*forbidden, *app.resume_problems(before, after)])
    chosen = {**(provenance.chosen or {}), **typed.chosen} or None
    provenance = dataclasses.replace(
        provenance, interpolations=context.interpolations, chosen=chosen
    )
    return Point(after, _with_resume(provenance, run, before, after, overrides), run)


def _interpolations(planner: Planner, provenance: Provenance) -> Mapping[str, Any]:
    """A run's unresolved values. Those that were not recorded are composed again."""
    if provenance.interpolations is not None:
        return provenance.interpolations
    try:
        return interpolations_in(planner.composer.merge(provenance.overrides, [], PlanContext())[1])
    except InputError:  # its YAML files are gone
        pairs = (line.partition("=")[::2] for line in provenance.overrides if "${" in line)
        return {key_of(key): text for key, text in pairs}


def _with_resume(
    provenance: Provenance, run: RunFolder, before: RunSpec, after: RunSpec, lines: Sequence[str]
) -> Provenance:
    """Record the overrides so that one command can repeat the run.

    Those that changed the course of a run under way are kept apart, with the step that it was at.
    """
    now = amended_lines(provenance.overrides, lines)
    old, new = (config_hash(spec.config) for spec in (before, after))
    has_finished = run.recorded_status().state == "finished"
    saved = max(run.saved_steps(), default=None) if before.has_step_checkpoints else None
    is_under_way = saved is not None or (has_finished and not before.has_step_checkpoints)
    if old != new and is_under_way:
        own = tuple(
            line for line in lines if not is_under(key_of(line), *keys_with(Key.INCIDENTAL))
        )
        resumes = (*provenance.resumes, Resume(None if has_finished else saved, own))
        first = provenance.first_overrides if provenance.resumes else provenance.overrides
        return dataclasses.replace(
            provenance, overrides=now, resumes=resumes, first_overrides=first
        )
    if old != new and provenance.resumes:  # a script that broke off again, at no known step
        last = provenance.resumes[-1]
        last = Resume(last.after_steps, amended_lines(last.overrides, lines))
        provenance = dataclasses.replace(provenance, resumes=(*provenance.resumes[:-1], last))
    return dataclasses.replace(provenance, overrides=now)


def amended_lines(lines: Sequence[str], overrides: Sequence[str]) -> tuple[str, ...]:
    """The lines after a resume's overrides. A new option drops the keys set on the old one."""
    replaced = [key_of(line) for line in overrides]
    # A program gets both `model=big` and `model.width=4`, so there one does not replace the other.
    sections = [
        key_of(line)
        for line in overrides
        if not _is_named_argument(key_of(line)) or line.startswith("~")
    ]
    kept = (x for x in lines if key_of(x) not in replaced and not is_under(key_of(x), *sections))
    # An app's Hydra would refuse to delete a key that is no longer added.
    undone = {f"~{key_of(x)}" for x in lines if is_app_line(x) and re.match(r"\+\w", x)}
    return (*kept, *(line for line in overrides if line not in undone))


def _is_named_argument(key: str) -> bool:
    return has_mark(key, Key.ARGUMENT) and key not in keys_with(Key.ARGUMENT)


def _differ(old: object, new: object) -> bool:
    return old != new and repr(old) != repr(new)  # NaN is unequal to itself


def _forbidden_changes(
    before: Config, after: Config, adopt: bool, carried: Collection[str]
) -> Iterator[str]:
    old, new = (dict(leaves(config.to_values())) for config in (before, after))
    free = (*keys_with(Key.RESUMABLE), *carried)
    for key in new | {key: None for key in old if has_mark(key, Key.ARGUMENT)}:
        if not _differ(old.get(key), value := new.get(key)) or is_under(key, *free):
            continue
        was = format_value(Hider().in_value(old.get(key), key))
        if has_mark(key, Key.ARGUMENT):
            if not adopt and value != {}:
                yield (
                    f"{as_typed(key)}={format_value(value)}: was {was}; add --adopt to go on from "
                    "the program's checkpoint with other arguments, or launch a new run"
                )
        else:
            yield (
                f"{key}={format_value(value)}: was {was}, and a resume may change only "
                "the cluster, hardware, layout, logging, debugging, checkpoints or length; "
                "launch a new run"
            )
