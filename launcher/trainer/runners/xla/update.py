"""The weight update, one part or one layer at a time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from launcher.config.task import LAYERS
from launcher.tasks.dropout import random_bits
from launcher.trainer.plan.optimizer import UpdateRule
from launcher.trainer.runners.parameter_groups import ParameterGroup, ParameterGroups
from launcher.trainer.runners.parameters import Parameters, Weights
from launcher.trainer.runners.skeleton import Arrays
from launcher.trainer.runners.xla.modes.mode import CORE, Mode, to_device, to_host
from launcher.trainer.runners.xla.optimizers import make_optimizer
from launcher.trainer.runners.xla.own_optimizer import full_names_of
from launcher.trainer.runners.xla.state import State


class StepNumbers(NamedTuple):
    """What all parts' updates share."""

    rate: Any
    factor: Any  # on the gradients, which clips them and takes the loss scale out
    loss: Any
    is_applied: Any
    rounding_key: Any  # for stochastic rounding, or None


def init_optimizer(
    rule: UpdateRule, parameters: Parameters, trained: Weights, groups: ParameterGroups
) -> dict[str, Any]:
    def init_part(part: str) -> Any:
        def init(arrays: Arrays, group: ParameterGroup) -> Any:
            names = full_names_of(parameters, part)
            return make_optimizer(rule, jnp.zeros(()), group, names).init(arrays)

        return (jax.vmap(init) if part == LAYERS else init)(trained[part], groups[part])

    return {part: init_part(part) for part, arrays in trained.items() if arrays}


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
        self, state: State, gradients: Weights, groups: ParameterGroups, numbers: StepNumbers
    ) -> tuple[Weights, dict[str, Any]]:
        """The new weights and optimizer state."""
        trained, optimizer = dict(state.trained), {}
        for part, part_state in state.optimizer.items():
            trained[part], optimizer[part] = self.by_layer(
                part,
                functools.partial(self._update, full_names_of(self._mode.parameters, part)),
                numbers,
                (trained[part], part_state, gradients[part]),
                groups[part],
            )
        return trained, optimizer

    def _update(
        self, full_names: dict[str, str], numbers: StepNumbers, stored: Any, group: ParameterGroup
    ) -> tuple[Arrays, Any]:
        rate, factor, loss, is_applied, rounding_key = numbers
        arrays, optimizer_state, gradients = self.fetched(stored)
        gradients = _trained_only(optax.tree.scale(factor, gradients), group)
        steps, new_state = make_optimizer(self._rule, rate, group, full_names).update(
            gradients, optimizer_state, arrays, value=loss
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
