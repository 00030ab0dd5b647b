"""Planning and checking the points of a sweep."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launcher.apps.protocol import COMMAND_APP, Apps
from launcher.config.app_lines import as_typed
from launcher.config.compose import Composer
from launcher.config.context import PlanContext
from launcher.config.fields import Key, invalid, unused, unused_without
from launcher.config.goals import evaluation_goal, goal_of
from launcher.config.inputs import Paths
from launcher.config.override_lines import without_secrets
from launcher.config.resolvers import JOB_NUMBER, RunValues
from launcher.config.schema import Config, cluster_schema, has_mark, keys_with, root_app
from launcher.config.secrets import missing_secrets, references
from launcher.config.sections import SearchSettings
from launcher.config.sources import search_path_of
from launcher.config.sweep import Sweep, key_of
from launcher.config.targets import allow_imports_from
from launcher.config.validate import validate
from launcher.config.values import Values
from launcher.errors import InputError, Problem, keys_of, refuse
from launcher.experiment.folder import Experiment
from launcher.experiment.naming import hash_in, run_name
from launcher.experiment.origin import Origin, Provenance
from launcher.experiment.run import RunFolder
from launcher.experiment.spec import RunSpec
from launcher.launch.chains import Chains, note_what_waits, task_before_freezing
from launcher.launch.older_runs import older_run
from launcher.launch.problems import Problems
from launcher.trackers.tracker import check_trackers

NUMBERS = {"job.num", "job.id"}  # the ${hydra:...} values that give a point's place in its sweep


@dataclass(frozen=True)
class Point:
    spec: RunSpec
    provenance: Provenance
    earlier: RunFolder | None = None  # its folder, if it has one already

    @property
    def config(self) -> Config:
        return self.spec.config

    @functools.cached_property
    def name(self) -> str:
        """The name of its folder. It stays when a repeated command finds another tuned layout."""
        if self.earlier:
            return self.earlier.path.name
        return run_name(self.spec.identity, self.swept)

    def run_among(self, runs: Mapping[str, RunFolder]) -> RunFolder | None:
        """Its folder, among an experiment's runs by their hashes."""
        return runs.get(hash_in(self.name)) or older_run(self.spec.identity, self.swept, runs)

    @property
    def swept(self) -> tuple[str, ...]:
        return self.provenance.swept

    @property
    def origin(self) -> Origin:
        return self.provenance.origin

    def moved(self, origin: Origin) -> "Point":
        """The same point, run from other code."""
        return Point(self.spec, dataclasses.replace(self.provenance, origin=origin), self.earlier)


@dataclass
class PlannedPoints:
    points: list[Point] = field(default_factory=list)
    problems: Problems = field(default_factory=Problems)
    duplicates: int = 0


