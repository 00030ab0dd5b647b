"""A task's model as an ONNX graph, in which each part and layer has its own nodes and weights."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from launcher.config.task import LAYERS
from launcher.errors import refuse
from launcher.trainer.checkpoints.weight_files import UNNAMED
from launcher.trainer.onnx.graph import Graph, Node, Value
from launcher.trainer.onnx.lowering import Lowering
from launcher.trainer.runners.model import Model
from launcher.trainer.runners.parameters import WHOLE
from launcher.trainer.runners.protocol import Batch
from launcher.trainer.runners.skeleton import Arrays, path_name

# The part that follows the task's own.
RESULTS = "(results)"


class ModelGraph:
    """Runs the model on a micro batch of stand-ins. `finish` then says what the outputs are."""

    def __init__(self, model: Model, example: Batch, rows: int) -> None:
        self._model, self._lowering = model, Lowering(model.training)
        self._weights: dict[str, Value] = {}
        self.batch: Batch = jax.tree.map(lambda x: Value((rows, *x.shape), x.dtype), example)
        self.prediction = self._predict()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._lowering.call(RESULTS, function, *arguments)

    def finish(self, inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> Graph:
        """Refuses what the outputs need and ONNX lacks."""
        nodes = list(self._lowering.builder.nodes)
        # An output needs a name of its own, and may well be an input or another output.
        copies = {name: Value(x.shape, x.dtype) for name, x in outputs.items()}
        nodes += [Node("Identity", (outputs[n],), x, part=RESULTS) for n, x in copies.items()]
        graph = Graph(nodes, dict(inputs), self._weights, copies).pruned()
        refuse(graph.problems())
        return graph

    def _predict(self) -> Any:
        model, call, parts = self._model, self._lowering.call, self._model.parts
        if parts is None:
            weights = {part: self._weights_of(part) for part in model.parameters.shapes}
            return call(WHOLE, model.predict, weights, self.batch)

        ends = {part: self._weights_of(part) for part in (*parts.before, *parts.after)}
        run_layer, carry = partial(_any_layer, model), None  # one function, so it is traced once
        for part in parts.before:
            carry = call(part, partial(model.run_parts, [part]), ends, carry, self.batch)
        for index in range(model.parameters.num_layers):
            layer = self._weights_of(LAYERS, index)
            carry = call(f"{LAYERS}.{index}", run_layer, layer, carry, self.batch)
        for part in parts.after:
            carry = call(part, partial(model.run_parts, [part]), ends, carry, self.batch)
        return carry

    def _weights_of(self, part: str, layer: int = 0) -> Arrays:
        parameters, values = self._model.parameters, {}
        for name, array in parameters.shapes[part].items():
            dtype = parameters.compute_type(part, name, self._model.dtype)
            values[name] = Value(array.shape[part == LAYERS :], dtype)
            self._weights[parameters.full_names(part, name)[layer] or UNNAMED] = values[name]
        return values


def _any_layer(model: Model, arrays: Arrays, carry: Any, batch: Batch) -> Any:
    return model.layer(arrays, np.int32(0), carry, batch)  # the index only picks dropout masks


def by_path(tree: Any, prefix: str = "") -> dict[str, Any]:
    """A pytree's leaves, under names such as prefix.speech.mel."""
    leaves = jax.tree.leaves_with_path(tree)
    return {".".join(filter(None, [prefix, path_name(path)])): leaf for path, leaf in leaves}
