"""Finding the operation that made a NaN or an infinity, by redoing one example step by step.

Not every such value does harm, as under a `where` or in a mask. So each is followed from where
it arose, and the one that is named is one that reached the loss or a gradient.
"""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from launcher.config.task import LAYERS
from launcher.trainer.debug.reductions import INFINITIES, NANS
from launcher.trainer.debug.tensors import TensorSummaries
from launcher.trainer.onnx.lowering import CALLS, source_line
from launcher.trainer.runners.batch_model import make_model
from launcher.trainer.runners.model import Model
from launcher.trainer.runners.parameters import Weights
from launcher.trainer.runners.protocol import Batch, StepResults
from launcher.trainer.runners.skeleton import path_name
from launcher.trainer.runners.xla.state import State
from launcher.trainer.runners.xla.traced import TracedProgram
from launcher.trainer.workload import TrainingWorkload
from launcher.workers.process_group import ProcessGroup

BLOCK = re.compile(r"<(.+?)>")
MAX_EXAMPLES = 64


class Origin(NamedTuple):
    is_nan: bool
    description: str


class Traced(NamedTuple):
    value: Any
    origin: Origin | None


def _failing_operation(
    model: Model, state: State, examples: Iterable[Batch], factors: Any
) -> str | None:
    """The operation at fault in the first of these examples, or groups, that fails on the CPU."""

    def objective(trained: Weights, rest: State, example: Batch) -> jax.Array:
        prediction = _predict(model, rest._replace(trained=trained).weights, example)
        with jax.named_scope("<the losses>"):
            return model.objective(prediction, example, factors)[0]

    step = jax.jit(jax.value_and_grad(objective))
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        for example in examples:
            arguments = state.trained, state._replace(trained={}, optimizer={}), example
            if any(_origin(x, "") for x in jax.tree.leaves(step(*arguments))):
                inputs = [
                    Traced(x, _origin(x, f"it was already in the {kind}"))
                    for kind, tree in zip(("weights", "weights", "data"), arguments, strict=True)
                    for x in jax.tree.leaves(tree)
                ]
                results = _evaluate(step.trace(*arguments).jaxpr, inputs, "", None)
                return next((each.origin.description for each in results if each.origin), None)
    return None


def _predict(model: Model, weights: Weights, example: Batch) -> Any:
    """With the layers unrolled, so that each operation knows its own."""
    if model.parts is None:
        return model.predict(weights, example)
    carry = None
    for part in (*model.parts.before, LAYERS, *model.parts.after):
        if part != LAYERS:
            with jax.named_scope(f"<{part}>"):
                carry = model.run_parts([part], weights, carry, example)
        for index in range(model.parameters.num_layers if part == LAYERS else 0):
            with jax.named_scope(f"<{LAYERS}.{index}>"):
                arrays = {name: stack[index] for name, stack in weights[LAYERS].items()}
                carry = model.layer(arrays, index, carry, example)
    return carry


def _evaluate(called: Any, inputs: Sequence[Traced], scope: str, caller: Any) -> list[Traced]:
    def read(atom: Any) -> Traced:
        return Traced(atom.val, None) if hasattr(atom, "val") else known[atom]

    jaxpr = getattr(called, "jaxpr", called)
    constants = [Traced(x, None) for x in getattr(called, "consts", ())]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))
    for equation in jaxpr.eqns:
        operands, primitive = [*map(read, equation.invars)], equation.primitive
        inner = f"{scope}/{equation.source_info.name_stack}"
        if primitive.name in CALLS:
            body = equation.params[CALLS[primitive.name]]
            results = _evaluate(body, operands, inner, caller or equation)
        else:
            values = primitive.bind(*(each.value for each in operands), **equation.params)
            results = [
                Traced(x, _blame(x, operands, caller or equation, primitive.name, inner))
                for x in (values if primitive.multiple_results else [values])
            ]
        known.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def _blame(
    value: Any, operands: Sequence[Traced], equation: Any, name: str, scope: str
) -> Origin | None:
    if (own := _origin(value, "")) is None:
        return None
    if inherited := [each.origin for each in operands if each.origin]:
        return max(inherited, key=lambda origin: origin.is_nan)
    block = f" in {found[1]}" if (found := BLOCK.search(scope)) else ""
    way = " for the backward pass" if "transpose(" in scope else ""
    kind = "NaN" if own.is_nan else "infinity"
    return Origin(own.is_nan, f"{name}{source_line(equation)}{block} made {kind}{way}")


def _origin(value: Any, description: str) -> Origin | None:
    if not jnp.issubdtype(jax.typeof(value).dtype, jnp.floating):
        return None
    array = np.asarray(value, np.float32)
    return None if np.isfinite(array).all() else Origin(bool(np.isnan(array).any()), description)


def find_operation(
    workload: TrainingWorkload,
    process_group: ProcessGroup,
    step: int,
    result: StepResults,
    summaries: TensorSummaries,
) -> str:
    """Describes the operation at fault in a step that diverged. All processes must call it."""
    arrays, traced, found = workload.runner.export(), workload.traced, None
    assert isinstance(traced, TracedProgram)
    rows = workload.global_batch(step, process_group)
    if process_group.is_leader:
        state = jax.tree.map_with_path(lambda path, _: arrays[path_name(path)], traced.plain_shapes)
        size = workload.plan.layout.batch.group or 1
        starts = dict.fromkeys(place - place % size for place in _suspects_first(summaries))
        examples = (jax.tree.map(lambda x, n=start: x[n : n + size], rows) for start in starts)
        is_mean = workload.plan.hyperparameters.mean_reduction
        factors = {
            name: result.loss_scale / (count if is_mean and count else 1)
            for name, count in result.loss_counts.items()
        }
        some = itertools.islice(examples, MAX_EXAMPLES)
        on_a_cpu = make_model(workload.data.task, traced.parameters, traced.program, training=True)
        found = _failing_operation(on_a_cpu, state, some, factors)
    return process_group.broadcast(
        found or f"none of up to {MAX_EXAMPLES} examples fails alone on a CPU"
    )


def _suspects_first(summaries: TensorSummaries) -> list[int]:
    by_example = [each.pieces for each in summaries.values() if each.replicas is not None]
    faults = np.sum([each[NANS] + each[INFINITIES] for each in by_example], axis=0)
    return np.argsort(-faults, kind="stable").tolist()
