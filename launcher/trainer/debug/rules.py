"""The debugger's rules. All processes of a run see the same numbers, so their findings agree."""

import copy
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from launcher.experiment.run import Finding
from launcher.trainer.debug.reductions import INFINITIES, NANS, UPDATE, ZEROS
from launcher.trainer.debug.settings import DebugSettings
from launcher.trainer.debug.tensors import Tensor, TensorRequest, TensorSummaries, TensorSummary

PARAMETERS = ("weights", "biases")
FINITENESS = frozenset([NANS, INFINITIES])

# Of each rule that judges single tensors: their collections, and the reductions that it needs.
TENSOR_RULES = {
    "vanishing_gradient": (("gradients",), {"abs_mean"}),
    "update_ratio": (PARAMETERS, {UPDATE, "l2_norm"}),
    "all_zero": (("weights", "gradients"), {ZEROS}),
    "unchanged": (PARAMETERS, {UPDATE}),
}


def first_not_finite(
    tensors: Sequence[Tensor], summaries: TensorSummaries, only_nan: bool = False
) -> str | None:
    """Names the first tensor with a NaN or infinity, in the order in which a step makes them."""
    kinds = {NANS: "NaN"} | ({} if only_nan else {INFINITIES: "infinite"})
    for tensor in tensors:
        if (summary := summaries.get(tensor.name)) and NANS in summary.pieces:
            shares = [f"{100 * summary[f]:.3g}% {word}" for f, word in kinds.items() if summary[f]]
            if shares:
                return f"the first tensor that is not finite is {tensor.name} ({', '.join(shares)})"
    return None


