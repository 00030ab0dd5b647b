"""Planning the points of a sweep."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.config.cluster import Queue
from launcher.config.compose import Composer
from launcher.config.inputs import Paths
from launcher.config.override_lines import without_secrets
from launcher.config.remarks import PlanNotes
from launcher.config.run_values import JOB_NUMBER, RunValues
from launcher.config.schema import Config
from launcher.config.secrets import missing_secrets, references
from launcher.config.sources import search_path_of
from launcher.config.sweep import Sweep, key_of
from launcher.config.targets import allow_imports_from
from launcher.config.validate import validate
from launcher.config.values import Values, lookup
from launcher.errors import InputError, refuse
from launcher.experiment.folder import Experiment
from launcher.experiment.naming import hash_in, run_name
from launcher.experiment.origin import Origin, Provenance
from launcher.experiment.run import RunFolder
from launcher.launch.older_runs import older_run
from launcher.launch.problems import Problems
from launcher.tasks.bert.pretrained_settings import complete_task
from launcher.trainer.debug.hook_file import apply_hook_file, file_in_environment
from launcher.trainer.plan.planning import make_plan, on_smallest_pod
from launcher.trainer.plan.run_plan import RunPlan
from launcher.trainer.plan.schedules import try_own_schedule
from launcher.tuning.address import address_of

if TYPE_CHECKING:
    from launcher.tuning.applying import GoldenLayouts

WHOLE_SWEEP_KEYS = (
    *("workers", "wait", "env", "setup", "snapshot", "prepare_data", "after", "max_parallel"),
    *("context", "namespace", "slice", "zone", "project"),
)


@dataclass(frozen=True)
class Point:
    plan: RunPlan
    provenance: Provenance
    earlier: RunFolder | None = None  # its folder, if it has one already

    @property
    def config(self) -> Config:
        return self.plan.config

    @functools.cached_property
    def name(self) -> str:
        """A repeated command finds its run again, whatever has been tuned since."""
        if self.earlier:
            return self.earlier.path.name
        return run_name(self.identity, self.swept)

    @property
    def identity(self) -> Config:
        """The config that names the run."""
        remarks = self.plan.remarks
        return remarks.unnumbered or remarks.untuned or self.config

    def run_among(self, runs: Mapping[str, RunFolder]) -> RunFolder | None:
        """Its folder, among an experiment's runs by their hashes."""
        return runs.get(hash_in(self.name)) or older_run(self.identity, self.swept, runs)

    @property
    def swept(self) -> tuple[str, ...]:
        return self.provenance.swept

    @property
    def origin(self) -> Origin:
        return self.provenance.origin

    def moved(self, origin: Origin) -> "Point":
        """The same point, run from other code."""
        return Point(self.plan, dataclasses.replace(self.provenance, origin=origin), self.earlier)


@dataclass
class Planned:
    points: list[Point] = field(default_factory=list)
    problems: Problems = field(default_factory=Problems)
    duplicates: int = 0


