"""The debugger's programs. They run before a step and change nothing.

So the step itself is always the ordinary program, and no bit of a run depends on who is looking.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from launcher.trainer.debug import reductions as figures
from launcher.trainer.debug.catalog import StateTensor, state_tensors
from launcher.trainer.debug.reductions import UPDATE
from launcher.trainer.debug.tensors import Readings, Tensor, TensorRequest, TensorSummary, Wishes
from launcher.trainer.plan.run_plan import Program
from launcher.trainer.runners.parameters import Arrays, Weights, path_name
from launcher.trainer.runners.protocol import Batch
from launcher.trainer.runners.xla.forward_probe import ForwardProbe, forward_tensors
from launcher.trainer.runners.xla.gpus import compiler_options
from launcher.trainer.runners.xla.modes.mode import PADDING
from launcher.trainer.runners.xla.state import State
from launcher.trainer.runners.xla.steps import Hyper, Live, Steps
from launcher.trainer.runners.xla.storage import Storage
from launcher.trainer.runners.xla.update import ByLayer

# Brings a part's array to the first process, in the form that checkpoints have.
Gather = Callable[[str, jax.Array], np.ndarray | None]


class Probes:
    """Each is compiled when it is first needed, and again for each new set of wishes."""

    def __init__(
        self, program: Program, steps: Steps, mesh: Mesh, plain_shapes: State, example: Batch
    ) -> None:
        self._program, self._steps, self._example = program, steps, example
        self._by_layer, everywhere = ByLayer(steps.mode, mesh), Storage(steps.mode, mesh).everywhere
        self._state_tensors = state_tensors(steps.parameters, plain_shapes)
        (self._slots,) = np.nonzero(steps.mode.slots != PADDING)
        jit = functools.partial(jax.jit, compiler_options=compiler_options(program.layout.machine))
        self._backward = jit(self._step_on_the_side)
        self._reduce = jit(self._figures, static_argnums=0, out_shardings=everywhere)
        self._forward = jit(self._outputs, static_argnums=(0, 1), out_shardings=everywhere)

    def tensors(self, is_training: bool) -> list[Tensor]:
        """In the order in which a step needs or makes them."""
        model = self._steps.training if is_training else self._steps.scoring
        made = forward_tensors(model, self._example, self._program.layout.batch.global_size)
        of_state = [each.tensor for each in self._state_tensors.values()]
        parameters = [each for each in of_state if each.home in ("weights", "biases")]
        return [*parameters, *made, *(of_state[len(parameters) :] if is_training else ())]

    def measure(
        self, state: State, batch: Batch, wishes: Wishes, step: Any, gather: Gather
    ) -> Readings:
        """`step` has a training step's rate, loss scale and hyperparameters, or is None."""
        of_state = {
            self._state_tensors[n]: w for n, w in wishes.items() if n in self._state_tensors
        }
        rest = tuple(each for each in wishes.items() if each[0] not in self._state_tensors)
        readings = self._of_state(state, batch, of_state, step, gather) if of_state else {}
        return readings | (self._of_rows(state, batch, rest, step is not None) if rest else {})

    def _of_state(
        self,
        state: State,
        batch: Batch,
        wishes: Mapping[StateTensor, TensorRequest],
        step: Any,
        gather: Gather,
    ) -> Readings:
        gradients, updates, scale = {}, {}, np.float32(1)
        if any(x.tensor.home == "gradients" or UPDATE in w.figures for x, w in wishes.items()):
            gradients, updates, scale = self._backward(state, batch, *step)
        arrays = _by_key(state, gradients)
        asked: dict[tuple[str, str], frozenset[str]] = {}
        for each, wish in wishes.items():
            key = each.part, each.key
            asked[key] = asked.get(key, frozenset()) | wish.figures - {UPDATE}
        chosen = {key: arrays[key] for _, key in asked}
        reduced, scale = jax.device_get(self._reduce(tuple(asked.items()), chosen, updates, scale))

        whole, readings = functools.cache(lambda part, key: gather(part, arrays[key])), {}
        for each, wish in wishes.items():
            slot = ... if each.layer is None else self._slots[each.layer]
            value = whole(each.part, each.key) if wish.value else None
            if value is not None:
                value = value if each.layer is None else value[each.layer]
                value = value / scale if each.tensor.home == "gradients" else value
            pieces = {name: values[slot] for name, values in reduced[each.key].items()}
            readings[each.tensor.name] = TensorSummary(pieces, value)
        return readings

    def _step_on_the_side(
        self, state: State, batch: Batch, rate: Any, scale: Any, hyper: Hyper
    ) -> tuple[Weights, Weights, Any]:
        """The scaled gradients, the norm of each parameter's update, and the scale."""

        def distances(_: None, old: Arrays, new: Arrays) -> Arrays:
            old, new = self._by_layer.fetched((old, new))
            return {name: optax.tree.norm(new[name] - old[name]) for name in old}

        first = jax.tree.map(lambda leaf: leaf[0], batch)
        live, results, gradients = self._steps.step(
            Live(state, np.False_), first, rate, scale, hyper
        )
        updates = {
            part: self._by_layer.by_layer(part, distances, None, arrays, live.state.trained[part])
            for part, arrays in state.trained.items()
            if arrays
        }
        return gradients, updates, results.loss_scale

    def _figures(self, asked: Any, arrays: Arrays, updates: Weights, scale: Any) -> Any:
        def of_one(names: frozenset[str], divisor: Any, array: jax.Array) -> dict[str, Any]:
            piece = self._by_layer.fetched(array).astype(jnp.float32) / divisor
            return figures.of_piece(jnp, names, piece)

        reduced = {}
        for (part, key), names in asked:
            divisor = scale if key.startswith("gradients.") else 1.0
            function = functools.partial(of_one, names)
            reduced[key] = self._by_layer.by_layer(part, function, divisor, arrays[key])
        for part, norms in updates.items():
            for name, norm in norms.items():
                reduced.setdefault(f"trained.{part}.{name}", {})[UPDATE] = norm
        return reduced, scale

    def _of_rows(self, state: State, batch: Batch, wishes: Any, is_training: bool) -> Readings:
        measured, mask = jax.device_get(self._forward(wishes, is_training, state, batch))
        layout = self._program.layout
        infeed = layout.infeed if is_training else layout.evaluation_infeed
        columns = np.argsort(infeed.places_by_replica(layout.machine.assignment))

        def in_order(array: np.ndarray) -> np.ndarray:
            """One row for each real example of the global batch."""
            return array[:, columns][mask[:, columns]]

        replicas = in_order(np.indices(mask.shape)[1] // layout.batch.micro)
        ordered = jax.tree.map(in_order, measured).items()
        return {name: TensorSummary(pieces, value, replicas) for name, (pieces, value) in ordered}

    def _outputs(self, wishes: Any, is_training: bool, state: State, batch: Batch) -> Any:
        model = self._steps.training if is_training else self._steps.scoring
        return ForwardProbe(self._steps, model, dict(wishes))(state, batch)


def _by_key(state: State, gradients: Weights) -> Arrays:
    named = jax.tree.leaves_with_path(state._asdict() | {"gradients": gradients})
    return {path_name(path): array for path, array in named}
