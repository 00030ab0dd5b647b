"""`Tracker`, and the group of trackers that one attempt at a run reports to.

Trackers show copies of what metrics.jsonl holds, so their errors fail no run.
"""

import copy
import dataclasses
import hashlib
import importlib.util
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from launcher import plugins
from launcher.config.app_lines import as_typed
from launcher.config.fields import Text
from launcher.config.hiding import Hider
from launcher.config.schema import Config
from launcher.config.secrets import masked
from launcher.config.sweep import key_of
from launcher.config.values import Values, format_value, lookup
from launcher.errors import Problem, disk_fault, needs_extra
from launcher.experiment.folder import Experiment
from launcher.experiment.metrics import Line
from launcher.experiment.run import RunWriter, Status
from launcher.experiment.spec import RunSpec
from launcher.wording import first_line

if TYPE_CHECKING:
    import numpy as np

logger = logging.getLogger(__name__)

Weights = Iterable[tuple[str, "np.ndarray"]]


@dataclasses.dataclass(frozen=True)
class TrackedRun:
    """What a tracker is told about a run. Secrets stand in it only as `${secret:VARIABLE}`."""

    spec: RunSpec
    writer: RunWriter

    @property
    def folder(self) -> Path:
        return self.writer.folder.path

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def experiment(self) -> str:
        """The experiment's name, or else its date and time."""
        return self.spec.config.name or "/".join(self.folder.parts[-4:-2])

    @property
    def id(self) -> str:
        """The same in all attempts, and different for a run that starts over in this folder."""
        provenance = self.writer.folder.provenance()
        identity = f"{Experiment(self.folder.parents[1]).created} {self.folder}"
        if provenance.launch:  # after --restart
            identity += f" {provenance.launch}"
        if (version := min([*provenance.earlier_versions, provenance.origin.version])) > 1:
            identity += f" version {version}"
        return hashlib.sha256(identity.encode()).hexdigest()[:16]

    @property
    def config(self) -> Values:
        return self.spec.config.to_values()

    @property
    def params(self) -> Values:
        """The hyperparameters and the swept keys, by dotted key."""
        config, params = self.config, self.spec.params()
        for line in self.writer.folder.provenance().swept:
            value = lookup(config, key := key_of(line), {})
            params[as_typed(key)] = line.partition("=")[2] if isinstance(value, dict) else value
        # A run from an earlier release has its secrets as they were typed.
        return {key: Hider().in_value(value, key) for key, value in params.items()}


class Tracker:
    """A place that shows a run's metrics. One is found by its entry point in `launcher.trackers`.

    The entry point's name gives it the key `log.<name>`, and a true value there turns it on. It is
    made anew for each attempt, in the first process of the run. Every command imports its module,
    so it imports its own library only inside its methods.
    """

    title: ClassVar[str] = ""  # its name in messages, if not that of its key
    key_type: ClassVar[Any] = Text | None
    key_default: ClassVar[Any] = None
    key_help: ClassVar[str] = ""
    key_is_path: ClassVar[bool] = False  # if so, it is made absolute at launch
    requires: ClassVar[Sequence[str]] = ()  # modules without which `plan` refuses the key
    extra: ClassVar[str | None] = None  # the launcher's own extra that installs them
    # If so, a full disk does fail the run, since its checkpoints would be next.
    writes_only_to_the_run: ClassVar[bool] = False
    # Folders of the run that it writes to unasked, which says nothing about the run's progress.
    busy_folders: ClassVar[Sequence[str]] = ()

    def __init__(self, value: Any, run: TrackedRun) -> None:
        """Called as the attempt begins. `value` is that of its key."""
        self.value, self.run = value, run

    def start(self, first_step: int) -> None:
        """Called before the first lines. Earlier attempts' steps from this one on are void."""

    def add_lines(self, lines: Sequence[Line]) -> None:
        """Each line is a dict of numbers with a `step`. The run waits for this call."""
        raise NotImplementedError(f"{type(self).__name__} should define add_lines")

    def replace_lines(self, lines: Sequence[Line]) -> None:
        """Show these in place of all lines so far, if this tracker can take values back."""

    def add_weights(self, weights: Weights, step: int) -> None:
        """Called at each checkpoint, with `log.histograms=true`."""

    def close(self, status: Status) -> None:
        """Called as the attempt ends, also after an error in another method.

        The state is `lost` if another process has taken the run over.
        """


