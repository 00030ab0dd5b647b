"""Modes in which one device runs the whole model on its replica's rows."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

from launcher.config.task import LAYERS, Padding
from launcher.trainer.data.padding import cut_to
from launcher.trainer.runners.model import Fetch, Model, as_they_are
from launcher.trainer.runners.parameters import Weights, merge
from launcher.trainer.runners.protocol import Batch
from launcher.trainer.runners.skeleton import Arrays
from launcher.trainer.runners.xla.modes.mode import REPLICA, ByLoss, Mode


class Replicated(Mode):
    def gradients(
        self, model: Model, trained: Weights, frozen: Weights, batch: Batch, factors: ByLoss
    ) -> tuple[Weights, ByLoss]:
        return self._gradients(model, trained, frozen, batch, factors, self.fetch)

    def _gradients(
        self,
        model: Model,
        trained: Weights,
        frozen: Weights,
        batch: Batch,
        factors: ByLoss,
        fetch: Fetch,
    ) -> tuple[Weights, ByLoss]:
        def objective(trained: Weights, micro: Batch) -> Any:
            prediction = model.predict(merge(trained, frozen), micro, fetch)
            return model.objective(prediction, micro, factors)

        def accumulate(total: Any, micro: Batch) -> Any:
            return optax.tree.add(total, gradients_of(trained, micro))

        gradients_of = jax.grad(objective, has_aux=True)
        if buckets := self.layout.length_buckets:
            zeros = optax.tree.zeros_like((trained, factors))
            padding = model.program.task.skippable_padding
            assert padding is not None
            batch = self._by_length(batch, padding)
            gradients, sums = _over_buckets(accumulate, zeros, batch, buckets, padding)
        elif len(batch.mask) == 1:  # which needs no second copy of the gradients
            gradients, sums = gradients_of(trained, jax.tree.map(lambda leaf: leaf[0], batch))
        else:
            zeros = optax.tree.zeros_like((trained, factors))
            (gradients, sums), _ = jax.lax.scan(
                lambda *each: (accumulate(*each), None), zeros, batch
            )
        return self.exchange(gradients), jax.lax.psum(sums, REPLICA)

    def reports(self, model: Model, weights: Weights, batch: Batch) -> Any:
        def report(micro: Batch) -> Any:
            return model.report(model.predict(weights, micro, self.fetch), micro)

        return jax.lax.map(report, batch)

    def _by_length(self, batch: Batch, padding: Padding) -> Batch:
        """This replica's micro batches, each of rows of like length, and the shortest first.

        A row's counts and dropout key travel with it, so the total is that of the rows as they
        came. Replicas that share a CPU sort all their rows together, and get equal work.
        """
        machine, (steps, micro) = self.layout.machine, batch.mask.shape
        replicas = self.layout.batch.replicas if (machine.kind, machine.hosts) == ("cpu", 1) else 1
        if replicas > 1:
            batch = jax.lax.all_gather(batch, REPLICA, tiled=True)
        order = jnp.argsort(batch.fields[padding.length_field].ravel())
        # The micro batches are dealt back and forth: who gets the longest gets the shortest next.
        own = jax.lax.axis_index(REPLICA) % replicas
        turns = jnp.where(jnp.arange(steps) % 2, own, replicas - 1 - own)
        rows = order.reshape(steps, replicas, micro)[jnp.arange(steps), turns]
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[rows], batch)

    def exchange(self, gradients: Weights) -> Weights:
        """Sum the gradients over the replicas: once per step, whatever the accumulation."""
        return jax.lax.psum(gradients, REPLICA)


def _over_buckets(
    accumulate: Callable[[Any, Batch], Any],
    total: Any,
    batch: Batch,
    buckets: Sequence[int],
    padding: Padding,
) -> Any:
    """Accumulate micro batches of rising length, each cut to the bucket that holds it."""
    longest, start = batch.fields[padding.length_field][:, -1], jnp.zeros((), jnp.int32)
    for size in (*buckets, None):
        fields = cut_to(batch.fields, padding, size, batch_axes=2)

        def add_micro_batch(index: Any, total: Any, fields: Any = fields) -> Any:
            cut = batch._replace(fields=fields)
            return accumulate(total, jax.tree.map(lambda leaf: leaf[index], cut))

        stop = jnp.sum(longest <= size) if size else jnp.int32(len(longest))
        total, start = jax.lax.fori_loop(start, stop, add_micro_batch, total), stop
    return total


class Fsdp(Replicated):
    """Each array is cut along its longest axis that the replicas divide, if it has one."""

    def spec(self, part: str, name: str | None, shape: tuple[int, ...]) -> P:
        axis = self._axis(part, shape)
        return P() if axis is None else P(*[None] * (len(shape) + axis), REPLICA)

    def fetch(self, part: str, arrays: Arrays) -> Arrays:
        def gather(name: str, array: jax.Array) -> jax.Array:
            if (axis := self._axis(part, self.parameters.shapes[part][name].shape)) is None:
                return array
            return jax.lax.all_gather(array, REPLICA, axis=array.ndim + axis, tiled=True)

        return {name: gather(name, array) for name, array in arrays.items()}

    def exchange(self, gradients: Weights) -> Weights:
        """A gather's own gradient sums over the replicas, which leaves only the uncut arrays."""

        def total(part: str, name: str, gradient: jax.Array) -> jax.Array:
            is_whole = self._axis(part, self.parameters.shapes[part][name].shape) is None
            return jax.lax.psum(gradient, REPLICA) if is_whole else gradient

        return {
            part: {name: total(part, name, gradient) for name, gradient in arrays.items()}
            for part, arrays in gradients.items()
        }

    def _axis(self, part: str, shape: tuple[int, ...]) -> int | None:
        return fsdp_axis(shape[part == LAYERS :], self.layout.batch.replicas)


class CoreReplicas(Fsdp):
    """The replicas that the launcher gives a CPU's cores. They share out the state and its update.

    Unlike under `fsdp`, the weights are gathered once for a whole step.
    """

    def gradients(
        self, model: Model, trained: Weights, frozen: Weights, batch: Batch, factors: ByLoss
    ) -> tuple[Weights, ByLoss]:
        trained, frozen = self._gathered(trained), self._gathered(frozen)
        return self._gradients(model, trained, frozen, batch, factors, as_they_are)

    def reports(self, model: Model, weights: Weights, batch: Batch) -> Any:
        plain = Replicated(self.layout, self.parameters)
        return plain.reports(model, self._gathered(weights), batch)

    def exchange(self, gradients: Weights) -> Weights:
        def share(part: str, name: str, gradient: jax.Array) -> jax.Array:
            if (axis := self._axis(part, self.parameters.shapes[part][name].shape)) is None:
                return jax.lax.psum(gradient, REPLICA)
            dimension = gradient.ndim + axis
            return jax.lax.psum_scatter(gradient, REPLICA, scatter_dimension=dimension, tiled=True)

        return {
            part: {name: share(part, name, gradient) for name, gradient in arrays.items()}
            for part, arrays in gradients.items()
        }

    def _gathered(self, weights: Weights) -> Weights:
        return {part: self.fetch(part, arrays) for part, arrays in weights.items()}


def fsdp_axis(shape: tuple[int, ...], replicas: int, taken: int | None = None) -> int | None:
    """Counted from the end, so that it fits both one layer and the stack."""
    even = [n for n in range(-len(shape), 0) if shape[n] % replicas == 0 and n != taken]
    return max(even, key=shape.__getitem__, default=None)
