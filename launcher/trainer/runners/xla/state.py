"""The training state, in the plain form that checkpoints hold."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from launcher.errors import RunError
from launcher.trainer.plan.schedules import MAX_DYNAMIC_SCALE, MIN_DYNAMIC_SCALE
from launcher.trainer.runners.parameters import STATE, Parameters, Weights, merge
from launcher.trainer.runners.skeleton import Arrays, path_name
from launcher.trainer.runners.xla.optimizers import EMA


class DynamicScale(NamedTuple):
    """A dynamic loss scale. It lives on the device, since one host call may hold many steps."""

    scale: Any
    good_steps: Any

    def after(self, is_finite: Any, growth_interval: Any) -> "DynamicScale":
        good_steps = jnp.where(is_finite, self.good_steps + 1, 0)
        grows = good_steps >= growth_interval
        factor = jnp.where(is_finite, jnp.where(grows, 2.0, 1.0), 0.5)
        scale = jnp.clip(self.scale * factor, MIN_DYNAMIC_SCALE, MAX_DYNAMIC_SCALE)
        return DynamicScale(scale, jnp.where(grows, 0, good_steps))


class State(NamedTuple):
    """The training state. In a checkpoint, each array is named by its path in here."""

    trained: Weights
    frozen: Weights
    optimizer: dict[str, Any]
    loss_scale: DynamicScale | None
    model_state: Arrays  # a BatchTask's own
    averaged_state: Arrays  # with EMA, of its floats; the weights' averages are the optimizer's

    @property
    def weights(self) -> Weights:
        state = {STATE: self.model_state} if self.model_state else {}
        return merge(self.trained, self.frozen) | state

    def result(self) -> "State":
        """The weights that are evaluated and exported: with EMA, their averages."""
        averages = {part: x[EMA].weights for part, x in self.optimizer.items() if EMA in x}
        model_state = self.model_state | self.averaged_state
        return State(self.trained | averages, self.frozen, {}, None, model_state, {})


def result_arrays(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """`State.result` for the arrays of a checkpoint."""
    result = {}
    for name, array in arrays.items():
        kind, _, within = name.partition(".")
        if kind == "trained":
            part, _, own = within.partition(".")
            result[name] = arrays.get(f"optimizer.{part}.{EMA}.weights.{own}", array)
        elif kind == "model_state":
            result[name] = arrays.get(f"averaged_state.{within}", array)
        elif kind == "frozen":
            result[name] = array
    return result


def weights_in(arrays: Mapping[str, np.ndarray], parameters: Parameters) -> Weights:
    """The model's weights and state, from the arrays of a checkpoint."""

    def find(part: str, name: str) -> np.ndarray:
        if part == STATE:
            return arrays[f"model_state.{name}"]
        kind = "trained" if parameters.is_trained(part, name).any() else "frozen"
        return arrays[f"{kind}.{part}.{name}"]

    shapes = parameters.shapes
    return {part: {name: find(part, name) for name in shapes[part]} for part in shapes}


def named_arrays(state: Any) -> dict[str, np.ndarray]:
    return {path_name(path): np.asarray(x) for path, x in jax.tree.leaves_with_path(state)}


def with_given_weights(
    state: State, parameters: Parameters, given: Mapping[str, np.ndarray]
) -> State:
    trained, frozen = (parameters.overwritten(x, given) for x in (state.trained, state.frozen))
    model_state = parameters.overwritten({STATE: state.model_state}, given)[STATE]
    # Until the first update, which a loss scale may put off, the averages are the first weights.
    optimizer = dict(state.optimizer)
    for part, links in state.optimizer.items():
        if EMA in links:
            weights = parameters.overwritten({part: links[EMA].weights}, given)[part]
            optimizer[part] = links | {EMA: links[EMA]._replace(weights=weights)}
    averaged = parameters.overwritten({STATE: state.averaged_state}, given)[STATE]
    return State(trained, frozen, optimizer, state.loss_scale, model_state, averaged)


def refuse_other_shapes(arrays: Mapping[str, np.ndarray], shapes: State) -> list[str]:
    """Check a checkpoint's arrays against the state's shapes, and return the names it needs."""
    needed = {path_name(path): x.shape for path, x in jax.tree.leaves_with_path(shapes)}
    for name, shape in needed.items():
        if name not in arrays or arrays[name].shape != shape:
            found = f"shape {arrays[name].shape}" if name in arrays else "nothing"
            raise RunError(
                f"the checkpoint has {found} for {name}, and the task now needs {shape}; undo the "
                "change to the task, or start a new run"
            )
    return list(needed)


def map_parts(function: Callable[[str, Any], Any], by_part: dict[str, Any]) -> dict[str, Any]:
    """Call `function(part, leaf)` on every leaf."""
    return jax.tree.map_with_path(lambda path, leaf: function(path[0].key, leaf), by_part)
