"""A task's per-example methods, as functions of one micro batch in the run's precision."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from launcher.config.task import LAYERS, TaskSettings
from launcher.errors import InputError, refuse
from launcher.runners.parameters import WHOLE, Arrays, Parameters, Weights, is_float
from launcher.runners.protocol import Batch
from launcher.tasks.dropout import Dropout
from launcher.tasks.protocol import Task, overrides


def cast_floats(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if is_float(leaf) else leaf, tree)


class Model:
    def __init__(
        self, task: Task, settings: TaskSettings, parameters: Parameters, dtype: str, training: bool
    ) -> None:
        self.task, self.parts, self.parameters = task, settings.parts, parameters
        self.dtype, self.training = jnp.dtype(dtype), training
        if self.parts:
            refuse(
                f"task.parts: {type(task).__name__} has no method {name}(); add it"
                for name in (*self.parts.before, "layer", *self.parts.after)
                if not callable(getattr(task, name, None))
            )

    def predict(self, weights: Weights, batch: Batch) -> Any:
        if self.parts is None:
            return self._run_whole(weights[WHOLE], batch)

        def run_layer(carry: Any, layer: tuple[Arrays, jax.Array]) -> tuple[Any, None]:
            return self.layer(*layer, carry, batch), None

        indices = jnp.arange(self.parameters.num_layers)
        carry, _ = jax.lax.scan(run_layer, self.before(weights, batch), (weights[LAYERS], indices))
        return self.after(weights, carry, batch)

    def before(self, weights: Weights, batch: Batch) -> Any:
        assert self.parts
        return self._run_parts(self.parts.before, weights, None, batch)

    def layer(self, arrays: Arrays, index: jax.Array, carry: Any, batch: Batch) -> Any:
        params = self.parameters.rebuild(LAYERS, cast_floats(arrays, self.dtype))
        method = getattr(self.task, "layer")  # noqa: B009
        with jax.named_scope(LAYERS):
            return self._each_example(method, params, carry, batch, stream=2 * index + 1)

    def after(self, weights: Weights, carry: Any, batch: Batch) -> Any:
        assert self.parts
        return self._run_parts(self.parts.after, weights, carry, batch)

    def losses(self, prediction: Any, batch: Batch) -> dict[str, jax.Array]:
        """Each example's losses, taken in float32."""
        losses = jax.vmap(self.task.losses)(cast_floats(prediction, jnp.float32), batch.fields)
        if not isinstance(losses, dict) or not losses:
            raise InputError('task: losses() should return a dict, such as {"mse": ...}')
        refuse(
            f"task: the loss {name} has shape {loss.shape[1:]}; sum it to one number per example"
            for name, loss in losses.items()
            if loss.ndim != 1
        )
        refuse(
            f"task: counts() names {name}, but the losses are {', '.join(losses)}; use those names"
            for name in batch.counts
            if name not in losses
        )
        return cast_floats(losses, jnp.float32)

    def objective(
        self, prediction: Any, batch: Batch, factors: dict[str, jax.Array]
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        """This micro batch's share of what is minimised, and its plain loss sums."""
        sums = {
            name: jnp.where(batch.is_real, loss, 0).sum()
            for name, loss in self.losses(prediction, batch).items()
        }
        return jnp.stack([factors[name] * total for name, total in sums.items()]).sum(), sums

    def report(self, prediction: Any, batch: Batch) -> tuple[dict[str, jax.Array], Any]:
        """What evaluation sends back to the host for each example."""
        decoded = None
        if overrides(self.task, "score"):
            decoded = jax.vmap(self.task.decode)(cast_floats(prediction, jnp.float32), batch.fields)
        return self.losses(prediction, batch), decoded

    def _run_whole(self, arrays: Arrays, batch: Batch) -> Any:
        def predict(params: Any, _: None, example: Any, dropout: Dropout) -> Any:
            return self.task.predict(params, example, dropout)

        params = self.parameters.rebuild(WHOLE, cast_floats(arrays, self.dtype))
        return self._each_example(predict, params, None, batch, stream=0)

    def _run_parts(self, names: Sequence[str], weights: Weights, carry: Any, batch: Batch) -> Any:
        assert self.parts
        order = [*self.parts.before, *self.parts.after]
        for name in names:
            params = {
                part: self.parameters.rebuild(part, cast_floats(weights[part], self.dtype))
                for part in (name, self.parts.ties.get(name, name))
            }
            with jax.named_scope(name):
                method, stream = getattr(self.task, name), 2 * order.index(name)
                carry = self._each_example(method, params, carry, batch, stream)
        return carry

    def _each_example(
        self, method: Callable[..., Any], params: Any, carry: Any, batch: Batch, stream: Any
    ) -> Any:
        """Layers draw their dropout masks from odd streams, and the other parts from even ones."""

        def run(carry: Any, example: Any, key: jax.Array) -> Any:
            return method(params, carry, example, Dropout(key, self.training).fork(stream))

        return jax.vmap(run)(carry, cast_floats(batch.fields, self.dtype), batch.keys)
