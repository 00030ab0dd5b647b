"""The report's charts of norms over time, per layer, from a run's saved tensors."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator

from launcher.experiment.run import RunFolder
from launcher.report.curves import Chart, thinned
from launcher.trainer.debug.store import DESCRIPTION
from launcher.trainer.debug.tensors import with_numbers_in_order
from launcher.trainer.debug.trial import create_trial

LAYER = re.compile(r"(?:gradient/)?(layers\.\d+|.+?)(?:\.|_output_|$)")
KINDS = {
    "weights": r"^(?!gradient/|optimizer/|input/|scalar/)(?!.*_output_\d+$)",
    "gradients": r"^gradient/",
    "outputs": r"(?<!loss)_output_\d+$",
}


def norm_charts(run: RunFolder) -> Iterator[Chart]:
    """The report's charts of L2 norms by layer. A layer's is that of all its saved tensors."""
    if not (run.tensors / DESCRIPTION).exists():
        return
    trial = create_trial(run.tensors)
    for kind, regex in KINDS.items():
        curves: defaultdict[str, list[dict[int, float]]] = defaultdict(list)
        for name in trial.tensor_names(mode="TRAIN", regex=regex):
            if (layer := LAYER.match(name)) and (
                curve := trial.tensor(name).reductions("l2", "TRAIN")
            ):
                curves[layer[1]].append(curve)
        if layers := sorted(curves, key=with_numbers_in_order):
            by_layer = {layer: thinned(_together(curves[layer])) for layer in layers}
            yield Chart(f"L2 norm of the {kind}", by_layer)


def _together(curves: list[dict[int, float]]) -> dict[int, float]:
    """The joint norm, at the steps that all curves have. Those saved only once are left out."""
    usual = [curve for curve in curves if len(curve) > 1] or curves
    steps = sorted(set.intersection(*map(set, usual)))
    return {step: math.hypot(*(curve[step] for curve in usual)) for step in steps}
