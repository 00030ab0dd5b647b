"""The hyperparameters of each part's and each layer's parameters."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from launcher.config.task import LAYERS
from launcher.errors import refuse
from launcher.trainer.plan.optimizer import weight_stages
from launcher.trainer.plan.run_plan import Hyperparameters, Program
from launcher.trainer.runners.parameters import Parameters
from launcher.trainer.runners.skeleton import Arrays


class ParameterGroup(NamedTuple):
    """The hyperparameters of one part or layer."""

    coefficients: dict[str, Any]
    rate_factors: Arrays  # by parameter, like the next two
    is_decayed: Arrays
    is_trained: Arrays


ParameterGroups = dict[str, ParameterGroup]


def make_parameter_groups(
    program: Program, hyper: Hyperparameters, parameters: Parameters
) -> ParameterGroups:
    """Each part's group. In that of the stack, every number has one entry per layer."""
    refuse(
        [
            *parameters.unmatched("optimizer.rate_factors", hyper.rate_factors),
            *parameters.unmatched("optimizer.no_decay", hyper.no_decay or ()),
        ]
    )
    placement = program.layout.placement
    stages = weight_stages(program.task.parts, placement)
    layer_stages = [location.stage for location in placement.layers]
    return {
        part: _group(
            hyper,
            parameters,
            part,
            list(arrays),
            layer_stages if part == LAYERS else stages.get(part, 0),
        )
        for part, arrays in parameters.split(parameters.shapes)[0].items()
    }


def _group(
    hyper: Hyperparameters,
    parameters: Parameters,
    part: str,
    names: list[str],
    stage: int | Sequence[int],
) -> ParameterGroup:
    patterns = parameters.respelled(hyper.rate_factors)
    rate_factors = list(zip(patterns, hyper.rate_factors.values(), strict=True))
    no_decay = None if hyper.no_decay is None else parameters.respelled(hyper.no_decay)

    def at_stage(values: list[float]) -> np.ndarray:
        return np.array(values, np.float32)[stage]

    def rate_factor(name: str) -> np.ndarray:
        factor = at_stage([each.rate_factor for each in hyper.stages])
        for pattern, value in rate_factors:
            factor = np.where(parameters.matches([pattern], part, name), factor * value, factor)
        return factor

    def is_decayed(name: str) -> np.ndarray:
        if no_decay is not None:
            return ~parameters.matches(no_decay, part, name)
        is_matrix = parameters.shapes[part][name].ndim - np.ndim(stage) >= 2
        return np.full(
            np.shape(stage), is_matrix and not parameters.slot(part, name).is_bias_or_norm
        )

    return ParameterGroup(
        coefficients={
            name: at_stage([each.coefficients[name] for each in hyper.stages])
            for name in hyper.stages[0].coefficients
        },
        rate_factors={name: rate_factor(name) for name in names},
        is_decayed={name: is_decayed(name) for name in names},
        is_trained={name: parameters.is_trained(part, name) for name in names},
    )
