"""The XLA programs that measure tensors. They run before a step and change nothing.

So the step itself is always the ordinary program, and debugging changes no bit of a run.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from launcher.config.task import LAYERS
from launcher.trainer.debug import reductions
from launcher.trainer.debug.catalog import StateTensor, state_tensors
from launcher.trainer.debug.reductions import UPDATE
from launcher.trainer.debug.tensors import (
    Tensor,
    TensorRequest,
    TensorRequests,
    TensorSummaries,
    TensorSummary,
    output_name,
)
from launcher.trainer.plan.run_plan import Program
from launcher.trainer.runners.graphs import by_path
from launcher.trainer.runners.model import Model
from launcher.trainer.runners.parameters import WHOLE, Weights
from launcher.trainer.runners.protocol import Batch
from launcher.trainer.runners.skeleton import Arrays, path_name
from launcher.trainer.runners.xla.gpus import compiler_options
from launcher.trainer.runners.xla.modes.mode import PADDING
from launcher.trainer.runners.xla.modes.partitioned import Partitioned
from launcher.trainer.runners.xla.state import State
from launcher.trainer.runners.xla.steps import HyperArguments, Steps, StepState
from launcher.trainer.runners.xla.storage import Storage
from launcher.trainer.runners.xla.update import ByLayer

# Brings a part's array to the first process, in the form that checkpoints have.
Gather = Callable[[str, jax.Array], np.ndarray | None]
# Of one tensor: each reduction and, if it is asked for, the value. All start with the rows.
Measured = tuple[dict[str, Any], Any]


class Probes:
    """The measuring programs. Each compiles on first use, and again for new requests."""

    def __init__(
        self, program: Program, steps: Steps, mesh: Mesh, plain_shapes: State, example: Batch
    ) -> None:
        self._program, self._steps, self._example = program, steps, example
        self._by_layer, everywhere = ByLayer(steps.mode, mesh), Storage(steps.mode, mesh).everywhere
        self._state_tensors = state_tensors(steps.parameters, plain_shapes)
        (self._slots,) = np.nonzero(steps.mode.slots != PADDING)
        jit = functools.partial(jax.jit, compiler_options=compiler_options(program.layout.machine))
        self._backward = jit(self._trial_step)
        self._reduce = jit(self._reductions, static_argnums=0, out_shardings=everywhere)
        self._forward = jit(self._outputs, static_argnums=(0, 1), out_shardings=everywhere)

    def tensors(self, is_training: bool) -> list[Tensor]:
        """The step's tensors, in the order in which it needs or makes them."""
        model = self._steps.training if is_training else self._steps.scoring
        made = forward_tensors(model, self._example, self._program.layout.batch.global_size)
        of_state = [each.tensor for each in self._state_tensors.values()]
        parameters = [each for each in of_state if each.primary in ("weights", "biases")]
        return [*parameters, *made, *(of_state[len(parameters) :] if is_training else ())]

    def measure(
        self, state: State, batch: Batch, requests: TensorRequests, step: Any, gather: Gather
    ) -> TensorSummaries:
        """`step` has a training step's rate, loss scale and hyperparameters, or is None."""
        of_state = {
            self._state_tensors[n]: w for n, w in requests.items() if n in self._state_tensors
        }
        rest = tuple(each for each in requests.items() if each[0] not in self._state_tensors)
        summaries = self._of_state(state, batch, of_state, step, gather) if of_state else {}
        return summaries | (self._of_rows(state, batch, rest, step is not None) if rest else {})

    def _of_state(
        self,
        state: State,
        batch: Batch,
        requests: Mapping[StateTensor, TensorRequest],
        step: Any,
        gather: Gather,
    ) -> TensorSummaries:
        gradients, updates, scale = {}, {}, np.float32(1)
        if any(
            x.tensor.primary == "gradients" or UPDATE in w.reductions for x, w in requests.items()
        ):
            gradients, updates, scale = self._backward(state, batch, *step)
        arrays = _by_key(state, gradients)
        asked: dict[tuple[str, str], frozenset[str]] = {}
        for each, request in requests.items():
            key = each.part, each.key
            asked[key] = asked.get(key, frozenset()) | request.reductions - {UPDATE}
        chosen = {key: arrays[key] for _, key in asked}
        reduced, scale = jax.device_get(self._reduce(tuple(asked.items()), chosen, updates, scale))

        whole, summaries = functools.cache(lambda part, key: gather(part, arrays[key])), {}
        for each, request in requests.items():
            slot = ... if each.layer is None else self._slots[each.layer]
            value = whole(each.part, each.key) if request.value else None
            if value is not None:
                value = value if each.layer is None else value[each.layer]
                value = value / scale if each.tensor.primary == "gradients" else value
            pieces = {name: values[slot] for name, values in reduced[each.key].items()}
            summaries[each.tensor.name] = TensorSummary(pieces, value)
        return summaries

    def _trial_step(
        self, state: State, batch: Batch, rate: Any, scale: Any, hyper: HyperArguments
    ) -> tuple[Weights, Weights, Any]:
        """The scaled gradients, the norm of each parameter's update, and the scale."""

        def distances(_: None, old: Arrays, new: Arrays) -> Arrays:
            old, new = self._by_layer.fetched((old, new))
            return {name: optax.tree.norm(new[name] - old[name]) for name in old}

        first = jax.tree.map(lambda leaf: leaf[0], batch)
        live, results, gradients = self._steps.step(
            StepState(state, np.False_), first, rate, scale, hyper
        )
        updates = {
            part: self._by_layer.by_layer(part, distances, None, arrays, live.state.trained[part])
            for part, arrays in state.trained.items()
            if arrays
        }
        return gradients, updates, results.loss_scale

    def _reductions(self, asked: Any, arrays: Arrays, updates: Weights, scale: Any) -> Any:
        def of_one(names: frozenset[str], divisor: Any, array: jax.Array) -> dict[str, Any]:
            piece = self._by_layer.fetched(array).astype(jnp.float32) / divisor
            return reductions.of_piece(jnp, names, piece)

        reduced = {}
        for (part, key), names in asked:
            divisor = scale if key.startswith("gradients.") else 1.0
            function = functools.partial(of_one, names)
            reduced[key] = self._by_layer.by_layer(part, function, divisor, arrays[key])
        for part, norms in updates.items():
            for name, norm in norms.items():
                reduced.setdefault(f"trained.{part}.{name}", {})[UPDATE] = norm
        return reduced, scale

    def _of_rows(
        self, state: State, batch: Batch, requests: Any, is_training: bool
    ) -> TensorSummaries:
        measured, mask = jax.device_get(self._forward(requests, is_training, state, batch))
        layout = self._program.layout
        infeed = layout.infeed if is_training else layout.evaluation_infeed
        columns = np.argsort(infeed.places_by_replica(layout.machine.assignment))

        def in_order(array: np.ndarray) -> np.ndarray:
            """One row for each unmasked example of the global batch."""
            return array[:, columns][mask[:, columns]]

        replicas = in_order(np.indices(mask.shape)[1] // layout.batch.micro)
        ordered = jax.tree.map(in_order, measured).items()
        return {name: TensorSummary(pieces, value, replicas) for name, (pieces, value) in ordered}

    def _outputs(self, requests: Any, is_training: bool, state: State, batch: Batch) -> Any:
        model = self._steps.training if is_training else self._steps.scoring
        return ForwardProbe(self._steps, model, dict(requests))(state, batch)


def _by_key(state: State, gradients: Weights) -> Arrays:
    named = jax.tree.leaves_with_path(state._asdict() | {"gradients": gradients})
    return {path_name(path): array for path, array in named}


def forward_tensors(model: Model, example: Batch, rows: int) -> Iterator[Tensor]:
    """The inputs and the blocks' outputs, in the order in which they are made."""

    def tensors(named: dict[str, Any], primary: str) -> Iterator[Tensor]:
        return (Tensor(name, primary, (rows, *x.shape[1:]), x.dtype) for name, x in named.items())

    least = model.program.layout.batch.group or 1
    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct((least, *x.shape), x.dtype), example)
    shapes, carry = model.parameters.shapes, None
    yield from tensors(_inputs(one), "inputs")
    blocks = _blocks(model)
    for block in blocks:
        primary = "outputs" if block == blocks[-1] else "layers"
        if block == LAYERS:
            for index in range(model.parameters.num_layers):
                yield from tensors(_outputs(f"{LAYERS}.{index}", carry), "layers")
        else:
            carry = jax.eval_shape(_block_function(model, block), shapes, carry, one)
            yield from tensors(_outputs(block, carry), primary)


