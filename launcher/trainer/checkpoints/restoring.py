"""Bringing a checkpoint back onto the devices. All processes call these, and read their own."""

import logging
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from launcher.errors import RunError
from launcher.experiment.mounts import list_afresh
from launcher.trainer.checkpoints import store
from launcher.trainer.checkpoints.pieces import Damaged
from launcher.trainer.checkpoints.store import Checkpoint
from launcher.trainer.runners.protocol import Runner
from launcher.workers.attempt import Attempt
from launcher.workers.process_group import ProcessGroup

logger = logging.getLogger(__name__)

Value = TypeVar("Value")


def restore_newest(runner: Runner, attempt: Attempt) -> Checkpoint | None:
    """The newest sound checkpoint. Damaged newer ones are renamed, but only if there is one."""
    run, group = attempt.request.folder, attempt.process_group
    damaged: dict[Path, str] = {}
    for steps_done in reversed(group.broadcast(run.saved_steps() if group.is_leader else [])):
        folder = run.checkpoint(steps_done)
        try:
            checkpoint = _open(folder, group)
            _together(group, runner.restore, checkpoint.arrays)
        except Damaged as error:
            damaged[folder] = str(error)
            continue
        for bad, reason in damaged.items() if group.is_leader else ():
            logger.warning("%s is damaged (%s); falling back to %s", bad.name, reason, folder.name)
            _set_aside(attempt, bad)
        return checkpoint
    if damaged:
        reasons = "; ".join(f"{folder.name}: {reason}" for folder, reason in damaged.items())
        raise RunError(
            f"every checkpoint is damaged ({reasons}). Nothing was overwritten: restore one, or "
            f"move {folder.parent} away to start from step 0"
        )
    return None


def restore_if_sound(runner: Runner, attempt: Attempt, steps_done: int) -> bool:
    """Replace the runner's state by a checkpoint's, unless that is missing or damaged."""

    def check_own_share(checkpoint: Checkpoint) -> None:
        pieces = [(x, start) for x in checkpoint.arrays.values() for start in x.checksums]
        for array, start in pieces[group.rank :: group.size]:
            array.piece(start)

    folder, group = attempt.request.folder.checkpoint(steps_done), attempt.process_group
    if not group.broadcast(group.is_leader and folder.exists()):
        return False
    try:
        checkpoint = _open(folder, group)
        _together(group, check_own_share, checkpoint)
    except Damaged as error:
        if group.is_leader:
            logger.warning("%s is damaged (%s)", folder.name, error)
            _set_aside(attempt, folder)
        return False
    runner.release()  # the devices may have no room for two states
    runner.restore(checkpoint.arrays)
    return True


def move_result(source: Runner, target: Runner, attempt: Attempt) -> None:
    """Move the evaluated weights into another layout. Between hosts, they go by way of the disk."""
    group, writer = attempt.process_group, attempt.writer
    if group.size == 1:
        weights = source.export_result()
        source.release()
        target.restore(weights)
        return
    scratch = group.broadcast(writer.scratch() if writer else None)
    assert scratch is not None
    result = Checkpoint(0, source.own_pieces(is_result=True), {})
    source.release()
    store.write_part(scratch, result, group.rank)
    if writer:
        store.join_parts(scratch, result, group.size)
    del result
    group.all_gather(None)
    target.restore(_open(scratch, group).arrays)
    group.all_gather(None)
    if writer:
        writer.remove(scratch)


def _open(folder: Path, group: ProcessGroup) -> Checkpoint:
    list_afresh(folder.parent)  # another host has written it
    return _together(group, store.open_checkpoint, folder)


def _together(group: ProcessGroup, function: Callable[..., Value], argument: object) -> Value:
    """Call a function on every process. If it finds damage on one, all raise that."""
    try:
        result, reason = function(argument), None
    except Damaged as error:
        reason = str(error)
    if reasons := [each for each in group.all_gather(reason) if each is not None]:
        raise Damaged(reasons[0])
    return result


def _set_aside(attempt: Attempt, damaged: Path) -> None:
    assert attempt.writer is not None
    aside = damaged.rename(attempt.writer.scratch())
    name = f"damaged-{damaged.name}-{uuid.uuid4().hex[:6]}"
    attempt.writer.commit(aside, damaged.with_name(name))
