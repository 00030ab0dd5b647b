"""Checkpoints on disk. One is a folder of Orbax arrays and a manifest, and appears whole or not."""

import errno
import json
import logging
import os
import uuid
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from launcher.config.pretrained import MANIFEST
from launcher.errors import InputError, RunError
from launcher.experiment.files import read_versioned, to_json
from launcher.experiment.run import RunWriter
from launcher.experiment.run_result import holds_arrays
from launcher.wording import first_line

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Checkpoint:
    steps_done: int  # also the position in the data
    arrays: Mapping[str, np.ndarray]
    host_state: dict[str, Any]


def write(writer: RunWriter, checkpoint: Checkpoint) -> None:
    """Save a checkpoint. It is committed once it is synced, and reads back as it was written."""
    # Imported late, so that the first step does not wait for Orbax.
    from launcher.trainer.checkpoints import array_store

    scratch = writer.scratch()
    scratch.mkdir()
    # Orbax refuses arrays with no elements; the manifest is enough to bring them back.
    array_store.save(scratch / "state", {n: x for n, x in checkpoint.arrays.items() if x.size})
    manifest = {
        "format_version": FORMAT_VERSION,
        "steps_done": checkpoint.steps_done,
        "host_state": checkpoint.host_state,
        "arrays": {name: _describe(array) for name, array in checkpoint.arrays.items()},
    }
    writer.write(scratch / MANIFEST, to_json(manifest, indent=1))
    for path in (*scratch.rglob("*"), scratch):
        _sync(path)
    try:
        read(scratch)
    except ValueError as error:
        raise RunError(
            f"the checkpoint after {checkpoint.steps_done} steps does not read back "
            f"({first_line(error)[:200]}); the earlier ones are kept, so check the disk and resume"
        ) from None
    target = writer.folder.checkpoint(checkpoint.steps_done)
    target.parent.mkdir(exist_ok=True)
    writer.commit(scratch, target)
    # The rename must be on disk before an older checkpoint is removed.
    _sync(target.parent)
    _sync(writer.folder.path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder.
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP)):
            raise
    finally:
        os.close(descriptor)


def write_host_state(writer: RunWriter, checkpoint: Checkpoint) -> None:
    """Replace the host's state in a checkpoint whose arrays are on disk already."""
    file = writer.folder.checkpoint(checkpoint.steps_done) / MANIFEST
    manifest = json.loads(file.read_bytes()) | {"host_state": checkpoint.host_state}
    writer.write(file, to_json(manifest, indent=1))


def read(folder: Path) -> Checkpoint:
    from launcher.trainer.checkpoints import array_store

    manifest = read_versioned(folder / MANIFEST, FORMAT_VERSION)
    if not holds_arrays(folder):
        raise ValueError("it holds no arrays")
    entries = manifest["arrays"]
    arrays = {name: np.empty(entry["shape"], entry["dtype"]) for name, entry in entries.items()}
    arrays |= array_store.restore(folder / "state", {n: x for n, x in arrays.items() if x.size})
    for name, array in arrays.items():
        # Orbax can hand back flipped bits without a word.
        if _describe(np.asarray(array)) != entries[name]:
            raise ValueError(f"the checksum of {name} is wrong")
    return Checkpoint(manifest["steps_done"], arrays, manifest["host_state"])


def read_newest(writer: RunWriter) -> Checkpoint | None:
    """The newest sound checkpoint. Damaged newer ones are renamed, but only if there is one."""
    damaged: dict[Path, str] = {}
    for steps_done in reversed(writer.folder.saved_steps()):
        folder = writer.folder.checkpoint(steps_done)
        try:
            checkpoint = read(folder)
        except (InputError, MemoryError):
            raise
        except Exception as error:  # Orbax and TensorStore raise all kinds
            damaged[folder] = first_line(error)[:200]
            continue
        for bad, reason in damaged.items():
            logger.warning("%s is damaged (%s); falling back to %s", bad.name, reason, folder.name)
            _set_aside(writer, bad)
        return checkpoint
    if damaged:
        reasons = "; ".join(f"{folder.name}: {reason}" for folder, reason in damaged.items())
        raise RunError(
            f"every checkpoint is damaged ({reasons}). Nothing was overwritten: restore one, or "
            f"move {folder.parent} away to start from step 0"
        )
    return None


def read_if_sound(writer: RunWriter, steps_done: int) -> Checkpoint | None:
    """One checkpoint, or None if it is missing or damaged. A damaged one is renamed."""
    folder = writer.folder.checkpoint(steps_done)
    if not folder.exists():
        return None
    try:
        return read(folder)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Orbax and TensorStore raise all kinds
        logger.warning("%s is damaged (%s)", folder.name, first_line(error)[:200])
        _set_aside(writer, folder)
        return None


def _set_aside(writer: RunWriter, damaged: Path) -> None:
    aside = damaged.rename(writer.scratch())
    writer.commit(aside, damaged.with_name(f"damaged-{damaged.name}-{uuid.uuid4().hex[:6]}"))


def _describe(array: np.ndarray) -> dict[str, Any]:
    checksum = zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data)
    return {"shape": list(array.shape), "dtype": array.dtype.name, "crc32": checksum}
