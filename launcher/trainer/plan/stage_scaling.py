"""Per-stage scaling: earlier stages of a pipeline get a smaller rate and more momentum."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from launcher.config.fields import unused
from launcher.config.task import Parts
from launcher.trainer.config.layout import ModeSettings, Pipeline
from launcher.trainer.config.optimizer import OptimizerSettings, Sgd
from launcher.trainer.plan.placement import Placement


@dataclass(frozen=True)
class StageValues:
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
        reason = f"without {section}.scale_learning_rate=true"
        yield from unused(mode, section, ["learning_rate_offset"], reason)
    if not mode.scale_momentum:
        reason = f"without {section}.scale_momentum=true"
        yield from unused(mode, section, ["momentum_offset", "dampening_offset"], reason)
    elif not isinstance(optimizer, Sgd):
        yield f"{section}.scale_momentum=true: only SGD has a momentum to scale; add optimizer=sgd"
    elif not (optimizer.momentum or optimizer.dampening):
        yield from unused(mode, section, ["scale_momentum"], "with optimizer.momentum=0")
    elif optimizer.dampening == 0:
        yield from unused(mode, section, ["dampening_offset"], "with optimizer.dampening=0")
