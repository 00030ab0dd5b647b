"""`task.init_from`: reading the weights, matching them with the task's parameters, and keeping
what else the run takes from there, so that it resumes and exports without that source.

A run's checkpoints hold the weights. Its folder `init_from/` holds the sidecar files, such as a
vocabulary, and the source's tensors if the user's task has stored anything in `import_weights`.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from launcher.config import pretrained, remote
from launcher.config.task import LAYERS, TaskSettings
from launcher.errors import InputError, refuse
from launcher.experiment.run import RunFolder
from launcher.experiment.run_result import result_weights
from launcher.tasks.protocol import BaseTask, Tensors
from launcher.tasks.settings import sidecar_files
from launcher.trainer.checkpoints import store as checkpoints
from launcher.trainer.checkpoints.pieces import Damaged, StoredArray, StoredLayer
from launcher.trainer.checkpoints.weight_files import read_weights
from launcher.trainer.data.cache import DataCache, fetch
from launcher.trainer.runners.parameters import STATE_PREFIX, WHOLE, Parameters
from launcher.trainer.runners.xla.state import result_arrays

FORMAT_VERSION = 1
RECORD = "init_from.json"
MAX_PROBLEMS = 5
MAX_NAMED = 4
# Smaller weights are read whole at the launch, where a fault in them costs nothing.
LARGE_BYTES = 2**30

KEPT_FOLDER = "init_from"
KEPT_TENSORS = f"{KEPT_FOLDER}/tensors.safetensors"


def local_copy(source: str, cache: DataCache) -> Path:
    """The path of a source of weights, which is downloaded if it is remote or on the hub."""
    if remote.is_address(source):
        return fetch(source, cache)
    return Path(source) if Path(source).is_absolute() else pretrained.from_hub(source, True)


def sidecars_in(folder: Path) -> dict[str, str]:
    """The files that lie beside some weights, by the task's key that they can fill."""
    found = {key: pretrained.first_of(names, folder) for key, names in sidecar_files().items()}
    return {key: str(file) for key, file in found.items() if file}


def read_tensors(path: Path, may_be_lazy: bool = False) -> tuple[Path, Tensors]:
    """The path that was read, and its tensors. A run gives the weights that are its result.

    If `may_be_lazy`, those of a large checkpoint are read only as they are sliced.
    """
    run = RunFolder(pretrained.home_of(path))
    if not (path / pretrained.MANIFEST).is_file():
        if not (path.is_dir() and run.plan_file.is_file()):
            return path, read_weights(path)
        saved = run.saved_steps()  # if these are all damaged, reading one says how
        result = result_weights(run) or (run.checkpoint(saved[-1]) if saved else None)
        if result is None:
            raise InputError(f"task.init_from={path}: has no checkpoint yet; let that run save one")
        if result == run.model_file:
            return result, read_weights(result)
        path = result
    try:
        arrays = result_arrays(checkpoints.open_checkpoint(path).arrays)
        if not (may_be_lazy and _is_large(arrays.values())):
            arrays = {name: np.asarray(array) for name, array in arrays.items()}
    except Damaged as error:
        raise InputError(f"{path}: is damaged ({error}); name another checkpoint") from None
    tensors = dict(named_weights(arrays))
    return path, tensors | kept_weights(run)


def _is_large(arrays: Iterable[Any]) -> bool:
    return sum(array.nbytes for array in arrays) > LARGE_BYTES


def kept_weights(run: RunFolder) -> Tensors:
    """The tables that a run's task has kept on the host, which are in no checkpoint."""
    files = run.path.glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in read_weights(file).items()}