class Planner:
    """Turns override lines into checked points: it composes, freezes, validates and plans each.

    `hosts` is the number of processes that the user's own mpiexec has started, if any. In a dry
    run, a preset's files may be missing.
    """

    def __init__(
        self,
        origin: Origin,
        hosts: int | None = None,
        config_dirs: Sequence[str] | None = None,
        found_files: Mapping[str, list[str]] | None = None,
        is_dry_run: bool = False,
    ) -> None:
        allow_imports_from(origin.import_dirs)
        if config_dirs is None:
            origin = with_search_path(origin)
        self.origin, self.hosts, self._is_dry_run = origin, hosts, is_dry_run
        folders = origin.config_dirs if config_dirs is None else config_dirs
        self.paths, self.apps = Paths(origin.working_dir, found_files), Apps()
        self.chains, self._points = Chains(self.paths), 1
        self.composer: Composer
        if origin.app_command:
            self.composer = self.apps.named(COMMAND_APP).command_composer(folders, origin)
        else:
            self.composer = root_app().composer(folders, origin.config_name, origin.working_dir)

    def plan(self, overrides: Sequence[str], run_values: RunValues | None = None) -> RunSpec:
        problems: list[str] = []
        context = PlanContext(named=set(map(key_of, overrides)), points=self._points)
        try:
            values = self.composer.compose(overrides, problems, context, run_values)
            if cluster_schema(values).takes_secrets_from_shell:
                problems += missing_secrets(values)
            context.notes += _notes_on_secrets(values)
            context.may_be_missing = context.from_preset if self._is_dry_run else ()
            context.waiting = self.chains.waiting_for(values)
            return self._plan_values(values, problems, context, is_new=True)
        except InputError as error:
            raise InputError(*map(context.traced_to_preset, error.problems)) from None

    def plan_amended(self, values: Values, problems: list[str], context: PlanContext) -> RunSpec:
        """Plan a frozen config that has been changed, as by a resume."""
        return self._plan_values(values, problems, context, is_new=False)

    def _plan_values(
        self, values: Values, problems: list[str], context: PlanContext, is_new: bool
    ) -> RunSpec:
        """Planning goes on with the valid keys, so that one message holds every problem."""
        app = self.apps.for_task(values.get("task"))
        try:
            self.chains.choose_runs(values, context)
        except InputError as error:
            raise InputError(*problems, *error.problems) from None
        task_before = task_before_freezing(values, context)
        app.freeze(values, self.paths, context, problems, is_new)
        if is_new:
            note_what_waits(values, context, task_before)
        hardware = values.get("hardware")
        if self.hosts and isinstance(hardware, dict) and hardware.get("hosts") is None:
            hardware["hosts"] = self.hosts
        if (config := validate(values, problems)) is None:
            raise InputError(*problems)
        later = list(_launch_problems(config))
        try:
            spec = app.plan(config, context)
        except InputError as error:
            later += error.problems
        refuse([*problems, *_without_consequences(later, problems)])
        return app.refine(spec, self.origin.working_dir, is_new)

    def recall_secrets(self, run: RunFolder) -> None:
        """For a resume: read again the secrets that the user's YAML files hold."""
        if any(missing_secrets(run.config().to_values())):
            with contextlib.suppress(InputError):  # the check names what is still missing
                self.composer.compose(run.provenance().overrides, [])

    def point(self, sweep: Sweep, chosen: Sequence[str], number: int = 0) -> Point:
        """Plan one point. `number` is its place in the sweep, for `${hydra:job.num}`."""
        overrides = tuple(map(without_secrets, sweep.overrides(chosen)))
        spec = self.plan(overrides)
        if spec.context.launch_values - NUMBERS:
            # What depends on the rest of the command must not rename the run when that changes.
            typed_number = [line for line in overrides if key_of(line) == JOB_NUMBER]
            unnumbered = self.plan(overrides, RunValues.of(typed_number))
            spec.context.unnumbered = unnumbered.context.untuned or unnumbered.config
        links: dict[str, Any]
        links = {"waiting": spec.context.waiting, "chosen": spec.context.chosen or None}
        point = Point(spec, Provenance(self.origin, overrides, tuple(chosen), **links))
        return self._numbered(point, number) if number and _needs_a_number(point) else point

    def _numbered(self, point: Point, number: int) -> Point:
        """The point with its number among its overrides, so that its command reproduces it."""
        overrides = (*point.provenance.overrides, f"{JOB_NUMBER}={number}")
        spec = self.plan(overrides)
        spec.context.unnumbered = point.spec.identity
        return Point(spec, dataclasses.replace(point.provenance, overrides=overrides))

    def _all_numbered(self, points: list[Point]) -> list[Point]:
        """Number the points that need it. Stored runs keep their numbers, and new ones follow."""
        if not any(map(_needs_a_number, points)):
            return points
        name, output_dir = points[0].config.name, Path(points[0].config.output_dir)
        runs = Experiment(output_dir / name).runs_by_hash() if name else {}
        numbers = {run: RunValues.of(run.provenance().overrides).number for run in runs.values()}
        free = itertools.count(max(numbers.values(), default=-1) + 1)
        numbered = []
        for point in points:
            number = numbers[run] if (run := point.run_among(runs)) else next(free)
            is_needed = number and _needs_a_number(point)
            numbered.append(self._numbered(point, number) if is_needed else point)
        return numbered

    def points(self, sweep: Sweep, choices: Iterable[tuple[str, ...]]) -> PlannedPoints:
        return self.points_of((sweep, chosen) for chosen in choices)

    def points_of(self, choices: Iterable[tuple[Sweep, tuple[str, ...]]]) -> PlannedPoints:
        choices = list(choices)
        planned = self._planned(choices, side_by_side=len(choices))
        if len({point.config.cluster.local_workers for point in planned.points}) > 1:
            planned = self._planned(choices, side_by_side=1)  # only some are small enough to share
        planned.points = _with_all_secrets(self._all_numbered(planned.points))
        refuse(_whole_sweep_problems(planned.points))
        return planned

    def _planned(
        self, choices: Sequence[tuple[Sweep, tuple[str, ...]]], side_by_side: int
    ) -> PlannedPoints:
        planned, hashes, self._points = PlannedPoints(), set(), side_by_side
        self.composer.expect(sweep.overrides(chosen) for sweep, chosen in choices)
        for sweep, chosen in choices:
            try:
                point = self.point(sweep, chosen)
            except InputError as error:
                planned.problems.add(chosen, error.problems)
                continue
            planned.problems.add(chosen, ())
            if (digest := hash_in(point.name)) in hashes:
                planned.duplicates += 1
            else:
                hashes.add(digest)
                planned.points.append(point)
        return planned


