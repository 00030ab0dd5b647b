"""Checkpoints on disk. One is a folder of Orbax arrays and a manifest, and appears whole or not."""

import json
import logging
import uuid
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from launcher.config.pretrained import MANIFEST
from launcher.errors import InputError, RunError
from launcher.experiment.files import read_versioned, to_json
from launcher.experiment.run import RunWriter
from launcher.wording import first_line

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Checkpoint:
    steps_done: int  # also the position in the data
    arrays: Mapping[str, np.ndarray]
    host_state: dict[str, Any]


def write(writer: RunWriter, checkpoint: Checkpoint) -> None:
    scratch = writer.scratch()
    scratch.mkdir()
    # Orbax refuses arrays with no elements; the manifest is enough to bring them back.
    _orbax().save(scratch / "state", {n: x for n, x in checkpoint.arrays.items() if x.size})
    manifest = {
        "format_version": FORMAT_VERSION,
        "steps_done": checkpoint.steps_done,
        "host_state": checkpoint.host_state,
        "arrays": {name: _describe(array) for name, array in checkpoint.arrays.items()},
    }
    writer.write(scratch / MANIFEST, to_json(manifest, indent=1))
    target = writer.folder.checkpoint(checkpoint.steps_done)
    target.parent.mkdir(exist_ok=True)
    writer.commit(scratch, target)


def write_host_state(writer: RunWriter, checkpoint: Checkpoint) -> None:
    """For one whose arrays are on disk already."""
    file = writer.folder.checkpoint(checkpoint.steps_done) / MANIFEST
    manifest = json.loads(file.read_bytes()) | {"host_state": checkpoint.host_state}
    writer.write(file, to_json(manifest, indent=1))


def read(folder: Path) -> Checkpoint:
    manifest = read_versioned(folder / MANIFEST, FORMAT_VERSION)
    entries = manifest["arrays"]
    arrays = {name: np.empty(entry["shape"], entry["dtype"]) for name, entry in entries.items()}
    arrays |= _orbax().restore(folder / "state", {n: x for n, x in arrays.items() if x.size})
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
            aside = bad.rename(writer.scratch())
            writer.commit(aside, bad.with_name(f"damaged-{bad.name}-{uuid.uuid4().hex[:6]}"))
        return checkpoint
    if damaged:
        reasons = "; ".join(f"{folder.name}: {reason}" for folder, reason in damaged.items())
        raise RunError(
            f"every checkpoint is damaged ({reasons}). Nothing was overwritten: restore one, or "
            f"move {folder.parent} away to start from step 0"
        )
    return None


def _describe(array: np.ndarray) -> dict[str, Any]:
    checksum = zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data)
    return {"shape": list(array.shape), "dtype": array.dtype.name, "crc32": checksum}


def _orbax() -> Any:
    # It is slow to import, and the first step should not wait for that.
    import orbax.checkpoint as ocp

    # Only the leader reads and writes, so Orbax must not wait for the other processes.
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(
        me, active_processes={me}, barrier_sync_key_prefix="run"
    )
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
