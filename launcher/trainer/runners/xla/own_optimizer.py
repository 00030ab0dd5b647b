"""A user's Optax optimizer, as one link of the launcher's chain."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from launcher.config.schema import OWN
from launcher.config.targets import as_problem, import_targets, instantiate
from launcher.config.task import LAYERS
from launcher.errors import InputError
from launcher.trainer.plan.optimizer import UpdateRule
from launcher.trainer.runners.parameters import Parameters
from launcher.trainer.runners.skeleton import Arrays, is_key


def import_optimizer(rule: UpdateRule) -> None:
    """Import a user's optimizer before tracing, or its module's arrays would join a trace."""
    if rule.target is not None:
        import_targets("optimizer", {OWN: rule.target, **rule.arguments})


def full_names_of(parameters: Parameters, part: str, layer: int = 0) -> dict[str, str]:
    """The full names of a part's trained arrays. The stack goes by one layer's."""
    trained = parameters.split({part: parameters.shapes[part]})[0][part]
    return {name: parameters.full_names(part, name)[layer] for name in trained}


def own_optimizer(
    rule: UpdateRule, rate: Any, full_names: Mapping[str, str]
) -> optax.GradientTransformationExtraArgs:
    """The optimizer sees full names, and its errors name it and not the task that is traced along.

    Its state is stored under the names within the part, like that of the launcher's own.
    """
    assert rule.target is not None
    subject = f"optimizer.{OWN}={rule.target}"
    own = instantiate("optimizer", rule.target, {"learning_rate": rate, **rule.arguments})
    if not (hasattr(own, "init") and hasattr(own, "update")):
        raise InputError(
            f"{subject}: returned a {type(own).__name__}; return an optax.GradientTransformation"
        )
    own, local_names = optax.with_extra_args_support(own), {b: a for a, b in full_names.items()}

    def init(params: Arrays) -> Any:
        with as_problem(subject):
            state = own.init(_renamed(params, full_names))
            jax.tree.map(jax.typeof, state)  # a state that is no tree of arrays fails here
        return _renamed(state, local_names)

    def update(updates: Arrays, state: Any, params: Arrays, *, value: Any) -> tuple[Arrays, Any]:
        updates, state, params = (_renamed(x, full_names) for x in (updates, state, params))
        with as_problem(subject):
            steps, new_state = own.update(updates, state, params, value=value)
            jax.tree.map(check_shape, (updates, state), (steps, new_state))
        return _renamed(steps, local_names), _renamed(new_state, local_names)

    def check_shape(given: Any, returned: Any) -> None:
        shape, other = getattr(given, "shape", ()), getattr(returned, "shape", ())
        if jnp.broadcast_shapes(shape, other) != shape:
            raise InputError(
                f"{subject}: update() was given an array of shape {shape} and returned "
                f"one of {other} for it; keep them alike"
            )

    return optax.GradientTransformationExtraArgs(init, update)


def _renamed(tree: Any, names: Mapping[str, str]) -> Any:
    """The tree with new keys in each dict that has just these."""

    def is_by_name(node: Any) -> bool:
        return isinstance(node, dict) and node.keys() == names.keys()

    def rename(node: Any) -> Any:
        return {names[name]: x for name, x in node.items()} if is_by_name(node) else node

    return jax.tree.map(rename, tree, is_leaf=is_by_name)


def refuse_unlike_layers(rule: UpdateRule, parameters: Parameters) -> None:
    """One program updates every layer of the stack, so the optimizer must treat all alike."""
    trained = parameters.split(parameters.shapes)[0].get(LAYERS)
    if rule.target is None or not trained:
        return
    shapes = {name: jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for name, x in trained.items()}

    def treatment(layer: int) -> object:
        def one_update(arrays: Arrays, number: Any) -> Any:
            own = own_optimizer(rule, number, full_names_of(parameters, LAYERS, layer))
            return own.update(arrays, own.init(arrays), arrays, value=number)

        traced = jax.make_jaxpr(one_update)(shapes, np.float32(0))
        text = str(traced)
        constants = [np.asarray(x).tobytes() for x in traced.consts if not is_key(x)]
        return re.sub(r" at 0x\w+", "", text), constants

    first = treatment(0)
    if layer := next((n for n in range(1, parameters.num_layers) if treatment(n) != first), None):
        raise InputError(
            f"optimizer.{OWN}={rule.target}: treats {LAYERS}.{layer} otherwise than {LAYERS}.0, "
            "and a stack has one update rule; tell layers apart with optimizer.rate_factors or "
            "task.frozen"
        )
