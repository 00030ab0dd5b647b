"""Checkpoints on disk. One is a folder of Orbax arrays and a manifest, and appears whole or not.

Every process writes its part into the lease's scratch folder, and then a receipt with its
checksums. The leader joins the parts once it has all receipts, and commits the folder.
"""

import errno
import functools
import json
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from launcher.config.pretrained import FROZEN, MANIFEST
from launcher.errors import RunError
from launcher.experiment.files import read_versioned, to_json, write_atomically
from launcher.experiment.mounts import list_afresh, read_shared
from launcher.experiment.run import RunWriter
from launcher.experiment.run_result import holds_arrays
from launcher.trainer.checkpoints import array_store
from launcher.trainer.checkpoints.pieces import Damaged, Pieces, StoredArray, checksum, grid
from launcher.wording import first_line

# In version 1, an array is one piece, and every checkpoint holds the frozen weights.
FORMAT_VERSION = 2
POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Checkpoint:
    steps_done: int  # also the position in the data
    arrays: Mapping[str, Any]  # `Pieces` on their way to the disk, and arrays on their way back
    host_state: dict[str, Any]
    shares_frozen: bool = False


def write(writer: RunWriter, checkpoint: Checkpoint) -> None:
    """Save whole arrays, as the only process."""
    arrays = {name: Pieces.of_whole(np.asarray(x)) for name, x in checkpoint.arrays.items()}
    scratch, checkpoint = writer.scratch(), replace(checkpoint, arrays=arrays)
    write_part(scratch, checkpoint, rank=0)
    join_parts(scratch, checkpoint, ranks=1)
    commit(writer, scratch, writer.folder.checkpoint(checkpoint.steps_done))


def write_part(scratch: Path, checkpoint: Checkpoint, rank: int) -> None:
    """Write this process's pieces. Its receipt says that they are synced, or why they are not."""
    state, receipt = scratch / "state", scratch / f"part-{rank}.json"
    scratch.mkdir(exist_ok=True)  # and no parent, which would be a lease that was lost
    state.mkdir(exist_ok=True)
    try:
        _refuse_bad_weights(checkpoint)
        # Orbax refuses arrays with no elements; the manifest is enough to bring them back.
        array_store.save(state, {n: x for n, x in checkpoint.arrays.items() if all(x.shape)}, rank)
        own = array_store.own_folder(state, rank)
        sums = {name: _own_checksums(array) for name, array in checkpoint.arrays.items()}
        if rank:  # the leader's are synced and read back with the whole
            _sync_all(own)
            _read_back(own, checkpoint, sums)
    except Exception as error:
        if rank:
            with suppress(OSError):
                write_atomically(receipt, to_json({"error": first_line(error)}))
        raise
    write_atomically(receipt, to_json({"checksums": sums}))


def join_parts(
    scratch: Path, checkpoint: Checkpoint, ranks: int, gives_up: Callable[[], bool] = lambda: False
) -> None:
    """On the leader: wait for every part, and make them one checkpoint."""
    receipts = [scratch / f"part-{rank}.json" for rank in range(ranks)]
    while not {each.name for each in receipts} <= set(list_afresh(scratch)):
        if gives_up():
            raise RunError(f"a rank did not write its part after {checkpoint.steps_done} steps")
        time.sleep(POLL_SECONDS)
    parts = [json.loads(read_shared(each)) for each in receipts]
    for rank, part in enumerate(parts):
        if "error" in part:
            raise RunError(f"rank {rank}: {part['error']}")
        receipts[rank].unlink()

    def all_checksums(name: str) -> list[int]:
        by_piece = zip(*(part["checksums"][name] for part in parts), strict=True)
        return [next(each for each in sums if each is not None) for sums in by_piece]

    try:
        array_store.finalize(scratch / "state")
    except ValueError as error:
        raise _not_read_back(checkpoint, error) from None
    manifest = {
        "format_version": FORMAT_VERSION,
        "steps_done": checkpoint.steps_done,
        "host_state": checkpoint.host_state,
        "shares_frozen": checkpoint.shares_frozen,
        "arrays": {n: _entry(x, all_checksums(n)) for n, x in checkpoint.arrays.items()},
    }
    (scratch / MANIFEST).write_text(to_json(manifest, indent=1), encoding="utf-8")
    _sync_all(scratch)
    _read_back(scratch / "state", checkpoint, parts[0]["checksums"])


def commit(writer: RunWriter, scratch: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    writer.commit(scratch, target)
    # The rename must be on disk before an older checkpoint is removed.
    _sync(target.parent)
    _sync(writer.folder.path)


def _refuse_bad_weights(checkpoint: Checkpoint) -> None:
    for name, array in checkpoint.arrays.items():
        if name.startswith("trained.") and not all(
            np.isfinite(x).all() for x in array.own.values()
        ):
            raise RunError(
                f"step {checkpoint.steps_done - 1} left non-finite weights in {name}; "
                "lower the learning rate"
            )


def _own_checksums(array: Pieces) -> list[int | None]:
    pieces = map(array.own.get, grid(array.shape, array.piece_shape))
    return [None if piece is None else checksum(piece) for piece in pieces]


def _entry(array: Pieces, checksums: list[Any]) -> dict[str, Any]:
    entry = {"shape": list(array.shape), "dtype": array.dtype.name}
    if len(checksums) == 1:
        return entry | {"crc32": checksums[0]}
    return entry | {"piece_shape": list(array.piece_shape), "crc32": checksums}


def _read_back(state: Path, checkpoint: Checkpoint, checksums: Mapping[str, list[Any]]) -> None:
    read = array_store.readers(state)
    try:
        for name, array in checkpoint.arrays.items():
            stored = StoredArray(
                name, _entry(array, checksums[name]), functools.partial(read, name)
            )
            for start in array.own:
                stored.piece(start)
    except Damaged as error:
        raise _not_read_back(checkpoint, error) from None


def _not_read_back(checkpoint: Checkpoint, error: Exception) -> RunError:
    return RunError(
        f"the checkpoint after {checkpoint.steps_done} steps does not read back "
        f"({first_line(error)[:200]}); the earlier ones are kept, so check the disk and resume"
    )


def _sync_all(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        _sync(path)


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


def open_checkpoint(folder: Path) -> Checkpoint:
    """With arrays that are read when they are sliced. Either step may raise `Damaged`."""
    try:
        manifest = read_versioned(folder / MANIFEST, FORMAT_VERSION)
        if not holds_arrays(folder):
            raise ValueError("it holds no arrays")
        read = array_store.readers(folder / "state")
        arrays = {
            name: StoredArray(name, entry, functools.partial(read, name))
            for name, entry in manifest["arrays"].items()
        }
        if shares_frozen := manifest.get("shares_frozen", False):
            if not (frozen := folder.with_name(FROZEN)).exists():
                raise ValueError(f"its frozen weights are missing; copy {FROZEN}/ along with it")
            arrays |= open_checkpoint(frozen).arrays
        return Checkpoint(manifest["steps_done"], arrays, manifest["host_state"], shares_frozen)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Damaged(first_line(error)[:200]) from None


def read(folder: Path) -> Checkpoint:
    """With all its arrays whole, in this process's memory."""
    opened = open_checkpoint(folder)
    return replace(opened, arrays={name: np.asarray(x) for name, x in opened.arrays.items()})
