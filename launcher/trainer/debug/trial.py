"""Reading saved tensors, with the names and methods of SageMaker Debugger's `create_trial`."""

import json
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, cast, get_args

import ml_dtypes  # noqa: F401  (it teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from launcher.errors import InputError, nearest
from launcher.experiment.files import read_versioned
from launcher.experiment.lease import live_owner
from launcher.trainer.debug import store
from launcher.trainer.debug.collections import Mode
from launcher.trainer.debug.reductions import on_host
from launcher.trainer.debug.settings import REDUCTIONS
from launcher.trainer.debug.store import SavedStep

POLL_SECONDS = 0.5


class StoredEntry(NamedTuple):
    """What a step's file says of one tensor."""

    name: str
    worker: str
    shape: tuple[int, ...]
    collections: list[str]
    reductions: dict[str, float]
    has_value: bool


Step = dict[str, dict[str, StoredEntry]]  # by name, then by worker


class TensorUnavailable(LookupError):
    """No tensor has this name, or this was not saved of it at this step."""


class StepUnavailable(LookupError):
    """This step was not saved, or not yet."""


def create_trial(path: str | Path) -> "Trial":
    """Open a run's tensors, from its folder or theirs. The run may still be going on."""
    given = Path(path).expanduser()
    runs = [given, given / "tensors", *sorted(given.glob("runs/*/tensors"))]
    found = [folder for folder in runs if (folder / store.DESCRIPTION).is_file()]
    if not found:
        raise InputError(f"{path}: has no saved tensors; name a run that had debug=health or full")
    if len(found) > 1:
        raise InputError(f"{path}: has {len(found)} runs; name one, such as {found[0].parent}")
    try:
        read_versioned(found[0] / store.DESCRIPTION, store.FORMAT_VERSION)
    except ValueError as error:
        raise InputError(f"{found[0] / store.DESCRIPTION}: is damaged ({error})") from None
    return Trial(found[0])


def _mode(mode: Any) -> Mode:
    """A name in any letter case, or a member of smdebug's `modes`."""
    name = str(getattr(mode, "name", mode)).upper()
    if name not in get_args(Mode):
        raise ValueError(f"mode {mode}: should be one of {', '.join(get_args(Mode))}")
    return cast(Mode, name)


