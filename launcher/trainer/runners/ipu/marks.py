"""The attributes by which PopART learns where each node runs, and how."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from launcher.config.task import LAYERS
from launcher.errors import InputError, refuse
from launcher.tasks.protocol import PHASE_SCOPE
from launcher.trainer.onnx.graph import Graph, Node, Value
from launcher.trainer.plan.placement import Location
from launcher.trainer.plan.run_plan import Program
from launcher.trainer.runners.graphs import RESULTS
from launcher.trainer.runners.ipu.backend import ipu_of
from launcher.trainer.runners.ipu.rules import memory_proportions
from launcher.trainer.runners.ipu.settings import Ipu

TAKE_A_PROPORTION = ("MatMul", "Conv", "Gather")
VIEWS = ("Cast", "Reshape", "Transpose")
# What PopART's own tensors have in their names.
RESERVED = re.compile(r"___|[lL]ossScaling(Ratio)?_")


def locations_of(graph: Graph, program: Program) -> dict[Node, Location]:
    placement = program.layout.placement
    locations = {**placement.parts, **{f"{LAYERS}.{n}": x for n, x in enumerate(placement.layers)}}

    def location_of(node: Node) -> Location:
        location = locations.get(node.part, Location())
        offset = re.search(rf"{re.escape(PHASE_SCOPE)}(\d+)", node.scope)
        if offset is None or location.phase is None:
            return location
        phase = location.phase + int(offset[1])
        return Location(phase % placement.devices, 0, phase)

    found = {node: location_of(node) for node in graph.nodes if node.part != RESULTS}
    # The loss belongs with whatever runs last.
    locations[RESULTS] = max([*found.values()][::-1], key=_run_order, default=Location())
    return {node: found.get(node, locations[RESULTS]) for node in graph.nodes}


def _run_order(location: Location) -> tuple[int, int]:
    return location.stage, location.phase or 0


def check_graph(graph: Graph, program: Program) -> None:
    """Refuse a graph that breaks those of PopART's rules that planning cannot see."""
    refuse(
        f"task: the name {name} holds {marker[0]}, which PopART keeps for itself; rename it"
        for name in [*graph.inputs, *graph.weights]
        if (marker := RESERVED.search(name))
    )
    refuse(_backward_flows(locations_of(graph, program)))


def _backward_flows(locations: dict[Node, Location]) -> Iterator[str]:
    makers = {node.output: node for node in locations}
    for node, location in locations.items():
        for maker in (makers[value] for value in node.inputs if value in makers):
            if _run_order(locations[maker]) > _run_order(location):
                yield (
                    f"task.parts: {node.part} reads what {maker.part} computes, and an IPU "
                    "pipeline runs the tied parts last; make them one part, or use "
                    "execution_mode=sharded"
                )


def marked(graph: Graph, program: Program, mode: str) -> Graph:
    """The graph with PopART's attributes. `mode` is the session's, and may not be the plan's."""
    ipu = ipu_of(program)
    locations, weights = locations_of(graph, program), _views_of_weights(graph)
    # A part may compute nothing, so the stages are numbered anew.
    stages = sorted({location.stage for location in locations.values()})
    proportions = memory_proportions(ipu, program.layout.placement)
    nodes = []
    for node, location in locations.items():
        marks: dict[str, Any] = {} if mode == "replicated" else {"__ipu_number": location.device}
        if mode == "pipeline":
            marks["__pipeline_stage"] = stages.index(location.stage)
        if mode == "phased":
            marks["__execution_phase"] = location.phase
        if node.op in TAKE_A_PROPORTION and location.device in proportions:
            marks["__available_memory"] = proportions[location.device]
        if node.op == "MatMul" and (weight := weights.get(node.inputs[1])):
            marks |= _serialization(node, weight, program, ipu)
        nodes.append(replace(node, attributes=node.attributes | marks))
    return replace(graph, nodes=nodes)


def _views_of_weights(graph: Graph) -> dict[Value, str]:
    names = {value: name for name, value in graph.weights.items()}
    for node in graph.nodes:
        if node.op in VIEWS and node.inputs[0] in names:
            names[node.output] = names[node.inputs[0]]
    return names


def _serialization(node: Node, weight: str, program: Program, ipu: Ipu) -> dict[str, Any]:
    inputs, outputs = node.inputs[1].shape[-2:]
    ties = program.task.parts.ties if program.task.parts else {}
    mode, factor = "output_channels", 1
    if ties.get(node.part) == weight.partition(".")[0]:
        if outputs % (factor := ipu.projection_slices):
            raise InputError(
                f"hardware.projection_slices={factor}: does not divide the {outputs} outputs of "
                f"{weight}; change one of the two"
            )
    elif ipu.serialize_matmuls and node.part.startswith(f"{LAYERS}."):
        # A layer that widens or narrows is done as several square ones.
        if outputs % inputs == 0:
            factor = outputs // inputs
        elif inputs % outputs == 0:
            mode, factor = "reducing_dim", inputs // outputs
    marks = {"mode": mode, "factor": factor, "precision": 1}
    return {f"__serialize_matmul_{key}": value for key, value in marks.items() if factor > 1}
