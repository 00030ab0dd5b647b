"""Which runs of an experiment go on, and what may change when they do."""

import dataclasses
from collections.abc import Iterator, Sequence

from launcher.clusters.queues.tracking import Queued
from launcher.config.schema import Config
from launcher.config.sweep import key_of
from launcher.config.values import is_under, leaves, spell
from launcher.errors import InputError, refuse
from launcher.experiment.folder import Experiment
from launcher.experiment.naming import INCIDENTAL_KEYS, hash_in
from launcher.experiment.origin import Origin
from launcher.experiment.run import RunFolder
from launcher.plan.planning import make_plan
from launcher.plan.run_plan import RunPlan
from launcher.sweeps.points import Planner, Point

LAYOUT = ("batch", "hardware", "execution_mode", "infeed")
CHANGEABLE = (
    "cluster",
    "hardware",
    "execution_mode",
    "infeed.kind",
    "infeed.parallelism",
    "infeed.prefetch",
    "batch",
    "log",
    "checkpoint",
    "search",
    "debug",
    "profile",
    "validation",
    "cache_dir",
    "rebuild_cache",
    "export",
    "train.steps",
    "train.epochs",
    "task.grace_seconds",
)
OF_THE_COMMAND = ("cluster.wait", "search", "rebuild_cache")


def matched_with_runs(experiment: Experiment, points: Sequence[Point]) -> list[Point]:
    """For a repeated command: a point that has a folder takes its plan from there."""
    runs = experiment.runs_by_hash()
    return [
        _continued(run, point.config) if (run := runs.get(hash_in(point.name))) else point
        for point in points
    ]


def stored_points(runs: Sequence[RunFolder], like: Config) -> list[Point]:
    return [_continued(run, like) for run in runs]


def _continued(run: RunFolder, asked: Config) -> Point:
    # A resume may have changed the length or the layout since, and that stands.
    incidental = {key: getattr(asked, key) for key in INCIDENTAL_KEYS - {"tuning"}}
    point = Point(make_plan(run.config().model_copy(update=incidental)), run.provenance(), run)
    # The command was composed from the files as they are now, and so it takes that code too.
    return point.moved(point.origin.with_snapshot(None))


def sort_out(
    points: Sequence[Point], queued: Queued, retry_failed: bool, is_named_alone: bool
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
    """A run that is asked for by itself goes on even if it has failed or was pruned."""
    run.refuse_if_live()
    match run.status().state:
        case "finished":
            old, new = run.config(), point.config
            return (old.train, old.validation) != (new.train, new.validation)
        case "failed":
            return retry_failed or is_named_alone
        case "pruned":
            return is_named_alone
    return True


def changes_to_queued(points: Sequence[Point], queued: Queued) -> Iterator[str]:
    """A job that has been sent keeps the config that it was sent with."""
    for point in points:
        if point.earlier and queued.will_run(point.earlier):
            sent = dict(leaves(point.earlier.config().to_values()))
            for key, value in leaves(point.config.to_values()):
                if value != sent.get(key) and not is_under(key, *OF_THE_COMMAND):
                    yield (
                        f"{key}={spell(value)}: does not reach runs that are queued or running; "
                        "cancel them, and then resume"
                    )
                    return


def swept_keys_among(overrides: Sequence[str], runs: Sequence[RunFolder]) -> Iterator[str]:
    swept = {key_of(line) for run in runs for line in run.provenance().swept} if overrides else ()
    for line in overrides:
        if key_of(line) in swept:
            yield f"{line}: is swept, so this would make the points alike; resume one run's folder"


def amended_point(
    planner: Planner, origin: Origin, run: RunFolder, overrides: Sequence[str]
) -> Point:
    provenance = dataclasses.replace(run.provenance(), origin=origin)
    before = make_plan(run.config())
    if not overrides:
        return Point(before, provenance, run)
    values, size = before.config.to_values(), before.layout.batch.global_size
    if any(key_of(line).startswith(LAYOUT) for line in overrides):
        # A new layout keeps the global batch, and the accumulation follows.
        values["batch"] |= {"global_size": size, "accumulation": None}
    overrides = [*_kept_debug_lines(before.config, provenance.overrides, overrides), *overrides]
    problems: list[str] = []
    amended = planner.composer.amend(values, overrides, problems)
    if isinstance(amended["batch"], dict) and amended["batch"].get("accumulation"):
        amended["batch"]["global_size"] = amended["batch"].get("global_size") or size
    after = planner.plan_amended(amended, problems, [key_of(line) for line in overrides])
    refuse(_forbidden_changes(before, after))
    lines = amended_lines(provenance.overrides, overrides)
    return Point(after, dataclasses.replace(provenance, overrides=lines), run)


def _kept_debug_lines(before: Config, earlier: Sequence[str], new: Sequence[str]) -> Iterator[str]:
    """Unlike those of other groups, the debugger's keys mean the same under every option."""
    keys, debug = set(map(key_of, new)), before.debug
    if "debug" in keys and "debug=off" not in new:
        yield from (line for line in earlier if key_of(line).startswith("debug."))
    elif "debug.every_steps" in keys and debug.hook.save_interval == debug.every_steps:
        yield "debug.hook.save_interval=${debug.every_steps}"  # freezing had cut this tie


def amended_lines(lines: Sequence[str], overrides: Sequence[str]) -> tuple[str, ...]:
    """Choosing an option anew drops the keys that were set on the old one."""
    replaced = [key_of(line) for line in overrides]
    return (*(line for line in lines if not is_under(key_of(line), *replaced)), *overrides)


def _scaling(plan: RunPlan) -> object:
    stages = plan.hyperparameters.stages
    is_scaled = any(stage != stages[-1] for stage in stages)
    return (stages, plan.layout.placement) if is_scaled else None


def _forbidden_changes(before: RunPlan, after: RunPlan) -> Iterator[str]:
    old, new = (dict(leaves(plan.config.to_values())) for plan in (before, after))
    for key, value in new.items():
        if value != old.get(key) and not is_under(key, *CHANGEABLE):
            yield (
                f"{key}={spell(value)}: was {spell(old.get(key))}, and a resume may change only "
                "the cluster, hardware, layout, logging, debugging, checkpoints or length; "
                "launch a new run"
            )
    if _scaling(before) != _scaling(after):
        yield (
            "execution_mode: per-stage scaling would give the layers other rates or momenta than "
            "so far; keep the stages and the scaling, or launch a new run"
        )
    size, batch = before.layout.batch.global_size, after.layout.batch
    if batch.global_size != size:
        yield (
            f"batch: {batch.micro} x {batch.accumulation} x {batch.replicas} makes a global batch "
            f"of {batch.global_size}, and this run's is {size}; keep that product"
        )
