"""`launcher tensors FOLDER [PATTERN]`."""

import argparse
import bisect
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from launcher.cli.arguments import count, folder_parser
from launcher.cli.chart import chart
from launcher.cli.tables import cell, console, table
from launcher.config.debug import REDUCTIONS
from launcher.debug.trial import SavedTensor, Trial, create_trial
from launcher.errors import InputError, nearest
from launcher.experiment.files import to_json

MOST_CHARTS = 12


def main(words: Sequence[str]) -> int:
    arguments = _parser().parse_intermixed_args(words)
    if arguments.plot and (arguments.values or arguments.step is not None):
        raise InputError("--plot: draws a reduction over all steps; leave out --step and --values")
    trial = create_trial(arguments.folder)
    if arguments.mode not in (None, *trial.modes()):
        raise InputError(
            f"--mode={arguments.mode}: was not saved; there are: {', '.join(trial.modes())}"
        )
    found = list(_chosen(trial, arguments))
    if arguments.json:
        for tensor, mode, steps in found:
            for step in steps:
                print(to_json(_record(trial, tensor, mode, step, arguments.values)), end="")
    elif arguments.plot:
        _plot(found, arguments.plot)
    elif arguments.values:
        _print_values(found)
    elif arguments.pattern or arguments.step is not None:
        _print_figures(found)
    else:
        rows = (
            [t.name, m, str(list(t.shape(s[-1], m))), _span(s), _saved(t, m, s)]
            for t, m, s in found
        )
        console.print(table(["name", "mode", "shape", "steps", "saved"], rows))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = folder_parser(
        "tensors", "List a run's saved tensors. With a pattern or a step, print their figures."
    )
    parser.add_argument("pattern", nargs="?", help="a name, or a regular expression for some")
    parser.add_argument("--collection", metavar="NAME", help="only those saved for this one")
    parser.add_argument("--mode", type=str.upper, choices=["TRAIN", "EVAL", "PREDICT"])
    parser.add_argument("--step", type=count, metavar="N", help="only this step of its mode")
    parser.add_argument("--values", action="store_true", help="print whole tensors too")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="one object per name, mode and step")
    form.add_argument(
        "--plot", choices=REDUCTIONS, metavar="REDUCTION", help="draw this over the steps"
    )
    return parser


Found = tuple[SavedTensor, str, list[int]]


def _chosen(trial: Trial, arguments: argparse.Namespace) -> Iterator[Found]:
    pattern, collection, every = arguments.pattern, arguments.collection, trial.tensor_names()
    if collection and collection not in (known := trial.collections()):
        raise InputError(f"--collection={collection}: was not saved; there are: {', '.join(known)}")
    try:
        regex = f"^{re.escape(pattern)}$" if pattern in every else pattern
        names = trial.tensor_names(regex=regex, collection=collection)
    except re.error as error:
        raise InputError(
            f"{pattern}: is no regular expression ({error}); write .* for any text"
        ) from None
    if every and not names:
        raise InputError(f"{pattern}: matches no tensor; did you mean {nearest(pattern, every)}?")
    modes = [arguments.mode] if arguments.mode else trial.modes()
    saved = sorted({step for mode in modes for step in trial.steps(mode)})
    if arguments.step is not None and arguments.step not in saved:
        close = sorted(sorted(saved, key=lambda step: abs(step - arguments.step))[:2])
        advice = (
            f"the nearest are {' and '.join(map(str, close))}" if close else "nor was any other"
        )
        raise InputError(f"--step={arguments.step}: was not saved; {advice}")
    for tensor in map(trial.tensor, sorted(names, key=_with_numbers_in_order)):
        for mode in modes:
            if steps := [step for step in tensor.steps(mode) if arguments.step in (None, step)]:
                yield tensor, mode, steps


def _with_numbers_in_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(6), name)


def _reductions(tensor: SavedTensor, mode: str, step: int, worker: str | None = None) -> Any:
    stored = tensor.reduction_values(step, mode, worker)
    return {
        f"{'abs_' * is_abs}{x}{'_norm' * x[1].isdigit()}": v for (x, is_abs), v in stored.items()
    }


def _record(trial: Trial, tensor: SavedTensor, mode: str, step: int, with_values: bool) -> Any:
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


def _span(steps: Sequence[int]) -> str:
    return str(steps[0]) if len(steps) == 1 else f"{len(steps):,}, from {steps[0]} to {steps[-1]}"


def _saved(tensor: SavedTensor, mode: str, steps: Sequence[int]) -> str:
    names = dict.fromkeys(name for step in steps for name in _reductions(tensor, mode, step))
    has_value = any(tensor.has_value(step, mode) for step in steps)
    return ", ".join(["value"] * has_value + [*names]) or "shape"


def _print_figures(found: Sequence[Found]) -> None:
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


def _print_values(found: Sequence[Found]) -> None:
    whole = [(t, mode, s) for t, mode, steps in found for s in steps if t.has_value(s, mode)]
    if not whole:
        raise InputError("--values: only reductions were saved of these; leave it out")
    for tensor, mode, step in whole:
        for worker in (workers := tensor.workers(step, mode)):
            print(f"{tensor.name}, {mode} step {step}{f', {worker}' if workers[1:] else ''}:")
            value = _plain(tensor.value(step, mode, worker))
            print(np.array2string(value, threshold=value.size), end="\n\n")


def _plot(found: Sequence[Found], reduction: str) -> None:
    if len(found) > MOST_CHARTS:
        raise InputError(
            f"--plot: would draw {len(found)} charts; give a pattern for up to {MOST_CHARTS}"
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
