"""A `BatchTask`'s passes over the batch.

Its examples may see each other across replicas, in ways that only the task knows. So the model is
run on a micro step's rows as whole arrays, and the compiler places the collectives.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from launcher.trainer.runners.batch_model import BatchModel
from launcher.trainer.runners.parameters import Weights
from launcher.trainer.runners.protocol import Batch
from launcher.trainer.runners.skeleton import Arrays, is_float
from launcher.trainer.runners.xla.modes.mode import REPLICA, ByLoss, Mode
from launcher.trainer.runners.xla.state import State, map_parts


class Groups:
    def __init__(self, mode: Mode, mesh: Mesh) -> None:
        self._mode, self._mesh = mode, mesh

    def gradients(
        self, model: BatchModel, state: State, batch: Batch, factors: ByLoss
    ) -> tuple[Weights, ByLoss, Arrays]:
        """Gradients and loss sums of the whole global batch, and the model's new state."""

        def objective(trained: Weights, micro: Batch) -> Any:
            weights = self._gathered(state._replace(trained=trained).weights)
            prediction, states = model.forward(weights, micro)
            share, sums = model.objective(prediction, micro, factors)
            return share, (sums, states)

        def of_micro_step(micro: Batch) -> Any:
            gradients, (sums, states) = jax.grad(objective, has_aux=True)(state.trained, micro)
            return (self._as_stored(gradients), sums), states

        def accumulate(total: Any, micro: Batch) -> Any:
            own, states = of_micro_step(micro)
            return optax.tree.add(total, own), states

        batch = self._reordered(batch, np.argsort(self._places(model.training)))
        if len(batch.mask) == 1:  # which needs no second copy of the gradients
            total, states = of_micro_step(jax.tree.map(lambda leaf: leaf[0], batch))
        else:
            zeros = optax.tree.zeros_like((state.trained, factors))
            total, states = jax.lax.scan(accumulate, zeros, batch)
            states = {name: jnp.concatenate(x) for name, x in states.items()}
        gradients, sums = total
        return gradients, sums, {name: _mean(x) for name, x in states.items()}

    def map_rows(
        self,
        function: Callable[[Weights, Batch], Any],
        weights: Weights,
        batch: Batch,
        is_training: bool,
    ) -> Any:
        """A function's rows for each micro step, as [micro steps, rows by replica]."""

        def of_micro_step(micro: Batch) -> Any:
            if is_training or not (size := self._mode.layout.held_out_group):
                return function(weights, micro)
            # The other rows repeat these, and an example must not meet itself as a negative.
            rows = function(weights, jax.tree.map(lambda leaf: leaf[:size], micro))
            return jax.tree.map(lambda leaf: leaf[np.arange(len(micro.mask)) % size], rows)

        places, weights = self._places(is_training), self._gathered(weights)
        in_order = self._reordered(batch, np.argsort(places))
        return self._reordered(jax.lax.map(of_micro_step, in_order), places)

    def _places(self, is_training: bool) -> np.ndarray:
        layout = self._mode.layout
        infeed = layout.infeed if is_training else layout.evaluation_infeed
        return np.array(infeed.places_by_replica(layout.machine.assignment))

    def _reordered(self, tree: Any, order: np.ndarray) -> Any:
        """Rows in another order. A group is consecutive examples, whichever devices got them."""
        if (np.diff(order) > 0).all():
            return tree
        return jax.tree.map(lambda leaf: self._laid_out(leaf[:, order], P(None, REPLICA)), tree)

    def _gathered(self, weights: Weights) -> Weights:
        return jax.tree.map(lambda leaf: self._laid_out(leaf, P()), weights)

    def _as_stored(self, weights: Weights) -> Weights:
        return map_parts(lambda part, x: self._laid_out(x, self._mode.spec(part, x.shape)), weights)

    def _laid_out(self, array: jax.Array, spec: P) -> jax.Array:
        return jax.lax.with_sharding_constraint(array, NamedSharding(self._mesh, spec))


def _mean(by_group: jax.Array) -> jax.Array:
    """The mean over the first axis, to the nearest value of the type. Equal values stay exact."""
    first = by_group[0]
    if len(by_group) == 1:
        return first
    if by_group.dtype == bool:
        return by_group.mean(0) >= 0.5
    if is_float(first):
        return first + jnp.where(by_group == first, 0, by_group - first).mean(0)
    least = by_group.min(0)
    return least + jnp.round((by_group - least).mean(0)).astype(first.dtype)
