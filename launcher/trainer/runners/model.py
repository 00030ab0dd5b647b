"""A task's per-example methods as functions of one micro batch."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from launcher.config.task import LAYERS, TaskSettings
from launcher.errors import InputError, refuse
from launcher.tasks.dropout import Dropout
from launcher.tasks.protocol import BaseTask, has_further_argument, overrides
from launcher.tasks.target import Target, tracing_for
from launcher.trainer.plan.run_plan import Program
from launcher.trainer.runners.parameters import WHOLE, Parameters, Weights
from launcher.trainer.runners.protocol import METRIC, Batch, without_metrics
from launcher.trainer.runners.skeleton import Arrays, is_float

# Turns a part's or a layer's arrays, as a device stores them, into whole arrays on that device.
Fetch = Callable[[str, Arrays], Arrays]

# NNX's random streams get their keys from this dropout stream, which no part or layer has.
FLAX_STREAM = 2**29
# What a line of metrics.jsonl has anyway.
TAKEN_NAMES = re.compile(
    r"step|epoch|(.*_)?loss|(eval|best_eval|validation)_.*|learning_rate|loss_scale|gradient_norm"
    r"|(examples|tflops)_per_second|input_wait_share|flops_utilization|skipped_steps"
)


def cast_floats(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if is_float(leaf) else leaf, tree)


def _form(carry: Any) -> str:
    """The types and shapes of one example's carry, as text."""
    return str(jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape[1:])}", carry))


def as_they_are(part: str, arrays: Arrays) -> Arrays:
    return arrays


def wants_step(task: BaseTask, settings: TaskSettings) -> bool:
    """Whether any method that runs on the device asks for the step's number."""
    usual = {"losses": 2, "metrics": 2, "decode": 2, "predict": 3}
    if parts := settings.parts:
        usual |= dict.fromkeys((*parts.before, "layer", *parts.after), 4)
    methods = ((getattr(task, name, None), count) for name, count in usual.items())
    return any(callable(x) and has_further_argument(x, "step", count) for x, count in methods)


def call(method: Callable[..., Any], *arguments: Any, step: Any) -> Any:
    """Call a task's method, with the step's number if it asks for that."""
    is_asked = step is not None and has_further_argument(method, "step", len(arguments))
    return method(*arguments, step=step) if is_asked else method(*arguments)


