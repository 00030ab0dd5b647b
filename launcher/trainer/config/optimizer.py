"""Schemas of the `optimizer` group."""

from typing import Annotated, Literal

from pydantic import ConfigDict

from launcher.config.fields import (
    BelowOne,
    Key,
    NonNegative,
    Positive,
    Settings,
    TargetSettings,
    Text,
    Texts,
)


class OptimizerSettings(Settings):
    reduction: Literal["mean", "sum"] = "mean"
    clip_norm: Positive | None = 1.0
    rate_factors: Annotated[dict[Text, NonNegative], Key.TABLE] = {}


class Decaying(OptimizerSettings):
    weight_decay: NonNegative = 0.0
    no_decay: Texts | None = None


class Sgd(Decaying):
    kind: Literal["sgd"]
    momentum: BelowOne = 0.9
    dampening: BelowOne | None = 0.0
    velocity_scaling: Positive = 1.0


class AdamFamily(Decaying):
    beta1: BelowOne = 0.9
    beta2: BelowOne = 0.999
    epsilon: Positive = 1e-8
    bias_correction: Literal["moments", "rate", "none"] = "moments"


class Adam(AdamFamily):
    kind: Literal["adam"]


class AdamW(AdamFamily):
    kind: Literal["adamw"]
    weight_decay: NonNegative = 0.01


class Lamb(AdamFamily):
    kind: Literal["lamb"]
    epsilon: Positive = 1e-6
    weight_decay: NonNegative = 0.01
    max_weight_norm: Positive | None = 10.0


class OwnOptimizer(OptimizerSettings, TargetSettings):
    model_config = ConfigDict(extra="allow")
