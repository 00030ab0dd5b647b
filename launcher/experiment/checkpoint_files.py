"""Recognising checkpoints in a run's folder, wherever a program has put them."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# At the top of a run's folder, these hold many files and nothing of a program's own.
NOT_SEARCHED = ("tensors", "wandb")
CHECKPOINT_ENDINGS = (".ckpt", ".pt", ".pth", ".safetensors", ".keras", ".msgpack", ".distcp")
# These hold any data, so a file is a checkpoint only if its name says so too.
DATA_ENDINGS = (".pkl", ".pickle", ".npz", ".h5", ".hdf5", ".bin", ".tar", ".eqx")
SAYS_WEIGHTS = re.compile(r"model|state|weights|params", re.IGNORECASE)
SAYS_CHECKPOINT = re.compile(r"checkpoint|ckpt", re.IGNORECASE)
TEXT_ENDINGS = (".yaml", ".yml", ".log", ".txt", ".csv")
# One checkpoint of many files, as checkpoint-500, 12 or last.ckpt.
ONE_CHECKPOINT = re.compile(r"(checkpoint|ckpt|.*step|epoch|iter)[-_=]?\d+.*|.*\.ckpt")
UNFINISHED = re.compile(r"(^|[-._/])(tmp|temp|part|partial|incomplete)(\b|_)|/tmp\w{8}\b|\.new$")


def program_files(run: Path) -> Iterator[Path]:
    """The files in a run's folder that are not hidden. Only links at the top are followed."""
    with suppress(OSError):
        for entry in run.iterdir():
            if entry.name.startswith(".") or entry.name in NOT_SEARCHED:
                continue
            if entry.is_file():
                yield entry
            for folder, folders, names in os.walk(entry):
                folders[:] = [name for name in folders if not name.startswith(".")]
                yield from (Path(folder, name) for name in names if not name.startswith("."))


def checkpoint_times(run: Path) -> dict[Path, int]:
    """Each file of a checkpoint, with the time in nanoseconds at which it was written."""
    times = {}
    for file in program_files(run):
        with suppress(OSError):  # it is being replaced
            if _is_checkpoint(file.relative_to(run)):
                times[file] = file.stat().st_mtime_ns
    return times


def last_checkpoint(run: Path) -> Path | None:
    """The newest checkpoint to go on from: a file, or the folder of one that has several."""
    times = checkpoint_times(run)
    whole = [x for x in times if not UNFINISHED.search(f"/{x.relative_to(run)}".lower())]

    def preference(file: Path) -> tuple[bool, ...]:
        # Beside its checkpoints a program may keep notes, and weights without an optimizer.
        says_so = SAYS_CHECKPOINT.search(str(file.relative_to(run)))
        is_binary = file.suffix not in (*TEXT_ENDINGS, ".json")
        return bool(says_so), is_binary, "best" not in str(file.relative_to(run)).lower()

    if (newest := max(whole, key=lambda x: (preference(x), times[x]), default=None)) is None:
        return None
    if newest.suffix == ".ckpt":  # whole in itself, and a metric's slash may have made its folder
        return newest
    for folder in reversed(newest.relative_to(run).parents):
        is_numbered = folder.name.isdecimal() and SAYS_CHECKPOINT.search(folder.parent.name)
        if is_numbered or ONE_CHECKPOINT.fullmatch(folder.name):
            return run / folder
    return newest


def _is_checkpoint(file: Path) -> bool:
    if file.suffix in CHECKPOINT_ENDINGS or SAYS_CHECKPOINT.search(str(file.parent)):
        return "tfevents" not in file.name
    if SAYS_CHECKPOINT.search(file.name):
        return file.suffix not in TEXT_ENDINGS
    return file.suffix in DATA_ENDINGS and bool(SAYS_WEIGHTS.search(file.stem))
