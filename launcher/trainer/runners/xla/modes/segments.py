"""Backward passes through pieces of a model, for the modes that order the pieces themselves."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax

from launcher.config.task import LAYERS
from launcher.trainer.runners.model import Model
from launcher.trainer.runners.parameters import Weights, merge
from launcher.trainer.runners.protocol import Batch
from launcher.trainer.runners.skeleton import is_float
from launcher.trainer.runners.xla.modes.mode import ByLoss


def without_layers(weights: Weights) -> Weights:
    return {part: arrays for part, arrays in weights.items() if part != LAYERS}


def floats(carry: Any) -> Any:
    """The form of a carry's cotangent. Masks and ids travel in a carry too, and have none."""
    return eqx.filter(carry, is_float)


def vjp_of_floats(function: Callable[[Any, Any], Any], weights: Any, carry: Any) -> tuple[Any, Any]:
    """`jax.vjp` of a function from weights and a carry to a carry."""
    differentiable, rest = eqx.partition(carry, is_float)

    def split(weights: Any, differentiable: Any) -> Any:
        return eqx.partition(function(weights, eqx.combine(differentiable, rest)), is_float)

    output, pull, rest_of_output = jax.vjp(split, weights, differentiable, has_aux=True)
    return eqx.combine(output, rest_of_output), pull


@dataclass(frozen=True)
class Ends:
    """The parts before and after the stack."""

    model: Model
    trained: Weights
    frozen: Weights

    @property
    def weights(self) -> Weights:
        return merge(self.trained, self.frozen)

    def enter_backward(self, cotangent: Any, micro: Batch) -> Weights:
        """The gradients of the parts before the stack, which are recomputed for them."""

        def enter(trained: Weights, _: None) -> Any:
            return self.model.before(merge(trained, self.frozen), micro)

        return vjp_of_floats(enter, self.trained, None)[1](cotangent)[0]

    def leave_backward(
        self, carry: Any, micro: Batch, factors: ByLoss
    ) -> tuple[Weights, Any, ByLoss]:
        """Run the parts after the stack both ways: gradients, the carry's cotangent, loss sums."""
        differentiable, rest = eqx.partition(carry, is_float)

        def objective(trained: Weights, differentiable: Any) -> Any:
            weights, carry = merge(trained, self.frozen), eqx.combine(differentiable, rest)
            return self.model.objective(self.model.after(weights, carry, micro), micro, factors)

        gradients, sums = jax.grad(objective, (0, 1), has_aux=True)(self.trained, differentiable)
        return *gradients, sums
