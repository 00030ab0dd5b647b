"""An optimizer as what is compiled, and the numbers that reach the device for each stage.

Under per-stage scaling, earlier stages of a pipeline get a smaller rate and more momentum.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from launcher.config.fields import invalid, unused, unused_without
from launcher.config.schema import kind_of
from launcher.config.task import Parts
from launcher.trainer.config import optimizer as kinds
from launcher.trainer.config.layout import ModeSettings, Pipeline
from launcher.trainer.config.optimizer import OptimizerSettings, Sgd
from launcher.trainer.plan.placement import Placement


@dataclass(frozen=True)
class UpdateRule:
    """The compiled part of an optimizer. A user's own has its arguments compiled in."""

    kind: str
    bias_correction: str | None = None
    target: str | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    has_ema: bool = False


def update_rule(settings: OptimizerSettings, has_ema: bool) -> UpdateRule:
    kind = kind_of(settings)
    if isinstance(settings, kinds.OwnOptimizer):
        return UpdateRule(kind, None, settings.target, settings.arguments, has_ema)
    return UpdateRule(kind, getattr(settings, "bias_correction", None), has_ema=has_ema)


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


@dataclass(frozen=True)
class StageValues:
    """The optimizer's numbers in one pipeline stage."""

    rate_factor: float
    coefficients: Mapping[str, float]


def scale_stages(
    mode: ModeSettings, stages: int, coefficients: Mapping[str, float]
) -> list[StageValues]:
    if not isinstance(mode, Pipeline):
        return [StageValues(1.0, coefficients)] * stages
    return [_scaled(mode, stage, stages - 1, coefficients) for stage in range(stages)]


def _scaled(mode: Pipeline, stage: int, last: int, plain: Mapping[str, float]) -> StageValues:
    def factor(offset: float) -> float:
        return offset + (1 - offset) * stage / last if last else 1.0

    coefficients = dict(plain)
    if mode.scale_momentum:
        dampening = mode.momentum_offset if mode.dampening_offset is None else mode.dampening_offset
        for name, offset in (("momentum", mode.momentum_offset), ("dampening", dampening)):
            if plain.get(name):
                coefficients[name] = 1 - (1 - plain[name]) * factor(offset)
    rate_factor = factor(mode.learning_rate_offset) if mode.scale_learning_rate else 1.0
    return StageValues(rate_factor, coefficients)


def weight_stages(parts: Parts | None, placement: Placement) -> dict[str, int]:
    """The stage whose values a part's weights get. A tied weight counts at its last reader."""
    stages = {name: location.stage for name, location in placement.parts.items()}
    for reader, owner in parts.ties.items() if parts else ():
        stages[owner] = max(stages[owner], stages[reader])
    return stages


def check_scaling(mode: ModeSettings, optimizer: OptimizerSettings) -> Iterator[str]:
    if not isinstance(mode, Pipeline):
        return
    section = "execution_mode"
    if not mode.scale_learning_rate:
        needed = f"{section}.scale_learning_rate=true"
        yield from unused_without(mode, section, ["learning_rate_offset"], needed)
    if not mode.scale_momentum:
        needed = f"{section}.scale_momentum=true"
        yield from unused_without(mode, section, ["momentum_offset", "dampening_offset"], needed)
    elif not isinstance(optimizer, Sgd):
        yield invalid(
            f"{section}.scale_momentum", True, "only SGD has a momentum to scale; add optimizer=sgd"
        )
    elif not (optimizer.momentum or optimizer.dampening):
        yield from unused(mode, section, ["scale_momentum"], "with optimizer.momentum=0")
    elif optimizer.dampening == 0:
        yield from unused(mode, section, ["dampening_offset"], "with optimizer.dampening=0")
