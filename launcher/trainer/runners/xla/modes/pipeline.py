"""Pipelines, as one program that every device runs.

Time passes in ticks. In a tick a device may run one micro batch forward through its own layers and
another one backward; then all devices hand their results to their neighbours. The three schedules
differ only in which ticks those are. `sharded` is the sequential one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

from launcher.config.task import LAYERS
from launcher.trainer.plan.layout import Layout
from launcher.trainer.runners.model import Model
from launcher.trainer.runners.parameters import Parameters, Weights
from launcher.trainer.runners.protocol import Batch
from launcher.trainer.runners.skeleton import Arrays
from launcher.trainer.runners.xla.modes.mode import CORE, PADDING, REPLICA, ByLoss, Mode
from launcher.trainer.runners.xla.modes.segments import Ends, floats, vjp_of_floats, without_layers


@dataclass(frozen=True)
class Timing:
    """The ticks at which a schedule runs each micro batch."""

    micro_batches: int
    cores: int
    period: int  # ticks between one micro batch and the next
    turn: int  # the tick at which the last device starts on the first backward pass
    in_flight: int  # the most micro batches that a device has to remember

    @classmethod
    def of(cls, schedule: str | None, micro_batches: int, cores: int) -> Self:
        round_trip = 2 * cores - 1
        if schedule == "grouped":
            return cls(micro_batches, cores, 1, micro_batches + cores - 2, micro_batches)
        if schedule == "interleaved":
            return cls(micro_batches, cores, 1, cores - 1, min(round_trip, micro_batches))
        return cls(micro_batches, cores, round_trip, cores - 1, 1)

    def ticks(self, last_start: int) -> jax.Array:
        return jnp.arange(last_start + (self.micro_batches - 1) * self.period + 1)

    def due(self, ticks_since_start: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Whether a micro batch is due, and which. The index is in range even if none is."""
        index, offset = jnp.divmod(ticks_since_start, self.period)
        is_due = (offset == 0) & (index >= 0) & (index < self.micro_batches)
        return is_due, jnp.clip(index, 0, self.micro_batches - 1)


class Stash:
    """What a stage keeps of each micro batch between its forward and backward pass.

    A slot holds the results of `forward`: a carry, and the pullback from `jax.vjp`. A pullback is a
    pytree of the values that the backward pass needs. Some of those are the `shared` weights
    themselves, and they are left out, or each slot would hold a copy.
    """

    def __init__(self, forward: Callable[..., Any], example: Sequence[Any], shared: Any) -> None:
        self._forward = forward
        self._shared = {id(leaf): leaf for leaf in jax.tree.leaves(shared)}
        self._form: Any
        self._leaves: list[Any]  # a shared leaf, or None for one that goes into the slots
        _, self._shapes = jax.eval_shape(lambda: self.run(*example))

    def run(self, *arguments: Any) -> tuple[Any, list[jax.Array]]:
        """The carry, and the arrays to `put`."""
        result = self._forward(*arguments)
        leaves, self._form = jax.tree.flatten(result)
        self._leaves = [self._shared.get(id(leaf)) for leaf in leaves]
        return result[0], [leaf for leaf in leaves if id(leaf) not in self._shared]

    def empty(self, count: int) -> list[jax.Array]:
        return [jnp.zeros((count, *shape.shape), shape.dtype) for shape in self._shapes]

    def put(
        self, slots: list[jax.Array], index: Any, arrays: list[jax.Array], condition: Any
    ) -> list[jax.Array]:
        return [
            column.at[index].set(jnp.where(condition, array, column[index]))
            for column, array in zip(slots, arrays, strict=True)
        ]

    def get(self, slots: list[jax.Array], index: Any) -> Any:
        kept = (column[index] for column in slots)
        return self._form.unflatten([next(kept) if x is None else x for x in self._leaves])


class InFlight(NamedTuple):
    carry: Any  # from the device before
    cotangent: Any  # from the device after
    stash: Any
    layer_gradients: Arrays
    end_gradients: Weights
    sums: ByLoss


