"""Convolution solvers. Each takes the data, the filter and the output's gradient, as the problem
lays them out, and works with the channels last. The two gradients are JAX's, of the same method.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from launcher.tuning.problems import Convolution

# Winograd's F(2x2, 3x3): the transforms of a 4x4 tile, of the filter, and of their product.
OF_TILE = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
OF_FILTER = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2
OF_PRODUCT = np.array([[1, 1, 1, 0], [0, 1, -1, -1]])


def shapes(problem: Convolution) -> list[tuple[int, ...]]:
    p = problem.plain()
    tensors = (
        (p.batchsize, p.in_channels, p.along("in")),
        (p.out_channels, p.in_channels // p.group_count, p.along("fil")),
        (p.batchsize, p.out_channels, p.outputs),
    )
    return [(n, c, *sizes) if _has_channels_first(p) else (n, *sizes, c) for n, c, sizes in tensors]


def solver(problem: Convolution, name: str, **params: int) -> Callable[..., tuple[jax.Array]]:
    p = problem.plain()

    def forward(x: jax.Array, w: jax.Array) -> jax.Array:
        y = METHODS[name](p, x, w, **params)
        return y if p.precision == "int8" else y.astype(x.dtype)

    def solve(*tensors: jax.Array) -> tuple[jax.Array]:
        x, w, dy = (_channels_last(p, each) for each in tensors)
        if p.direction == "F":
            return (_as_given(p, forward(x, w)),)
        return (_as_given(p, jax.vjp(forward, x, w)[1](dy)["BW".index(p.direction)]),)

    return solve


def reference(problem: Convolution, *tensors: np.ndarray) -> tuple[np.ndarray]:
    """The expected results, from NumPy, with the gradients written out."""
    p = problem.plain()
    x, w, dy = (_channels_last(p, each) for each in tensors)
    padded = np.pad(x, _padding(p))
    found = np.zeros({"F": dy, "B": padded, "W": w}[p.direction].shape)
    reads, writes = w.shape[-1], len(w) // p.group_count
    for group, (tap, window) in itertools.product(range(p.group_count), _windows(p)):
        ins, outs = (slice(group * n, (group + 1) * n) for n in (reads, writes))
        if p.direction == "F":
            found[..., outs] += np.tensordot(padded[*window, ins], w[outs, *tap].T, 1)
        elif p.direction == "B":
            found[*window, ins] += np.tensordot(dy[..., outs], w[outs, *tap], 1)
        else:
            rows = padded[*window, ins].reshape(-1, reads)
            found[outs, *tap] = dy[..., outs].reshape(-1, writes).T @ rows
    if p.direction == "B":
        inside = (slice(pad, pad + n) for (pad, _), n in zip(_padding(p), x.shape, strict=True))
        found = found[*inside]
    return (_as_given(p, found),)


def _direct(p: Convolution, x: jax.Array, w: jax.Array, channels_first: bool) -> jax.Array:
    axes = "DHW"[-p.spatial_dim :]
    data, filters = (f"NC{axes}", f"OI{axes}") if channels_first else (f"N{axes}C", f"O{axes}I")
    x, w = (jnp.moveaxis(each, -1, 1) if channels_first else each for each in (x, w))
    y = lax.conv_general_dilated(
        *(x, w, p.along("conv_stride"), _padding(p)[1:-1]),
        rhs_dilation=p.along("dilation"),
        dimension_numbers=(data, filters, data),
        feature_group_count=p.group_count,
        preferred_element_type=jnp.int32 if p.precision == "int8" else None,
    )
    return jnp.moveaxis(y, 1, -1) if channels_first else y


def _im2col(p: Convolution, x: jax.Array, w: jax.Array, images: int) -> jax.Array:
    """One product for so many images at a time."""

    def of_some(some: jax.Array) -> jax.Array:
        padded = jnp.pad(some, _padding(p))
        columns = jnp.stack([_by_group(p, _cut(padded, at)) for _, at in _windows(p)], axis=-2)
        return _product(p, "...gtc,gktc->...gk", columns, filters)

    filters = w.reshape(p.group_count, len(w) // p.group_count, -1, w.shape[-1])
    y = of_some(x) if images == len(x) else lax.map(of_some, x.reshape(-1, images, *x.shape[1:]))
    return y.reshape(len(x), *p.outputs, len(w))


def _shifted_matmuls(p: Convolution, x: jax.Array, w: jax.Array) -> jax.Array:
    padded, filters = jnp.pad(x, _padding(p)), w.reshape(p.group_count, -1, *w.shape[1:])
    products = (
        _product(p, "...gc,gkc->...gk", _by_group(p, _cut(padded, window)), filters[:, :, *tap])
        for tap, window in _windows(p)
    )
    return functools.reduce(jnp.add, products).reshape(len(x), *p.outputs, len(w))


def _fft(p: Convolution, x: jax.Array, w: jax.Array) -> jax.Array:
    padded, axes = jnp.pad(x, _padding(p)), tuple(range(1, 1 + p.spatial_dim))
    sizes = padded.shape[1:-1]
    data, filters = (jnp.fft.rfftn(each, sizes, axes) for each in (padded, w))
    filters = filters.conj().reshape(p.group_count, -1, *filters.shape[1:])
    spectrum = jnp.einsum("n...gc,gk...c->n...gk", _by_group(p, data), filters)
    whole = jnp.fft.irfftn(spectrum.reshape(*data.shape[:-1], len(w)), sizes, axes)
    return whole[:, *map(slice, p.outputs)]


def _winograd(p: Convolution, x: jax.Array, w: jax.Array) -> jax.Array:
    def transformed(matrix: np.ndarray, tiles: jax.Array) -> jax.Array:
        own = jnp.asarray(matrix, tiles.dtype)
        return jnp.einsum("ai,bj,ij...->ab...", own, own, tiles)

    (height, width), (pad_h, pad_w) = p.outputs, p.along("pad")
    rows, columns = (height + 1) // 2, (width + 1) // 2
    padded = jnp.pad(x, [(0, 0), (pad_h, pad_h + height % 2), (pad_w, pad_w + width % 2), (0, 0)])
    shifts = [
        _cut(padded, (slice(None), slice(i, i + 2 * rows - 1, 2), slice(j, j + 2 * columns - 1, 2)))
        for i, j in np.ndindex(4, 4)
    ]
    tiles = transformed(OF_TILE, jnp.stack(shifts).reshape(4, 4, *shifts[0].shape))
    filters = transformed(OF_FILTER, w.transpose(1, 2, 0, 3))
    filters = filters.reshape(4, 4, p.group_count, -1, w.shape[-1])
    products = _product(p, "abnhwgc,abgkc->abnhwgk", _by_group(p, tiles), filters)
    y = transformed(OF_PRODUCT, products).transpose(2, 3, 0, 4, 1, 5, 6)
    return y.reshape(len(x), 2 * rows, 2 * columns, len(w))[:, :height, :width]


METHODS: dict[str, Callable[..., jax.Array]] = {
    "DirectNCHW": functools.partial(_direct, channels_first=True),
    "DirectNHWC": functools.partial(_direct, channels_first=False),
    "Im2col": _im2col,
    "ShiftedMatmuls": _shifted_matmuls,
    "Fft": _fft,
    "Winograd": _winograd,
}


def _windows(p: Convolution) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...]]]:
    """Each place in the filter, and the part of the padded data that it meets."""
    for tap in np.ndindex(*p.along("fil")):
        axes = zip(tap, p.along("dilation"), p.along("conv_stride"), p.outputs, strict=True)
        spans = (slice(t * gap, t * gap + (n - 1) * step + 1, step) for t, gap, step, n in axes)
        yield tap, (slice(None), *spans)


def _cut(x: jax.Array, window: tuple[slice, ...]) -> jax.Array:
    """A strided slice. Indexing with steps could become a gather."""
    bounds = (each.indices(n) for each, n in zip((*window, slice(None)), x.shape, strict=True))
    return lax.slice(x, *zip(*bounds, strict=True))


def _product(p: Convolution, formula: str, x: jax.Array, w: jax.Array) -> jax.Array:
    wide = jnp.int32 if p.precision == "int8" else jnp.float32
    return jnp.einsum(formula, x, w, preferred_element_type=wide)


def _by_group(p: Convolution, x: jax.Array) -> jax.Array:
    return x.reshape(*x.shape[:-1], p.group_count, -1)


def _padding(p: Convolution) -> list[tuple[int, int]]:
    return [(pad, pad) for pad in (0, *p.along("pad"), 0)]


def _has_channels_first(p: Convolution) -> bool:
    return p.in_layout.startswith("NC")


def _channels_last(p: Convolution, x: Any) -> Any:
    return x.transpose(0, *range(2, x.ndim), 1) if _has_channels_first(p) else x


def _as_given(p: Convolution, x: Any) -> Any:
    return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1)) if _has_channels_first(p) else x
