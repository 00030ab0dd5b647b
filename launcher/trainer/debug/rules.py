"""The rules. Every process of a run sees the same figures, and so comes to the same findings."""

import copy
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from launcher.experiment.run import Finding
from launcher.trainer.debug.reductions import INFINITIES, NANS, UPDATE, ZEROS
from launcher.trainer.debug.settings import DebugSettings
from launcher.trainer.debug.tensors import Readings, Tensor, TensorRequest, TensorSummary

PARAMETERS = ("weights", "biases")
FINITENESS = frozenset([NANS, INFINITIES])

# Of each rule that judges single tensors: their homes, and the figures that it needs.
NEEDS = {
    "vanishing_gradient": (("gradients",), {"abs_mean"}),
    "update_ratio": (PARAMETERS, {UPDATE, "l2_norm"}),
    "all_zero": (("weights", "gradients"), {ZEROS}),
    "unchanged": (PARAMETERS, {UPDATE}),
}


def first_not_finite(
    tensors: Sequence[Tensor], readings: Readings, only_nan: bool = False
) -> str | None:
    """`tensors` are in the order in which a step makes them."""
    kinds = {NANS: "NaN"} | ({} if only_nan else {INFINITIES: "infinite"})
    for tensor in tensors:
        if (reading := readings.get(tensor.name)) and NANS in reading.pieces:
            shares = [f"{100 * reading[f]:.3g}% {word}" for f, word in kinds.items() if reading[f]]
            if shares:
                return f"the first tensor that is not finite is {tensor.name} ({', '.join(shares)})"
    return None


