"""The debugger's names for the arrays of the state. They are the same in every layout."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from launcher.config.task import LAYERS
from launcher.trainer.debug.tensors import Tensor, gradient_name, parameter_name
from launcher.trainer.runners.parameters import STATE, Parameters
from launcher.trainer.runners.skeleton import path_name


@dataclass(frozen=True)
class StateTensor:
    """One array of the state, or one layer of a stacked one."""

    tensor: Tensor
    key: str  # the array's name in a checkpoint, with `gradients` in place of `trained`
    part: str
    layer: int | None


def state_tensors(parameters: Parameters, plain_shapes: Any) -> dict[str, StateTensor]:
    """Parameters from first to last, gradients from last to first, and then optimizer state."""
    forward = sorted(_parameters(parameters, plain_shapes), key=_depth(parameters))
    backward = [_gradient(each) for each in reversed(forward) if each.tensor.is_trained]
    listed = [*forward, *backward, *_optimizer_state(parameters, plain_shapes.optimizer)]
    return {each.tensor.name: each for each in listed}


def _depth(parameters: Parameters) -> Any:
    parts = list(parameters.shapes)
    return lambda each: (parts.index(each.part), each.layer or 0)


def _layers(parameters: Parameters, part: str) -> list[int | None]:
    return list(range(parameters.num_layers)) if part == LAYERS else [None]


def _parameters(parameters: Parameters, state: Any) -> Iterator[StateTensor]:
    for part, arrays in parameters.shapes.items():
        for name, array in arrays.items():
            kind = "trained" if name in state.trained.get(part, ()) else "frozen"
            key = f"model_state.{name}" if part == STATE else f"{kind}.{part}.{name}"
            is_trained = np.ravel(parameters.is_trained(part, name)) & bool(state.optimizer)
            for layer in _layers(parameters, part):
                own = parameter_name(parameters.full_names(part, name)[layer or 0])
                primary = (
                    "biases"
                    if "bias" in own.rpartition(".")[2] or "weight" not in own
                    else "weights"
                )
                moves = kind == "trained" and bool(is_trained[layer or 0])
                tensor = Tensor(own, primary, array.shape[part == LAYERS :], array.dtype, moves)
                yield StateTensor(tensor, key, part, layer)


def _gradient(of: StateTensor) -> StateTensor:
    own = of.tensor
    tensor = Tensor(gradient_name(own.name), "gradients", own.shape, own.dtype, is_trained=True)
    return StateTensor(tensor, "gradients" + of.key.removeprefix("trained"), of.part, of.layer)


def _optimizer_state(parameters: Parameters, optimizer: Any) -> Iterator[StateTensor]:
    """Named as in optimizer/moments.mu/layers.0.ff_in.bias. Shared state is named by its part."""
    for path, array in jax.tree.leaves_with_path(optimizer):
        part, name = path[0].key, path_name(path[-1:])
        is_of_one = name in parameters.shapes[part]
        slot = path_name(path[1:-1] if is_of_one else path[1:])
        for layer in _layers(parameters, part):
            owner = part if layer is None else f"{part}.{layer}"
            if is_of_one:
                owner = parameter_name(parameters.full_names(part, name)[layer or 0])
            shape = array.shape[part == LAYERS :]
            tensor = Tensor(f"optimizer/{slot}/{owner}", "optimizer_variables", shape, array.dtype)
            yield StateTensor(tensor, f"optimizer.{path_name(path)}", part, layer)
