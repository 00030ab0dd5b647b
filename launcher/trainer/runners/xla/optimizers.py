"""The optimizers, as Optax chains whose coefficients are traced values.

A chain is built inside the compiled step and updates one part, or one layer, at a time. So a sweep
over coefficients compiles once, and LAMB's norms are those of single layers' tensors.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from launcher.trainer.plan.optimizer import UpdateRule
from launcher.trainer.runners.parameter_groups import ParameterGroup
from launcher.trainer.runners.skeleton import Arrays
from launcher.trainer.runners.xla.own_optimizer import own_optimizer

EMA = "ema"


class EmaState(NamedTuple):
    count: Any
    weights: Arrays


def make_optimizer(
    rule: UpdateRule, rate: Any, group: ParameterGroup, full_names: Mapping[str, str]
) -> optax.GradientTransformationExtraArgs:
    """The chain, whose `update` takes the loss as `value`. `full_names` are those users see."""
    # The links' names become names in checkpoints, so they must stay as they are.
    links = [*_links(rule, rate, group, full_names), ("factors", _scale_each(group))]
    if rule.has_ema:
        links.append((EMA, _ema(group.coefficients["ema_decay"])))
    return optax.named_chain(*links)


def moving_average(average: Arrays, newest: Arrays, decay: Any, count: Any) -> Arrays:
    """The average after `count` updates. It is debiased, so it owes nothing to its first value."""
    share = (1 - decay) / -jnp.expm1(count * jnp.log(decay))
    return {
        name: jnp.where(count == 1, newest[name], old + share * (newest[name] - old))
        for name, old in average.items()
    }


def _ema(decay: Any) -> optax.GradientTransformation:
    """Averages the weights as they are after the update, which it passes on unchanged."""

    def init(params: Arrays) -> EmaState:
        return EmaState(jnp.zeros((), jnp.int32), params)

    def update(updates: Arrays, state: EmaState, params: Arrays) -> tuple[Arrays, EmaState]:
        count, moved = optax.safe_increment(state.count), optax.apply_updates(params, updates)
        return updates, EmaState(count, moving_average(state.weights, moved, decay, count))

    return optax.GradientTransformation(init, update)


def _links(
    rule: UpdateRule, rate: Any, group: ParameterGroup, full_names: Mapping[str, str]
) -> list[tuple[str, Any]]:
    if rule.target is not None:
        return [("own", own_optimizer(rule, rate, full_names))]

    numbers = group.coefficients
    decay, descend = ("decay", _add_decay(group)), ("rate", optax.scale(-rate))
    if rule.kind == "sgd":
        return [decay, ("velocity", _velocity(numbers)), descend]
    moments = ("moments", _moments(numbers, rule.bias_correction))
    if rule.kind == "adam":
        return [decay, moments, descend]
    if rule.kind == "adamw":
        return [moments, decay, descend]
    return [moments, decay, ("trust", _trust_ratio(numbers["max_weight_norm"])), descend]


def _scale_each(group: ParameterGroup) -> optax.GradientTransformation:
    def scale(updates: Arrays, _: Arrays) -> Arrays:
        factors, is_trained = group.rate_factors, group.is_trained
        return {n: jnp.where(is_trained[n], factors[n] * step, 0) for n, step in updates.items()}

    return optax.stateless(scale)


def _add_decay(group: ParameterGroup) -> optax.GradientTransformation:
    def add(updates: Arrays, params: Arrays) -> Arrays:
        decay, is_decayed = group.coefficients["weight_decay"], group.is_decayed
        return {n: step + decay * is_decayed[n] * params[n] for n, step in updates.items()}

    return optax.stateless(add)


def _velocity(numbers: dict[str, Any]) -> optax.GradientTransformation:
    """PopART's momentum. Unlike PyTorch's, it dampens the first update too."""
    scaling = numbers["velocity_scaling"]
    gain = (1 - numbers["dampening"]) * scaling
    trace = optax.trace(numbers["momentum"])

    def update(updates: Arrays, state: Any, params: Arrays | None = None) -> tuple[Arrays, Any]:
        velocity, state = trace.update(optax.tree.scale(gain, updates), state)
        return optax.tree.scale(1 / scaling, velocity), state

    return optax.GradientTransformation(trace.init, update)


def _moments(numbers: dict[str, Any], correction: str | None) -> optax.GradientTransformation:
    beta1, beta2, epsilon = numbers["beta1"], numbers["beta2"], numbers["epsilon"]

    def update(updates: Arrays, state: Any, params: Arrays | None = None) -> tuple[Arrays, Any]:
        count = optax.safe_increment(state.count)
        mean = optax.tree.update_moment(updates, state.mu, beta1, 1)
        square = optax.tree.update_moment(updates, state.nu, beta2, 2)
        # Both corrections come down to a factor on the step, and one on epsilon.
        root_of_bias = jnp.sqrt(1 - beta2**count)
        gain = 1 if correction == "none" else root_of_bias / (1 - beta1**count)
        floor = epsilon * root_of_bias if correction == "moments" else epsilon
        steps = jax.tree.map(lambda m, v: gain * m / (jnp.sqrt(v) + floor), mean, square)
        return steps, optax.ScaleByAdamState(count, mean, square)

    return optax.GradientTransformation(optax.scale_by_adam().init, update)


def _trust_ratio(max_weight_norm: Any) -> optax.GradientTransformation:
    def scale(update: jax.Array, param: jax.Array) -> jax.Array:
        weight_norm = jnp.minimum(optax.tree.norm(param), max_weight_norm)
        update_norm = optax.tree.norm(update)
        return update * jnp.where(
            (weight_norm > 0) & (update_norm > 0), weight_norm / update_norm, 1
        )

    return optax.stateless_with_tree_map(scale)
