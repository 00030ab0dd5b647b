"""A run's state on the host, in a checkpoint's form, and PopART's names for its pieces."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from launcher.trainer.plan.optimizer import UpdateRule
from launcher.trainer.runners.ipu.program import IpuGraph
from launcher.trainer.runners.ipu.weights import Source
from launcher.trainer.runners.parameter_groups import ParameterGroups

# Ours, and PopART's.
COEFFICIENTS = {
    "weight_decay": "weightDecay",
    "momentum": "momentum",
    "dampening": "dampening",
    "velocity_scaling": "velocityScaling",
    "beta1": "beta1",
    "beta2": "beta2",
    "epsilon": "eps",
    "max_weight_norm": "maxWeightNorm",
}
LARGEST = float(np.finfo(np.float32).max)

Views = dict[str, np.ndarray]


class HostState:
    """The state's arrays. Its methods return views, so writing to those changes the state."""

    def __init__(
        self, arrays: Mapping[str, np.ndarray], rule: UpdateRule | None, groups: ParameterGroups
    ) -> None:
        self.arrays = {name: np.array(array) for name, array in arrays.items()}
        self._rule, self._groups = rule, groups
        self._counts = [x for name, x in self.arrays.items() if _is_count(name)]

    @property
    def updates(self) -> int:
        """The number of updates that Adam has made."""
        return int(self._counts[0].flat[0]) if self._counts else 0

    def count_updates(self, more: int) -> None:
        for count in self._counts:
            count += more

    def weights(self, lowered: IpuGraph) -> Views:
        def weight(source: Source) -> np.ndarray:
            names = (f"{kind}.{source.part}.{source.name}" for kind in ("trained", "frozen"))
            return source.within(next(self.arrays[x] for x in names if x in self.arrays))

        return {name: weight(source) for name, source in lowered.sources.items()}

    def trained(self, lowered: IpuGraph) -> Views:
        """The weights that a training session changes, and their optimizer state."""
        assert self._rule is not None
        weights, views = self.weights(lowered), {}
        for name in lowered.trained:
            source, views[name] = lowered.sources[name], weights[name]
            kept = {"Accl1___": "moments.mu", "Accl2___": "moments.nu"}
            if self._rule.kind == "sgd":
                has_velocity = self._coefficients(source)["momentum"] > 0
                kept = {"Accl1___": "velocity.trace"} if has_velocity else {}
            for prefix, link in kept.items():
                array = self.arrays[f"optimizer.{source.part}.{link}.{source.name}"]
                views[f"{prefix}{name}"] = source.within(array)
        return views

    def step_counters(self, lowered: IpuGraph) -> Views:
        is_corrected = self._rule and self._rule.bias_correction in ("moments", "rate")
        count = np.array(self.updates, np.float32)
        return {f"Step___{name}": count for name in lowered.trained if is_corrected}

    def optimizer_values(self, lowered: IpuGraph, rate: float) -> dict[str, dict[str, float]]:
        """Each trained weight's optimizer values for the next call, under PopART's names."""
        assert self._rule is not None
        by_weight = {}
        for name in lowered.trained:
            source = lowered.sources[name]
            group, values = self._groups[source.part], self._coefficients(source)
            values["weightDecay"] *= float(group.is_decayed[source.name][source.layer])
            values["learningRate"] = rate * float(group.rate_factors[source.name][source.layer])
            if self._rule.bias_correction == "rate":
                # PopART corrects the moments, which differs only in what it does to epsilon.
                values["eps"] /= (1 - values["beta2"] ** (self.updates + 1)) ** 0.5
            by_weight[name] = values
        return by_weight

    def _coefficients(self, source: Source) -> dict[str, Any]:
        return {
            COEFFICIENTS[key]: min(float(values[source.layer]), LARGEST)
            for key, values in self._groups[source.part].coefficients.items()
        }


def _is_count(name: str) -> bool:
    return name.startswith("optimizer.") and name.split(".")[2:] == ["moments", "count"]
