"""Saved tensors, for people and programs to read."""

import bisect
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from launcher.cli.tables import cell, console, table
from launcher.errors import InputError
from launcher.trainer.chart import chart
from launcher.trainer.debug.trial import SavedTensor, Trial

MAX_CHARTS = 12
Found = tuple[SavedTensor, str, list[int]]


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


def print_listing(found: Sequence[Found]) -> None:
    rows = (
        [x.name, mode, str([*x.shape(steps[-1], mode)]), _span(steps), _saved(x, mode, steps)]
        for x, mode, steps in found
    )
    console.print(table(["name", "mode", "shape", "steps", "saved"], rows))


def _span(steps: Sequence[int]) -> str:
    return str(steps[0]) if len(steps) == 1 else f"{len(steps):,}, from {steps[0]} to {steps[-1]}"


def _saved(tensor: SavedTensor, mode: str, steps: Sequence[int]) -> str:
    names = dict.fromkeys(name for step in steps for name in _reductions(tensor, mode, step))
    has_value = any(tensor.has_value(step, mode) for step in steps)
    return ", ".join(["value"] * has_value + [*names]) or "shape"


def print_figures(found: Sequence[Found]) -> None:
    rows = []
    for tensor, mode, steps in found:
        for step, worker in ((s, w) for s in steps for w in tensor.workers(s, mode)):
            figures = _reductions(tensor, mode, step, worker)
            if tensor.has_value(step, mode) and not tensor.shape(step, mode):
                figures = {"value": float(tensor.value(step, mode))}
            elif tensor.has_value(step, mode) and not figures:
                usual = ("min", "max", "mean", "std", "l2_norm")
                figures = {x: tensor.reduction_value(step, x, mode, worker) for x in usual}
            owner = f" ({worker})" if tensor.workers(step, mode)[1:] else ""
            rows.append(([tensor.name + owner, mode, str(step)], figures))
    names = list(dict.fromkeys(name for _, figures in rows for name in figures))
    lines = ([*start, *(cell(own.get(name, "")) for name in names)] for start, own in rows)
    console.print(table(["name", "mode", "step", *names], lines))


def print_values(found: Sequence[Found]) -> None:
    whole = [(t, mode, s) for t, mode, steps in found for s in steps if t.has_value(s, mode)]
    if not whole:
        raise InputError("--values: only reductions were saved of these; leave it out")
    for tensor, mode, step in whole:
        for worker in (workers := tensor.workers(step, mode)):
            print(f"{tensor.name}, {mode} step {step}{f', {worker}' if workers[1:] else ''}:")
            value = _plain(tensor.value(step, mode, worker))
            print(np.array2string(value, threshold=value.size), end="\n\n")


def plot(found: Sequence[Found], reduction: str) -> None:
    if len(found) > MAX_CHARTS:
        raise InputError(
            f"--plot: would draw {len(found)} charts; give a pattern for up to {MAX_CHARTS}"
        )
    drawn = 0
    for tensor, mode, _ in found:
        if points := tensor.reductions(reduction, mode):
            finite = {step: value for step, value in points.items() if math.isfinite(value)}
            bad = (
                [f"; not finite at step {min(points.keys() - finite)}"]
                if len(finite) < len(points)
                else []
            )
            console.print(f"{tensor.name}: {reduction} in {mode}{''.join(bad)}", style="bold")
            console.print("\n".join([*_chart(finite), ""]), soft_wrap=True)
            drawn += 1
    if not drawn:
        raise InputError(
            f"--plot={reduction}: was not saved of these; see what was, without --plot"
        )


def _chart(points: dict[int, float]) -> list[str]:
    if not points:
        return []
    steps, width = list(points), min(max(console.width - 12, 20), 64)

    def curve(offset: int) -> float:
        return points[steps[bisect.bisect(steps, steps[0] + offset) - 1]]

    ends = str(steps[0]), f"step {steps[-1]:,}"
    return chart(curve, steps[-1] - steps[0] + 1, ends[1], width, ends[0], from_zero=False)
