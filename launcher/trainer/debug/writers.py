"""Where a run's saved tensors go: its store, and TensorBoard if the hook asks for that."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from launcher.errors import RunError
from launcher.experiment.folder import Experiment
from launcher.experiment.run import RunFolder, RunWriter
from launcher.trackers.event_file import EventFile, new_name
from launcher.trackers.tracker import ErrorGuard
from launcher.trainer.config.schema import TrainerConfig
from launcher.trainer.debug.collections import ALWAYS_WHOLE, Collection
from launcher.trainer.debug.selection import Selection
from launcher.trainer.debug.store import SavedStep, StoreWriter
from launcher.trainer.debug.tensors import Tensor, TensorSummaries
from launcher.trainer.outputs import add_notes


class TensorWriter:
    def __init__(self, config: TrainerConfig, writer: RunWriter, first_global_step: int) -> None:
        folder, board = writer.folder, config.debug.hook.tensorboard_dir
        try:
            if config.debug.output_dir:
                _link(writer, Path(config.debug.output_dir, _own_name(folder)))
            self._store = StoreWriter(
                folder.tensors, first_global_step, config.cluster.lease_seconds
            )
        except OSError as error:
            raise RunError(
                f"the tensors cannot be saved in {error.filename} ({error.strerror}); set "
                "debug.output_dir to a folder that can be written"
            ) from None
        events = Path(board, _own_name(folder)) if board else folder.tensors / "tensorboard"
        self._board = _Board(writer, events, first_global_step)

    def add(
        self,
        saved: SavedStep,
        selection: Selection,
        due: Mapping[Tensor, Sequence[Collection]],
        summaries: TensorSummaries,
    ) -> None:
        due = {tensor: own for tensor, own in due.items() if tensor.name in summaries}
        entries = [
            e for x, own in due.items() for e in selection.entries(x, own, summaries[x.name])
        ]
        if entries:
            self._store.add(saved, entries)
        if selection.has_tensorboard:
            self._board.add_summaries(saved, due, summaries)

    def close(self) -> None:
        try:
            self._board.close()
        finally:
            self._store.close()


class _Board(ErrorGuard):
    """An event file for each mode."""

    def __init__(self, writer: RunWriter, folder: Path, first_step: int) -> None:
        super().__init__("the debugger's TensorBoard", writer)
        self._folder, self._first_step = folder, first_step
        self._events: dict[str, EventFile] = {}

    def add_summaries(
        self,
        saved: SavedStep,
        due: Mapping[Tensor, Sequence[Collection]],
        summaries: TensorSummaries,
    ) -> None:
        if self.has_failed or self._writer.is_lost or not due:
            return
        with self.noting_errors():
            events, step = self._events_of(saved.mode), saved.global_step
            for tensor, collections in due.items():
                summary = summaries[tensor.name]
                for collection in collections:
                    tag = f"{collection.name}/{tensor.name}"
                    scalars = {f"{tag}/{name}": summary[name] for name in collection.reductions}
                    if (value := summary.value) is not None:
                        if collection.name in ALWAYS_WHOLE and value.size == 1:
                            scalars[tag] = float(value.item())
                        elif collection.saves_histogram:
                            events.add_histogram(tag, np.asarray(value), step)
                    if scalars:
                        events.add_scalars(scalars, step)
            events.flush()

    def close(self) -> None:
        with self.noting_errors():
            for events in self._events.values():
                events.close()

    def _events_of(self, mode: str) -> EventFile:
        if mode not in self._events:
            (self._folder / mode).mkdir(parents=True, exist_ok=True)
            file = self._folder / mode / new_name(self._writer.status.attempts)
            self._events[mode] = EventFile(file, self._first_step)
        return self._events[mode]


def _own_name(folder: RunFolder) -> str:
    """Runs of other experiments may share the folder, and the name."""
    experiment = Experiment(folder.path.parents[1])
    identity = f"{experiment.created} {experiment.path.name}"
    digest = hashlib.sha256(identity.encode()).hexdigest()[:6]
    return f"{experiment.path.name}-{digest}-{folder.path.name}"


def _link(writer: RunWriter, target: Path) -> None:
    """So that the run's folder always leads to its tensors."""
    link = writer.folder.tensors
    if link.exists() and link.resolve() != target.resolve():
        add_notes(writer, [f"debug.output_dir: the tensors go on in {link.resolve()}, as so far"])
    elif not link.exists():
        target.mkdir(parents=True, exist_ok=True)
        (scratch := writer.scratch()).symlink_to(target)
        writer.commit(scratch, link)
