"""The training state, in the plain form that checkpoints hold."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from launcher.errors import RunError
from launcher.trainer.runners.parameters import Parameters, Weights, path_name
from launcher.trainer.runners.xla.loss_scale import DynamicScale


class State(NamedTuple):
    """In a checkpoint, each array is named by its path in here."""

    trained: Weights
    frozen: Weights
    optimizer: dict[str, Any]
    loss_scale: DynamicScale | None


def named_arrays(state: Any) -> dict[str, np.ndarray]:
    return {path_name(path): np.asarray(x) for path, x in jax.tree.leaves_with_path(state)}


def with_given_weights(
    state: State, parameters: Parameters, given: Mapping[str, np.ndarray]
) -> State:
    trained, frozen = (parameters.overwritten(x, given) for x in (state.trained, state.frozen))
    return state._replace(trained=trained, frozen=frozen)


def refuse_other_shapes(arrays: Mapping[str, np.ndarray], shapes: State) -> list[str]:
    """Returns the names that the state needs."""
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
