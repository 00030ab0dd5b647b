"""A run's result: which of its weights count, and the scores that belong to them.

With `eval.patience` or `checkpoint.keep_best` that is the best checkpoint, and otherwise the last.
"""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launcher.config.goals import rules_of
from launcher.config.pretrained import MANIFEST
from launcher.experiment.metrics import read_metrics
from launcher.experiment.run import RunFolder, Status

# In a status's metrics: the steps of the checkpoint that the eval_* metrics beside it belong to.
BEST_STEPS = "best_steps_done"

LAST_WEIGHTS_USED = (
    "the eval_* figures are those of the best evaluation, but the validation and model.onnx got "
    "the last weights; `launcher export` writes the best ones, if their checkpoint was kept"
)


def result_weights(run: RunFolder) -> Path | None:
    """The checkpoint folder or model.onnx that is the run's result. None if it has no weights."""
    saved = whole_steps(run)
    if saved and _keeps_best(run) and (best := _best_steps(run, saved[-1])) in saved:
        return run.checkpoint(best)
    if run.model_file.is_file() and run.recorded_status().steps_done not in saved:
        return run.model_file
    return run.checkpoint(saved[-1]) if saved else None


def whole_steps(run: RunFolder) -> list[int]:
    """The trainer's checkpoints that have a manifest and arrays. Only reading checks their bits."""
    return [steps for steps in run.saved_steps() if holds_arrays(run.checkpoint(steps))]


def holds_arrays(checkpoint: Path) -> bool:
    return (checkpoint / MANIFEST).is_file() and any(checkpoint.glob("state/**/d/*"))


def result_status(run: RunFolder) -> Status:
    """The run's status, in which the held-out scores are those of its result."""
    status = run.status()
    best = {name: x for name, x in status.metrics.items() if name.startswith("best_eval_")}
    is_settled = BEST_STEPS in status.metrics or status.state not in ("finished", "pruned")
    if is_settled or len(best) != 1 or not _keeps_best(run):
        return status
    # The run ended without going back to its best checkpoint, as earlier releases did.
    ((name, value),) = best.items()
    lines = (line for line in read_metrics(run) if line.get(name.removeprefix("best_")) == value)
    line = next(lines, None)
    if line is None or line["step"] + 1 == status.steps_done:
        return status
    metrics = status.metrics | _scores(line)
    return dataclasses.replace(status, metrics=metrics, notes=[*status.notes, LAST_WEIGHTS_USED])


def scores_after(run: RunFolder, steps_done: int) -> dict[str, Any]:
    """The eval_* metrics of the checkpoint after so many steps, marked as the best's."""
    lines = (line for line in read_metrics(run) if line["step"] == steps_done - 1)
    return next(map(_scores, lines), {})


def _scores(line: Mapping[str, Any]) -> dict[str, Any]:
    scores = {name: value for name, value in line.items() if name.startswith("eval_")}
    return scores | {BEST_STEPS: line["step"] + 1}


def _keeps_best(run: RunFolder) -> bool:
    values = run.config_values()
    return rules_of(values).keeps_best(values)


def _best_steps(run: RunFolder, newest: int) -> Any:
    if steps := run.recorded_status().metrics.get(BEST_STEPS):
        return steps
    try:
        manifest = json.loads((run.checkpoint(newest) / MANIFEST).read_bytes())
        return manifest["host_state"]["best"]["steps_done"]
    except (OSError, ValueError, KeyError):
        return None