def planner_of(origin: Origin, hosts: int | None = None) -> Planner:
    """A planner for a stored run, whose config folders may be gone."""
    still_there = [folder for folder in origin.config_dirs if Path(folder).is_dir()]
    if still_there != list(origin.config_dirs):
        origin = dataclasses.replace(origin, config_dirs=(), config_name="config")
    return Planner(origin, hosts, still_there)


def with_search_path(origin: Origin) -> Origin:
    """The folders of the top-level config's `hydra.searchpath` count as config folders."""
    found = search_path_of(origin.config_dirs, origin.config_name, origin.working_dir)
    origin = dataclasses.replace(
        origin, config_dirs=(*dict.fromkeys([*origin.config_dirs, *found]),)
    )
    allow_imports_from(origin.import_dirs)
    return origin


def _needs_a_number(point: Point) -> bool:
    is_used = point.spec.context.launch_values & NUMBERS
    return bool(is_used) and JOB_NUMBER not in map(key_of, point.provenance.overrides)


def _notes_on_secrets(values: Values) -> list[str]:
    given = (as_typed(key) for key, _ in references(values) if not has_mark(key, Key.DERIVED))
    keys = ", ".join(dict.fromkeys(given))
    return [f"{keys}: kept secret, so not stored, and another value makes no new run"] * bool(keys)


def _with_all_secrets(points: list[Point]) -> list[Point]:
    """`cluster.env` holds for a whole sweep, so each job is given the secrets of all."""
    if len({point.config.cluster.passed_variables for point in points}) < 2:
        return points
    variables = sorted({name for x in points for _, name in references(x.config.to_values())})

    def with_all(point: Point) -> Point:
        cluster = point.config.cluster.passing(variables)
        config = point.config.model_copy(update={"cluster": cluster})
        return dataclasses.replace(point, spec=dataclasses.replace(point.spec, config=config))

    return [*map(with_all, points)]


def _without_consequences(problems: list[str], earlier: Sequence[str]) -> list[str]:
    """Drop the problems that involve a key which was refused, and so planned with its default."""
    refused = {key for problem in earlier for key in keys_of(problem)[:1]}
    return [each for each in problems if refused.isdisjoint(keys_of(each))]


def by_program(points: Sequence[Point]) -> list[Point]:
    """The points, with those that share a compiled program next to each other."""
    programs: dict[str | None, list[Point]] = {}
    for point in points:
        programs.setdefault(point.spec.program_key, []).append(point)
    return [point for sharing in programs.values() for point in sharing]


def _whole_sweep_problems(points: Sequence[Point]) -> Iterator[str]:
    def whole_sweep_settings(config: Config) -> dict[str, object]:
        def value_of(key: str) -> object:
            section, _, name = key.partition(".")
            return vars(getattr(config, section)).get(name) if name else getattr(config, key)

        return {key.removesuffix(".kind"): value_of(key) for key in keys_with(Key.WHOLE_SWEEP)}

    first = whole_sweep_settings(points[0].config) if points else {}
    for point in points[1:]:
        own = whole_sweep_settings(point.config)
        for key in first:
            if first[key] != own[key]:
                text = "differs between points, and holds for a whole sweep; give one value"
                yield Problem(f"{key}: {text}", key)


def _launch_problems(config: Config) -> Iterator[str]:
    """The problems of the launch half's own keys, whatever the app."""
    yield from _name_problems(config.name)
    if evaluation_goal(config.eval.metric, config.eval.goal) is None:
        yield invalid(
            "eval.metric",
            config.eval.metric,
            "is more better or worse? Add eval.goal=max or min",
            "eval.goal",
        )
    yield from _search_problems(config)
    yield from config.cluster.problems(config)
    yield from check_trackers(config)


def _name_problems(name: str | None) -> Iterator[str]:
    if name is None:
        return
    folders = name.split("/")
    if not name.isprintable() or any(folder in ("", ".", "..") for folder in folders):
        yield invalid(
            "name", name, "should name a folder inside output_dir; set output_dir to go elsewhere"
        )
    elif any(len(folder.encode()) > 255 for folder in folders):
        yield invalid("name", f"{name[:40]}...", "is too long for a folder; use at most 255 bytes")


def _search_problems(config: Config) -> Iterator[str]:
    settings = config.search
    if settings.trials is None:
        yield from unused_without(
            settings, "search", list(SearchSettings.model_fields), "search.trials"
        )
        return
    if not settings.prune:
        yield from unused_without(settings, "search", ["prune_after_steps"], "search.prune=true")
        if settings.sampler == "random":
            yield from unused(settings, "search", ["startup_trials"], "with search.sampler=random")
    if settings.objective and goal_of(settings.objective, config.to_values()) is None:
        yield invalid(
            "search.objective",
            settings.objective,
            "is more better or worse? Add search.goal=max or min",
            "search.goal",
        )
