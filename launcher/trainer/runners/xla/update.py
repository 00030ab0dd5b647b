"""The weight update, one part or one layer at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from launcher.config.task import LAYERS
from launcher.tasks.dropout import random_bits
from launcher.trainer.plan.optimizer import UpdateRule
from launcher.trainer.runners.parameters import Arrays, ParameterGroup, ParameterGroups, Weights
from launcher.trainer.runners.xla.modes.mode import CORE, Mode, to_device, to_host
from launcher.trainer.runners.xla.optimizers import make_optimizer
from launcher.trainer.runners.xla.state import State


def init_optimizer(rule: UpdateRule, trained: Weights, groups: ParameterGroups) -> dict[str, Any]:
    def init(arrays: Arrays, group: ParameterGroup) -> Any:
        return make_optimizer(rule, jnp.zeros(()), group).init(arrays)

    return {
        part: (jax.vmap(init) if part == LAYERS else init)(arrays, groups[part])
        for part, arrays in trained.items()
        if arrays
    }


class ByLayer:
    """Applies a function to the state as a mode stores it, one layer at a time if need be."""

    def __init__(self, mode: Mode, mesh: Mesh) -> None:
        self._mode, self._mesh = mode, mesh
        self._is_streamed = mode.layout.offload_optimizer

    def fetched(self, tree: Any) -> Any:
        return to_device(tree) if self._is_streamed else tree

    def by_layer(self, part: str, function: Callable[..., Any], shared: Any, *stacked: Any) -> Any:
        """`function(shared, *stacked)`, for each layer if the part is the stack."""
        if part != LAYERS:
            return function(shared, *stacked)
        if not self._is_streamed:
            return jax.vmap(lambda each: function(shared, *each))(stacked)

        # One after another, so that the device holds only one layer's state at a time.
        def in_turn(shared: Any, stacked: Any) -> Any:
            return jax.lax.map(lambda each: function(shared, *each), stacked)

        if self._mode.has_stack_across_cores:
            in_turn = jax.shard_map(
                in_turn,
                mesh=self._mesh,
                in_specs=(P(), P(CORE)),
                out_specs=P(CORE),
                check_vma=False,
            )
        return in_turn(shared, stacked)


class Updater(ByLayer):
    def __init__(self, rule: UpdateRule, mode: Mode, mesh: Mesh) -> None:
        super().__init__(mode, mesh)
        self._rule = rule

    def gradient_norm(self, gradients: Weights, scale: Any, groups: ParameterGroups) -> jax.Array:
        def square(scale: Any, arrays: Arrays, group: ParameterGroup) -> jax.Array:
            unscaled = optax.tree.scale(1 / scale, self.fetched(arrays))
            return optax.tree.norm(_trained_only(unscaled, group), squared=True)

        squares = [
            self.by_layer(part, square, scale, arrays, groups[part]).sum()
            for part, arrays in gradients.items()
            if arrays
        ]
        return jnp.sqrt(sum(squares))

    def update(
        self, state: State, gradients: Weights, groups: ParameterGroups, *numbers: Any
    ) -> tuple[Weights, dict[str, Any]]:
        """The new weights and optimizer state.

        `numbers` are the rate, a factor on the gradients, whether to apply them, and a key for
        stochastic rounding (or None).
        """
        trained, optimizer = dict(state.trained), {}
        for part, part_state in state.optimizer.items():
            trained[part], optimizer[part] = self.by_layer(
                part,
                self._update,
                numbers,
                (trained[part], part_state, gradients[part]),
                groups[part],
            )
        return trained, optimizer

    def _update(self, numbers: Any, stored: Any, group: ParameterGroup) -> tuple[Arrays, Any]:
        rate, factor, is_applied, rounding_key = numbers
        arrays, optimizer_state, gradients = self.fetched(stored)
        gradients = _trained_only(optax.tree.scale(factor, gradients), group)
        steps, new_state = make_optimizer(self._rule, rate, group).update(
            gradients, optimizer_state, arrays
        )
        moved = optax.apply_updates(arrays, steps)
        if rounding_key is not None:
            moved = jax.tree.map(lambda x: round_stochastically(x, rounding_key), moved)
        arrays, optimizer_state = optax.tree.where(
            is_applied, (moved, new_state), (arrays, optimizer_state)
        )
        return (
            to_host(arrays) if self._mode.has_weights_on_host else arrays,
            to_host(optimizer_state) if self._is_streamed else optimizer_state,
        )


def _trained_only(gradients: Arrays, group: ParameterGroup) -> Arrays:
    return {name: jnp.where(group.is_trained[name], x, 0) for name, x in gradients.items()}


def round_stochastically(x: jax.Array, key: jax.Array) -> jax.Array:
    """Round to one of the two float16 neighbours so that the mean is `x`, as an IPU can.

    The result is float32.
    """
    nearest = x.astype(jnp.float16)
    near = nearest.astype(jnp.float32)
    side = jnp.where(x > near, jnp.inf, -jnp.inf).astype(jnp.float16)
    far = jnp.nextafter(nearest, side).astype(jnp.float32)
    # The value's own bits tell apart the same place in different arrays.
    places = jnp.arange(x.size, dtype=jnp.uint32).reshape(x.shape)
    bits = random_bits(key, random_bits(key, places) ^ jax.lax.bitcast_convert_type(x, jnp.uint32))
    return jnp.where((bits >> 8) * 2.0**-24 < (x - near) / (far - near), far, near)
