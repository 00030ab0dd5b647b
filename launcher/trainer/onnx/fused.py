"""Functions that become one node, in place of the primitives that they are made of.

That keeps fewer activations, and at 0 it gives relu and softplus the gradients that JAX does.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from launcher.trainer.onnx.builder import Builder
from launcher.trainer.onnx.graph import Value

ELEMENTWISE = {"relu": "Relu", "softplus": "Softplus"}
OVER_AN_AXIS = {"softmax": "Softmax", "log_softmax": "LogSoftmax"}


@jax.jit
def device_dropout(x: jax.Array, rate: float) -> jax.Array:
    """Stands for ONNX's Dropout, whose masks the device draws. It is only ever traced."""
    return x


def fused(b: Builder, name: str, jaxpr: Any, inputs: Sequence[Value]) -> Value | None:
    """For a function of JAX's, or of ours."""
    if name == "device_dropout":
        x, rate = inputs
        assert rate.constant is not None
        return b.add("Dropout", [x], Value(x.shape, x.dtype), ratio=float(rate.constant))
    if len(inputs) != 1 or not (x := inputs[0]).is_float:
        return None
    if name in ELEMENTWISE:
        return b.each(ELEMENTWISE[name], x)
    # In this opset a softmax covers all axes from the given one on, so only the last will do.
    if name in OVER_AN_AXIS and [*_summed_axes(jaxpr)] == [(x.rank - 1,)]:
        return b.add(OVER_AN_AXIS[name], [x], Value(x.shape, x.dtype), axis=x.rank - 1)
    return None


def _summed_axes(jaxpr: Any) -> Iterator[tuple[int, ...]]:
    for equation in jaxpr.eqns:
        if equation.primitive.name == "reduce_sum":
            yield equation.params["axes"]
        for inner in jaxprs_in_params(equation.params):
            yield from _summed_axes(inner)
