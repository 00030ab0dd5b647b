"""Batch norm solvers. Each takes the data, the output's gradient, and four rows: the scale, the
bias, and for inference a mean and the root of what the variance has beyond 1.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from launcher.tuning.problems import BatchNorm
from launcher.tuning.problems.batch_norm import INFERENCE

EPSILON = 1e-5


def shapes(p: BatchNorm) -> list[tuple[int, ...]]:
    data = p.batchsize, p.in_channels, p.in_d, p.in_h, p.in_w
    return [data, data, (4, *(1 if axis in _axes(p) else n for axis, n in enumerate(data)))]


def solver(p: BatchNorm, name: str) -> Callable[..., tuple[jax.Array, ...]]:
    def mean_of(x: jax.Array) -> jax.Array:
        return x.mean(_axes(p), keepdims=True)

    def forward(data: jax.Array, rows: jax.Array) -> jax.Array:
        x, (scale, bias, mean, excess) = data.astype(jnp.float32), rows
        variance = 1 + excess**2
        if name != "GivenStatistics":
            mean = mean_of(x)
            variance = mean_of(x**2) - mean**2 if name == "OnePass" else mean_of((x - mean) ** 2)
        return ((x - mean) * jax.lax.rsqrt(variance + EPSILON) * scale + bias).astype(data.dtype)

    def solve(x: jax.Array, dy: jax.Array, rows: jax.Array) -> tuple[jax.Array, ...]:
        y, backward = jax.vjp(forward, x, rows.astype(jnp.float32))
        dx, by_row = backward(dy)
        return (dx, by_row[0], by_row[1]) if p.back else (y,)

    return solve


def reference(p: BatchNorm, x: np.ndarray, dy: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
    """The expected results, from NumPy, with the gradients written out."""
    scale, bias, mean, excess = rows
    variance, axes = 1 + excess**2, _axes(p)
    if p.forw != INFERENCE:
        mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    normal = (x - mean) / np.sqrt(variance + EPSILON)
    if not p.back:
        return [normal * scale + bias]
    of_scale, of_bias = ((dy * each).sum(axes, keepdims=True) for each in (normal, 1))
    centred = dy - (of_bias + normal * of_scale) * of_bias.size / x.size
    return [centred * scale / np.sqrt(variance + EPSILON), of_scale, of_bias]


def _axes(p: BatchNorm) -> tuple[int, ...]:
    return (0, 2, 3, 4) if p.mode else (0,)
