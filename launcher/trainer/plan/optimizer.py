"""Splitting an optimizer into what is compiled and what reaches the device as numbers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from launcher.config.schema import kind_of
from launcher.trainer.config import optimizer as kinds
from launcher.trainer.config.optimizer import OptimizerSettings


@dataclass(frozen=True)
class UpdateRule:
    """The compiled side. A user's own optimizer has its arguments compiled in."""

    kind: str
    bias_correction: str | None = None
    target: str | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)


def update_rule(settings: OptimizerSettings) -> UpdateRule:
    if isinstance(settings, kinds.OwnOptimizer):
        return UpdateRule(kind_of(settings), target=settings.target, arguments=settings.arguments)
    return UpdateRule(kind_of(settings), getattr(settings, "bias_correction", None))


def coefficients(settings: OptimizerSettings) -> dict[str, float]:
    numbers = {}
    if isinstance(settings, kinds.Decaying):
        numbers["weight_decay"] = settings.weight_decay
    if isinstance(settings, kinds.Sgd):
        numbers["momentum"] = settings.momentum
        dampening = settings.dampening
        numbers["dampening"] = settings.momentum if dampening is None else dampening
        numbers["velocity_scaling"] = settings.velocity_scaling
    if isinstance(settings, kinds.AdamFamily):
        numbers |= {"beta1": settings.beta1, "beta2": settings.beta2, "epsilon": settings.epsilon}
    if isinstance(settings, kinds.Lamb):
        numbers["max_weight_norm"] = settings.max_weight_norm or math.inf
    return numbers
