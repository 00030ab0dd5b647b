"""Compiling the programs of a sweep, each once, to see whether they fit their devices."""

from collections.abc import Sequence

from launcher.config.cluster import Queue
from launcher.errors import InputError, RunError
from launcher.experiment.origin import Origin
from launcher.launch.launch import Launch
from launcher.launch.points import Point
from launcher.trainer.offline_compile import can_compile_offline, compile_plan
from launcher.trainer.plan.run_plan import RunPlan
from launcher.wording import counted
from launcher.workers.requests import MemoryReport

WAY_PAST = "cluster.check_memory=false submits without compiling"


class MemoryChecks:
    def __init__(self) -> None:
        self.reports: dict[str, MemoryReport] = {}  # of the programs that fit, by their keys
        self._problems: dict[tuple[str, Origin], list[str]] = {}

    def problems(self, point: Point) -> list[str]:
        """Why the point's step, or that of the validation after it, does not fit or compile."""
        plan, origin = point.plan, point.provenance.origin
        found = self._of_program(plan, origin)
        if found or not (plan.validation and plan.layout.machine.is_described):
            return found
        return [f"validation: {each}" for each in self._of_program(plan.validation, origin)]

    def _of_program(self, plan: RunPlan, origin: Origin) -> list[str]:
        key = plan.program.key
        if (key, origin) not in self._problems:
            try:
                self.reports[key] = compile_plan(plan, origin)
            except InputError as error:
                self._problems[key, origin] = error.problems
        return self._problems.setdefault((key, origin), [])


def points_that_fit(launch: Launch, points: Sequence[Point]) -> list[Point]:
    """Before a queued launch submits. The others refuse it, or --skip-invalid leaves them out."""
    fitting = []
    for point, problems in zip(points, _problems_before_submitting(points), strict=True):
        launch.problems.add(point.swept, problems)
        fitting += [] if problems else [point]
    if len(fitting) < len(points) and not (launch.skip_invalid and fitting):
        raise InputError(*launch.problems.describe())
    return fitting


def _problems_before_submitting(points: Sequence[Point]) -> list[list[str]]:
    """One list for each point. It is empty also where this machine cannot tell."""
    checks, programs = MemoryChecks(), {p.plan.program.key for p in points if _is_checked(p)}
    if programs:
        print(f"compiling {counted(len(programs), 'program')} to check the memory", flush=True)
    try:
        found = [checks.problems(point) if _is_checked(point) else [] for point in points]
    except RunError as error:
        raise RunError(f"{error}\n{WAY_PAST}") from None
    return [[f"{problem}\n    {WAY_PAST}" for problem in problems] for problems in found]


def _is_checked(point: Point) -> bool:
    cluster, plan = point.config.cluster, point.plan
    is_wanted = isinstance(cluster, Queue) and cluster.check_memory and not plan.is_script
    return is_wanted and can_compile_offline(plan.layout.machine)