class Rules:
    """Each fires once in a run, unless it has stopped the run and that was resumed."""

    def __init__(self, debug: DebugSettings, saved: Mapping[str, Any]) -> None:
        self._settings, self._ignored = debug.rules, debug.ignore
        self._active = debug.rules.active()
        fresh = {"warned": [], "streaks": {}, "stretch": [0.0, 0], "since_eval": [0.0, 0]}
        self._memory: dict[str, Any] = fresh | copy.deepcopy(dict(saved))

    def state(self) -> dict[str, Any]:
        return copy.deepcopy(self._memory)

    @property
    def has_looks(self) -> bool:
        return not self._active.keys().isdisjoint([*NEEDS, "non_finite"])

    def wish(self, tensor: Tensor, is_look: bool, is_saved: bool) -> TensorRequest:
        """A look is a step at which the rules ask for figures, whether or not any are saved."""
        figures: set[str] = set()
        is_looked_at = is_look and tensor.home in (*PARAMETERS, "gradients")
        if "non_finite" in self._active and (is_saved or is_looked_at):
            figures |= FINITENESS
        for name in self._active.keys() & NEEDS if is_look else ():
            figures |= NEEDS[name][1] if self._judges(name, tensor) else set()
        return TensorRequest(frozenset(() if self._is_ignored(tensor) else figures))

    def on_readings(
        self, step: int, tensors: Sequence[Tensor], readings: Readings
    ) -> list[Finding]:
        judged = [
            tensor for tensor in tensors if tensor.name in readings and not self._is_ignored(tensor)
        ]
        found = first_not_finite(judged, readings, self._settings.non_finite.only_nan)
        return self._fire("non_finite", step, found) if found else []

    def on_skipped(self, step: int, tensors: Sequence[Tensor], readings: Readings) -> list[Finding]:
        """No loss scale cures a loss that is not finite. But the run goes on, so it only warns."""
        forward = [tensor for tensor in tensors if tensor.home != "gradients"]
        found = first_not_finite(forward, readings) or "its loss is not finite"
        return self._fire("non_finite", step, f"the step was skipped: {found}", may_stop=False)

    def on_look(
        self, step: int, tensors: Sequence[Tensor], readings: Readings, rate: float
    ) -> Iterator[Finding]:
        faults: dict[str, Callable[[TensorSummary], str | None]] = {
            "vanishing_gradient": self._vanishing,
            "all_zero": self._all_zero,
        }
        if rate > 0:  # at the ends of a schedule, nothing is meant to move
            faults |= {"update_ratio": self._out_of_proportion, "unchanged": self._unchanged}
        for name in (name for name in faults if name in self._active):
            judged = (each.name for each in tensors if self._judges(name, each))
            found = {each: fault for each in judged if (fault := faults[name](readings[each]))}
            if lasting := self._lasting(name, list(found)):
                others = f", and likewise {len(lasting) - 1} more" if lasting[1:] else ""
                yield from self._fire(name, step, f"{lasting[0]} {found[lasting[0]]}{others}")

    def on_loss(self, step: int, loss: float) -> list[Finding]:
        rule, memory = self._settings.loss_not_decreasing, self._memory
        for name in ("stretch", "since_eval"):
            memory[name] = [memory[name][0] + loss, memory[name][1] + 1]
        total, count = memory["stretch"]
        if count < rule.steps:
            return []
        mean, before = total / count, memory.get("last_mean")
        memory |= {"stretch": [0.0, 0], "last_mean": mean}
        if before is None or mean < before - abs(before) * rule.percent / 100:
            return []
        message = f"the mean loss of the last {count} steps is {mean:.5g}, after {before:.5g}"
        return self._fire("loss_not_decreasing", step, message)

    def on_evaluation(self, step: int, scores: Mapping[str, float]) -> list[Finding]:
        (total, count), self._memory["since_eval"] = self._memory["since_eval"], [0.0, 0]
        if not count or "loss" not in scores:
            return []
        held_out, trained = scores["loss"], total / count
        if math.isnan(held_out) or (
            math.isinf(held_out) and not self._settings.non_finite.only_nan
        ):
            return self._fire("non_finite", step, f"the held-out loss is {held_out}")
        is_above = held_out - trained > self._settings.overfit.ratio * abs(trained)
        if not self._lasting("overfit", ["loss"] * is_above):
            return []
        message = f"the held-out loss is {held_out:.5g}, and the training loss {trained:.5g}"
        return self._fire("overfit", step, message)

    def _vanishing(self, reading: TensorSummary) -> str | None:
        is_tiny = (size := reading["abs_mean"]) < self._settings.vanishing_gradient.threshold
        return f"has a mean absolute value of {size:.3g}" if is_tiny else None

    def _all_zero(self, reading: TensorSummary) -> str | None:
        is_empty = (percent := 100 * reading[ZEROS]) >= self._settings.all_zero.percent
        return f"is {percent:.4g}% zeros" if is_empty else None

    def _out_of_proportion(self, reading: TensorSummary) -> str | None:
        rule, size = self._settings.update_ratio, reading["l2_norm"]
        if size == 0 or rule.smallest <= (ratio := reading[UPDATE] / size) <= rule.largest:
            return None
        return f"gets an update of {ratio:.3g} times its norm"

    def _unchanged(self, reading: TensorSummary) -> str | None:
        return "is left as it was" if reading[UPDATE] == 0 else None

    def _judges(self, rule: str, tensor: Tensor) -> bool:
        return tensor.is_trained and tensor.home in NEEDS[rule][0] and not self._is_ignored(tensor)

    def _is_ignored(self, tensor: Tensor) -> bool:
        return any(re.search(pattern, tensor.name) for pattern in self._ignored)

    def _lasting(self, rule: str, culprits: Sequence[str]) -> list[str]:
        """Those that have been at fault for as long as the rule's patience."""
        before = self._memory["streaks"].get(rule, {})
        streaks = self._memory["streaks"][rule] = {x: before.get(x, 0) + 1 for x in culprits}
        return [x for x in culprits if streaks[x] >= getattr(self._settings, rule).patience]

    def _fire(self, rule: str, step: int, message: str, may_stop: bool = True) -> list[Finding]:
        action = getattr(self._settings, rule).action
        action = "warn" if action and not may_stop else action
        if action is None or (action == "warn" and rule in self._memory["warned"]):
            return []
        self._memory["warned"] += [rule] * (action == "warn")
        self._memory["streaks"].pop(rule, None)
        return [Finding(rule=rule, action=action, step=step, message=message)]
