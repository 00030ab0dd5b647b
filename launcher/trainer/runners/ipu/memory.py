"""A lower bound on what each IPU holds. Code, buffers and kept activations come on top."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection

from launcher.trainer.onnx.graph import Graph, Value
from launcher.trainer.plan.placement import Location
from launcher.trainer.plan.run_plan import Program
from launcher.trainer.runners.ipu.backend import ipu_of
from launcher.trainer.runners.ipu.marks import locations_of

MIB = 2**20
CHIP_BYTES = {"ipu1": 304 * MIB, "ipu2": 897 * MIB, "ipu21": 897 * MIB}


def least_bytes(graph: Graph, trained: Collection[str], program: Program) -> dict[int, int]:
    """By IPU: the weights, what training keeps for them, and the largest product's result."""
    batch_slices = ipu_of(program).batch_slices
    # A phase has the IPU to itself, and all stages on one IPU share it.
    held: defaultdict[Location, set[Value]] = defaultdict(set)
    largest: Counter[Location] = Counter()
    for node, location in locations_of(graph, program).items():
        location = Location(location.device, 0, location.phase)
        held[location].update(node.inputs)
        if node.op in ("MatMul", "Conv"):
            largest[location] = max(largest[location], _bytes(node.output) // batch_slices)

    by_ipu: Counter[int] = Counter()
    for location, values in held.items():
        weights = {name: value for name, value in graph.weights.items() if value in values}
        total = largest[location] + sum(map(_bytes, weights.values()))
        total += sum(_training_bytes(x, program) for name, x in weights.items() if name in trained)
        by_ipu[location.device] = max(by_ipu[location.device], total)
    return by_ipu


def _bytes(value: Value) -> int:
    return math.prod(value.shape) * value.dtype.itemsize


def _training_bytes(weight: Value, program: Program) -> int:
    layout, ipu, rule = program.layout, ipu_of(program), program.update_rule
    assert rule is not None
    is_accumulated = layout.batch.accumulation > 1 and layout.mode != "phased"
    # SGD may do without a velocity, so only Adam's two moments count.
    moments = 0 if layout.offload_optimizer or rule.kind == "sgd" else 8
    moments -= 2 * bool(moments and ipu.half_optimizer_state)
    shares = layout.batch.replicas if ipu.shard_optimizer else 1
    return is_accumulated * _bytes(weight) + moments * math.prod(weight.shape) // shares
