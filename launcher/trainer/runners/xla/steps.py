"""The functions that get compiled: initialisation, training and evaluation."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from launcher.tasks.protocol import BaseTask
from launcher.tasks.target import Target
from launcher.trainer.plan.run_plan import Program
from launcher.trainer.plan.schedules import MIN_DYNAMIC_SCALE
from launcher.trainer.runners.batch_model import make_model
from launcher.trainer.runners.inspection import Inspection
from launcher.trainer.runners.parameter_groups import ParameterGroups
from launcher.trainer.runners.parameters import STATE, WHOLE, Parameters, Weights
from launcher.trainer.runners.protocol import Batch, StepResults, count_of, without_metrics
from launcher.trainer.runners.skeleton import Arrays, is_float
from launcher.trainer.runners.xla.modes import make_mode
from launcher.trainer.runners.xla.modes.mode import CORE, REPLICA, ByLoss, to_device
from launcher.trainer.runners.xla.modes.partitioned import Partitioned
from launcher.trainer.runners.xla.optimizers import EMA, moving_average
from launcher.trainer.runners.xla.state import DynamicScale, State
from launcher.trainer.runners.xla.update import StepNumbers, Updater, init_optimizer

# A step's batch is [micro steps, rows], and every device has a block of the rows.
BLOCKS = P(None, (REPLICA, CORE))


class HyperArguments(NamedTuple):
    """A run's hyperparameters, as arguments of the train step."""

    parameter_groups: ParameterGroups
    clip_norm: Any
    mean_reduction: Any
    growth_interval: Any


class StepState(NamedTuple):
    """The state, and whether it has diverged.

    The host learns of a bad step only later. Until then, the state stays as that step met it.
    """

    state: State
    has_diverged: Any


def initial_state(
    program: Program,
    parameters: Parameters,
    seed: Any,
    initial_scale: Any,
    parameter_groups: ParameterGroups,
) -> State:
    """The plain state, which does not depend on the layout."""
    weights, rule = parameters.init(jax.random.key(seed)), program.update_rule
    (trained, frozen), model_state = parameters.split(weights), weights.get(STATE, {})
    optimizer = init_optimizer(rule, parameters, trained, parameter_groups) if rule else {}
    dynamic = DynamicScale(initial_scale, jnp.zeros((), jnp.int32))
    loss_scale = dynamic if program.dynamic_loss_scale else None
    averaged = {name: x for name, x in model_state.items() if rule and rule.has_ema and is_float(x)}
    return State(trained, frozen, optimizer, loss_scale, model_state, averaged)


