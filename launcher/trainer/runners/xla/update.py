"""The weight update, one part or one layer at a time."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from launcher.config.task import LAYERS
from launcher.trainer.plan.optimizer import UpdateRule
from launcher.trainer.runners.parameter_groups import ParameterGroup, ParameterGroups
from launcher.trainer.runners.parameters import Arrays, Weights
from launcher.trainer.runners.xla.by_layer import ByLayer
from launcher.trainer.runners.xla.memory import to_host
from launcher.trainer.runners.xla.modes.mode import Mode
from launcher.trainer.runners.xla.optimizers import make_optimizer
from launcher.trainer.runners.xla.rounding import round_stochastically
from launcher.trainer.runners.xla.state import State


def init_optimizer(rule: UpdateRule, trained: Weights, tunings: ParameterGroups) -> dict[str, Any]:
    def init(arrays: Arrays, tuning: ParameterGroup) -> Any:
        return make_optimizer(rule, jnp.zeros(()), tuning).init(arrays)

    return {
        part: (jax.vmap(init) if part == LAYERS else init)(arrays, tunings[part])
        for part, arrays in trained.items()
        if arrays
    }


class Updater(ByLayer):
    def __init__(self, rule: UpdateRule, mode: Mode, mesh: Mesh) -> None:
        super().__init__(mode, mesh)
        self._rule = rule

    def gradient_norm(self, gradients: Weights, scale: Any, tunings: ParameterGroups) -> jax.Array:
        def square(scale: Any, arrays: Arrays, tuning: ParameterGroup) -> jax.Array:
            unscaled = optax.tree.scale(1 / scale, self.fetched(arrays))
            return optax.tree.norm(_trained_only(unscaled, tuning), squared=True)

        squares = [
            self.by_layer(part, square, scale, arrays, tunings[part]).sum()
            for part, arrays in gradients.items()
            if arrays
        ]
        return jnp.sqrt(sum(squares))

    def update(
        self, state: State, gradients: Weights, tunings: ParameterGroups, *numbers: Any
    ) -> tuple[Weights, dict[str, Any]]:
        """`numbers`: the rate, a factor on the gradients, whether to apply them, and a key for
        rounding at random (or None).
        """
        trained, optimizer = dict(state.trained), {}
        for part, memory in state.optimizer.items():
            trained[part], optimizer[part] = self.by_layer(
                part, self._update, numbers, (trained[part], memory, gradients[part]), tunings[part]
            )
        return trained, optimizer

    def _update(self, numbers: Any, stored: Any, tuning: ParameterGroup) -> tuple[Arrays, Any]:
        rate, factor, is_applied, rounding_key = numbers
        arrays, memory, gradients = self.fetched(stored)
        gradients = _trained_only(optax.tree.scale(factor, gradients), tuning)
        steps, new_memory = make_optimizer(self._rule, rate, tuning).update(
            gradients, memory, arrays
        )
        moved = optax.apply_updates(arrays, steps)
        if rounding_key is not None:
            moved = jax.tree.map(lambda x: round_stochastically(x, rounding_key), moved)
        arrays, memory = optax.tree.where(is_applied, (moved, new_memory), (arrays, memory))
        return (
            to_host(arrays) if self._mode.has_weights_on_host else arrays,
            to_host(memory) if self._is_streamed else memory,
        )


def _trained_only(gradients: Arrays, tuning: ParameterGroup) -> Arrays:
    return {name: jnp.where(tuning.is_trained[name], x, 0) for name, x in gradients.items()}
