"""What a pipeline stage remembers of each micro batch between its forward and backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp


class Stash:
    """Slots for the results of `forward`, which are a carry and the pullback from `jax.vjp`.

    A pullback is a pytree of the values that the backward pass needs. Some of those are the
    `shared` weights themselves, and they are left out, or each slot would hold a copy.
    """

    def __init__(self, forward: Callable[..., Any], example: Sequence[Any], shared: Any) -> None:
        self._forward = forward
        self._shared = {id(leaf): leaf for leaf in jax.tree.leaves(shared)}
        self._form: Any
        self._leaves: list[Any]  # a shared leaf, or None for one that goes into the slots
        _, self._shapes = jax.eval_shape(lambda: self.run(*example))

    def run(self, *arguments: Any) -> tuple[Any, list[jax.Array]]:
        """The carry, and the arrays to `put`."""
        result = self._forward(*arguments)
        leaves, self._form = jax.tree.flatten(result)
        self._leaves = [self._shared.get(id(leaf)) for leaf in leaves]
        return result[0], [leaf for leaf in leaves if id(leaf) not in self._shared]

    def empty(self, count: int) -> list[jax.Array]:
        return [jnp.zeros((count, *shape.shape), shape.dtype) for shape in self._shapes]

    def put(
        self, slots: list[jax.Array], index: Any, arrays: list[jax.Array], condition: Any
    ) -> list[jax.Array]:
        return [
            column.at[index].set(jnp.where(condition, array, column[index]))
            for column, array in zip(slots, arrays, strict=True)
        ]

    def get(self, slots: list[jax.Array], index: Any) -> Any:
        kept = (column[index] for column in slots)
        return self._form.unflatten([next(kept) if x is None else x for x in self._leaves])
