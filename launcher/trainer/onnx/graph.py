"""A graph of ONNX operators over values with static shapes. Its weights have no content yet."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

OPSET = 11

# PopART's stop_gradient: the one operator here that is not standard.
DETACH = "Detach"


@dataclass(frozen=True, eq=False)
class Value:
    shape: tuple[int, ...]
    dtype: Any
    constant: np.ndarray | None = None
    unexpanded: "Value | None" = None  # the smaller value that this one is a broadcast of

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return bool(self.dtype in (np.float32, np.float16))


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    inputs: tuple[Value, ...]
    output: Value
    attributes: dict[str, Any] = field(default_factory=dict)
    part: str = ""  # of the model, such as layers.3
    scope: str = ""  # the `jax.named_scope`s within the part
    # A problem counts only if an output needs the node, or if a gradient passes through it.
    problem: str | None = None
    gradient_problem: str | None = None


@dataclass(frozen=True)
class Graph:
    nodes: list[Node]
    inputs: dict[str, Value]
    weights: dict[str, Value]
    outputs: dict[str, Value]

    def pruned(self) -> "Graph":
        """Only what the outputs need."""
        needed, nodes = set(self.outputs.values()), []
        for node in reversed(self.nodes):
            if node.output in needed:
                needed.update(node.inputs)
                nodes.append(node)
        inputs, weights = (
            {name: value for name, value in named.items() if value in needed}
            for named in (self.inputs, self.weights)
        )
        return Graph(nodes[::-1], inputs, weights, self.outputs)

    def problems(self) -> Iterator[str]:
        return (node.problem for node in self.nodes if node.problem)

    def with_gradient(self, trained: Iterable[Value], loss: Value) -> set[Value]:
        """The values on the way from the trained ones to the loss."""
        carriers = [node for node in self.nodes if node.output.is_float and node.op != DETACH]
        moved, felt = set(trained), {loss}
        for node in carriers:
            if not moved.isdisjoint(node.inputs):
                moved.add(node.output)
        for node in reversed(carriers):
            if node.output in felt:
                felt.update(node.inputs)
        return moved & felt