class Pipeline(Mode):
    """Each device stores its own layers, padded to the largest stage, and all other parts."""

    has_stack_across_cores = True

    def __init__(self, layout: Layout, parameters: Parameters) -> None:
        super().__init__(layout, parameters)
        self._cores = layout.placement.devices
        devices = np.array([location.device for location in layout.placement.layers])
        slots = np.full((self._cores, np.bincount(devices).max()), PADDING)
        for core in range(self._cores):
            (own,) = np.nonzero(devices == core)
            slots[core, : len(own)] = own
        self.slots = slots.ravel()

    def spec(self, part: str, name: str | None, shape: tuple[int, ...]) -> P:
        return P(CORE) if part == LAYERS else P()

    def gradients(
        self, model: Model, trained: Weights, frozen: Weights, batch: Batch, factors: ByLoss
    ) -> tuple[Weights, ByLoss]:
        core, last = jax.lax.axis_index(CORE), self._cores - 1
        timing = Timing.of(self.layout.schedule, len(batch.mask), self._cores)
        ends = Ends(model, without_layers(trained), without_layers(frozen))
        # Cast once, or every micro batch in flight would keep its own cast copy.
        layers, frozen_layers = (model.cast(LAYERS, each[LAYERS]) for each in (trained, frozen))

        def forward(carry: Any, micro: Batch) -> tuple[Any, Any]:
            def stage(layers: Arrays, carry: Any) -> Any:
                return self._stage(model, layers | frozen_layers, carry, micro)

            return vjp_of_floats(stage, layers, self._entered(model, ends.weights, carry, micro))

        blank = _zeros_like_result(model.before, ends.weights, _pick(batch, 0))
        stash = Stash(forward, (blank, _pick(batch, 0)), shared=(layers, frozen_layers))

        def tick(flight: InFlight, time: jax.Array) -> tuple[InFlight, None]:
            is_due, index = timing.due(time - core)
            carry, kept = _when(is_due, stash.run, flight.carry, _pick(batch, index))
            slots = stash.put(flight.stash, index % timing.in_flight, kept, is_due)

            is_due, index = timing.due(time - timing.turn - (last - core))
            micro, (output, pull) = _pick(batch, index), stash.get(slots, index % timing.in_flight)
            is_turning = is_due & (core == last)
            of_heads, turned, sums = _when(is_turning, ends.leave_backward, output, micro, factors)
            cotangent = optax.tree.where(core == last, turned, flight.cotangent)
            of_layers, cotangent = _when(is_due, pull, cotangent)
            of_embeddings = _when(is_due & (core == 0), ends.enter_backward, cotangent, micro)

            return InFlight(
                self._hand_on(carry, +1),
                self._hand_on(cotangent, -1),
                slots,
                optax.tree.add(flight.layer_gradients, of_layers),
                optax.tree.add(flight.end_gradients, of_heads, of_embeddings),
                optax.tree.add(flight.sums, sums),
            ), None

        zeros = optax.tree.zeros_like((trained[LAYERS], ends.trained, factors))
        start = InFlight(blank, floats(blank), stash.empty(timing.in_flight), *zeros)
        end, _ = jax.lax.scan(tick, start, timing.ticks(last_start=timing.turn + last))
        # Summing over the cores also adds up the two gradients of a tied weight. The axes go one
        # at a time, because the TPU compiler fails on both at once in part of a slice.
        of_ends, sums = jax.lax.psum((end.end_gradients, end.sums), CORE)
        return jax.lax.psum((of_ends | {LAYERS: end.layer_gradients}, sums), REPLICA)

    def reports(self, model: Model, weights: Weights, batch: Batch) -> Any:
        core, last = jax.lax.axis_index(CORE), self._cores - 1
        timing = Timing.of("grouped", len(batch.mask), self._cores)

        def forward(carry: Any, micro: Batch) -> Any:
            entered = self._entered(model, weights, carry, micro)
            return self._stage(model, weights[LAYERS], entered, micro)

        def report(carry: Any, micro: Batch) -> Any:
            return model.report(model.after(weights, carry, micro), micro)

        def tick(carry: Any, time: jax.Array) -> tuple[Any, Any]:
            is_due, index = timing.due(time - core)
            carry = _when(is_due, forward, carry, _pick(batch, index))
            reported = _when(is_due & (core == last), report, carry, _pick(batch, index))
            return self._hand_on(carry, +1), reported

        blank = _zeros_like_result(model.before, weights, _pick(batch, 0))
        _, reported = jax.lax.scan(tick, blank, timing.ticks(last_start=last))
        return jax.tree.map(lambda leaf: jax.lax.all_gather(leaf[last:], CORE)[last], reported)

    def over_layers(self, function: Callable[..., Any], carry: Any, layers: Arrays) -> Any:
        (slots,) = np.nonzero(self.slots != PADDING)
        owners, rows = np.divmod(slots, len(self.slots) // self._cores)

        def one_layer(carry: Any, place: tuple[Any, Any, Any]) -> Any:
            owner, row, index = place
            offered = jax.lax.all_gather({name: x[row] for name, x in layers.items()}, CORE)
            return function(carry, {name: x[owner] for name, x in offered.items()}, index)

        return jax.lax.scan(one_layer, carry, (owners, rows, np.arange(len(slots))))

    def _entered(self, model: Model, ends: Weights, carry: Any, micro: Batch) -> Any:
        is_first = jax.lax.axis_index(CORE) == 0
        return jax.lax.cond(is_first, lambda: model.before(ends, micro), lambda: carry)

    def _stage(self, model: Model, layers: Arrays, carry: Any, micro: Batch) -> Any:
        indices = jnp.asarray(self.slots.reshape(self._cores, -1))[jax.lax.axis_index(CORE)]
        return model.stack(layers, indices, carry, micro, is_padded=PADDING in self.slots)

    def _hand_on(self, tree: Any, direction: int) -> Any:
        cores = range(self._cores)
        pairs = [(core, core + direction) for core in cores if core + direction in cores]
        return jax.lax.ppermute(tree, CORE, pairs) if pairs else tree


def _pick(batch: Batch, index: Any) -> Batch:
    return jax.tree.map(lambda leaf: leaf[index], batch)


def _zeros_like_result(function: Callable[..., Any], *arguments: Any) -> Any:
    return optax.tree.zeros_like(jax.eval_shape(lambda: function(*arguments)))


def _when(condition: jax.Array, function: Callable[..., Any], *arguments: Any) -> Any:
    """The function's result, or zeros without the work. No collective may run inside."""
    traced = jax.jit(lambda: function(*arguments))  # so that both branches share one trace
    return jax.lax.cond(condition, traced, lambda: _zeros_like_result(traced))
