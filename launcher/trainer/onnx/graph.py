"""A graph of ONNX operators over values with static shapes, and writing it as a file."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from launcher.distribution import own_version

OPSET = 11
FORMAT_VERSION = 1
IR_VERSION = 6  # the newest that PopART knows
GRAPHCORE = "ai.graphcore"

# Protobuf ends at 2 GiB, and the nodes need room too.
MAX_INLINE_BYTES = 2_000_000_000
PAGE_BYTES = 4096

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
    """Its weights are only shapes. `save` is given their content."""

    nodes: list[Node]
    inputs: dict[str, Value]
    weights: dict[str, Value]
    outputs: dict[str, Value]

    def pruned(self) -> "Graph":
        """The graph without the nodes, inputs and weights that no output needs."""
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


def data_file(file: Path) -> Path:
    return file.with_name(f"{file.name}.data")


def save(
    graph: Graph, weights: Mapping[str, np.ndarray], file: Path, fixed: Collection[str] = ()
) -> None:
    """Write an ONNX file. The `fixed` weights become constants, as PopART trains all others."""
    tensors = dict(zip(weights, _tensors(weights, fixed, data_file(file)), strict=True))
    named = graph.inputs | graph.weights | graph.outputs
    names = {value: name for name, value in named.items()}
    nodes = [helper.make_node("Constant", [], [name], value=tensors.pop(name)) for name in fixed]
    nodes += _nodes(graph, names)
    body = helper.make_graph(
        nodes, "model", _described(graph.inputs), _described(graph.outputs), [*tensors.values()]
    )
    opsets = [helper.make_opsetid("", OPSET)]
    if any(node.op == DETACH for node in graph.nodes):
        opsets.append(helper.make_opsetid(GRAPHCORE, 1))
    model = helper.make_model(
        body,
        ir_version=IR_VERSION,
        opset_imports=opsets,
        producer_name="launcher",
        producer_version=own_version(),
    )
    helper.set_model_props(model, {"format_version": str(FORMAT_VERSION)})
    file.write_bytes(model.SerializeToString())


def _nodes(graph: Graph, names: dict[Value, str]) -> Iterator[onnx.NodeProto]:
    """The graph's nodes. Unnamed values are named by their part, as in layers.0/MatMul:12."""
    constants: dict[object, str] = {}
    for number, node in enumerate(graph.nodes):
        for value in (value for value in node.inputs if value not in names):
            assert value.constant is not None
            content = node.part, value.dtype, value.shape, value.constant.tobytes()
            if content not in constants:
                constants[content] = name = f"{node.part}/Constant:{len(constants)}"
                tensor = numpy_helper.from_array(value.constant)
                yield helper.make_node("Constant", [], [name], value=tensor)
            names[value] = constants[content]
        name = f"{node.part}/{node.op}:{number}"
        inputs, output = [names[x] for x in node.inputs], names.setdefault(node.output, name)
        domain = GRAPHCORE if node.op == DETACH else None
        yield helper.make_node(node.op, inputs, [output], name, domain=domain, **node.attributes)


def _described(values: Mapping[str, Value]) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in values.items()
    ]


def _tensors(
    weights: Mapping[str, np.ndarray], inline: Collection[str], beside: Path
) -> Iterator[onnx.TensorProto]:
    is_large = sum(array.nbytes for array in weights.values()) > MAX_INLINE_BYTES
    beside.unlink(missing_ok=True)
    for name, array in weights.items():
        if not is_large or name in inline or array.nbytes < PAGE_BYTES:
            yield numpy_helper.from_array(array, name)
            continue
        with beside.open("ab") as data:
            data.write(bytes(-data.tell() % PAGE_BYTES))  # so that a reader can map it
            place = {"location": beside.name, "offset": data.tell(), "length": array.nbytes}
            data.write(np.ascontiguousarray(array).data)
        yield onnx.TensorProto(
            name=name,
            dims=array.shape,
            data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
            data_location=onnx.TensorProto.EXTERNAL,
            external_data=[{"key": key, "value": str(value)} for key, value in place.items()],
        )
