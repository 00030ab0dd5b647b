"""From the plan's patterns and coefficients to one `Tuning` per part."""

import numpy as np

from launcher.config.task import LAYERS
from launcher.errors import refuse
from launcher.plan.run_plan import Hyperparameters
from launcher.runners.parameters import Parameters
from launcher.runners.xla.optimizers import Tuning


def make_tunings(hyper: Hyperparameters, parameters: Parameters) -> dict[str, Tuning]:
    """In the stack's tuning, every number has one entry per layer."""
    refuse(
        [
            *parameters.unmatched("optimizer.rate_factors", hyper.rate_factors),
            *parameters.unmatched("optimizer.no_decay", hyper.no_decay or ()),
        ]
    )
    trained, _ = parameters.split(parameters.shapes)
    return {part: _tuning(hyper, parameters, part, list(trained[part])) for part in trained}


def _tuning(hyper: Hyperparameters, parameters: Parameters, part: str, names: list[str]) -> Tuning:
    ones = np.ones((parameters.num_layers,) if part == LAYERS else (), np.float32)

    def rate_factor(name: str) -> np.ndarray:
        factor = ones
        for pattern, value in hyper.rate_factors.items():
            factor = np.where(parameters.matches([pattern], part, name), factor * value, factor)
        return factor

    def is_decayed(name: str) -> np.ndarray:
        if hyper.no_decay is not None:
            return ~parameters.matches(hyper.no_decay, part, name)
        # A norm's parameters are vectors. So are biases, except a convolution's.
        is_matrix = parameters.shapes[part][name].ndim - ones.ndim >= 2
        return np.full(ones.shape, is_matrix and not name.endswith("bias"))

    return Tuning(
        coefficients={name: ones * value for name, value in hyper.coefficients.items()},
        rate_factors={name: rate_factor(name) for name in names},
        is_decayed={name: is_decayed(name) for name in names},
        is_trained={name: parameters.is_trained(part, name) for name in names},
    )
