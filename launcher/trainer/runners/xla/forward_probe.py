"""The inputs and the blocks' outputs of a step, from a forward pass of the debugger's own.

Every mode runs it the same way: each device takes its replica's rows through all the layers.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from launcher.config.task import LAYERS
from launcher.trainer.debug import reductions as figures
from launcher.trainer.debug.tensors import Tensor, TensorRequest, Wishes, output_name
from launcher.trainer.runners.graphs import by_path
from launcher.trainer.runners.model import Model
from launcher.trainer.runners.parameters import WHOLE, Arrays, Weights, merge
from launcher.trainer.runners.protocol import Batch
from launcher.trainer.runners.xla.modes.mode import REPLICA
from launcher.trainer.runners.xla.state import State
from launcher.trainer.runners.xla.steps import BLOCKS, Steps

# Of one tensor: each figure and, if it is asked for, the value. All start with the rows.
Measured = tuple[dict[str, Any], Any]


def forward_tensors(model: Model, example: Batch, rows: int) -> Iterator[Tensor]:
    """In the order in which they are made."""

    def tensors(named: dict[str, Any], home: str) -> Iterator[Tensor]:
        return (Tensor(name, home, (rows, *x.shape[1:]), x.dtype) for name, x in named.items())

    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), example)
    shapes, carry = model.parameters.shapes, None
    yield from tensors(_inputs(one), "inputs")
    blocks = _blocks(model)
    for block in blocks:
        home = "outputs" if block == blocks[-1] else "layers"
        if block == LAYERS:
            for index in range(model.parameters.num_layers):
                yield from tensors(_outputs(f"{LAYERS}.{index}", carry), "layers")
        else:
            carry = jax.eval_shape(_runner_of(model, block), shapes, carry, one)
            yield from tensors(_outputs(block, carry), home)


class ForwardProbe:
    def __init__(self, steps: Steps, model: Model, wishes: Wishes) -> None:
        self._steps, self._mode, self._model, self._wishes = steps, steps.mode, model, wishes

    def __call__(self, state: State, batch: Batch) -> tuple[dict[str, Measured], Any]:
        """By name, and which rows are real. All start with [passes, rows by replica]."""

        def on_a_device(weights: Weights, blocks: Batch) -> Any:
            rows = self._steps.replicas_rows(blocks)
            return jax.lax.map(lambda micro: self._one_pass(weights, micro), rows), rows.mask

        weights, steps = merge(state.trained, state.frozen), self._steps
        mapped = steps.on_each_device(on_a_device, (steps.specs(weights), BLOCKS), P(None, REPLICA))
        return mapped(weights, jax.tree.map(lambda leaf: leaf[0], batch))

    def _one_pass(self, weights: Weights, micro: Batch) -> dict[str, Measured]:
        ends = {part: self._mode.fetch(part, x) for part, x in weights.items() if part != LAYERS}
        measured, carry = self._measure_wanted(_inputs(micro)), None
        for block in _blocks(self._model):
            if block == LAYERS:
                carry, of_layers = self._stack(weights[LAYERS], carry, micro)
                measured |= of_layers
            else:
                carry = _runner_of(self._model, block)(ends, carry, micro)
                measured |= self._measure_wanted(_outputs(block, carry))
        return measured

    def _measure_wanted(self, named: dict[str, Any]) -> dict[str, Measured]:
        return {n: _measure(x, self._wishes[n]) for n, x in named.items() if n in self._wishes}

    def _stack(self, layers: Arrays, carry: Any, micro: Batch) -> tuple[Any, dict[str, Measured]]:
        """A scan treats all layers alike, so each gives the figures that any is asked for."""
        leaves, depth = jax.tree.leaves(carry), range(self._model.parameters.num_layers)
        names = [[output_name(f"{LAYERS}.{i}", n) for i in depth] for n in range(len(leaves))]
        wishes = [[self._wishes.get(name, TensorRequest()) for name in own] for own in names]
        shared = [
            TensorRequest(frozenset().union(*(wish.figures for wish in own))) for own in wishes
        ]
        # Values are large, so only the wanted ones get a slot. The others' slot is out of range.
        is_kept = np.array([[wish.value for wish in own] for own in wishes])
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
                {figure: values[index] for figure, values in stacked[number].items()},
                kept[number][slots[number, index]] if is_kept[number, index] else None,
            )
            for number, own in enumerate(names)
            for index, name in enumerate(own)
            if name in self._wishes
        }


def _measure(rows: jax.Array, wish: TensorRequest) -> Measured:
    of_rows = jax.vmap(lambda row: figures.of_piece(jnp, wish.figures, row.astype(jnp.float32)))
    return of_rows(rows), rows if wish.value else None


def _blocks(model: Model) -> list[str]:
    return [*model.parts.before, LAYERS, *model.parts.after] if model.parts else [WHOLE]


def _runner_of(model: Model, block: str) -> Callable[[Weights, Any, Batch], Any]:
    if model.parts is None:
        return lambda weights, _, micro: model.run_whole(weights[WHOLE], micro)
    return lambda weights, carry, micro: model.run_parts([block], weights, carry, micro)


def _inputs(batch: Batch) -> dict[str, Any]:
    return {f"input/{name}": field for name, field in by_path(batch.fields).items()}


def _outputs(block: str, carry: Any) -> dict[str, Any]:
    return {output_name(block, number): x for number, x in enumerate(jax.tree.leaves(carry))}
