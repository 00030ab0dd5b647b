"""Running a PopART graph in onnxruntime, in float32, with its weights as inputs."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from conformance import attributes, standard, tensor_types
from onnx import TensorProto, helper, numpy_helper

onnxruntime.set_default_logger_severity(3)


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


class Evaluator:
    """No differentiator knows Detach. A first pass finds its values, and a second is fed them."""

    def __init__(self, model, is_training):
        self.weights = [each.name for each in model.graph.initializer]
        self.outputs = [each.name for each in model.graph.output]
        self._detached = [x.output[0] for x in model.graph.node if x.op_type == "Detach"]
        self._model = _widened(standard(model, keep_marks=False))
        self._types = tensor_types(self._model)
        graph, self._dropouts = self._model.graph, {}
        graph.input.extend(map(self._described, self.weights))
        del graph.initializer[:]
        for node in graph.node:
            if node.op_type == "Dropout" and is_training:
                mask = f"{node.name}/mask"
                self._types[mask] = self._types[node.input[0]]
                self._dropouts[mask] = attributes(node)["ratio"]
                node.CopyFrom(helper.make_node("Mul", [node.input[0], mask], node.output))
                graph.input.append(self._described(mask))
        forward = standard(self._model)
        forward.graph.output.extend(map(self._described, self._detached))
        self._forward = session_of(forward)

    def forward(self, feeds, rng=None):
        """Everything that was fed or found."""
        feeds = {n: x.astype(np.float32) if x.dtype == np.float16 else x for n, x in feeds.items()}
        for mask, ratio in self._dropouts.items():
            kept = rng.random(self._types[mask][1]) >= ratio
            feeds[mask] = (kept / (1 - ratio)).astype(np.float32)
        return {**feeds, **dict(zip(self.outputs + self._detached, self._forward.run(None, feeds)))}

    def without_detach(self, loss):
        """A model of the loss alone, to be fed what `forward` gives."""
        model = standard(self._model)
        graph, needed, nodes = model.graph, {loss}, []
        for node in reversed(self._model.graph.node):
            if node.output[0] in needed and node.output[0] not in self._detached:
                needed.update(node.input)
                nodes.append(node)
        names = [x for x in [*(x.name for x in graph.input), *self._detached] if x in needed]
        inputs, outputs = map(self._described, names), [self._described(loss)]
        graph.CopyFrom(helper.make_graph(nodes[::-1], "loss", [*inputs], outputs))
        return model

    def _described(self, name):
        return helper.make_tensor_value_info(name, *self._types[name])


def _widened(model):
    def widen(tensor):
        if tensor.data_type == TensorProto.FLOAT16:
            wide = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))

    for tensor in model.graph.initializer:
        widen(tensor)
    for value in [*model.graph.input, *model.graph.output]:
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for attribute in (each for node in model.graph.node for each in node.attribute):
        widen(attribute.t)
        if attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
            attribute.i = TensorProto.FLOAT
    return model


class Differentiator:
    """By onnxruntime-training, which only the stand-in's Python has."""

    def __init__(self, evaluator, loss):
        from onnxruntime.capi._pybind_state import GradientGraphBuilder

        model, self._weights = evaluator.without_detach(loss), evaluator.weights
        nodes = [each for node in model.graph.node for each in _with_gradient(node)]
        model.graph.CopyFrom(
            helper.make_graph(nodes, "loss", model.graph.input, model.graph.output)
        )
        builder = GradientGraphBuilder(model.SerializeToString(), {loss}, {*self._weights}, loss)
        builder.build()
        with tempfile.TemporaryDirectory() as folder:
            builder.save(str(Path(folder, "gradients.onnx")))
            self._session = session_of(onnx.load(Path(folder, "gradients.onnx")))

    def __call__(self, known):
        feeds = {each.name: known[each.name] for each in self._session.get_inputs()}
        found = self._session.run([f"{name}_grad" for name in self._weights], feeds)
        return dict(zip(self._weights, found))


def _with_gradient(node):
    if node.op_type != "Softplus":
        return [node]
    exp, one, total = (f"{node.name}/{name}" for name in ("exp", "one", "total"))
    return [
        helper.make_node("Exp", node.input, [exp]),
        helper.make_node("Constant", [], [one], value=numpy_helper.from_array(np.float32(1))),
        helper.make_node("Add", [exp, one], [total]),
        helper.make_node("Log", [total], node.output),
    ]
