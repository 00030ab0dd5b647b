"""A task's per-example methods as functions of one micro batch, and the count of their FLOPs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import jaxprs_in_params

from launcher.config.task import LAYERS
from launcher.errors import InputError, refuse
from launcher.tasks.dropout import Dropout
from launcher.tasks.protocol import Task, overrides
from launcher.trainer.plan.run_plan import Program
from launcher.trainer.runners.parameters import WHOLE, Arrays, Parameters, Weights, is_float
from launcher.trainer.runners.protocol import Batch

# Turns a part's or a layer's arrays, as a device stores them, into whole arrays on that device.
Fetch = Callable[[str, Arrays], Arrays]

# The backward pass takes one product for the input's gradient and one for the weight's.
TRAINING_FACTOR = 3


def cast_floats(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if is_float(leaf) else leaf, tree)


def _form(carry: Any) -> str:
    """The types and shapes of one example's carry, as text."""
    return str(jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape[1:])}", carry))


def _as_they_are(part: str, arrays: Arrays) -> Arrays:
    return arrays


class Model:
    """Runs a task on a micro batch, in the run's precision."""

    dropout_class = Dropout

    def __init__(
        self, task: Task, parameters: Parameters, program: Program, training: bool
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

    def predict(self, weights: Weights, batch: Batch, fetch: Fetch = _as_they_are) -> Any:
        if self.parts is None:
            run = self._recomputed(lambda arrays: self.run_whole(fetch(WHOLE, arrays), batch))
            return run(weights[WHOLE])
        ends = {part: fetch(part, arrays) for part, arrays in weights.items() if part != LAYERS}
        indices = jnp.arange(self.parameters.num_layers)
        carry = self.stack(weights[LAYERS], indices, self.before(ends, batch), batch, fetch)
        return self.after(ends, carry, batch)

    def stack(
        self,
        layers: Arrays,
        indices: jax.Array,
        carry: Any,
        batch: Batch,
        fetch: Fetch = _as_they_are,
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
        params = self.parameters.rebuild(LAYERS, cast_floats(arrays, self.dtype))
        method = self.method("layer")
        with jax.named_scope(LAYERS):
            result = self._each_example(method, params, carry, batch, stream=2 * index + 1)
        if (given := _form(carry)) != (returned := _form(result)):
            raise InputError(
                f"task: layer() was given {given} and returned {returned}; keep them alike"
            )
        return result

    def after(self, weights: Weights, carry: Any, batch: Batch) -> Any:
        assert self.parts
        return self.run_parts(self.parts.after, weights, carry, batch)

    def losses(self, prediction: Any, batch: Batch) -> dict[str, jax.Array]:
        """Each example's losses, taken in float32."""
        losses = jax.vmap(self.task.losses)(cast_floats(prediction, jnp.float32), batch.fields)
        if not isinstance(losses, dict) or not losses:
            raise InputError('task: losses() should return a dict, such as {"mse": ...}')
        refuse(
            f"task: the loss {name} has shape {loss.shape[1:]}; sum it to one number per example"
            for name, loss in losses.items()
            if loss.ndim != 1
        )
        refuse(
            f"task: counts() names {name}, but the losses are {', '.join(losses)}; use those names"
            for name in batch.counts
            if name not in losses
        )
        return cast_floats(losses, jnp.float32)

    def objective(
        self, prediction: Any, batch: Batch, factors: dict[str, jax.Array]
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        """This micro batch's share of what is minimised, and its plain loss sums."""
        sums = {
            name: jnp.where(batch.mask, loss, 0).sum()
            for name, loss in self.losses(prediction, batch).items()
        }
        return jnp.stack([factors[name] * total for name, total in sums.items()]).sum(), sums

    def report(self, prediction: Any, batch: Batch) -> tuple[dict[str, jax.Array], Any]:
        """What evaluation sends back to the host for each example."""
        decoded = None
        if overrides(self.task, "score"):
            decoded = jax.vmap(self.task.decode)(cast_floats(prediction, jnp.float32), batch.fields)
        return self.losses(prediction, batch), decoded

    def run_whole(self, arrays: Arrays, batch: Batch) -> Any:
        def predict(params: Any, _: None, example: Any, dropout: Dropout) -> Any:
            return self.task.predict(params, example, dropout)

        params = self.parameters.rebuild(WHOLE, cast_floats(arrays, self.dtype))
        return self._each_example(predict, params, None, batch, stream=0)

    def run_parts(self, names: Sequence[str], weights: Weights, carry: Any, batch: Batch) -> Any:
        assert self.parts
        order = [*self.parts.before, *self.parts.after]
        for name in names:
            params = {
                part: self.parameters.rebuild(part, cast_floats(weights[part], self.dtype))
                for part in (name, self.parts.ties.get(name, name))
            }
            with jax.named_scope(name):
                method, stream = self.method(name), 2 * order.index(name)
                carry = self._each_example(method, params, carry, batch, stream)
        return carry

    def _each_example(
        self, method: Callable[..., Any], params: Any, carry: Any, batch: Batch, stream: Any
    ) -> Any:
        """Map a method over the rows. Layers use odd dropout streams, and other parts even ones."""

        def run(carry: Any, example: Any, key: jax.Array) -> Any:
            dropout = self.dropout_class(key, self.training).fork(stream)
            return method(params, carry, example, dropout)

        return jax.vmap(run)(carry, cast_floats(batch.fields, self.dtype), batch.keys)


def count_flops(jaxpr: Any) -> int:
    """An analytic count of a jaxpr's arithmetic, from its products and convolutions.

    The compiler's own count takes the body of a scan once, and includes what is recomputed.
    """
    return sum(map(_equation_flops, jaxpr.eqns))


def _equation_flops(equation: Any) -> int:
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        terms = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
        return 2 * terms * equation.outvars[0].aval.size
    if name == "conv_general_dilated":
        kernel = equation.invars[1].aval
        terms = kernel.size // kernel.shape[params["dimension_numbers"].rhs_spec[0]]
        return 2 * terms * equation.outvars[0].aval.size
    # Of a conditional's branches, the costliest counts.
    inner = max(map(count_flops, jaxprs_in_params(params)), default=0)
    return inner * params["length"] if name == "scan" else inner


def flops_and_losses(model: Model, example: Batch) -> tuple[float, list[str]]:
    """Training's operations for one example, and the names of its losses."""
    rows = model.program.layout.batch.micro
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape), x.dtype), example)
    forward = jax.jit(lambda weights, batch: model.losses(model.predict(weights, batch), batch))
    traced = forward.trace(model.parameters.shapes, batch)
    return TRAINING_FACTOR * count_flops(traced.jaxpr) / rows, list(traced.out_info)
