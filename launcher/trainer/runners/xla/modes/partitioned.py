"""`replicated` and `fsdp` where the compiler places the collectives.

Only the task knows how a `BatchTask`'s examples mix, or what a layer does with weights that are
split over `execution_mode.tensor` devices. So its model is run on whole arrays, for XLA to cut up.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from launcher.config.task import LAYERS
from launcher.trainer.plan.layout import Layout
from launcher.trainer.runners.model import Model
from launcher.trainer.runners.parameters import STATE, Parameters, Weights, merge
from launcher.trainer.runners.protocol import Batch
from launcher.trainer.runners.skeleton import Arrays, is_float
from launcher.trainer.runners.xla.modes.data_parallel import fsdp_axis
from launcher.trainer.runners.xla.modes.mode import CORE, REPLICA, ByLoss, Mode


class Partitioned(Mode):
    """Its methods see whole arrays, and all replicas' rows. A replica's devices split tensors."""

    def __init__(self, layout: Layout, parameters: Parameters, mesh: Mesh) -> None:
        super().__init__(layout, parameters)
        self._mesh = mesh
        self._split = parameters.tensor_axes(layout.tensor) if layout.tensor > 1 else {}

    def spec(self, part: str, name: str | None, shape: tuple[int, ...]) -> P:
        split = self._split.get((part, name or ""))
        names: dict[int | None, str] = {split: CORE}
        if self.layout.mode == "fsdp":
            names[fsdp_axis(shape[part == LAYERS :], self.layout.batch.replicas, split)] = REPLICA
        return P(*map(names.get, range(-len(shape), 0)))

    def fetch(self, part: str, arrays: Arrays) -> Arrays:
        def gathered(name: str, array: jax.Array) -> jax.Array:
            spec = self.spec(part, name, self.parameters.shapes[part][name].shape)
            stored = tuple(spec)[part == LAYERS :]
            # The first constraint is for the gradient, which goes back into shards at once.
            array = self._laid_out(array, P(*stored))
            return self._laid_out(array, P(*(None if x == REPLICA else x for x in stored)))

        return arrays if part == STATE else {n: gathered(n, x) for n, x in arrays.items()}

    def gradients(
        self, model: Model, trained: Weights, frozen: Weights, batch: Batch, factors: ByLoss
    ) -> tuple[Weights, ByLoss]:
        return self.gradients_and_state(model, trained, frozen, {}, batch, factors)[:2]

    def gradients_and_state(
        self,
        model: Model,
        trained: Weights,
        frozen: Weights,
        state: Arrays,
        batch: Batch,
        factors: ByLoss,
    ) -> tuple[Weights, ByLoss, Arrays]:
        """As `gradients`, with a `BatchTask`'s new state."""

        def objective(trained: Weights, micro: Batch) -> Any:
            weights = merge(trained, frozen) | ({STATE: state} if state else {})
            prediction, states = model.forward(weights, micro, self.fetch)
            share, sums = model.objective(prediction, micro, factors)
            return share, (sums, states)

        def of_micro_step(micro: Batch) -> Any:
            gradients, (sums, states) = jax.grad(objective, has_aux=True)(trained, micro)
            return (jax.tree.map(self._laid_out, gradients, self.specs(trained)), sums), states

        def accumulate(total: Any, micro: Batch) -> Any:
            own, states = of_micro_step(micro)
            return optax.tree.add(total, own), states

        batch = self._reordered(batch, np.argsort(self._places(model.training)))
        if len(batch.mask) == 1:  # which needs no second copy of the gradients
            (gradients, sums), states = of_micro_step(jax.tree.map(lambda leaf: leaf[0], batch))
        else:
            zeros = optax.tree.zeros_like((trained, factors))
            (gradients, sums), states = jax.lax.scan(accumulate, zeros, batch)
            states = {name: jnp.concatenate(x) for name, x in states.items()}
        return gradients, sums, {name: _mean(x) for name, x in states.items()}

    def reports(self, model: Model, weights: Weights, batch: Batch) -> Any:
        def report(micro: Batch) -> Any:
            return model.report(model.predict(weights, micro, self.fetch), micro)

        return self.map_rows(report, batch, is_training=False)

    def map_rows(self, function: Callable[[Batch], Any], batch: Batch, is_training: bool) -> Any:
        """A function's rows for each micro step, as [micro steps, rows by replica]."""

        def of_micro_step(micro: Batch) -> Any:
            if is_training or not (size := self.layout.held_out_group):
                return function(micro)
            # The other rows repeat these, and an example must not meet itself as a negative.
            rows = function(jax.tree.map(lambda leaf: leaf[:size], micro))
            return jax.tree.map(lambda leaf: leaf[np.arange(len(micro.mask)) % size], rows)

        places = self._places(is_training)
        in_order = self._reordered(batch, np.argsort(places))
        return self._reordered(jax.lax.map(of_micro_step, in_order), places)

    def _places(self, is_training: bool) -> np.ndarray:
        infeed = self.layout.infeed if is_training else self.layout.evaluation_infeed
        return np.array(infeed.places_by_replica(self.layout.machine.assignment))

    def _reordered(self, tree: Any, order: np.ndarray) -> Any:
        """Rows in another order. A group is consecutive examples, whichever devices got them."""
        if self.layout.batch.group is None or (np.diff(order) > 0).all():
            return tree
        return jax.tree.map(lambda leaf: self._laid_out(leaf[:, order], P(None, REPLICA)), tree)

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
