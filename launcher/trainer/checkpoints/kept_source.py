"""What a run keeps of `task.init_from`, so that it resumes and exports without that source.

Its checkpoints hold the weights. The folder `init_from/` holds the rest: the files that lay with
them, and the source's tensors if the user's task has stored anything in `import_weights`.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from launcher.config import pretrained, remote
from launcher.errors import InputError
from launcher.experiment.run import RunFolder
from launcher.tasks.protocol import Task
from launcher.trainer.checkpoints import pretrained_weights as pretrained_weights
from launcher.trainer.checkpoints.weight_files import Tensors, read_weights
from launcher.trainer.data.cache import DataCache

FOLDER = "init_from"
TENSORS = f"{FOLDER}/tensors.safetensors"


def keep_companions(files: dict[str, str], cache: DataCache) -> None:
    for file in files.values():
        cache.keep(file, f"{FOLDER}/{Path(file).name}")


def import_and_keep(task: Task, tensors: Tensors, cache: DataCache) -> Tensors:
    """Call the task's `import_weights`, and keep its input if the task will need that again."""
    before, given = _attributes(task), dict(tensors)
    imported = task.import_weights(tensors)
    if _has_own_import(task) and _attributes(task) != before:
        plain = {name: np.asarray(tensor, order="C") for name, tensor in given.items()}
        cache.kept[TENSORS] = safetensors.numpy.save(plain)
    return imported


def companions(run: RunFolder, source: str) -> dict[str, str]:
    """The vocabulary and statistics that the run took from its source, by the task's key."""
    if _is_self_contained(run):
        return pretrained_weights.companions_in(run.path / FOLDER)
    # An older run has only what its task chose to keep.
    path = _if_still_here(source)
    return pretrained_weights.companions_in(pretrained.home_of(path) if path else run.path)


def import_again(task: Task, run: RunFolder, source: str, cache: DataCache) -> None:
    """Give the task back what it took from the source beside its parameters."""
    if (run.path / TENSORS).is_file():
        task.import_weights(read_weights(run.path / TENSORS))
    elif not _has_own_import(task):
        if host_tables := pretrained_weights.kept_weights(run):
            task.import_weights(host_tables)
    elif not _is_self_contained(run):
        try:
            tensors = pretrained_weights.read_tensors(pretrained_weights.local_copy(source, cache))[
                1
            ]
        except (InputError, OSError):
            cache.note("task.init_from: is gone, so the task's import_weights was not called again")
        else:
            task.import_weights(tensors)


def recall_download(run: RunFolder, source: str, cache: DataCache) -> None:
    """A download was the first entry of the run's prepared data, which must look unchanged."""
    if remote.is_address(source) and (data := run.provenance().data):
        cache.entries += data["prepared"][:1]


def record(run: RunFolder) -> dict[str, Any]:
    file = run.path / pretrained_weights.RECORD
    return json.loads(file.read_bytes()) if file.is_file() else {}


def _is_self_contained(run: RunFolder) -> bool:
    return bool(record(run).get("is_self_contained"))


def _if_still_here(source: str) -> Path | None:
    path = Path(source)
    return path if path.is_absolute() and pretrained.is_here(path) else None


def _has_own_import(task: Task) -> bool:
    """The launcher's own tasks keep what they take, as host tables in the run's folder."""
    return not type(task).import_weights.__module__.startswith("launcher.")


def _attributes(task: Task) -> dict[str, Any]:
    """Differs once an attribute is assigned, or a list or dict among them is changed."""

    def identity(value: Any) -> Any:
        if isinstance(value, dict):
            return [(key, identity(item)) for key, item in value.items()]
        return [id(item) for item in value] if isinstance(value, list) else id(value)

    return {name: identity(value) for name, value in vars(task).items()}
