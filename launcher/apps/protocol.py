"""`App`: how the launch half has a run planned, checked and carried out, without knowing it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from launcher import plugins
from launcher.config.compose import Composer
from launcher.config.context import PlanContext
from launcher.config.goals import ResultRules
from launcher.config.inputs import Paths
from launcher.config.schema import Config, app_name_of, kind_of
from launcher.config.task import TaskSettings
from launcher.config.values import Values
from launcher.errors import InputError
from launcher.experiment.origin import Origin
from launcher.experiment.run import RunFolder
from launcher.experiment.spec import RunSpec

if TYPE_CHECKING:
    from rich.console import Console

    from launcher.workers.process_group import ProcessGroup
    from launcher.workers.requests import Reply
    from launcher.workers.worker import AppWorker

# The app that runs a command which follows `--`.
COMMAND_APP = "hydra_app"
# Applies override lines to a frozen config's values.
Amend = Callable[[Values, Sequence[str]], Values]


class App(ABC):
    """What a kind of run does. One is found by its entry point in `launcher.apps`.

    `tasks`, `plan`, `worker` and `show` are all that an app needs. Every method but `worker` runs
    in the launcher, which may have none of the run's libraries.
    """

    schema: ClassVar[type[Config]] = Config  # with the sections that it adds
    composer: ClassVar[type[Composer]] = Composer
    result_rules: ClassVar[ResultRules] = ResultRules()

    @classmethod
    @abstractmethod
    def tasks(cls) -> Mapping[str, type[TaskSettings]]:
        """The options of the `task` group that it runs, with their schemas."""

    @abstractmethod
    def plan(self, config: Config, context: PlanContext) -> RunSpec:
        """Raises an `InputError` with every problem that the config alone shows."""

    @abstractmethod
    def worker(self, process_group: "ProcessGroup") -> "AppWorker":
        """Its side in a worker process, which serves one run after another."""

    @abstractmethod
    def show(self, spec: RunSpec, console: "Console", compiled: Any) -> None:
        """Print a plan for people to read. `compiled` is what `compile` gave, or None."""

    def command_composer(self, config_dirs: Sequence[str], origin: Origin) -> Composer:
        """For the app named by `COMMAND_APP`: composes the points of `origin.app_command`."""
        raise NotImplementedError

    def freeze(
        self, values: Values, paths: Paths, context: PlanContext, problems: list[str], is_new: bool
    ) -> None:
        """Settle what depends on files, before the values are validated."""
        awaited = context.waiting.experiment if context.waiting else None
        context.missing_files = paths.freeze(values, problems, context.may_be_missing, awaited)

    def refine(self, spec: RunSpec, working_dir: str, is_new: bool) -> RunSpec:
        """Make the choices that are frozen with a run. A stored config has made them already."""
        return spec

    def is_refined_by_check(self, spec: RunSpec) -> bool:
        """Whether `refine_checked` may change the spec."""
        return False

    def refine_checked(self, spec: RunSpec, checked: "Reply") -> RunSpec:
        """The same for a new run, with what checking it has found. It has to keep its identity."""
        return spec

    def compile(self, spec: RunSpec, origin: Origin) -> Any:
        """For `plan --compile`: a dataclass that says how much memory the run needs."""
        raise InputError(
            f"--compile: task={kind_of(spec.config.task)} has no step to compile; leave it out"
        )

    def problems_before_submitting(self, spec: RunSpec, origin: Origin) -> list[str]:
        """The slow checks that are worth making only for a run that will wait in a queue."""
        return []

    def disk_bytes(self, spec: RunSpec, checked: "Reply") -> int:
        """An estimate of what the finished run keeps on disk."""
        return 0

    def amend(
        self, spec: RunSpec, earlier: Sequence[str], overrides: Sequence[str], apply: Amend
    ) -> tuple[Values, Sequence[str]]:
        """A stored run's values after a resume's overrides, and the lines that were applied."""
        return apply(spec.config.to_values(), overrides), overrides

    def may_carry(self, overrides: Sequence[str]) -> bool:
        """Whether keys that interpolate these overrides may follow them in a resume."""
        return True

    def resume_problems(self, before: RunSpec, after: RunSpec) -> Iterator[str]:
        """Why a run cannot go on with a config in which only resumable keys have changed."""
        yield from ()

    def review_resume(self, spec: RunSpec, run: RunFolder, checked: "Reply") -> Iterator[str]:
        """Warnings for a checked run that goes on. Raises an `InputError` if it cannot."""
        yield from ()


class Apps:
    """The installed apps. Each is made once, and may remember what it has looked up."""

    def __init__(self) -> None:
        self._made: dict[str, App] = {}

    def named(self, name: str) -> App:
        if name not in self._made:
            self._made[name] = plugins.load(plugins.APPS, name)()
        return self._made[name]

    def for_task(self, task: object) -> App:
        return self.named(app_name_of(task))


def plan_stored(config: Config, context: PlanContext | None = None) -> RunSpec:
    """The spec of a config that was frozen before."""
    return Apps().for_task(config.task).plan(config, context or PlanContext())
