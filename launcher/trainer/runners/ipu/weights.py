"""The weights as an IPU stores them: perhaps in pieces, and perhaps wider than it computes."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from launcher.config.task import LAYERS
from launcher.tasks.protocol import PHASE_SCOPE
from launcher.trainer.checkpoints.weight_files import UNNAMED
from launcher.trainer.onnx.builder import onnx_type
from launcher.trainer.onnx.graph import Graph, Node, Value
from launcher.trainer.runners.parameters import Parameters


@dataclass(frozen=True)
class Source:
    """Where one of the graph's weights lies among a checkpoint's arrays."""

    part: str
    name: str
    layer: tuple[int, ...]  # empty outside the stack
    piece: tuple[slice, ...] = ()

    def within(self, array: np.ndarray) -> np.ndarray:
        index: Any = (*self.layer, *self.piece, ...)
        return array[index]


def sources_of(parameters: Parameters) -> dict[str, Source]:
    return {
        full_name or UNNAMED: Source(part, name, (layer,) * (part == LAYERS))
        for part, arrays in parameters.shapes.items()
        for name in arrays
        for layer, full_name in enumerate(parameters.full_names(part, name))
    }


def in_pieces(graph: Graph, whole: dict[str, Source]) -> tuple[Graph, dict[str, Source]]:
    """Split the weights that phases read only slices of, since PopART loads a weight whole."""
    readers = defaultdict(list)
    for node in graph.nodes:
        for value in node.inputs:
            readers[value].append(node)
    weights, sources, replaced = {}, {}, {}
    for name, weight in graph.weights.items():
        if not all(node.op == "Slice" and PHASE_SCOPE in node.scope for node in readers[weight]):
            weights[name], sources[name] = weight, whole[name]
            continue
        for node in readers[weight]:
            starts, stops = (np.asarray(bounds.constant).tolist() for bounds in node.inputs[1:])
            piece = f"{name}[{','.join(map('{}:{}'.format, starts, stops))}]"
            replaced[node.output] = weights.setdefault(piece, node.output)
            sources[piece] = replace(whole[name], piece=tuple(map(slice, starts, stops)))
    nodes = [
        replace(node, inputs=tuple(replaced.get(value, value) for value in node.inputs))
        for node in graph.nodes
        if node.output not in replaced
    ]
    return replace(graph, nodes=nodes, weights=weights), sources


def with_float32_weights(graph: Graph, names: list[str]) -> Graph:
    """Keep these weights in float32. Each reader casts its own copy, so none has to travel."""
    masters = {
        narrow: Value(narrow.shape, np.dtype(np.float32))
        for name in names
        if (narrow := graph.weights[name]).dtype == np.float16
    }
    nodes = []
    for node in graph.nodes:
        copies = {x: Value(x.shape, x.dtype) for x in node.inputs if x in masters}
        nodes += [
            Node("Cast", (masters[x],), copy, {"to": onnx_type(x.dtype)}, node.part, node.scope)
            for x, copy in copies.items()
        ]
        nodes.append(replace(node, inputs=tuple(copies.get(x, x) for x in node.inputs)))
    weights = {name: masters.get(value, value) for name, value in graph.weights.items()}
    return replace(graph, nodes=nodes, weights=weights)
