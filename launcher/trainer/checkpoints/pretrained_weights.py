"""`task.init_from`: reading the weights, and matching them with the task's parameters."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from launcher.config import pretrained, remote
from launcher.config.task import LAYERS, TaskSettings
from launcher.errors import InputError, refuse
from launcher.experiment.run import RunFolder
from launcher.experiment.run_result import result_weights
from launcher.trainer.checkpoints import store as checkpoints
from launcher.trainer.checkpoints.weight_files import Tensors, read_weights
from launcher.trainer.data.cache import DataCache, fetch
from launcher.trainer.runners.parameters import WHOLE, Parameters
from launcher.wording import first_line

FORMAT_VERSION = 1
RECORD = "init_from.json"
MAX_PROBLEMS = 5
MAX_NAMED = 4

# A task's key that is left null takes the file which lies with the weights.
COMPANIONS = {"vocab_file": pretrained.VOCABULARIES, "stats_file": ("stats.json",)}


def local_copy(source: str, cache: DataCache) -> Path:
    if remote.is_address(source):
        return fetch(source, cache)
    return Path(source) if Path(source).is_absolute() else pretrained.from_hub(source, True)


def companions_in(folder: Path) -> dict[str, str]:
    found = {key: pretrained.first_of(names, folder) for key, names in COMPANIONS.items()}
    return {key: str(file) for key, file in found.items() if file}


def read_tensors(path: Path) -> tuple[Path, Tensors]:
    """Also returns what exactly was read: of a run, the weights that are its result."""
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
        tensors = dict(named_weights(checkpoints.read(path).arrays))
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Orbax and TensorStore raise all kinds
        reason = first_line(error)[:200]
        raise InputError(f"{path}: is damaged ({reason}); name another checkpoint") from None
    return path, tensors | kept_weights(run)


def kept_weights(run: RunFolder) -> Tensors:
    """What a task keeps on the host is in no checkpoint."""
    files = run.path.glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in read_weights(file).items()}


def named_weights(state: Mapping[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    places = [name.split(".", 2) for name in state]
    places = [place for place in places if place[0] in ("trained", "frozen")]
    has_parts = any(part != WHOLE for _, part, _ in places)
    for kind, part, name in places:
        array = np.asarray(state[f"{kind}.{part}.{name}"])
        if part == LAYERS:
            yield from ((f"{part}.{n}.{name}".rstrip("."), x) for n, x in enumerate(array))
        else:
            yield f"{part}.{name}".rstrip(".") if has_parts else name, array


@dataclass(frozen=True)
class PretrainedWeights:
    source: Path
    loaded: Tensors
    new: list[str]
    left_over: list[str]

    @classmethod
    def match(
        cls, source: Path, tensors: Tensors, parameters: Parameters, settings: TaskSettings
    ) -> "PretrainedWeights":
        refuse(parameters.unmatched("task.init_except", settings.init_except))
        shapes = parameters.named_shapes()
        loaded = {
            name: tensors[name]
            for name in shapes
            if name in tensors and not any(fnmatchcase(name, p) for p in settings.init_except)
        }
        if not loaded:
            raise InputError(
                f"task.init_from={source}: none of its tensors ({_summary(tensors)}) is named like "
                f"a parameter ({_summary(shapes)}); name a checkpoint of this model"
            )
        problems = [
            f"task.init_from={source}: {problem}"
            for name, tensor in loaded.items()
            for problem in _tensor_problems(name, tensor, shapes[name])
        ]
        more = len(problems) - MAX_PROBLEMS
        refuse(problems[:MAX_PROBLEMS] + [f"task.init_from: and {more} more like it"] * (more > 0))
        new, left_over = ([x for x in names if x not in loaded] for names in (shapes, tensors))
        return cls(source, loaded, new, sorted(left_over))

    def describe(self) -> str:
        return describe_record(self.record())

    def record(self) -> dict[str, Any]:
        """For init_from.json."""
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


def _tensor_problems(name: str, tensor: np.ndarray, shape: tuple[int, ...]) -> Iterator[str]:
    if tensor.shape != shape:
        yield (
            f"its {name} has shape {list(tensor.shape)}, and the model needs {list(shape)}; give "
            f"task.model the checkpoint's sizes, or start that afresh with task.init_except={name}"
        )
    elif not np.isfinite(tensor).all():
        yield f"its {name} holds values that are not finite; name another checkpoint"


def _summary(names: Iterable[str]) -> str:
    """With the layers' numbers as *, and a module's tensors as one."""
    kinds = list(dict.fromkeys(re.sub(r"(?<=[._])\d+(?=[./])", "*", name) for name in names))
    if len(kinds) > MAX_NAMED:
        kinds = list(dict.fromkeys(re.sub(r"(?<=[./]).*", "*", kind) for kind in kinds))
    return ", ".join(kinds[:MAX_NAMED] + ["..."] * (len(kinds) > MAX_NAMED))