class Planner:
    """`hosts` is the number of processes that the user's own mpiexec has started, if any.

    For one who is only looking, a preset's files may be missing.
    """

    def __init__(
        self,
        origin: Origin,
        hosts: int | None = None,
        config_dirs: Sequence[str] | None = None,
        found_files: Mapping[str, list[str]] | None = None,
        is_only_looking: bool = False,
    ) -> None:
        allow_imports_from(origin.import_dirs)
        if config_dirs is None:
            origin = with_search_path(origin)
        self.origin, self.hosts, self._is_only_looking = origin, hosts, is_only_looking
        folders = origin.config_dirs if config_dirs is None else config_dirs
        self.composer = Composer(folders, origin.config_name, origin.working_dir)
        self.paths = Paths(origin.working_dir, found_files)
        self._golden_layouts = functools.cache(self._open_golden_layouts)

    def plan(self, overrides: Sequence[str], run_values: RunValues | None = None) -> RunPlan:
        problems: list[str] = []
        remarks = PlanNotes()
        try:
            values = self.composer.compose(overrides, problems, remarks, run_values)
            if lookup(values, "cluster.kind") != "kubernetes":  # its pods read a Secret
                problems += missing_secrets(values)
            remarks.notes += _notes_on_secrets(values)
            file = lookup(values, "debug.config") or file_in_environment(values)
            remarks.warnings += self._follow_hook_file(values, file, remarks.typed, problems)
            plan = self._plan_values(values, problems, remarks)
            if (tuning := plan.config.tuning).golden is None:
                return plan
            typed = remarks.typed | set(map(key_of, overrides))
            return self._golden_layouts(tuning.db, tuning.golden).applied(plan, typed)
        except InputError as error:
            raise InputError(*map(remarks.traced_to_preset, error.problems)) from None

    def plan_amended(self, values: Values, problems: list[str], typed: Collection[str]) -> RunPlan:
        """For a frozen config, of which these keys have been changed."""
        if "debug.config" in typed:
            self._follow_hook_file(values, lookup(values, "debug.config"), typed, problems)
        return self._plan_values(values, problems, PlanNotes(typed=set(typed)), is_frozen=True)

    def _open_golden_layouts(self, db: str | None, version: int | str) -> "GoldenLayouts":
        address = address_of(db, self.origin.working_dir)
        from launcher.tuning.applying import GoldenLayouts

        return GoldenLayouts(address, version)

    def _follow_hook_file(
        self, values: Values, file: object, typed: Collection[str], problems: list[str]
    ) -> list[str]:
        if not (isinstance(file, str) and isinstance(values.get("debug"), dict)):
            return []
        try:
            return apply_hook_file(values, Path(self.paths.absolute(file)), typed)
        except InputError as error:
            problems += error.problems
            return []

    def _plan_values(
        self, values: Values, problems: list[str], remarks: PlanNotes, is_frozen: bool = False
    ) -> RunPlan:
        may_be_missing = remarks.from_preset if self._is_only_looking else ()
        remarks.missing_files = self.paths.freeze(values, problems, may_be_missing)
        if not is_frozen:
            _complete_task(values, problems, remarks)
        hardware = values.get("hardware")
        if self.hosts and isinstance(hardware, dict) and hardware.get("hosts") is None:
            hardware["hosts"] = self.hosts
        config = validate(values, problems)
        if config is None:
            raise InputError(*problems)
        plan = on_smallest_pod(make_plan(config, problems, remarks))
        try_own_schedule(config)
        return plan

    def recall_secrets(self, run: RunFolder) -> None:
        """For a resume: those that the user's YAML files hold are read from there again."""
        if any(missing_secrets(run.config().to_values())):
            with contextlib.suppress(InputError):  # the check names what is still missing
                self.composer.compose(run.provenance().overrides, [])

    def point(self, sweep: Sweep, chosen: Sequence[str], number: int = 0) -> Point:
        """`number` is its place in the sweep, for `${hydra:job.num}`."""
        overrides = tuple(map(without_secrets, sweep.overrides(chosen)))
        plan = self.plan(overrides)
        if plan.remarks.launch_values:
            # What depends on the rest of the command must not rename the run when that changes.
            typed_number = [line for line in overrides if key_of(line) == JOB_NUMBER]
            unnumbered = self.plan(overrides, RunValues.of(typed_number))
            plan.remarks.unnumbered = unnumbered.remarks.untuned or unnumbered.config
        point = Point(plan, Provenance(self.origin, overrides, tuple(chosen)))
        return self._numbered(point, number) if number and _needs_a_number(point) else point

    def _numbered(self, point: Point, number: int) -> Point:
        """The number joins its overrides, so that its command reproduces it."""
        overrides = (*point.provenance.overrides, f"{JOB_NUMBER}={number}")
        plan = self.plan(overrides)
        plan.remarks.unnumbered = point.identity
        return Point(plan, dataclasses.replace(point.provenance, overrides=overrides))

    def _all_numbered(self, points: list[Point]) -> list[Point]:
        """In an experiment that is continued, runs keep their numbers and new ones follow."""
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

    def points(self, sweep: Sweep, choices: Iterable[tuple[str, ...]]) -> Planned:
        return self.points_of((sweep, chosen) for chosen in choices)

    def points_of(self, choices: Iterable[tuple[Sweep, tuple[str, ...]]]) -> Planned:
        planned, hashes = Planned(), set()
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
        planned.points = _with_all_secrets(self._all_numbered(planned.points))
        refuse(_disagreements(planned.points))
        return planned


