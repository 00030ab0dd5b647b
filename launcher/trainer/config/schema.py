"""The whole config of a run: the launch half's keys, and the trainer's."""

import math
from typing import Annotated, Any, Literal, get_args

from launcher.config.fields import Key, Text
from launcher.config.schema import (
    EMPTY_IF_DELETED,
    LAYOUT,
    OPERATIONAL,
    OWN,
    Config,
    Kinds,
    OneKindOf,
)
from launcher.config.validate import parse_config
from launcher.config.values import Values
from launcher.trainer.config import hardware, layout, optimizer, schedule
from launcher.trainer.config.optimizer import OptimizerSettings
from launcher.trainer.config.schedule import ScheduleSettings
from launcher.trainer.config.sections import (
    AutoLayoutSettings,
    BatchSettings,
    CheckpointSettings,
    EmaSettings,
    InferenceSettings,
    TrainSettings,
    TuningSettings,
)
from launcher.trainer.debug.settings import DebugSettings, ProfileSettings
from launcher.trainer.runners.ipu.settings import Ipu

GROUPS: dict[str, Kinds] = {
    "execution_mode": {
        "replicated": layout.Replicated,
        "sharded": layout.Sharded,
        "pipeline": layout.Pipeline,
        "phased": layout.Phased,
        "fsdp": layout.Fsdp,
    },
    "schedule": {
        "cosine": schedule.Cosine,
        "constant": schedule.Constant,
        "piecewise": schedule.Piecewise,
        "exponential": schedule.Exponential,
        "polynomial": schedule.Polynomial,
        OWN: schedule.OwnSchedule,
    },
    "hardware": {"cpu": hardware.Cpu, "gpu": hardware.Gpu, "tpu": hardware.Tpu, "ipu": Ipu},
    "optimizer": {
        "adamw": optimizer.AdamW,
        "adam": optimizer.Adam,
        "sgd": optimizer.Sgd,
        "lamb": optimizer.Lamb,
        OWN: optimizer.OwnOptimizer,
    },
    "infeed": dict.fromkeys(get_args(layout.InfeedKind), layout.InfeedSettings),
}

Precision = Literal["float32", "bfloat16", "float16"]


class TrainerConfig(Config):
    precision: Annotated[Precision, Key.FOR_VALIDATION] = "float32"
    """float32, bfloat16 or float16; master weights stay float32."""
    export: Annotated[bool, OPERATIONAL | Key.TRAINER_ONLY] = True
    """Write model.onnx when the run has finished."""
    preset: Annotated[Text | None, Key.PATH | Key.TEXT | Key.NO_SECRET] = None
    """A Graphcore JSON preset, which the command line then overrides."""

    execution_mode: Annotated[layout.ModeSettings, OneKindOf("execution_mode"), LAYOUT]
    schedule: Annotated[ScheduleSettings, OneKindOf("schedule"), Key.TRAINING_ONLY]
    optimizer: Annotated[OptimizerSettings, OneKindOf("optimizer"), Key.TRAINING_ONLY]
    infeed: Annotated[layout.InfeedSettings, OneKindOf("infeed"), Key.LAYOUT | Key.FOR_VALIDATION]

    batch: Annotated[BatchSettings, LAYOUT] = BatchSettings.model_construct()
    auto_layout: Annotated[
        AutoLayoutSettings,
        Key.DERIVED | Key.INCIDENTAL | Key.RESUMABLE | Key.PLANNED_ONCE | Key.TRAINER_ONLY,
    ] = AutoLayoutSettings.model_construct()
    train: Annotated[TrainSettings, Key.TRAINING_ONLY] = TrainSettings.model_construct()
    ema: Annotated[EmaSettings, Key.TRAINING_ONLY | Key.TRAINER_ONLY] = (
        EmaSettings.model_construct()
    )
    inference: Annotated[InferenceSettings, Key.FOR_VALIDATION] = (
        InferenceSettings.model_construct()
    )
    # Changes to this config, which validation.py applies.
    validation: Annotated[
        dict[str, Any],
        EMPTY_IF_DELETED,
        Key.OVERLAY | Key.RESUMABLE | Key.EXTENDS | Key.TRAINING_ONLY | Key.TRAINER_ONLY,
    ] = {}
    """Score once more after training, with these changes, such as validation.batch.micro=64."""
    checkpoint: Annotated[CheckpointSettings, OPERATIONAL | Key.TRAINING_ONLY] = (
        CheckpointSettings.model_construct()
    )
    debug: Annotated[DebugSettings, OPERATIONAL | Key.NO_SECRET] = DebugSettings.model_construct()
    profile: Annotated[ProfileSettings, OPERATIONAL | Key.TRAINER_ONLY] = (
        ProfileSettings.model_construct()
    )
    tuning: Annotated[
        TuningSettings, Key.INCIDENTAL | Key.PLANNED_ONCE | Key.TRAINER_ONLY | Key.NO_SECRET
    ] = TuningSettings.model_construct()

    @classmethod
    def groups(cls) -> dict[str, Kinds]:
        own = super().groups()
        return {"task": own["task"], **GROUPS, "cluster": own["cluster"]}

    def stall_limit(self) -> tuple[float, str]:
        if self.debug.eager:  # a breakpoint may wait for as long as it likes
            return math.inf, "debug.eager"
        rule = self.debug.rules.stalled
        seconds = rule.seconds if rule.action == "stop" else math.inf
        return min(super().stall_limit(), (seconds, "debug.rules.stalled.seconds"))

    def stall_warning_seconds(self) -> float:
        rule = self.debug.rules.stalled
        return rule.seconds if rule.action == "warn" else math.inf


def trainer_config(config: Config | Values) -> TrainerConfig:
    """The config, or checked values, under the type that has the trainer's sections."""
    parsed = config if isinstance(config, Config) else parse_config(config)
    assert isinstance(parsed, TrainerConfig)
    return parsed