class Rules:
    """The active rules. Each fires once in a run, or again after it stopped the run."""

    def __init__(self, debug: DebugSettings, saved: Mapping[str, Any]) -> None:
        self._settings, self._ignored = debug.rules, debug.ignore
        self._active = debug.rules.active()
        fresh = {"warned": [], "streaks": {}, "stretch": [0.0, 0], "since_eval": [0.0, 0]}
        self._state: dict[str, Any] = fresh | copy.deepcopy(dict(saved))

    def state(self) -> dict[str, Any]:
        return copy.deepcopy(self._state)

    @property
    def has_checks(self) -> bool:
        return not self._active.keys().isdisjoint([*TENSOR_RULES, "non_finite"])

    def request(self, tensor: Tensor, is_check: bool, is_saved: bool) -> TensorRequest:
        """What the rules need of a tensor. A check is one of the steps of `debug.every_steps`."""
        reductions: set[str] = set()
        is_checked = is_check and tensor.primary in (*PARAMETERS, "gradients")
        if "non_finite" in self._active and (is_saved or is_checked):
            reductions |= FINITENESS
        for name in self._active.keys() & TENSOR_RULES if is_check else ():
            reductions |= TENSOR_RULES[name][1] if self._applies(name, tensor) else set()
        return TensorRequest(frozenset(() if self._is_ignored(tensor) else reductions))

    def on_summaries(
        self, step: int, tensors: Sequence[Tensor], summaries: TensorSummaries
    ) -> list[Finding]:
        judged = [
            tensor
            for tensor in tensors
            if tensor.name in summaries and not self._is_ignored(tensor)
        ]
        found = first_not_finite(judged, summaries, self._settings.non_finite.only_nan)
        return self._fire("non_finite", step, found) if found else []

    def on_skipped(
        self, step: int, tensors: Sequence[Tensor], summaries: TensorSummaries
    ) -> list[Finding]:
        """Warn of a skipped step whose loss is not finite, which no loss scale can cure."""
        forward = [tensor for tensor in tensors if tensor.primary != "gradients"]
        found = first_not_finite(forward, summaries) or "its loss is not finite"
        return self._fire("non_finite", step, f"the step was skipped: {found}", may_stop=False)

    def on_check(
        self, step: int, tensors: Sequence[Tensor], summaries: TensorSummaries, rate: float
    ) -> Iterator[Finding]:
        faults: dict[str, Callable[[TensorSummary], str | None]] = {
            "vanishing_gradient": self._vanishing,
            "all_zero": self._all_zero,
        }
        if rate > 0:  # at the ends of a schedule, nothing is meant to move
            faults |= {"update_ratio": self._out_of_proportion, "unchanged": self._unchanged}
        for name in (name for name in faults if name in self._active):
            judged = (each.name for each in tensors if self._applies(name, each))
            found = {each: fault for each in judged if (fault := faults[name](summaries[each]))}
            if lasting := self._past_patience(name, list(found)):
                others = f", and likewise {len(lasting) - 1} more" if lasting[1:] else ""
                yield from self._fire(name, step, f"{lasting[0]} {found[lasting[0]]}{others}")

    def on_loss(self, step: int, loss: float) -> list[Finding]:
        rule, state = self._settings.loss_not_decreasing, self._state
        for name in ("stretch", "since_eval"):
            state[name] = [state[name][0] + loss, state[name][1] + 1]
        total, count = state["stretch"]
        if count < rule.steps:
            return []
        mean, before = total / count, state.get("last_mean")
        state |= {"stretch": [0.0, 0], "last_mean": mean}
        if before is None or mean < before - abs(before) * rule.percent / 100:
            return []
        message = f"the mean loss of the last {count} steps is {mean:.5g}, after {before:.5g}"
        return self._fire("loss_not_decreasing", step, message)

    def on_evaluation(self, step: int, scores: Mapping[str, float]) -> list[Finding]:
        (total, count), self._state["since_eval"] = self._state["since_eval"], [0.0, 0]
        if not count or "loss" not in scores:
            return []
        held_out, trained = scores["loss"], total / count
        if math.isnan(held_out) or (
            math.isinf(held_out) and not self._settings.non_finite.only_nan
        ):
            return self._fire("non_finite", step, f"the held-out loss is {held_out}")
        is_above = held_out - trained > self._settings.overfit.ratio * abs(trained)
        if not self._past_patience("overfit", ["loss"] * is_above):
            return []
        message = f"the held-out loss is {held_out:.5g}, and the training loss {trained:.5g}"
        return self._fire("overfit", step, message)

    def _vanishing(self, summary: TensorSummary) -> str | None:
        is_tiny = (size := summary["abs_mean"]) < self._settings.vanishing_gradient.threshold
        return f"has a mean absolute value of {size:.3g}" if is_tiny else None

    def _all_zero(self, summary: TensorSummary) -> str | None:
        is_empty = (percent := 100 * summary[ZEROS]) >= self._settings.all_zero.percent
        return f"is {percent:.4g}% zeros" if is_empty else None

    def _out_of_proportion(self, summary: TensorSummary) -> str | None:
        rule, size = self._settings.update_ratio, summary["l2_norm"]
        if size == 0 or rule.smallest <= (ratio := summary[UPDATE] / size) <= rule.largest:
            return None
        return f"gets an update of {ratio:.3g} times its norm"

    def _unchanged(self, summary: TensorSummary) -> str | None:
        return "is left as it was" if summary[UPDATE] == 0 else None

    def _applies(self, rule: str, tensor: Tensor) -> bool:
        return (
            tensor.is_trained
            and tensor.primary in TENSOR_RULES[rule][0]
            and not self._is_ignored(tensor)
        )

    def _is_ignored(self, tensor: Tensor) -> bool:
        return any(re.search(pattern, tensor.name) for pattern in self._ignored)

    def _past_patience(self, rule: str, culprits: Sequence[str]) -> list[str]:
        """The tensors that have been at fault for as long as the rule's patience."""
        before = self._state["streaks"].get(rule, {})
        streaks = self._state["streaks"][rule] = {x: before.get(x, 0) + 1 for x in culprits}
        return [x for x in culprits if streaks[x] >= getattr(self._settings, rule).patience]

    def _fire(self, rule: str, step: int, message: str, may_stop: bool = True) -> list[Finding]:
        action = getattr(self._settings, rule).action
        action = "warn" if action and not may_stop else action
        if action is None or (action == "warn" and rule in self._state["warned"]):
            return []
        self._state["warned"] += [rule] * (action == "warn")
        self._state["streaks"].pop(rule, None)
        return [Finding(rule=rule, action=action, step=step, message=message)]