def with_search_path(origin: Origin) -> Origin:
    """The folders of the top-level config's `hydra.searchpath` count as config folders."""
    found = search_path_of(origin.config_dirs, origin.config_name, origin.working_dir)
    origin = dataclasses.replace(
        origin, config_dirs=(*dict.fromkeys([*origin.config_dirs, *found]),)
    )
    allow_imports_from(origin.import_dirs)
    return origin


def _needs_a_number(point: Point) -> bool:
    is_used = point.plan.remarks.launch_values & {"job.num", "job.id"}
    return bool(is_used) and JOB_NUMBER not in map(key_of, point.provenance.overrides)


def _notes_on_secrets(values: Values) -> list[str]:
    keys = ", ".join(dict.fromkeys(key for key, _ in references(values)))
    return [f"{keys}: kept secret, so not stored, and another value makes no new run"] * bool(keys)


def _with_all_secrets(points: list[Point]) -> list[Point]:
    """`cluster.env` holds for a whole sweep, so each job is given the secrets of all."""
    queued = [point.config for point in points if isinstance(point.config.cluster, Queue)]
    if len({getattr(config.cluster, "env", ()) for config in queued}) < 2:
        return points
    variables = sorted({name for config in queued for _, name in references(config.to_values())})

    def with_all(point: Point) -> Point:
        if not isinstance(cluster := point.config.cluster, Queue):
            return point
        env = (*(name for name in cluster.env if name not in variables), *variables)
        config = point.config.model_copy(
            update={"cluster": cluster.model_copy(update={"env": env})}
        )
        return dataclasses.replace(point, plan=dataclasses.replace(point.plan, config=config))

    return [*map(with_all, points)]


def _complete_task(values: Values, problems: list[str], remarks: PlanNotes) -> None:
    source = lookup(values, "task.init_from")
    is_refused = any(problem.startswith("task.init_from") for problem in problems)
    is_there = not is_refused and source not in remarks.missing_files
    if isinstance(values.get("task"), dict):
        try:
            chosen = [*remarks.typed, *remarks.written, *remarks.from_preset]
            remarks.notes += complete_task(values["task"], chosen, is_there)
        except InputError as error:
            problems += error.problems


def by_program(points: Sequence[Point]) -> list[Point]:
    """With those that share a program next to each other."""
    programs: dict[str, list[Point]] = {}
    for point in points:
        programs.setdefault(point.plan.program.key, []).append(point)
    return [point for sharing in programs.values() for point in sharing]


def _disagreements(points: Sequence[Point]) -> Iterator[str]:
    def whole_sweep_settings(config: Config) -> dict[str, object]:
        return {
            "name": config.name,
            "output_dir": config.output_dir,
            "search": config.search,
            "cluster": config.cluster.kind,
            **{f"cluster.{key}": getattr(config.cluster, key, None) for key in WHOLE_SWEEP_KEYS},
        }

    for point in points[1:]:
        first, own = map(whole_sweep_settings, (points[0].config, point.config))
        for key in first:
            if first[key] != own[key]:
                yield f"{key}: differs between points, and holds for a whole sweep; give one value"
