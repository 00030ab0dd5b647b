"""Whether PopART would take an ONNX model, going by the description of its API."""

import onnx
from onnx import TensorProto, helper

OPS_ON_BOOLEANS = ("Equal", "Less", "Greater", "And", "Or", "Not")


class Refused(Exception):
    pass


def require(condition, message):
    if not condition:
        raise Refused(message)


def attributes(node):
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def standard(model, keep_marks=True):
    """A copy that any ONNX program can read. Detach is the identity on the way forward."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    del copy.opset_import[1:]
    for node in copy.graph.node:
        if node.op_type == "Detach":
            node.op_type, node.domain = "Identity", ""
        kept = [each for each in node.attribute if keep_marks or not each.name.startswith("__")]
        del node.attribute[:]
        node.attribute.extend(kept)
    return copy


def tensor_types(model):
    graph = onnx.shape_inference.infer_shapes(standard(model), True, True, True).graph
    types = {x.name: (x.data_type, list(x.dims)) for x in graph.initializer}
    for value in [*graph.input, *graph.value_info, *graph.output]:
        tensor = value.type.tensor_type
        require(all(x.HasField("dim_value") for x in tensor.shape.dim), f"{value.name}: dynamic")
        types[value.name] = tensor.elem_type, [x.dim_value for x in tensor.shape.dim]
    return types


def check_graph(api, model):
    opsets = {each.domain or "ai.onnx": each.version for each in model.opset_import}
    require(all(api["onnx"]["max_opset"][x] == version for x, version in opsets.items()), "opset")
    require(4 <= model.ir_version <= api["onnx"]["ir_version_max_known_to_library"], "IR version")
    onnx.checker.check_model(standard(model), full_check=True)
    types, graph = tensor_types(model), model.graph
    for name in types:
        require(not any(x in name for x in api["forbidden_name_substrings"]), f"the name {name}")
    read = {name for node in graph.node for name in node.input}
    for tensor in graph.initializer:
        require(tensor.name in read, f"{tensor.name} is unused")
        require(tensor.raw_data or tensor.external_data, f"{tensor.name} is not raw")
    for value in graph.input:
        require(TensorProto.DataType.Name(types[value.name][0]) in api["onnx"]["device_dtypes"], "")

    makers = {node.output[0]: node.op_type for node in graph.node}
    for node in graph.node:
        require((node.domain or "ai.onnx") in opsets, f"{node.name}: its domain is not imported")
        _check_node(api, node, types, makers)


def _check_node(api, node, types, makers):
    op = api["ops"][node.domain or "ai.onnx"].get(node.op_type)
    require(op and op.get("usable_at_opset_11", True), f"{node.name}: no such op")
    definition = op.get("definitions", {}).get(str(op.get("version_at_opset_11", 1)))
    for name, value in attributes(node).items():
        if name.startswith("__"):
            mark = api["node_attributes"][name]
            kind = {"INT": int, "FLOAT": float, "STRING": bytes}[mark["type"]]
            require(isinstance(value, kind), f"{node.name}: {name} should be {kind}")
            require(kind is not bytes or value.decode() in mark["values"], f"{node.name}: {value}")
        elif definition:
            known = [*definition["attributes"], *op.get("attributes_read_by_factory", ())]
            require(name in known, f"{node.name}: has no attribute {name}")
    for position, name in enumerate(node.input if definition else ()):
        formal = definition["inputs"][min(position, len(definition["inputs"]) - 1)]
        dtype = TensorProto.DataType.Name(types[name][0])
        if makers.get(name) in ("ArgMax", "ArgMin"):
            dtype = "INT32"  # which is what they give on the device
        require(dtype in formal["types"], f"{node.name}: does not take {dtype}")
        if formal.get("constant") or dtype not in api["onnx"]["device_dtypes"]:
            require(makers.get(name) == "Constant", f"{node.name}: {name} is not known at load")

    marks = attributes(node)
    if node.op_type in ("Softmax", "LogSoftmax"):
        require(marks["axis"] == len(types[node.input[0]][1]) - 1, f"{node.name}: axis")
    if "__serialize_matmul_mode" in marks:
        require("__serialize_matmul_precision" in marks, f"{node.name}: needs a precision")
        axis = {b"output_channels": -1, b"reducing_dim": -2}[marks["__serialize_matmul_mode"]]
        size = types[node.input[1]][1][axis]
        require(size % marks["__serialize_matmul_factor"] == 0, f"{node.name}: uneven pieces")


def check_gradients(api, model, loss):
    """Every initializer is trained, so each needs a way back from the loss."""
    types, graph = tensor_types(model), model.graph
    require(all(size == 1 for size in types[loss][1]), "the loss has several elements")
    moved, felt = {each.name for each in graph.initializer}, {loss}
    passing = [
        node
        for node in graph.node
        if node.op_type != "Detach"
        and types[node.output[0]][0] in (TensorProto.FLOAT, TensorProto.FLOAT16)
    ]
    for node in passing:
        if moved & set(node.input):
            moved.add(node.output[0])
    for node in reversed(passing):
        if node.output[0] in felt & moved:
            gradient = api["ops"][node.domain or "ai.onnx"][node.op_type]["gradient"]
            require(gradient not in ("none", "error"), f"{node.name}: has no gradient")
            felt.update(node.input)
    for tensor in graph.initializer:
        require(tensor.name in felt, f"{tensor.name} gets no gradient")


def check_placement(model, ipus, is_pipeline=False, phases=None):
    """Returns the number of forward stages."""
    nodes = [node for node in model.graph.node if node.op_type != "Constant"]
    marks = {node.output[0]: attributes(node) for node in nodes}
    key = "__pipeline_stage" if is_pipeline else "__execution_phase" if phases else None
    for name, own in marks.items():
        require(0 <= own.get("__ipu_number", -1) < ipus, f"{name}: is on no IPU")
        require(key is None or key in own, f"{name}: has no {key}")
        require("__recompute_output_in_backward_pass" not in own, f"{name}: recomputes by hand")
    if key is None:
        return 1
    for node in nodes:
        earlier = [marks[name][key] for name in node.input if name in marks]
        require(max(earlier, default=0) <= marks[node.output[0]][key], f"{node.name}: flows back")
    for weight in model.graph.initializer:
        readers = {marks[x.output[0]]["__ipu_number"] for x in nodes if weight.name in x.input}
        require(len(readers) == 1, f"{weight.name} is read on {len(readers)} IPUs")
    locations = {(own[key], own["__ipu_number"]) for own in marks.values()}
    if phases:
        require(all(phase < phases and ipu == phase % 2 for phase, ipu in locations), "phases")
        return 1
    require(
        sorted(stage for stage, _ in locations) == [*range(len(locations))], f"stages: {locations}"
    )
    require(len({ipu for _, ipu in locations}) > 1, "a pipeline on one IPU")
    last = [marks[value.name][key] for value in model.graph.output]
    require(min(last) == len(locations) - 1, "the loss is not on the last stage")
    return len(locations)
