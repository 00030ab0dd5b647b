"""Handing XLA each matrix product in the form that it runs fastest on a CPU.

The rule takes the place of JAX's own, so it reaches every task, and the backward pass too.
"""

import functools
import math
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.interpreters import mlir
from jax.extend.core.primitives import dot_general_p


@functools.cache
def use_fast_products() -> None:
    if jax.__version_info__ < (0, 11):  # another release's XLA may favour other forms
        usual = mlir._platform_specific_lowerings["cpu"][dot_general_p].rule
        mlir.register_lowering(dot_general_p, functools.partial(_lower, usual), platform="cpu")


@functools.cache
def has_bfloat16_instructions() -> bool:
    return bool(re.search(r"\b(avx512_|amx_)?bf16\b", Path("/proc/cpuinfo").read_text()))


def _lower(usual: Any, context: Any, *operands: Any, **params: Any) -> Any:
    (left_axes, right_axes), (batch_axes, _) = params["dimension_numbers"]
    (result,), leading = context.avals_out, tuple(range(len(left_axes)))

    def of_matrices(left: jax.Array, right: jax.Array) -> jax.Array:
        """A weight's gradient sums over examples and positions. With two such axes, XLA copies an
        operand into its transpose, and with one it reads it where it is.
        """
        rows = math.prod(left.shape[: len(leading)])
        numbers = {"dimension_numbers": (((0,), (0,)), ((), ())), "out_sharding": None}
        product = dot_general_p.bind(
            left.reshape(rows, -1), right.reshape(rows, -1), **params | numbers
        )
        return product.reshape(result.shape)

    def with_wide_result(left: jax.Array, right: jax.Array) -> jax.Array:
        """Only this form uses the processor's bfloat16 instructions. Without them it is slower."""
        wide = {"preferred_element_type": jnp.dtype(jnp.float32)}
        return dot_general_p.bind(left, right, **params | wide).astype(result.dtype)

    is_narrow = all(each.dtype == jnp.bfloat16 for each in (*context.avals_in, result))
    is_over_rows = not batch_axes and tuple(left_axes) == tuple(right_axes) == leading
    if is_over_rows and len(leading) > 1 and all(each.size for each in context.avals_in):
        return mlir.lower_fun(of_matrices, multiple_results=False)(context, *operands)
    if is_narrow and has_bfloat16_instructions():
        return mlir.lower_fun(with_wide_result, multiple_results=False)(context, *operands)
    return usual(context, *operands, **params)
