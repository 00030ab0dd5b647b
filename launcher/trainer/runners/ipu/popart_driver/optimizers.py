"""PopART's optimizer for one call."""

from __future__ import annotations

from typing import Any

import popart

from .options import Settings

# The rest is compiled in.
CHANGING = ("learningRate", "eps")


def make_optimizer(settings: Settings) -> Any:
    """`settings["weights"]` has each weight's values, under PopART's names."""
    by_weight = {
        weight: {key: (value, key not in CHANGING) for key, value in values.items()}
        for weight, values in settings["weights"].items()
    }
    usual = next(iter(by_weight.values()))
    defaults = {f"default{key[0].upper()}{key[1:]}": value for key, value in usual.items()}
    defaults["lossScaling"] = (settings["loss_scale"], False)
    limit = settings["clip_norm"]
    clipping = [popart.ClipNormSettings.clipAllWeights(limit)] if limit else []
    first_moment = popart.DataType.FLOAT16 if settings["half_state"] else popart.DataType.FLOAT

    if settings["kind"] == "sgd":
        # Combined with the accumulator, the velocity would be a step ahead of a checkpoint's.
        optimizer = popart.SGD(
            defaults,
            clip_norm_settings=clipping,
            accumulatorAndMomentum=popart.SGDAccumulatorAndMomentum.Separate,
            accl1Type=first_moment,
        )
    else:
        mode = "Lamb" if settings["kind"] == "lamb" else "Adam"
        decay = "L2Regularization" if settings["kind"] == "adam" else "Decay"
        optimizer = popart.Adam(
            defaults,
            mode=getattr(popart.AdamMode, mode if settings["is_corrected"] else f"{mode}NoBias"),
            weight_decay_mode=getattr(popart.WeightDecayMode, decay),
            accl1_type=first_moment,
            clip_norm_settings=clipping,
        )
    for weight in settings["specific"]:
        optimizer.insertSpecific(weight, by_weight[weight])
    return optimizer