class ErrorGuard:
    """Turns a tracker's first error into a note in the run's status."""

    def __init__(self, title: str, writer: RunWriter) -> None:
        self._title, self._writer = title, writer
        self.has_failed = False

    @contextmanager
    def noting_errors(self, raises_disk_faults: bool = True) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:  # some clients exit for want of a login
            if raises_disk_faults and disk_fault(error):
                raise
            is_first, self.has_failed = not self.has_failed, True
            if is_first and not self._writer.is_lost:
                cause = masked(first_line(f"{type(error).__name__}: {error}"))
                note = f"{self._title} failed ({cause}) and may lack metrics; metrics.jsonl has all"
                logger.warning("%s", note)
                self._writer.add_notes(note)


class Trackers:
    """The trackers of one attempt. After an error, one gets nothing more until it is closed.

    Each is given its own copy of the lines and the status, and so may change them.
    """

    def __init__(self) -> None:
        self._open: list[tuple[Tracker, ErrorGuard]] = []

    def open(self, spec: RunSpec, writer: RunWriter) -> None:
        for name, value, kind in _turned_on(spec.config):
            guard = ErrorGuard(kind.title or f"log.{name}", writer)
            with guard.noting_errors(raises_disk_faults=False):
                self._open.append((kind(value, TrackedRun(spec, writer)), guard))

    @property
    def busy_folders(self) -> list[str]:
        return [name for tracker, _ in self._open for name in tracker.busy_folders]

    def start(self, first_step: int) -> None:
        self._for_each(lambda tracker: tracker.start(first_step))

    def __call__(self, line: Line) -> None:
        self.add_lines([line])

    def add_lines(self, lines: Sequence[Line]) -> None:
        self._for_each(lambda tracker: tracker.add_lines([*map(dict, lines)]))

    def replace_lines(self, lines: Sequence[Line]) -> None:
        self._for_each(lambda tracker: tracker.replace_lines([*map(dict, lines)]))

    def add_weights(self, weights: Callable[[], Weights], step: int) -> None:
        self._for_each(lambda tracker: tracker.add_weights(weights(), step))

    def close(self, status: Status) -> None:
        while self._open:
            tracker, guard = self._open.pop()
            with guard.noting_errors(raises_disk_faults=False):
                tracker.close(copy.deepcopy(status))

    def _for_each(self, call: Callable[[Tracker], None]) -> None:
        for tracker, guard in self._open:
            if not guard.has_failed:
                with guard.noting_errors(tracker.writes_only_to_the_run):
                    call(tracker)


def check_trackers(config: Config) -> Iterator[str]:
    """A problem for each tracker that is turned on and lacks its library. None is imported."""
    for name, value, kind in _turned_on(config):
        if missing := [x for x in kind.requires if not _is_installed(x)]:
            advice = f"needs the module {missing[0]}; install it, or leave the key out"
            advice = needs_extra(kind.extra) if kind.extra else advice
            yield Problem(f"log.{name}={format_value(value)}: {advice}", f"log.{name}")


def _is_installed(module: str) -> bool:
    """A mere folder of that name, such as a project's wandb/ with its logs, does not count."""
    found = importlib.util.find_spec(module.partition(".")[0])
    return found is not None and ("." in module or found.origin is not None)


def _turned_on(config: Config) -> Iterator[tuple[str, Any, type[Tracker]]]:
    for name in plugins.entry_points(plugins.TRACKERS):
        if value := getattr(config.log, name):
            yield name, value, plugins.load(plugins.TRACKERS, name)
