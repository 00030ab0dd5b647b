"""Finding the logs that a program writes in its run's folder, and naming their metrics."""

import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from launcher.apps.program.log_readers import CsvReader, EventReader, Row
from launcher.config.goals import SPLIT_WORDS
from launcher.errors import InputError
from launcher.experiment.checkpoint_files import program_files
from launcher.experiment.run import RunFolder
from launcher.trackers.event_file import OWN_FILES

MIN_SCAN_PAUSE_SECONDS = 0.5
MAX_SCAN_TIME_FRACTION = 0.02
# What differs between two folders that a logger opens for the same curves.
NUMBERING = re.compile(r"version_\d+|[^/]*\d\d[-_:]\d\d[-_:]\d\d[^/]*|\d{8,}")
# PyTorch ends an event file's name with the process and a counter.
WRITING_PROCESS = re.compile(r"\.(\d+)\.\d+(\.v2)?$")

Reader = CsvReader | EventReader


class LogFiles:
    """The TensorBoard event files and each metrics.csv under a run's folder.

    `last_steps` says how far each metric has been recorded in earlier attempts.
    """

    def __init__(
        self, run: RunFolder, last_steps: Mapping[str, int], note: Callable[[str], None]
    ) -> None:
        self._run, self._note = run, note
        self._readers: dict[Path, Reader] = {}
        self._owners: dict[str, tuple[type, str]] = {}  # the logger that has each metric's name
        self._scan_due = 0.0
        self.other_ranks: Collection[int] = ()
        self.has_grown = False  # at the last read
        self._left_over = list(self._unrecorded(last_steps))
        self._owners.clear()

    def new_rows(self, is_complete: bool) -> list[Row]:
        if is_complete or time.monotonic() >= self._scan_due:
            self._scan()
        before = self._position()
        rows, self._left_over = self._left_over, []
        for file in self._readers:
            rows += self._read(file, is_complete)
        self.has_grown = self._position() != before
        return rows

    def _position(self) -> int:
        return sum(reader.position for reader in self._readers.values())

    def _unrecorded(self, last_steps: Mapping[str, int]) -> Iterator[Row]:
        """What the last attempt logged after its worker was killed. All else of it is skipped."""
        self._scan()
        recorded = self._run.metrics_file
        for file, reader in self._readers.items():
            is_newer = last_steps and file.stat().st_mtime_ns > recorded.stat().st_mtime_ns
            while is_newer and (rows := self._read(file)):
                for step, values in rows:
                    yield step, {k: x for k, x in values.items() if step > last_steps.get(k, -1)}
            reader.skip()

    def _scan(self) -> None:
        started = time.monotonic()
        found = [x for x in program_files(self._run.path) if x not in self._readers]
        # Of two loggers with the same values, the one that keeps all their digits comes first.
        self._readers |= {x: CsvReader(x) for x in sorted(found) if x.name.lower() == "metrics.csv"}
        self._readers |= {x: EventReader(x) for x in sorted(filter(self._is_event_file, found))}
        pause = (time.monotonic() - started) / MAX_SCAN_TIME_FRACTION
        self._scan_due = started + max(pause, MIN_SCAN_PAUSE_SECONDS)

    def _is_event_file(self, file: Path) -> bool:
        if "tfevents" not in file.name:
            return False
        is_ours = file.parent == self._run.tensorboard and file.match(OWN_FILES)
        found = WRITING_PROCESS.search(file.name)
        return not (is_ours or (found and int(found[1]) in self.other_ranks))

    def _read(self, file: Path, is_complete: bool = False) -> list[Row]:
        rows: list[Row] = []
        try:
            with suppress(OSError):  # it is being replaced, or has been deleted
                rows = self._readers[file].new_rows(is_complete)
        except InputError as error:
            self._note(f"{file.relative_to(self._run.path)} was not read: it {error}")
        tags = dict.fromkeys(tag for _, values in rows for tag in values if tag != "step")
        names = {tag: name for tag in tags if (name := self._name(tag, file))}
        return [(step, {names[k]: x for k, x in row.items() if k in names}) for step, row in rows]

    def _name(self, tag: str, file: Path) -> str | None:
        """A metric's name. None if a logger of the other format has given the same already."""
        folder, flat = file.parent.name, tag.replace("/", "_")
        if folder.startswith(f"{flat}_"):  # PyTorch's add_scalars
            tag = f"{tag}/{folder.removeprefix(f'{flat}_')}"
        elif folder in SPLIT_WORDS and not tag.startswith(folder):  # as Keras logs
            tag = f"{folder}/{tag}"
        place = NUMBERING.sub("", str(file.parent.relative_to(self._run.path))).strip("/")
        kind, first = self._owners.setdefault(tag, (type(self._readers[file]), place))
        if not isinstance(self._readers[file], kind):
            return None
        return tag if first == place else f"{place.removeprefix('hydra/')}/{tag}"