class Model:
    """Runs a task on a micro batch, in the run's precision."""

    dropout_class = Dropout
    target = Target()

    def __init__(
        self, task: BaseTask, parameters: Parameters, program: Program, training: bool
    ) -> None:
        self.task, self.parts, self.parameters = task, program.task.parts, parameters
        self.dtype, self.training = jnp.dtype(program.precision), training
        self.program, self._recompute = program, program.layout.recompute
        if self.parts:
            refuse(
                f"task.parts: {type(task).__name__} has no method {name}(); add it"
                for name in (*self.parts.before, "layer", *self.parts.after)
                if not callable(getattr(task, name, None))
            )

    def method(self, name: str) -> Callable[..., Any]:
        """The task's method that runs a part, or a layer."""
        return getattr(self.task, name)

    def cast(self, part: str, arrays: Arrays) -> Arrays:
        """A part's arrays in the types in which the model sees them."""
        return {
            name: array.astype(self.parameters.compute_type(part, name, self.dtype))
            for name, array in arrays.items()
        }

    def rebuild(self, part: str, arrays: Arrays, dropout: Dropout) -> Any:
        """The task's pytree. NNX changes its modules in place, so each call needs its own."""
        return self.parameters.rebuild(part, arrays, lambda: dropout.fork(FLAX_STREAM).key())

    def predict(self, weights: Weights, batch: Batch, fetch: Fetch = as_they_are) -> Any:
        if self.parts is None:
            run = self._recomputed(lambda arrays: self.run_whole(fetch(WHOLE, arrays), batch))
            return run(weights[WHOLE])
        ends = {part: fetch(part, arrays) for part, arrays in weights.items() if part != LAYERS}
        indices = jnp.arange(self.parameters.num_layers)
        carry = self.stack(weights[LAYERS], indices, self.before(ends, batch), batch, fetch)
        return self.after(ends, carry, batch)

    def forward(
        self, weights: Weights, batch: Batch, fetch: Fetch = as_they_are
    ) -> tuple[Any, Arrays]:
        """The prediction, and each group's new state along a first axis."""
        return self.predict(weights, batch, fetch), {}

    def stack(
        self,
        layers: Arrays,
        indices: jax.Array,
        carry: Any,
        batch: Batch,
        fetch: Fetch = as_they_are,
        is_padded: bool = False,
    ) -> Any:
        """Run stacked layers. In a padded stack, those with a negative index change nothing."""

        @self._recomputed
        def run_layer(carry: Any, layer: tuple[Arrays, jax.Array]) -> tuple[Any, None]:
            arrays, index = layer
            result = self.layer(fetch(LAYERS, arrays), index, carry, batch)
            return optax.tree.where(index >= 0, result, carry) if is_padded else result, None

        return jax.lax.scan(run_layer, carry, (layers, indices))[0]

    def _recomputed(self, function: Any) -> Any:
        is_in_scan = self.parts is not None  # where XLA cannot merge the two computations anyway
        return jax.checkpoint(function, prevent_cse=not is_in_scan) if self._recompute else function

    def before(self, weights: Weights, batch: Batch) -> Any:
        assert self.parts
        return self.run_parts(self.parts.before, weights, None, batch)

    def layer(self, arrays: Arrays, index: Any, carry: Any, batch: Batch) -> Any:
        def layer(carry: Any, example: Any, dropout: Dropout, step: Any) -> Any:
            params = self.rebuild(LAYERS, arrays, dropout)
            return call(self.method("layer"), params, carry, example, dropout, step=step)

        arrays = self.cast(LAYERS, arrays)
        with jax.named_scope(LAYERS):
            result = self._each_example(layer, carry, batch, stream=2 * index + 1)
        has_wide_arrays = any(is_float(x) and x.dtype != self.dtype for x in arrays.values())
        forms: list[Any] = [jax.tree.structure(each) for each in (carry, result)]
        if has_wide_arrays and forms[0] == forms[1]:
            # JAX widens whatever they touch.
            result = jax.tree.map(lambda x, y: cast_floats(y, x.dtype), carry, result)
        if (given := _form(carry)) != (returned := _form(result)):
            raise InputError(
                f"task: layer() was given {given} and returned {returned}; keep them alike"
            )
        return result

    def after(self, weights: Weights, carry: Any, batch: Batch) -> Any:
        assert self.parts
        return self.run_parts(self.parts.after, weights, carry, batch)

    def losses(self, prediction: Any, batch: Batch) -> dict[str, jax.Array]:
        """Each example's losses, taken in float32. Its metrics come too, marked with `METRIC`."""
        prediction = cast_floats(prediction, jnp.float32)
        losses = self.of_prediction(self.task.losses, prediction, batch)
        if not isinstance(losses, dict) or not losses:
            raise InputError('task: losses() should return a dict, such as {"mse": ...}')
        metrics = self._metrics(prediction, batch, losses)
        refuse(
            f"task: the {kind} {name} has shape {x.shape[1:]}; sum it to one number per example"
            for kind, named in (("loss", losses), ("metric", metrics))
            for name, x in named.items()
            if x.ndim != 1
        )
        refuse(
            f"task: counts() names {name}, but the losses are {', '.join(losses | metrics)}; use "
            "those names"
            for name in batch.counts
            if name not in losses | metrics
        )
        marked = {METRIC + name: x.astype(jnp.float32) for name, x in metrics.items()}
        return cast_floats(losses, jnp.float32) | marked

    def _metrics(self, prediction: Any, batch: Batch, losses: Any) -> dict[str, jax.Array]:
        if not overrides(self.task, "metrics"):
            return {}
        metrics = self.of_prediction(self.task.metrics, jax.lax.stop_gradient(prediction), batch)
        if not isinstance(metrics, dict):
            raise InputError('task: metrics() should return a dict, such as {"accuracy": ...}')
        refuse(
            f"task: the metric {name} is named like a loss, or like a number that the launcher "
            "logs itself; give it another name"
            for name in metrics
            if name in losses or TAKEN_NAMES.fullmatch(name)
        )
        return metrics

    def objective(
        self, prediction: Any, batch: Batch, factors: dict[str, jax.Array]
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        """This micro batch's share of what is minimised, and its sums of losses and metrics."""
        sums = {
            name: jnp.where(batch.mask, loss, 0).sum()
            for name, loss in self.losses(prediction, batch).items()
        }
        shares = [factors[name] * total for name, total in without_metrics(sums).items()]
        return jnp.stack(shares).sum(), sums

    def report(self, prediction: Any, batch: Batch) -> tuple[dict[str, jax.Array], Any]:
        """What evaluation sends back to the host for each example."""
        decoded = None
        if overrides(self.task, "score"):
            wide = cast_floats(prediction, jnp.float32)
            decoded = self.of_prediction(self.task.decode, wide, batch)
        return self.losses(prediction, batch), decoded

    def of_prediction(self, method: Callable[..., Any], prediction: Any, batch: Batch) -> Any:
        """The results of `losses`, `metrics` or `decode`, with one row for each example."""

        def run(prediction: Any, example: Any, step: Any) -> Any:
            return call(method, prediction, example, step=step)

        return self.map(run, prediction, batch.fields, batch.step)

    def by_example(self, prediction: Any, batch: Batch) -> Any:
        """The prediction with one row for each example."""
        return prediction

    def map(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Apply a function to each row of its arguments."""
        with tracing_for(self.target):
            return jax.vmap(function, spmd_axis_name=self.target.rows_axis)(*arguments)

    def run_whole(self, arrays: Arrays, batch: Batch) -> Any:
        def predict(_: None, example: Any, dropout: Dropout, step: Any) -> Any:
            params = self.rebuild(WHOLE, arrays, dropout)
            return call(self.method("predict"), params, example, dropout, step=step)

        arrays = self.cast(WHOLE, arrays)
        return self._each_example(predict, None, batch, stream=0)

    def run_parts(self, names: Sequence[str], weights: Weights, carry: Any, batch: Batch) -> Any:
        for name in names:
            with jax.named_scope(name):
                carry = self._run_part(name, weights, carry, batch)
        return carry

    def _run_part(self, name: str, weights: Weights, carry: Any, batch: Batch) -> Any:
        def run(carry: Any, example: Any, dropout: Dropout, step: Any) -> Any:
            params = {part: self.rebuild(part, arrays, dropout) for part, arrays in read.items()}
            return call(self.method(name), params, carry, example, dropout, step=step)

        assert self.parts
        read = {x: self.cast(x, weights[x]) for x in (name, self.parts.ties.get(name, name))}
        order = [*self.parts.before, *self.parts.after]
        return self._each_example(run, carry, batch, stream=2 * order.index(name))

    def _each_example(
        self, function: Callable[..., Any], carry: Any, batch: Batch, stream: Any
    ) -> Any:
        """Map a function over the rows. Layers use odd dropout streams, other parts even ones."""

        def run(carry: Any, example: Any, key: jax.Array, step: Any) -> Any:
            dropout = self.dropout_class(key, self.training).fork(stream)
            return function(carry, example, dropout, step)

        return self.map(run, carry, cast_floats(batch.fields, self.dtype), batch.keys, batch.step)
