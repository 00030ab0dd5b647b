"""One trace of a task's model, and what it shows: losses, FLOPs, tables and silent mistakes."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.interpreters.partial_eval import dce_jaxpr

from launcher.config.task import LAYERS
from launcher.errors import refuse
from launcher.tasks.protocol import BaseTask, BatchTask
from launcher.trainer.onnx.lowering import source_line
from launcher.trainer.plan.run_plan import Program
from launcher.trainer.runners.batch_model import make_model
from launcher.trainer.runners.dataflow import Dataflow, Sources, count_flops, union
from launcher.trainer.runners.parameters import STATE, WHOLE, Parameters, Weights
from launcher.trainer.runners.protocol import Batch
from launcher.trainer.runners.skeleton import Skeleton, is_float
from launcher.wording import first_line

logger = logging.getLogger(__name__)

# The backward pass takes one product for the input's gradient and one for the weight's.
TRAINING_FACTOR = 3
# Operations that only move or convert an array's values.
REARRANGING = frozenset(
    """
    broadcast_in_dim concatenate convert_element_type copy copy_p reshape slice split squeeze
    stop_gradient transpose
    """.split()  # noqa: SIM905
)
# An angle may come from frequencies and phases. With more behind it, it is an activation.
MAX_SOURCES_OF_AN_ANGLE = 2

Entry = tuple[str, str]  # an array's part, and its name within the part


class Inspection:
    """A task's parameters with their final types, and what else tracing it once tells."""

    def __init__(self, task: BaseTask, program: Program, example: Batch) -> None:
        self._task, self._program = task, program
        self.parameters = Parameters(task, program.task)
        batch = program.layout.batch
        rows = batch.group or batch.micro
        self._batch = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((rows, *x.shape), x.dtype), example
        )
        is_training = program.update_rule is not None
        traced = self._trace(is_training)
        self.flops_per_example = TRAINING_FACTOR * count_flops(traced.jaxpr) / rows
        self.loss_names = list(traced.out_info[0])  # with the metrics'

        # The jaxpr's first inputs are the weights, in this order.
        leaves = jax.tree.leaves_with_path(self.parameters.shapes)
        self._bits = {(a.key, b.key): 1 << n for n, ((a, b), _) in enumerate(leaves)}
        flow = _dataflow(traced)
        if is_training:
            mistakes = itertools.chain(
                self._misplaced_statistics(flow),
                self._changed_buffers(),
                self._dropped_updates(traced, flow),
                self._repeated_draws(flow),
            )
            refuse(itertools.islice(mistakes, 1))
        self.parameters.settle_types(self._tables(flow))
        self._log_tables()

    def _trace(self, is_training: bool) -> Any:
        model = make_model(self._task, self.parameters, self._program, is_training)

        def forward(weights: Weights, batch: Batch) -> Any:
            prediction, state = model.forward(weights, batch)
            return model.losses(prediction, batch), prediction, state

        try:
            return jax.jit(forward).trace(self.parameters.shapes, self._batch)
        except NameError as error:
            if "unbound axis name" not in str(error):
                raise
            raise NameError(
                f"{first_line(error).partition('.')[0]}; the launcher names no axis, so let the "
                "model see its batch as a launcher.BatchTask, without axis_name"
            ).with_traceback(error.__traceback__) from None

    @functools.cached_property
    def _evaluation_flow(self) -> Dataflow:
        return _dataflow(self._trace(is_training=False))

    def _misplaced_statistics(self, flow: Dataflow) -> Iterator[str]:
        """Running statistics among the parameters are sound only if frozen, and in use."""
        used = union(flow.outputs[: len(self.loss_names)])
        for (part, name), bit in self._bits.items():
            is_statistic = self.parameters.slot(part, name).role == "statistics"
            if part == STATE or not (is_statistic and is_float(self.parameters.shapes[part][name])):
                continue
            is_trained = self.parameters.is_trained(part, name).any()
            if is_trained or not used & bit:
                harm = "would be trained like a weight" if used & bit else "would never be updated"
                yield (
                    f"task: {self.parameters.full_names(part, name)[0]} is a running statistic "
                    f"among the parameters, where it {harm}; "
                    f"{self._way_to_state()}, or to use fixed statistics, name them in "
                    "task.frozen and run the layer in its inference mode"
                )

    def _way_to_state(self) -> str:
        first = "" if isinstance(self._task, BatchTask) else "subclass launcher.BatchTask and "
        return f"{first}return it from init_state()"

    def _changed_buffers(self) -> Iterator[str]:
        """NNX changes a variable in place. Among the parameters, that lasts for only one call."""
        parameters = self.parameters
        buffers = {
            f"buffer {part} {name}": (part, name)
            for part, name in self._bits
            if part != STATE and parameters.slot(part, name).role == "buffer"
        }
        if not buffers:
            return
        model = make_model(self._task, parameters, self._program, training=True)

        def labelling_buffers(method: str) -> Callable[..., Any]:
            """The task's method, which also labels each buffer in the trace as it has left it."""

            @functools.wraps(own := getattr(self._task, method))
            def labelling(params: Any, *arguments: Any, **step: Any) -> Any:
                result = own(params, *arguments, **step)
                only_part = {"layer": LAYERS}.get(method) if model.parts else WHOLE
                for part, tree in ({only_part: params} if only_part else params).items():
                    for name, array in Skeleton(tree).arrays(tree).items():
                        checkpoint_name(array, f"buffer {part} {name}")
                return result

            return labelling

        model.method = labelling_buffers  # type: ignore[assignment]
        traced = jax.jit(model.predict).trace(parameters.shapes, self._batch)
        for equation, sources, _ in Dataflow(_jaxpr(traced)).operations:
            entry = buffers.get(equation.params.get("name"))
            if entry and sources & (bit := self._bits[entry]) and sources != bit:
                yield (
                    f"task: the model updates {parameters.full_names(*entry)[0]}, which is among "
                    f"the parameters, where the update would be lost; {self._way_to_state()}"
                )

    def _dropped_updates(self, traced: Any, flow: Dataflow) -> Iterator[str]:
        """State that only evaluation reads, and whose update is computed but not returned."""
        if not (names := sorted(traced.out_info[2])):
            return
        whole, used = Dataflow(_jaxpr(traced)), union(flow.outputs)
        mixed = union(x.sources for x in whole.operations if x.sources.bit_count() > 1)
        for name, sources in zip(names, whole.outputs[-len(names) :], strict=True):
            is_dropped = sources == self._bits[STATE, name] and sources & mixed & ~used
            if is_dropped and sources & union(self._evaluation_flow.outputs):
                yield (
                    f"task: predict() returns {self.parameters.full_names(STATE, name)[0]} as it "
                    "was given, so evaluation would use its first value; return the new state "
                    "that the model computes, or to keep it fixed, run the layer in its inference "
                    "mode"
                )

    def _repeated_draws(self, flow: Dataflow) -> Iterator[str]:
        """A fixed key may make a fixed matrix. One that only training uses is meant to change."""
        if not (draws := self._fixed_draws(flow)):
            return
        in_evaluation = self._fixed_draws(self._evaluation_flow)
        if len(draws) > len(in_evaluation):
            place = next((each for each in draws if each not in in_evaluation), draws[0])
            source = "context" if isinstance(self._task, BatchTask) else "dropout"
            yield (
                f"task: a random draw in training{place} has the same key for every example and "
                f"step; take the key from {source}.key(), or return NNX's Rngs from init() or "
                "init_state(), where they get new keys"
            )

    def _fixed_draws(self, flow: Dataflow) -> list[str]:
        """The source lines of the random draws that neither the batch nor the state reaches."""
        fixed = union(bit for (part, _), bit in self._bits.items() if part != STATE)
        return [
            source_line(call)
            for equation, sources, call in flow.operations
            if equation.primitive.name == "random_bits" and not sources & ~fixed
        ]

    def _tables(self, flow: Dataflow) -> set[Entry]:
        """The arrays that rounding would ruin, and not only blur.

        Those are what alone makes an angle, such as rotary frequencies, and frozen vectors that are
        worked on apart from all other weights, such as a noise schedule, or in `evaluate` alone.
        """
        parameters, weights = self.parameters, union(self._bits.values())
        in_angles: Sources = 0
        alone: Sources = weights & ~union(flow.outputs)
        for equation, sources, _ in flow.operations:
            name, own = equation.primitive.name, sources & weights
            is_angle = name in ("sin", "cos") or (
                name == "exp"
                and jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.complexfloating)
            )
            if is_angle and own.bit_count() <= MAX_SOURCES_OF_AN_ANGLE:
                in_angles |= own
            elif own.bit_count() == 1 and name not in REARRANGING:
                alone |= own

        def is_table(part: str, name: str, bit: Sources) -> bool:
            array = parameters.shapes[part][name]
            is_frozen = not parameters.is_trained(part, name).any()
            is_vector = sum(size > 1 for size in array.shape[part == LAYERS :]) <= 1
            if part == STATE or not is_float(array):
                return False
            if in_angles & bit:
                return is_vector or is_frozen
            is_ordinary = parameters.slot(part, name).is_bias_or_norm
            return bool(alone & bit) and is_frozen and is_vector and not is_ordinary

        return {entry for entry, bit in self._bits.items() if is_table(*entry, bit)}

    def _log_tables(self) -> None:
        parameters, precision = self.parameters, self._program.precision
        names = sorted(
            parameters.full_names(*entry)[0]
            for entry in parameters.tables
            if parameters.compute_type(*entry, precision) != precision
        )
        if names:
            logger.info("kept in float32, as rounding would ruin them: %s", ", ".join(names))


def _jaxpr(traced: Any) -> Any:
    return getattr(traced.jaxpr, "jaxpr", traced.jaxpr)


def _dataflow(traced: Any) -> Dataflow:
    """Of the operations that the prediction and the losses need. The new state is left out."""
    jaxpr, count = _jaxpr(traced), len(jax.tree.leaves(traced.out_info[:2]))
    is_needed = [index < count for index in range(len(jaxpr.outvars))]
    return Dataflow(dce_jaxpr(jaxpr, is_needed, instantiate=True)[0])
