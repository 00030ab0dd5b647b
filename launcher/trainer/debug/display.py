"""A run's saved tensors as records, tables and charts, for `launcher tensors`."""

import bisect
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from launcher.errors import InputError, nearest
from launcher.trainer.chart import chart
from launcher.trainer.debug.tensors import with_numbers_in_order
from launcher.trainer.debug.trial import SavedTensor, Trial

MAX_CHARTS = 12
# A tensor, a mode, and the steps of that mode to show.
Found = tuple[SavedTensor, str, list[int]]
# Headings, and rows.
Table = tuple[list[str], list[list[Any]]]


def find_tensors(
    trial: Trial,
    pattern: str | None,
    collection: str | None,
    only_mode: str | None,
    only_step: int | None,
) -> Iterator[Found]:
    """The saved tensors that pass the command's filters. Refuses one that none passes."""
    if only_mode not in (None, *trial.modes()):
        raise InputError(
            f"--mode={only_mode}: was not saved; there are: {', '.join(trial.modes())}"
        )
    every = trial.tensor_names()
    if collection and collection not in (known := trial.collections()):
        raise InputError(f"--collection={collection}: was not saved; there are: {', '.join(known)}")
    try:
        regex = f"^{re.escape(pattern)}$" if pattern and pattern in every else pattern
        names = trial.tensor_names(regex=regex, collection=collection)
    except re.error as error:
        raise InputError(
            f"{pattern}: is no regular expression ({error}); write .* for any text"
        ) from None
    if pattern and every and not names:
        raise InputError(f"{pattern}: matches no tensor; did you mean {nearest(pattern, every)}?")
    modes = [mode for mode in trial.modes() if only_mode in (None, mode)]
    saved = sorted({step for mode in modes for step in trial.steps(mode)})
    if only_step is not None and only_step not in saved:
        close = sorted(sorted(saved, key=lambda step: abs(step - only_step))[:2])
        advice = (
            f"the nearest are {' and '.join(map(str, close))}" if close else "nor was any other"
        )
        raise InputError(f"--step={only_step}: was not saved; {advice}")
    for tensor in map(trial.tensor, sorted(names, key=with_numbers_in_order)):
        for mode in modes:
            if steps := [step for step in tensor.steps(mode) if only_step in (None, step)]:
                yield tensor, mode, steps


def _reductions(tensor: SavedTensor, mode: str, step: int, worker: str | None = None) -> Any:
    stored = tensor.reduction_values(step, mode, worker)
    return {
        f"{'abs_' * is_abs}{x}{'_norm' * x[1].isdigit()}": v for (x, is_abs), v in stored.items()
    }


def as_record(trial: Trial, tensor: SavedTensor, mode: str, step: int, with_values: bool) -> Any:
    def of(worker: str) -> dict[str, Any]:
        shape = tensor.shape(step, mode, worker)
        own = {"shape": shape, "reductions": _reductions(tensor, mode, step, worker)}
        if has_value and (with_values or math.prod(shape) == 1):
            own["value"] = _plain(tensor.value(step, mode, worker)).tolist()
        return own

    has_value, workers = tensor.has_value(step, mode), tensor.workers(step, mode)
    record = {"name": tensor.name, "mode": mode, "step": step}
    record |= {"global_step": trial.global_step(mode, step), "has_value": has_value}
    return (
        record | of(workers[0]) | ({"workers": {w: of(w) for w in workers}} if workers[1:] else {})
    )


def _plain(value: np.ndarray) -> np.ndarray:
    return value if value.dtype.kind in "biuf" else value.astype(np.float32)


def listing(found: Sequence[Found]) -> Table:
    rows = [
        [x.name, mode, str([*x.shape(steps[-1], mode)]), _span(steps), _saved(x, mode, steps)]
        for x, mode, steps in found
    ]
    return ["name", "mode", "shape", "steps", "saved"], rows


def _span(steps: Sequence[int]) -> str:
    return str(steps[0]) if len(steps) == 1 else f"{len(steps):,}, from {steps[0]} to {steps[-1]}"


def _saved(tensor: SavedTensor, mode: str, steps: Sequence[int]) -> str:
    names = dict.fromkeys(name for step in steps for name in _reductions(tensor, mode, step))
    has_value = any(tensor.has_value(step, mode) for step in steps)
    return ", ".join(["value"] * has_value + [*names]) or "shape"


def reductions_table(found: Sequence[Found]) -> Table:
    """A row for each step and worker. After three cells of text come the numbers, or blanks."""
    rows = []
    for tensor, mode, steps in found:
        for step, worker in ((s, w) for s in steps for w in tensor.workers(s, mode)):
            numbers = _reductions(tensor, mode, step, worker)
            if tensor.has_value(step, mode) and not tensor.shape(step, mode):
                numbers = {"value": float(tensor.value(step, mode))}
            elif tensor.has_value(step, mode) and not numbers:
                usual = ("min", "max", "mean", "std", "l2_norm")
                numbers = {x: tensor.reduction_value(step, x, mode, worker) for x in usual}
            owner = f" ({worker})" if tensor.workers(step, mode)[1:] else ""
            rows.append(([tensor.name + owner, mode, str(step)], numbers))
    names = list(dict.fromkeys(name for _, numbers in rows for name in numbers))
    lines = [[*start, *(own.get(name, "") for name in names)] for start, own in rows]
    return ["name", "mode", "step", *names], lines


def values_as_text(found: Sequence[Found]) -> Iterator[str]:
    whole = [(t, mode, s) for t, mode, steps in found for s in steps if t.has_value(s, mode)]
    if not whole:
        raise InputError("--values: only reductions were saved of these; leave it out")
    for tensor, mode, step in whole:
        for worker in (workers := tensor.workers(step, mode)):
            yield f"{tensor.name}, {mode} step {step}{f', {worker}' if workers[1:] else ''}:"
            value = _plain(tensor.value(step, mode, worker))
            yield np.array2string(value, threshold=value.size) + "\n"


def plots(found: Sequence[Found], reduction: str, width: int) -> list[tuple[str, list[str]]]:
    """The title and lines of a chart for each tensor and mode, for a terminal of that width."""
    if len(found) > MAX_CHARTS:
        raise InputError(
            f"--plot: would draw {len(found)} charts; give a pattern for up to {MAX_CHARTS}"
        )
    drawn = []
    for tensor, mode, _ in found:
        if points := tensor.reductions(reduction, mode):
            finite = {step: value for step, value in points.items() if math.isfinite(value)}
            bad = (
                [f"; not finite at step {min(points.keys() - finite)}"]
                if len(finite) < len(points)
                else []
            )
            title = f"{tensor.name}: {reduction} in {mode}{''.join(bad)}"
            drawn.append((title, _chart(finite, min(max(width - 12, 20), 64))))
    if not drawn:
        raise InputError(
            f"--plot={reduction}: was not saved of these; see what was, without --plot"
        )
    return drawn


def _chart(points: dict[int, float], width: int) -> list[str]:
    if not points:
        return []
    steps = list(points)

    def curve(offset: int) -> float:
        return points[steps[bisect.bisect(steps, steps[0] + offset) - 1]]

    ends = str(steps[0]), f"step {steps[-1]:,}"
    return chart(curve, steps[-1] - steps[0] + 1, ends[1], width, ends[0], from_zero=False)