class Trial:
    """A run's saved tensors. The mode GLOBAL means the steps of all modes, counted together."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._index_stamp: object = None
        self._index: dict[Mode, dict[int, SavedStep]] = {}
        self._read: dict[SavedStep, Step] = {}

    @property
    def loaded_all_steps(self) -> bool:
        """False while a run is writing here."""
        return live_owner(self.path / store.LEASE) is None

    def modes(self) -> list[Mode]:
        return [mode for mode in get_args(Mode) if mode != "GLOBAL" and self._saved(mode)]

    def steps(self, mode: Any = "GLOBAL") -> list[int]:
        return sorted(self._saved(mode))

    def tensor_names(
        self,
        *,
        step: int | None = None,
        mode: Any = "GLOBAL",
        regex: str | None = None,
        collection: str | None = None,
    ) -> list[str]:
        steps = self._saved(mode).values() if step is None else [self._find(step, mode)]
        return sorted(
            {
                entry.name
                for entry in self._entries(steps)
                if (regex is None or re.search(regex, entry.name))
                and (collection is None or collection in entry.collections)
            }
        )

    def has_tensor(self, name: str) -> bool:
        return any(name in self._step(saved) for saved in self._saved("GLOBAL").values())

    def tensor(self, name: str) -> "SavedTensor":
        if not self.has_tensor(name):
            names = self.tensor_names()
            hint = f"; did you mean {nearest(name, names)}?" if names else ""
            raise TensorUnavailable(f"no tensor is called {name}{hint}")
        return SavedTensor(self, name)

    def collections(self) -> list[str]:
        entries = self._entries(self._saved("GLOBAL").values())
        return sorted({name for entry in entries for name in entry.collections})

    def workers(self) -> list[str]:
        return sorted({entry.worker for entry in self._entries(self._saved("GLOBAL").values())})

    def global_step(self, mode: Any, mode_step: int) -> int:
        return self._find(mode_step, mode).global_step

    def mode(self, global_step: int) -> Mode:
        return self._find(global_step, "GLOBAL").mode

    def mode_step(self, global_step: int) -> int:
        return self._find(global_step, "GLOBAL").step

    def has_passed_step(self, step: int, mode: Any = "GLOBAL") -> bool:
        return max(self._saved(mode), default=-1) >= step

    def wait_for_steps(self, steps: Iterable[int], mode: Any = "GLOBAL") -> None:
        """Raises `StepUnavailable` if the run passes one by, or ends before it."""
        for step in steps:
            while not (self.loaded_all_steps or self.has_passed_step(step, mode)):
                time.sleep(POLL_SECONDS)
            self._find(step, mode)

    def _saved(self, mode: Any) -> dict[int, SavedStep]:
        index = self.path / store.INDEX
        stamp = index.exists() and ((stat := index.stat()).st_ino, stat.st_size, stat.st_mtime_ns)
        if stamp != self._index_stamp:
            if not (stamp and isinstance(old := self._index_stamp, tuple) and old[0] == stamp[0]):
                self._read = {}  # a resumed run starts a new index, and may redo steps
            self._index_stamp, self._index = stamp, {each: {} for each in get_args(Mode)}
            for saved, _ in store.read_index(self.path):
                if saved:
                    self._index[saved.mode][saved.step] = saved
                    self._index["GLOBAL"][saved.global_step] = saved
        return self._index[_mode(mode)]

    def _find(self, step: int, mode: Any) -> SavedStep:
        if (saved := self._saved(mode).get(step)) is None:
            is_to_come = not (self.loaded_all_steps or self.has_passed_step(step, mode))
            ending = "has not been reached yet" if is_to_come else "was not saved"
            raise StepUnavailable(f"{_mode(mode)} step {step} {ending}")
        return saved

    def _entries(self, steps: Iterable[SavedStep]) -> list[StoredEntry]:
        return [e for saved in steps for own in self._step(saved).values() for e in own.values()]

    def _step(self, saved: SavedStep) -> Step:
        if saved not in self._read:
            with self._open(saved) as file:
                numbers = iter(file.get_tensor(store.REDUCTIONS_KEY).tolist())
                table = json.loads(file.metadata()["tensors"])
                keys = set(file.keys())
            step = self._read[saved] = {}
            for name, worker, shape, collections, names in table:
                stored = {each: next(numbers) for each in names}
                has_value = store.value_key(worker, name) in keys
                entry = StoredEntry(name, worker, tuple(shape), collections, stored, has_value)
                step.setdefault(name, {})[worker] = entry
        return self._read[saved]

    def _open(self, saved: SavedStep) -> Any:
        try:
            return safe_open(self.path / saved.file_name, "numpy")
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"{self.path / saved.file_name}: cannot be read ({error}); if the run is being "
                f"resumed try again, or else restore it or take its line out of {store.INDEX}"
            ) from None


class SavedTensor:
    """One tensor, over the steps. `worker` defaults to the first; what replicas share, all have."""

    def __init__(self, trial: Trial, name: str) -> None:
        self._trial, self.name = trial, name

    def steps(self, mode: Any = "GLOBAL") -> list[int]:
        saved = sorted(self._trial._saved(mode).items())
        return [step for step, each in saved if self.name in self._trial._step(each)]

    def prev_steps(self, step: int, n: int, mode: Any = "GLOBAL") -> list[int]:
        """The last `n` saved steps up to and including this one."""
        return [each for each in self.steps(mode) if each <= step][::-1][:n][::-1]

    def workers(self, step: int, mode: Any = "GLOBAL") -> list[str]:
        return list(self._by_worker(step, mode))

    def shape(self, step: int, mode: Any = "GLOBAL", worker: str | None = None) -> tuple[int, ...]:
        return self._entry(step, mode, worker).shape

    def has_value(self, step: int, mode: Any = "GLOBAL") -> bool:
        return self._entry(step, mode, None).has_value

    def value(self, step: int, mode: Any = "GLOBAL", worker: str | None = None) -> np.ndarray:
        entry = self._entry(step, mode, worker)
        if not self.has_value(step, mode):
            saved = ", ".join(entry.reductions) or "its shape"
            raise TensorUnavailable(f"of {self.name}, step {step} has only {saved}")
        with self._trial._open(self._trial._find(step, mode)) as file:
            return file.get_tensor(store.value_key(entry.worker, self.name))

    def values(self, mode: Any = "GLOBAL", worker: str | None = None) -> dict[int, np.ndarray]:
        steps = (step for step in self.steps(mode) if self.has_value(step, mode))
        return {step: self.value(step, mode, worker) for step in steps}

    def reduction_value(
        self,
        step: int,
        name: str,
        mode: Any = "GLOBAL",
        worker: str | None = None,
        abs: bool = False,
    ) -> float:
        """The stored reduction, or else one of the value. `l2` and `l2_norm` are the same."""
        name = "abs_" * abs + name + "_norm" * name.endswith(("l1", "l2"))
        if name not in REDUCTIONS:
            raise ValueError(f"{name} is no reduction; did you mean {nearest(name, REDUCTIONS)}?")
        if name in (stored := self._entry(step, mode, worker).reductions):
            return stored[name]
        return float(on_host([name], self.value(step, mode, worker))[name])

    def reduction_values(
        self, step: int, mode: Any = "GLOBAL", worker: str | None = None
    ) -> dict[tuple[str, bool], float]:
        """The stored reductions, by (name, abs)."""
        return {
            (name.removeprefix("abs_").removesuffix("_norm"), name.startswith("abs_")): value
            for name, value in self._entry(step, mode, worker).reductions.items()
        }

    def reductions(self, name: str, mode: Any = "GLOBAL") -> dict[int, float]:
        """One reduction by step, wherever it is stored or can be worked out."""
        curve = {}
        for step in self.steps(mode):
            with suppress(TensorUnavailable):
                curve[step] = self.reduction_value(step, name, mode)
        return curve

    def _by_worker(self, step: int, mode: Any) -> dict[str, StoredEntry]:
        if not (entries := self._trial._step(self._trial._find(step, mode)).get(self.name)):
            raise TensorUnavailable(f"{self.name} was not saved at {_mode(mode)} step {step}")
        return entries

    def _entry(self, step: int, mode: Any, worker: str | None) -> StoredEntry:
        entries = self._by_worker(step, mode)
        if worker is None or (len(entries) == 1 and worker in self._trial.workers()):
            return next(iter(entries.values()))
        if worker not in entries:
            raise TensorUnavailable(f"there is no {worker}; there are {', '.join(entries)}")
        return entries[worker]
