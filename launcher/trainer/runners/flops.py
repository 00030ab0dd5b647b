"""An analytic count of a model's arithmetic, from the shapes of its products and convolutions.

The compiler's own figure counts the body of a scan once, and includes what is recomputed.
"""

import math
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from launcher.trainer.runners.model import Model
from launcher.trainer.runners.protocol import Batch

# The backward pass takes one product for the input's gradient and one for the weight's.
TRAINING_FACTOR = 3


def count_flops(jaxpr: Any) -> int:
    return sum(map(_equation_flops, jaxpr.eqns))


def _equation_flops(equation: Any) -> int:
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        terms = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
        return 2 * terms * equation.outvars[0].aval.size
    if name == "conv_general_dilated":
        kernel = equation.invars[1].aval
        terms = kernel.size // kernel.shape[params["dimension_numbers"].rhs_spec[0]]
        return 2 * terms * equation.outvars[0].aval.size
    # Of a conditional's branches, the costliest counts.
    inner = max(map(count_flops, jaxprs_in_params(params)), default=0)
    return inner * params["length"] if name == "scan" else inner


def flops_and_losses(model: Model, example: Batch) -> tuple[float, list[str]]:
    """Training's operations for one example, and the names of its losses."""
    rows = model.program.layout.batch.micro
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape), x.dtype), example)
    forward = jax.jit(lambda weights, batch: model.losses(model.predict(weights, batch), batch))
    traced = forward.trace(model.parameters.shapes, batch)
    return TRAINING_FACTOR * count_flops(traced.jaxpr) / rows, list(traced.out_info)