def named_weights(state: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """A checkpoint's weights under the names that users see, with each layer on its own."""
    places = [name.split(".", 2) for name in state]
    places = [place for place in places if place[0] in ("trained", "frozen")]
    has_parts = any(part != WHOLE for _, part, _ in places)
    for kind, part, name in places:
        array = state[f"{kind}.{part}.{name}"]
        if part == LAYERS:
            for n in range(array.shape[0]):
                layer = StoredLayer(array, n) if isinstance(array, StoredArray) else array[n]
                yield f"{part}.{n}.{name}".rstrip("."), layer
        else:
            yield f"{part}.{name}".rstrip(".") if has_parts else name, array
    for name, array in state.items():
        kind, _, own = name.partition(".")
        if kind == "model_state":
            yield f"{STATE_PREFIX}.{own}".rstrip("."), array


@dataclass(frozen=True)
class PretrainedWeights:
    """The tensors of `task.init_from`, matched with a task's parameters."""

    source: Path
    loaded: Tensors
    new: list[str]
    left_over: list[str]

    @classmethod
    def match(
        cls, source: Path, tensors: Tensors, parameters: Parameters, settings: TaskSettings
    ) -> "PretrainedWeights":
        refuse(parameters.unmatched("task.init_except", settings.init_except))
        shapes, tensors = parameters.named_shapes(), parameters.renamed(tensors)
        fresh = parameters.respelled(settings.init_except)
        loaded = {
            name: tensors[name]
            for name in shapes
            if name in tensors and not any(fnmatchcase(name, pattern) for pattern in fresh)
        }
        if not loaded:
            raise InputError(
                f"task.init_from={source}: none of its tensors ({_summary(tensors)}) is named like "
                f"a parameter ({_summary(shapes)}); name a checkpoint of this model"
            )
        reads_values = not _is_large(loaded.values())
        problems = [
            f"task.init_from={source}: {problem}"
            for name, tensor in loaded.items()
            for problem in _tensor_problems(name, tensor, shapes[name], reads_values)
        ]
        more = len(problems) - MAX_PROBLEMS
        refuse(problems[:MAX_PROBLEMS] + [f"task.init_from: and {more} more like it"] * (more > 0))
        new, left_over = ([x for x in names if x not in loaded] for names in (shapes, tensors))
        return cls(source, loaded, new, sorted(left_over))

    def describe(self) -> str:
        return describe_record(self.record())

    def record(self) -> dict[str, Any]:
        """The content of init_from.json."""
        return {
            "format_version": FORMAT_VERSION,
            "source": str(self.source),
            "is_self_contained": True,  # the run has kept all else that it took from there
            "loaded": list(self.loaded),
            "new": self.new,
            "left_over": self.left_over,
        }


def describe_record(record: Mapping[str, Any]) -> str:
    def listed(names: list[str], word: str) -> str:
        return f"{len(names)} {word}" + (f" ({_summary(names)})" if names else "")

    others = f"{listed(record['new'], 'new')}, {listed(record['left_over'], 'left over')}"
    return f"task.init_from: {len(record['loaded'])} tensors loaded, {others}"


def _tensor_problems(
    name: str, tensor: np.ndarray, shape: tuple[int, ...], reads_values: bool
) -> Iterator[str]:
    if tensor.shape != shape:
        yield (
            f"its {name} has shape {list(tensor.shape)}, and the model needs {list(shape)}; give "
            f"task.model the checkpoint's sizes, or start that afresh with task.init_except={name}"
        )
    elif reads_values and not (name.startswith(f"{STATE_PREFIX}.") or np.isfinite(tensor).all()):
        yield f"its {name} holds values that are not finite; name another checkpoint"


def _summary(names: Iterable[str]) -> str:
    """A short list of names, with the layers' numbers as * and a module's tensors as one."""
    kinds = list(dict.fromkeys(re.sub(r"(?<=[._])\d+(?=[./])", "*", name) for name in names))
    if len(kinds) > MAX_NAMED:
        kinds = list(dict.fromkeys(re.sub(r"(?<=[./]).*", "*", kind) for kind in kinds))
    return ", ".join(kinds[:MAX_NAMED] + ["..."] * (len(kinds) > MAX_NAMED))


def keep_sidecars(files: dict[str, str], cache: DataCache) -> None:
    for file in files.values():
        cache.keep(file, f"{KEPT_FOLDER}/{Path(file).name}")


def import_and_keep(task: BaseTask, tensors: Tensors, cache: DataCache) -> Tensors:
    """Call the task's `import_weights`, and keep its input if the task will need that again."""
    before, given = _attributes(task), dict(tensors)
    imported = task.import_weights(tensors)
    if has_own_import(task) and _attributes(task) != before:
        plain = {name: np.asarray(tensor, order="C") for name, tensor in given.items()}
        cache.kept[KEPT_TENSORS] = safetensors.numpy.save(plain)
    return imported


def kept_sidecars(run: RunFolder, source: str) -> dict[str, str]:
    """The vocabulary and statistics that the run took from its source, by the task's key."""
    if _is_self_contained(run):
        return sidecars_in(run.path / KEPT_FOLDER)
    # An older run has only what its task chose to keep.
    path = _if_still_here(source)
    return sidecars_in(pretrained.home_of(path) if path else run.path)


def import_again(task: BaseTask, run: RunFolder, source: str, cache: DataCache) -> None:
    """Give the task back what it took from the source beside its parameters."""
    if (run.path / KEPT_TENSORS).is_file():
        task.import_weights(read_weights(run.path / KEPT_TENSORS))
    elif not has_own_import(task):
        if host_tables := kept_weights(run):
            task.import_weights(host_tables)
    elif not _is_self_contained(run):
        try:
            _, tensors = read_tensors(local_copy(source, cache))
        except (InputError, OSError):
            cache.note("task.init_from: is gone, so the task's import_weights was not called again")
        else:
            task.import_weights(tensors)


def recall_download(run: RunFolder, source: str, cache: DataCache) -> None:
    """Count a remote source among the run's prepared data again, without fetching it.

    The download was the first entry of that list, which must look unchanged on a resume.
    """
    if remote.is_address(source) and (data := run.provenance().data):
        cache.entries += data["prepared"][:1]


def stored_record(run: RunFolder) -> dict[str, Any]:
    file = run.path / RECORD
    return json.loads(file.read_bytes()) if file.is_file() else {}


def _is_self_contained(run: RunFolder) -> bool:
    return bool(stored_record(run).get("is_self_contained"))


def _if_still_here(source: str) -> Path | None:
    path = Path(source)
    return path if path.is_absolute() and pretrained.is_here(path) else None


def has_own_import(task: BaseTask) -> bool:
    """Whether `import_weights` is the user's. Built-in ones keep what they take as tables."""
    return not type(task).import_weights.__module__.startswith("launcher.")


def _attributes(task: BaseTask) -> dict[str, Any]:
    """A snapshot that differs once an attribute, or a list or dict among them, is changed."""

    def identity(value: Any) -> Any:
        if isinstance(value, dict):
            return [(key, identity(item)) for key, item in value.items()]
        return [id(item) for item in value] if isinstance(value, list) else id(value)

    return {name: identity(value) for name, value in vars(task).items()}