class Steps:
    def __init__(self, program: Program, task: BaseTask, mesh: Mesh, example: Batch) -> None:
        self._program, self._mesh = program, mesh
        found = Inspection(task, program, example)
        self.parameters = parameters = found.parameters
        self.flops_per_example, self.loss_names = found.flops_per_example, found.loss_names
        self.mode = make_mode(program.layout, parameters, mesh)
        self.training = make_model(task, parameters, program, training=True)
        self.scoring = make_model(task, parameters, program, training=False)
        target = Target(program.layout.machine.platform)
        if program.layout.tensor > 1:
            target = target._replace(mesh=mesh, rows_axis=REPLICA, tensor_axis=CORE)
        self.training.target = self.scoring.target = target

    def train(
        self,
        live: StepState,
        batch: Batch,
        rates: Any,
        scales: Any,
        count: Any,
        hyper: HyperArguments,
    ) -> tuple[StepState, StepResults]:
        """Make the first `count` of the call's steps, so that a short call needs no new compile."""

        def step(index: Any, live: StepState) -> tuple[StepState, StepResults]:
            own_batch = jax.tree.map(lambda leaf: leaf[index], batch)
            return self.step(live, own_batch, rates[index], scales[index], hyper)[:2]

        def step_and_record(index: Any, carry: tuple[StepState, StepResults]) -> Any:
            live, results = step(index, carry[0])
            return live, jax.tree.map(lambda all_, one: all_.at[index].set(one), carry[1], results)

        if len(rates) == 1:
            live, results = step(0, live)
            return live, jax.tree.map(lambda leaf: leaf[None], results)
        zeros = jnp.zeros_like(rates)
        by_loss = dict.fromkeys(self.loss_names, zeros)
        blank = StepResults(by_loss, by_loss, zeros, zeros)
        return jax.lax.fori_loop(0, count, step_and_record, (live, blank))

    def evaluate(self, state: State, batch: Batch) -> Any:
        reports = functools.partial(self.mode.reports, self.scoring)
        return self.over_rows(reports, self.evaluated_weights(state), batch)

    def over_rows(
        self, function: Callable[[Weights, Batch], Any], weights: Weights, batch: Batch
    ) -> Any:
        """Run a function of the mode's on a call's first step. It gives [micro steps, rows]."""

        def on_a_device(weights: Weights, blocks: Batch) -> Any:
            return function(weights, self._replicas_rows(blocks))

        batch = jax.tree.map(lambda leaf: leaf[0], batch)
        if isinstance(self.mode, Partitioned):
            return function(weights, self._all_rows(batch))
        inputs = self.mode.specs(weights), BLOCKS
        return self._on_each_device(on_a_device, inputs, P(None, REPLICA))(weights, batch)

    def evaluated_weights(self, state: State) -> Weights:
        result, rule = state.result(), self._program.update_rule
        is_apart = self._program.layout.offload_optimizer and not self.mode.has_weights_on_host
        if rule and rule.has_ema and is_apart:  # the averages live with the optimizer's state
            result = result._replace(trained=to_device(result.trained))
        return result.weights

    def step(
        self, live: StepState, batch: Batch, rate: Any, scale: Any, hyper: HyperArguments
    ) -> tuple[StepState, StepResults, Weights]:
        """One update: the new state, its results, and the gradients times the loss scale."""
        state, has_diverged = live
        if state.loss_scale is not None:
            scale = state.loss_scale.scale
        # Counts are those of the whole global batch, so no layout takes a mean of means.
        counts = {
            name: jnp.where(batch.mask, count_of(batch.counts, name), 0.0).sum()
            for name in self.loss_names
        }
        factors = {
            name: scale / jnp.where(hyper.mean_reduction & (count > 0), count, 1)
            for name, count in counts.items()
        }
        gradients, sums, model_state = self._gradients(state, batch, factors)
        loss = sum(factors[name] / scale * total for name, total in without_metrics(sums).items())

        assert self._program.update_rule is not None
        updater = Updater(self._program.update_rule, self.mode, self._mesh)
        norm = updater.gradient_norm(gradients, scale, hyper.parameter_groups)
        factor = jnp.where(norm > hyper.clip_norm, hyper.clip_norm / norm, 1) / scale
        is_finite = jnp.isfinite(norm) & jnp.isfinite(sum(without_metrics(sums).values()))
        is_applied = is_finite & ~has_diverged
        if (loss_scale := state.loss_scale) is None:
            has_diverged = ~is_applied
        else:
            has_diverged = ~is_applied & (scale <= MIN_DYNAMIC_SCALE)
            loss_scale = loss_scale.after(is_applied, hyper.growth_interval)
        rounding_key = None
        if self._program.layout.machine.backend.stochastic_rounding:
            # The key is the step's own, in any layout.
            rounding_key = jnp.where(batch.mask[..., None], batch.keys, 0).sum(axis=(0, 1))
        numbers = StepNumbers(rate, factor, loss, is_applied, rounding_key)
        trained, optimizer = updater.update(state, gradients, hyper.parameter_groups, numbers)
        if averaged := state.averaged_state:
            decay = hyper.parameter_groups[WHOLE].coefficients["ema_decay"]
            averaged = moving_average(averaged, model_state, decay, optimizer[WHOLE][EMA].count)
        before = state.model_state, state.averaged_state
        own = optax.tree.where(is_applied, (model_state, averaged), before)
        state = State(trained, state.frozen, optimizer, loss_scale, *own)
        return StepState(state, has_diverged), StepResults(sums, counts, norm, scale), gradients

    def _gradients(
        self, state: State, batch: Batch, factors: ByLoss
    ) -> tuple[Weights, ByLoss, Arrays]:
        """The gradients, the sums of losses and metrics, and the model's new state."""
        if isinstance(self.mode, Partitioned):
            weights = state.trained, state.frozen, state.model_state
            return self.mode.gradients_and_state(
                self.training, *weights, self._all_rows(batch), factors
            )

        def gradients(trained: Weights, frozen: Weights, blocks: Batch, factors: ByLoss) -> Any:
            rows = self._replicas_rows(blocks)
            return self.mode.gradients(self.training, trained, frozen, rows, factors)

        trained, frozen = self.mode.specs(state.trained), self.mode.specs(state.frozen)
        mapped = self._on_each_device(gradients, (trained, frozen, BLOCKS, P()), (trained, P()))
        total, sums = mapped(state.trained, state.frozen, batch, factors)
        return total, sums, {}

    def _replicas_rows(self, blocks: Batch) -> Batch:
        """A replica's rows, which in every infeed mode come first among its devices' blocks."""
        if self._mesh.shape[CORE] == 1:
            return blocks
        gathered = jax.lax.all_gather(blocks, CORE, axis=1, tiled=True)
        return jax.tree.map(lambda leaf: leaf[:, : self._program.layout.batch.micro], gathered)

    def _all_rows(self, batch: Batch) -> Batch:
        if self._mesh.shape[CORE] == 1:
            return batch
        return self._on_each_device(self._replicas_rows, BLOCKS, P(None, REPLICA))(batch)

    def _on_each_device(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> Any:
        # The modes place their own collectives, so JAX must not add any.
        return jax.shard_map(
            function, mesh=self._mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )
