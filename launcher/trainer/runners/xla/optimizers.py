"""The optimizers, as Optax chains whose coefficients are traced values.

A chain is built inside the compiled step and updates one part, or one layer, at a time. So a sweep
over coefficients compiles once, and LAMB's norms are those of single layers' tensors.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from launcher.config.schema import OWN
from launcher.config.targets import as_problem, import_targets, instantiate
from launcher.errors import InputError
from launcher.trainer.plan.optimizer import UpdateRule
from launcher.trainer.runners.parameters import Arrays, ParameterGroup


def import_optimizer(rule: UpdateRule) -> None:
    """Import a user's optimizer before tracing, or its module's arrays would join a trace."""
    if rule.target is not None:
        import_targets("optimizer", {OWN: rule.target, **rule.arguments})


def make_optimizer(
    rule: UpdateRule, rate: Any, group: ParameterGroup
) -> optax.GradientTransformation:
    # The links' names become names in checkpoints, so they must stay as they are.
    return optax.named_chain(*_links(rule, rate, group), ("factors", _scale_each(group)))


def _links(rule: UpdateRule, rate: Any, group: ParameterGroup) -> list[tuple[str, Any]]:
    if rule.target is not None:
        return [("own", _own(rule.target, {"learning_rate": rate, **rule.arguments}))]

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


def _own(target: str, arguments: dict[str, Any]) -> optax.GradientTransformation:
    """A user's optimizer, whose errors name it and not the task that is traced along."""
    subject, own = f"optimizer.{OWN}={target}", instantiate("optimizer", target, arguments)
    if not (hasattr(own, "init") and hasattr(own, "update")):
        raise InputError(
            f"{subject}: returned a {type(own).__name__}; return an optax.GradientTransformation"
        )

    def init(params: Arrays) -> Any:
        with as_problem(subject):
            state = own.init(params)
            jax.tree.map(jax.typeof, state)  # a state that is no tree of arrays fails here
        return state

    def update(updates: Arrays, state: Any, params: Arrays | None = None) -> tuple[Arrays, Any]:
        with as_problem(subject):
            steps, new_state = own.update(updates, state, params)
            jax.tree.map(check_shape, (updates, state), (steps, new_state))
        return steps, new_state

    def check_shape(given: Any, returned: Any) -> None:
        shape, other = getattr(given, "shape", ()), getattr(returned, "shape", ())
        if jnp.broadcast_shapes(shape, other) != shape:
            raise InputError(
                f"{subject}: update() was given an array of shape {shape} and returned "
                f"one of {other} for it; keep them alike"
            )

    return optax.GradientTransformation(init, update)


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
