"""Reading named tensors from safetensors, ONNX and TensorFlow checkpoints."""

import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors.numpy

from launcher.config.pretrained import SUFFIXES
from launcher.errors import InputError, require_extra
from launcher.tasks.protocol import Tensors
from launcher.wording import last_line

# ONNX has no empty name, which is that of a task's parameters if they are one bare array.
UNNAMED = "weights."

SAFETENSORS_TYPES: dict[str, Any] = {
    **{f"{kind}{8 * n}": f"<{kind.lower()}{n}" for kind in "FIU" for n in (1, 2, 4, 8)},
    **{"BF16": ml_dtypes.bfloat16, "BOOL": bool, "C64": "<c8"},
}


def read_weights(path: Path) -> Tensors:
    """From a file, from a folder with one model, or from the prefix of a TensorFlow checkpoint."""
    files = _files_in(path) if path.is_dir() else [path]
    return {name: tensor for file in files for name, tensor in _read_file(file).items()}


def _files_in(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "model.onnx"):
        if (folder / name).is_file():
            return [folder / name]
    if shards := sorted(folder.glob("model-*-of-*.safetensors")):
        if len(shards) != (expected := int(shards[0].stem.rpartition("-")[2])):
            raise InputError(f"{folder}: has {len(shards)} of {expected} shards; fetch the rest")
        return shards
    found = sorted(x for x in folder.iterdir() if x.suffix.lower() in SUFFIXES)
    if not found:
        raise InputError(
            f"{folder}: holds no safetensors, ONNX or TensorFlow checkpoint; a pickled "
            "pytorch_model.bin is not read, so save it again with Transformers"
        )
    if found[1:]:
        raise InputError(f"{folder}: holds {len(found)} checkpoints; name one, such as {found[0]}")
    return found


def _read_file(file: Path) -> Tensors:
    if file.suffix == ".index" or Path(f"{file}.index").is_file():
        return _read_tensorflow(str(file).removesuffix(".index"))
    if file.suffix.lower() not in READERS:
        raise InputError(f"{file}: should be a .safetensors or .onnx file, or a TensorFlow .index")
    try:
        return READERS[file.suffix.lower()](file)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each library has its own
        raise InputError(f"{file}: is damaged or cut short ({error}); copy it again") from None


def _read_safetensors(file: Path) -> Tensors:
    """Mapped and not read, so that a host reads only the parts that its devices hold."""
    with safetensors.safe_open(file, "numpy"):  # which checks the header against the file
        content = np.memmap(file, mode="c")
    start = 8 + int(content[:8].view("<u8")[0])
    header = json.loads(content[8:start].tobytes())
    header.pop("__metadata__", None)
    return {
        name: np.asarray(content[start:][slice(*entry["data_offsets"])])
        .view(SAFETENSORS_TYPES[entry["dtype"]])
        .reshape(entry["shape"])
        for name, entry in header.items()
    }


def _read_onnx(file: Path) -> Tensors:
    import onnx

    def values(tensor: Any) -> np.ndarray:
        size, entries = math.prod(tensor.dims), len(tensor.int32_data)
        # PopART packs two halves into an entry, where the standard has one.
        if tensor.data_type == onnx.TensorProto.FLOAT16 and size > entries == math.ceil(size / 2):
            halves = np.array(tensor.int32_data, "<i4").view("<f2")
            return halves[:size].reshape(tensor.dims)
        try:
            return onnx.numpy_helper.to_array(tensor)
        except ValueError:
            raise InputError(
                f"{file}: {tensor.name} does not fill its shape {list(tensor.dims)}; copy it again"
            ) from None

    tensors = onnx.load(file).graph.initializer
    return {"" if each.name == UNNAMED else each.name: values(each) for each in tensors}


def _read_tensorflow(prefix: str) -> Tensors:
    """In a process of its own, since TensorFlow and JAX each bring an XLA and want the devices."""
    require_extra(prefix, "tensorflow", "tensorflow")
    quiet = {"CUDA_VISIBLE_DEVICES": "", "NO_GCE_CHECK": "true", "TF_CPP_MIN_LOG_LEVEL": "3"}
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "copy.safetensors")
        program = "launcher.trainer.checkpoints.from_tensorflow"
        command = [sys.executable, "-P", "-m", program, prefix, str(copy)]
        done = subprocess.run(command, env=os.environ | quiet, capture_output=True, text=True)
        if done.returncode:
            reason = last_line(done.stderr)
            raise InputError(f"{prefix}: TensorFlow cannot read it ({reason}); copy it again")
        return safetensors.numpy.load_file(copy)


READERS: dict[str, Any] = {".safetensors": _read_safetensors, ".onnx": _read_onnx}
