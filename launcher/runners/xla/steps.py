"""The functions that get compiled: initialisation, training and evaluation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from launcher.config.task import LAYERS
from launcher.plan.run_plan import Program
from launcher.runners.model import Model
from launcher.runners.parameters import Arrays, Parameters, Weights, merge
from launcher.runners.protocol import Batch, StepResults
from launcher.runners.xla import replicated
from launcher.runners.xla.loss_scale import DynamicScale
from launcher.runners.xla.optimizers import Tuning, make_optimizer
from launcher.tasks.protocol import Task


class State(NamedTuple):
    trained: Weights
    frozen: Weights
    optimizer: dict[str, Any]
    loss_scale: DynamicScale | None


class Hyper(NamedTuple):
    """A run's hyperparameters, as arguments of the compiled functions."""

    tunings: dict[str, Tuning]
    clip_norm: Any
    mean_reduction: Any
    growth_interval: Any


def _each_layer(part: str, function: Any) -> Any:
    return jax.vmap(function) if part == LAYERS else function


class Steps:
    def __init__(self, program: Program, task: Task, mesh: Mesh, micro_batch: Batch) -> None:
        self.program, self.mesh = program, mesh
        self.parameters = parameters = Parameters(task, program.task)
        self._training = Model(task, program.task, parameters, program.precision, training=True)
        self._scoring = Model(task, program.task, parameters, program.precision, training=False)
        self._loss_names = list(jax.eval_shape(self._losses, parameters.shapes, micro_batch))

    def _losses(self, weights: Weights, batch: Batch) -> dict[str, jax.Array]:
        return self._scoring.losses(self._scoring.predict(weights, batch), batch)

    def initialize(self, seed: jax.Array, first_scale: jax.Array, hyper: Hyper) -> State:
        def init_optimizer(arrays: Arrays, tuning: Tuning) -> Any:
            return make_optimizer(self.program.update_rule, jnp.zeros(()), tuning).init(arrays)

        trained, frozen = self.parameters.split(self.parameters.init(jax.random.key(seed)))
        optimizer = {
            part: _each_layer(part, init_optimizer)(arrays, hyper.tunings[part])
            for part, arrays in trained.items()
            if arrays
        }
        dynamic = DynamicScale(first_scale, jnp.zeros((), jnp.int32))
        return State(
            trained, frozen, optimizer, dynamic if self.program.dynamic_loss_scale else None
        )

    def train(
        self, state: State, batch: Batch, rates: Any, scales: Any, count: Any, hyper: Hyper
    ) -> tuple[State, StepResults]:
        """Make the first `count` of the call's steps, so that a short call needs no new compile."""

        def step(index: Any, state: State) -> tuple[State, StepResults]:
            own_batch = jax.tree.map(lambda leaf: leaf[index], batch)
            return self._step(state, own_batch, rates[index], scales[index], hyper)

        def step_and_record(index: Any, carry: tuple[State, StepResults]) -> Any:
            state, results = step(index, carry[0])
            return state, jax.tree.map(lambda all_, one: all_.at[index].set(one), carry[1], results)

        if len(rates) == 1:
            state, results = step(0, state)
            return state, jax.tree.map(lambda leaf: leaf[None], results)
        zeros = jnp.zeros_like(rates)
        by_loss = dict.fromkeys(self._loss_names, zeros)
        blank = StepResults(by_loss, by_loss, zeros, zeros)
        return jax.lax.fori_loop(0, count, step_and_record, (state, blank))

    def evaluate(self, state: State, batch: Batch) -> Any:
        batch = jax.tree.map(lambda leaf: leaf[0], batch)
        return replicated.reports(
            self.mesh, self._scoring, merge(state.trained, state.frozen), batch
        )

    def _step(
        self, state: State, batch: Batch, rate: Any, scale: Any, hyper: Hyper
    ) -> tuple[State, StepResults]:
        if state.loss_scale is not None:
            scale = state.loss_scale.scale
        # Counts are those of the whole global batch, so no layout takes a mean of means.
        counts = {
            name: jnp.where(batch.is_real, batch.counts.get(name, 1.0), 0.0).sum()
            for name in self._loss_names
        }
        factors = {
            name: scale / jnp.where(hyper.mean_reduction & (count > 0), count, 1)
            for name, count in counts.items()
        }
        gradients, sums = replicated.gradients(
            self.mesh, self._training, state.trained, state.frozen, batch, factors
        )

        def squared_norm(arrays: Arrays, tuning: Tuning) -> jax.Array:
            kept = {n: jnp.where(tuning.is_trained[n], x / scale, 0) for n, x in arrays.items()}
            return optax.tree.norm(kept, squared=True)

        squares = [
            _each_layer(part, squared_norm)(gradients[part], hyper.tunings[part]).sum()
            for part in state.optimizer
        ]
        norm = jnp.sqrt(sum(squares))
        is_finite = jnp.isfinite(norm) & jnp.isfinite(sum(sums.values()))
        shrink = jnp.where(norm > hyper.clip_norm, hyper.clip_norm / norm, 1) / scale
        state = self._update(state, gradients, shrink, rate, is_finite, hyper)
        return state, StepResults(sums, counts, norm, scale)

    def _update(
        self, state: State, gradients: Weights, shrink: Any, rate: Any, is_finite: Any, hyper: Hyper
    ) -> State:
        def update(arrays: Arrays, memory: Any, gradient: Arrays, tuning: Tuning) -> Any:
            optimizer = make_optimizer(self.program.update_rule, rate, tuning)
            steps, new_memory = optimizer.update(optax.tree.scale(shrink, gradient), memory, arrays)
            updated = optax.apply_updates(arrays, steps), new_memory
            if state.loss_scale is None:
                return updated
            return optax.tree.where(is_finite, updated, (arrays, memory))

        trained, optimizer = dict(state.trained), {}
        for part, memory in state.optimizer.items():
            trained[part], optimizer[part] = _each_layer(part, update)(
                trained[part], memory, gradients[part], hyper.tunings[part]
            )
        loss_scale = state.loss_scale and state.loss_scale.after(is_finite, hyper.growth_interval)
        return State(trained, state.frozen, optimizer, loss_scale)
