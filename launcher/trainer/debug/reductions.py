"""Reducing a tensor to one number, the same way on a device and on the host.

A tensor is flattened first, variances divide by n, and norms are element-wise. A device reduces
each example by itself and the host combines those, so that no result depends on the layout.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

# What the rules need beside the 18 reductions: three shares of the elements, and the L2 norm of
# what the step adds to a parameter.
NANS, INFINITIES, ZEROS, UPDATE = "nans", "infinities", "zeros", "update"

# Each takes NumPy or jax.numpy, and a vector.
OF_A_PIECE: dict[str, Callable[[Any, Any], Any]] = {
    "min": lambda xp, x: x.min(),
    "max": lambda xp, x: x.max(),
    "mean": lambda xp, x: x.mean(),
    "std": lambda xp, x: x.std(),
    "variance": lambda xp, x: x.var(),
    "sum": lambda xp, x: x.sum(),
    "prod": lambda xp, x: x.prod(),
    "l1_norm": lambda xp, x: xp.abs(x).sum(),
    "l2_norm": lambda xp, x: xp.sqrt(xp.square(x).sum()),
    NANS: lambda xp, x: xp.isnan(x).mean(),
    INFINITIES: lambda xp, x: xp.isinf(x).mean(),
    ZEROS: lambda xp, x: (x == 0).mean(),
}

# From the reductions of pieces of one size, to the whole's. The rest are means.
OF_THE_WHOLE: dict[str, Callable[[np.ndarray], Any]] = {
    "min": np.min,
    "max": np.max,
    "sum": np.sum,
    "prod": np.prod,
    "l1_norm": np.sum,
    "l2_norm": np.linalg.norm,
}


def of_piece(xp: Any, names: Collection[str], piece: Any) -> dict[str, Any]:
    """The named reductions of one piece, and the means that combining the pieces needs."""
    flat, means = piece.ravel(), {_mean_for(name) for name in names if _is_spread(name)}
    return {
        name: OF_A_PIECE[name.removeprefix("abs_")](
            xp, xp.abs(flat) if name.startswith("abs_") else flat
        )
        for name in sorted({*names, *means})
    }


def combined(name: str, pieces: Mapping[str, np.ndarray]) -> float:
    own, plain = np.asarray(pieces[name], np.float64), name.removeprefix("abs_")
    with np.errstate(all="ignore"):
        if not _is_spread(name):
            return float(OF_THE_WHOLE.get(plain, np.mean)(own))
        between = np.asarray(pieces[_mean_for(name)], np.float64).var()
        if plain == "std":
            return float(np.sqrt(np.square(own).mean() + between))
        return float(own.mean() + between)


def on_host(names: Collection[str], value: np.ndarray) -> dict[str, Any]:
    with np.errstate(all="ignore"):
        return of_piece(np, names, np.asarray(value, np.float64))


def _is_spread(name: str) -> bool:
    return name.endswith(("std", "variance"))


def _mean_for(name: str) -> str:
    return "abs_mean" if name.startswith("abs_") else "mean"
