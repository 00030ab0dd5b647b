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
    """mean divides each loss by its count over the global batch; sum does not."""
    clip_norm: Positive | None = 1.0
    """Scale gradients down to this global norm; null for no clipping."""
    rate_factors: Annotated[dict[Text, NonNegative], Key.TABLE | Key.NO_SECRET] = {}
    """Pattern to factor on the rate, such as {word_embedding.*: 8}."""


class Decaying(OptimizerSettings):
    weight_decay: NonNegative = 0.0
    """An L2 penalty."""
    no_decay: Texts | None = None
    """Patterns to spare; null spares biases and norms."""


class Sgd(Decaying):
    kind: Literal["sgd"]
    momentum: BelowOne = 0.9
    """Decay of the velocity."""
    dampening: BelowOne | None = 0.0
    """null is the momentum, which makes the velocity a moving average."""
    velocity_scaling: Positive = 1.0
    """The velocity is stored times this; it cancels out of the update."""


class AdamFamily(Decaying):
    beta1: BelowOne = 0.9
    """Decay of the mean gradient."""
    beta2: BelowOne = 0.999
    """Decay of the mean squared gradient."""
    epsilon: Positive = 1e-8
    """Added to the root of the mean squared gradient."""
    bias_correction: Literal["moments", "rate", "none"] = "moments"
    """moments (Optax, PyTorch), rate (Keras: epsilon meets the raw root) or none."""


class Adam(AdamFamily):
    kind: Literal["adam"]


class AdamW(AdamFamily):
    kind: Literal["adamw"]
    weight_decay: NonNegative = 0.01
    """Multiplied by the rate."""


class Lamb(AdamFamily):
    kind: Literal["lamb"]
    epsilon: Positive = 1e-6
    """Added to the root of the mean squared gradient."""
    weight_decay: NonNegative = 0.01
    """Added to the step before it is scaled."""
    max_weight_norm: Positive | None = 10.0
    """The tensor's norm counts as at most this; null for no limit."""


class OwnOptimizer(OptimizerSettings, TargetSettings):
    model_config = ConfigDict(extra="allow")
