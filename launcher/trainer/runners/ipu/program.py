"""A program as graphs for PopART: lowered, checked, and with its least memory. It needs no SDK."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from launcher.config.values import format_bytes
from launcher.errors import InputError, refuse
from launcher.tasks.dropout import Dropout
from launcher.tasks.protocol import BaseTask, Slices, Task
from launcher.trainer.debug.catalog import StateTensor, state_tensors
from launcher.trainer.debug.tensors import Tensor
from launcher.trainer.onnx.graph import Graph, Value
from launcher.trainer.onnx.lowering import device_dropout
from launcher.trainer.plan.placement import Location
from launcher.trainer.plan.run_plan import Hyperparameters, Program
from launcher.trainer.runners.graphs import ModelGraph, by_path
from launcher.trainer.runners.inspection import Inspection
from launcher.trainer.runners.ipu.backend import ipu_of
from launcher.trainer.runners.ipu.marks import check_graph, locations_of, marked
from launcher.trainer.runners.ipu.weights import Source, in_pieces, sources_of, with_float32_weights
from launcher.trainer.runners.model import Model
from launcher.trainer.runners.parameter_groups import make_parameter_groups
from launcher.trainer.runners.protocol import Batch
from launcher.trainer.runners.xla.steps import initial_state

# The graphs' inputs and outputs, by names that no parameter has.
BATCH, FACTORS = "(batch)", "(factors)"
LOSS, LOSS_SUMS, REPORT = "(loss)", "(loss sums)", "(report)"
MIB = 2**20
CHIP_BYTES = {"ipu1": 304 * MIB, "ipu2": 897 * MIB, "ipu21": 897 * MIB}


@dataclass(frozen=True)
class IpuGraph:
    graph: Graph
    sources: dict[str, Source]  # of each of its weights
    trained: list[str]  # those that a gradient reaches


class IpuProgram:
    def __init__(
        self, program: Program, hyper: Hyperparameters, task: BaseTask, example: Batch
    ) -> None:
        self.program, self.example, self._task = program, example, task
        found = Inspection(task, program, example)
        self.parameters = parameters = found.parameters
        self.flops_per_example, self.loss_names = found.flops_per_example, found.loss_names
        self.peak_flops: float | None = None
        self.initial_state = jax.jit(functools.partial(initial_state, program, parameters))
        start = np.uint32(0), np.float32(1), make_parameter_groups(program, hyper, parameters)
        self.plain_shapes = self.initial_state.eval_shape(*start)

        self.training = self._lower_training() if program.update_rule else None
        main = self.training or self.scoring()
        marked(main.graph, program, program.layout.mode)
        self.least_bytes = least_bytes(main.graph, main.trained, program)
        self.chip_bytes = CHIP_BYTES[ipu_of(program).model_version or "ipu2"]
        refuse(
            f"hardware: IPU {ipu} needs at least {needed:,} bytes ({format_bytes(needed)}), "
            "and has "
            f"{format_bytes(self.chip_bytes)}; give it fewer layers with execution_mode=pipeline, "
            "lower batch.micro, or use execution_mode.offload_optimizer=true or phased"
            for ipu, needed in sorted(self.least_bytes.items())
            if needed > self.chip_bytes
        )

    @functools.cached_property
    def state_tensors(self) -> dict[str, StateTensor]:
        return state_tensors(self.parameters, self.plain_shapes)

    def tensors(self, is_training: bool) -> list[Tensor]:
        """The tensors that can be read between calls. Others would need an anchor in every step."""
        left_out = ["gradients"] if is_training else ["gradients", "optimizer_variables"]
        return [x.tensor for x in self.state_tensors.values() if x.tensor.primary not in left_out]

    def scoring(self) -> IpuGraph:
        return self._scoring_and_report[0]

    @property
    def report_shapes(self) -> Any:
        batch = self.program.layout.batch
        leading = batch.accumulation, batch.rows_per_micro_step
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((*leading, *x.shape[1:]), x.dtype),
            self._scoring_and_report[1],
        )

    def _lower_training(self) -> IpuGraph:
        def objective(prediction: Any, batch: Batch, factors: jax.Array) -> Any:
            by_name = dict(zip(self.loss_names, factors, strict=True))
            loss, sums = model.objective(prediction, batch, by_name)
            return loss, jnp.stack([sums[name] for name in self.loss_names])

        model = IpuModel(self._task, self.parameters, self.program, training=True)
        traced = ModelGraph(model, self.example, self.program.layout.batch.micro)
        factors = Value((len(self.loss_names),), np.dtype(np.float32))
        loss, sums = traced.call(objective, traced.prediction, traced.batch, factors)
        inputs = by_path(traced.batch, BATCH) | {FACTORS: factors}
        graph = traced.finish(inputs, {LOSS: loss, LOSS_SUMS: sums})
        graph, sources = in_pieces(graph, sources_of(self.parameters))
        check_graph(graph, self.program)

        unfrozen = {
            name: graph.weights[name]
            for name, source in sources.items()
            if self.parameters.is_trained(source.part, source.name)[source.layer]
        }
        moving = graph.with_gradient(unfrozen.values(), graph.outputs[LOSS])
        refuse(x.gradient_problem for x in graph.nodes if x.gradient_problem and x.output in moving)
        if not (trained := [name for name, value in unfrozen.items() if value in moving]):
            raise InputError("task: no trained parameter has a gradient; see losses()")
        # Rounded to nearest, half precision would lose the small updates.
        if not ipu_of(self.program).stochastic_rounding:
            graph = with_float32_weights(graph, trained)
        return IpuGraph(graph, sources, trained)

    @functools.cached_property
    def _scoring_and_report(self) -> tuple[IpuGraph, Any]:
        """The evaluation graph and its outputs. Lazy, as `decode` may not be lowerable."""
        model = IpuModel(self._task, self.parameters, self.program, training=False)
        traced = ModelGraph(model, self.example, self.program.layout.batch.micro)
        report = traced.call(model.report, traced.prediction, traced.batch)
        graph = traced.finish(by_path(traced.batch, BATCH), by_path(report, REPORT))
        graph, sources = in_pieces(graph, sources_of(self.parameters))
        check_graph(graph, self.program)
        return IpuGraph(graph, sources, []), report


class DeviceDropout(Dropout):
    def _drop(self, x: jax.Array, rate: float) -> jax.Array:
        return device_dropout(x, rate)

    def fork(self, index: int | jax.Array) -> Self:
        return self


class IpuModel(Model):
    """The task's model as an IPU runs it: sliced, and with dropout masks drawn on the device."""

    task: Task
    dropout_class = DeviceDropout

    def method(self, name: str) -> Callable[..., Any]:
        ipu = ipu_of(self.program)
        sizes = ipu.embedding_slices, ipu.attention_slices, ipu.feed_forward_slices
        sliced = self.task.sliced_methods(Slices(*sizes, ipu.split_layers))
        return sliced.get(name) or super().method(name)


def least_bytes(graph: Graph, trained: Collection[str], program: Program) -> dict[int, int]:
    """A lower bound on each IPU's memory: weights, training state and the largest product.

    Code, buffers and kept activations come on top.
    """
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