class ForwardProbe:
    """Measures the inputs and the blocks' outputs, in a forward pass of the debugger's own.

    It is the same in every mode: each device takes its replica's rows through all the layers.
    """

    def __init__(self, steps: Steps, model: Model, requests: TensorRequests) -> None:
        self._steps, self._mode, self._model, self._requests = steps, steps.mode, model, requests

    def __call__(self, state: State, batch: Batch) -> tuple[dict[str, Measured], Any]:
        """The tensors by name, and the rows' mask. All start with [micro batches, rows]."""

        def of_rows(weights: Weights, rows: Batch) -> Any:
            of_micro_batch = functools.partial(self._micro_batch, weights)
            if isinstance(self._mode, Partitioned):
                return self._mode.map_rows(of_micro_batch, rows, is_training), rows.mask
            return jax.lax.map(of_micro_batch, rows), rows.mask

        is_training = self._model.training
        weights = state.weights if is_training else self._steps.evaluated_weights(state)
        return self._steps.over_rows(of_rows, weights, batch)

    def _micro_batch(self, weights: Weights, micro: Batch) -> dict[str, Measured]:
        ends = {part: self._mode.fetch(part, x) for part, x in weights.items() if part != LAYERS}
        measured, carry = self._measure_wanted(_inputs(micro)), None
        for block in _blocks(self._model):
            if block == LAYERS:
                carry, of_layers = self._stack(weights[LAYERS], carry, micro)
                measured |= of_layers
            else:
                carry = _block_function(self._model, block)(ends, carry, micro)
                measured |= self._measure_wanted(_outputs(block, carry))
        return measured

    def _measure_wanted(self, named: dict[str, Any]) -> dict[str, Measured]:
        return {n: _measure(x, self._requests[n]) for n, x in named.items() if n in self._requests}

    def _stack(self, layers: Arrays, carry: Any, micro: Batch) -> tuple[Any, dict[str, Measured]]:
        """A scan treats all layers alike, so each gives the reductions that any is asked for."""
        leaves, depth = jax.tree.leaves(carry), range(self._model.parameters.num_layers)
        names = [[output_name(f"{LAYERS}.{i}", n) for i in depth] for n in range(len(leaves))]
        requests = [[self._requests.get(name, TensorRequest()) for name in own] for own in names]
        shared = [
            TensorRequest(frozenset().union(*(request.reductions for request in own)))
            for own in requests
        ]
        # Values are large, so only the wanted ones get a slot. The others' slot is out of range.
        is_kept = np.array([[request.value for request in own] for own in requests])
        slots = np.where(is_kept, is_kept.cumsum(axis=1) - 1, len(depth))

        def one_layer(before: Any, arrays: Arrays, index: jax.Array) -> Any:
            carry, kept = self._model.layer(arrays, index, before[0], micro), before[1]
            outputs, own_slots = jax.tree.leaves(carry), jnp.asarray(slots)[:, index]
            kept = [
                values.at[slot].set(x, mode="drop") if len(values) else values
                for values, slot, x in zip(kept, own_slots, outputs, strict=True)
            ]
            return (carry, kept), [_measure(*each)[0] for each in zip(outputs, shared, strict=True)]

        empty = [
            jnp.zeros((n, *x.shape), x.dtype) for n, x in zip(is_kept.sum(1), leaves, strict=True)
        ]
        (carry, kept), stacked = self._mode.over_layers(one_layer, (carry, empty), layers)
        return carry, {
            name: (
                {key: values[index] for key, values in stacked[number].items()},
                kept[number][slots[number, index]] if is_kept[number, index] else None,
            )
            for number, own in enumerate(names)
            for index, name in enumerate(own)
            if name in self._requests
        }


def _measure(rows: jax.Array, request: TensorRequest) -> Measured:
    of_rows = jax.vmap(
        lambda row: reductions.of_piece(jnp, request.reductions, row.astype(jnp.float32))
    )
    return of_rows(rows), rows if request.value else None


def _blocks(model: Model) -> list[str]:
    return [*model.parts.before, LAYERS, *model.parts.after] if model.parts else [WHOLE]


def _block_function(model: Model, block: str) -> Callable[[Weights, Any, Batch], Any]:
    if model.parts is None:
        return lambda weights, _, micro: model.by_example(model.predict(weights, micro), micro)
    return lambda weights, carry, micro: model.run_parts([block], weights, carry, micro)


def _inputs(batch: Batch) -> dict[str, Any]:
    return {f"input/{name}": field for name, field in by_path(batch.fields).items()}


def _outputs(block: str, carry: Any) -> dict[str, Any]:
    return {output_name(block, number): x for number, x in enumerate(jax.tree.leaves(carry))}
