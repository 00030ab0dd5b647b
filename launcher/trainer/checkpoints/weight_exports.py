"""Writing weights as safetensors: one file for any task, or a folder that Transformers loads."""

import json
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from launcher.config.task import LAYERS
from launcher.distribution import own_version
from launcher.errors import InputError
from launcher.experiment.run import RunFolder
from launcher.tasks.protocol import BaseTask, Tensors
from launcher.tasks.transformers_export import ExportsToTransformers

# A file is built in memory.
MAX_FILE_BYTES = 2**31
# In config.json. It tells a folder that we have written, and may replace.
MARK = "launcher_version"


def write_safetensors(task: BaseTask, weights: Tensors, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as folder:
        _save(task.export_weights(dict(weights)), draft := Path(folder, target.name))
        draft.replace(target)


def write_transformers(
    task: BaseTask, weights: Mapping[str, Any], run: RunFolder, target: Path
) -> None:
    """The weights go through a layer at a time. The folder appears whole or not at all."""
    if not isinstance(task, ExportsToTransformers):
        raise InputError(
            f"--format hf: Transformers has no class for {type(task).__name__}; use --format "
            "safetensors or onnx"
        )
    if target.exists() and not _is_replaceable(target):
        raise InputError(f"{target}: holds other files; name a new folder in --output")
    config = task.transformers_config(run.path) | {"dtype": "float32", MARK: own_version()}
    target.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as scratch:
        (draft := Path(scratch, "draft")).mkdir()
        (draft / "config.json").write_text(json.dumps(config, indent=2))
        for name, content in task.tokenizer_files(run.path).items():
            (draft / name).write_bytes(content)
        _write_shards(_in_files(task, weights), draft)
        if target.exists():
            shutil.move(target, Path(scratch, "old"))
        draft.replace(target)


def _is_replaceable(folder: Path) -> bool:
    """Whether it is empty, or holds nothing but an earlier export."""
    if not folder.is_dir():
        return False
    config, files = folder / "config.json", list(folder.iterdir())
    text = config.read_bytes() if config.is_file() else b""
    # Transformers keeps our mark when it saves a model that it has trained on, and adds its own.
    is_ours = MARK.encode() in text and b"transformers_version" not in text
    ours = r"model.*\.safetensors(\.index\.json)?|(config|tokenizer.*)\.json|.*\.jinja|vocab\.txt"
    return not files or (is_ours and all(re.fullmatch(ours, file.name) for file in files))


def _in_files(task: BaseTask, weights: Mapping[str, Any]) -> Iterator[Tensors]:
    by_layer = defaultdict(list)
    for name in weights:
        by_layer[found[0] if (found := re.match(rf"{LAYERS}\.\d+\.", name)) else ""].append(name)
    tensors: Tensors = {}
    for names in by_layer.values():
        if sum(each.nbytes for each in tensors.values()) > MAX_FILE_BYTES:
            yield tensors
            tensors = {}
        tensors |= task.export_weights({x: np.asarray(weights[x], np.float32) for x in names})
    yield tensors


def _write_shards(shards: Iterator[Tensors], folder: Path) -> None:
    contents, size = [], 0
    for number, tensors in enumerate(shards):
        _save(tensors, folder / str(number))
        contents.append(list(tensors))
        size += sum(each.nbytes for each in tensors.values())
    if len(contents) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    places: dict[str, str] = {}
    for number, names in enumerate(contents):
        file = f"model-{number + 1:05d}-of-{len(contents):05d}.safetensors"
        (folder / str(number)).rename(folder / file)
        places |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": size}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _save(tensors: Tensors, file: Path) -> None:
    plain = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    safetensors.numpy.save_file(plain, file, metadata={"format": "pt"})
