"""A `BatchTask`'s methods as functions of a micro step's rows, which are one group or several."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from launcher.errors import InputError, refuse
from launcher.tasks.dropout import Dropout
from launcher.tasks.protocol import BaseTask, BatchTask, Context
from launcher.trainer.plan.run_plan import Program
from launcher.trainer.runners.model import Fetch, Model, as_they_are, call, cast_floats
from launcher.trainer.runners.parameters import STATE, WHOLE, Parameters, Weights
from launcher.trainer.runners.protocol import Batch
from launcher.trainer.runners.skeleton import Arrays, Skeleton, path_name


def make_model(task: BaseTask, parameters: Parameters, program: Program, training: bool) -> Model:
    kind = BatchModel if isinstance(task, BatchTask) else Model
    return kind(task, parameters, program, training)


class BatchModel(Model):
    """With several groups, a prediction has a first axis over them. With one, it is as it came."""

    task: BatchTask

    def predict(self, weights: Weights, batch: Batch, fetch: Fetch = as_they_are) -> Any:
        return self.forward(weights, batch, fetch)[0]

    def forward(
        self, weights: Weights, batch: Batch, fetch: Fetch = as_they_are
    ) -> tuple[Any, Arrays]:
        def run_group(group: Batch) -> tuple[Any, Arrays]:
            dropout = Dropout(group.keys[0], self.training)
            params, state = (self.rebuild(x, cast[x], dropout) for x in (WHOLE, STATE))
            context = Context(self.training, group.step[0], group.mask, dropout.key)
            fields = cast_floats(group.fields, self.dtype)
            result = self.method("predict")(params, state, fields, context)
            if not (isinstance(result, tuple) and len(result) == 2):
                raise InputError(
                    "task: a BatchTask's predict() should return a pair, as in `return logits, "
                    "state`, even if it has no state"
                )
            return result[0], self._state_arrays(result[1]) if self.training else {}

        cast = {
            part: self.cast(part, fetch(part, weights.get(part, {}))) for part in (WHOLE, STATE)
        }
        prediction, states = self._each_group(self._recomputed(run_group), batch)
        if self._groups(batch) == 1:
            states = {name: array[None] for name, array in states.items()}
        return prediction, jax.lax.stop_gradient(states)

    def of_prediction(self, method: Callable[..., Any], prediction: Any, batch: Batch) -> Any:
        def run_group(group: Batch, prediction: Any) -> Any:
            result = call(method, prediction, group.fields, step=group.step[0])
            result = jax.tree.map(jnp.asarray, result)
            refuse(_not_by_example(method, result, len(group.mask)))
            return result

        return self._as_rows(self._each_group(run_group, batch, prediction), batch)

    def by_example(self, prediction: Any, batch: Batch) -> Any:
        """What a group has only once is repeated for each of its examples."""

        def run_group(group: Batch, prediction: Any) -> Any:
            rows = group.mask.shape
            return jax.tree.map(
                lambda x: x if x.shape[:1] == rows else jnp.broadcast_to(x, rows + x.shape),
                prediction,
            )

        return self._as_rows(self._each_group(run_group, batch, prediction), batch)

    def _groups(self, batch: Batch) -> int:
        return math.ceil(len(batch.mask) / (self.program.layout.batch.group or len(batch.mask)))

    def _each_group(self, function: Callable[..., Any], batch: Batch, *by_group: Any) -> Any:
        if (groups := self._groups(batch)) == 1:
            return function(batch, *by_group)
        grouped = jax.tree.map(lambda x: x.reshape(groups, len(x) // groups, *x.shape[1:]), batch)
        return self.map(function, grouped, *by_group)

    def _as_rows(self, tree: Any, batch: Batch) -> Any:
        if self._groups(batch) == 1:
            return tree
        return jax.tree.map(lambda x: x.reshape(len(batch.mask), *x.shape[2:]), tree)

    def _state_arrays(self, state: Any) -> Arrays:
        before, after = self.parameters.shapes[STATE], Skeleton(state).arrays(state)

        def form(array: Any) -> str:
            return "nothing" if array is None else f"{array.dtype}{list(array.shape)}"

        changes = [
            f"task: init_state() has {form(before.get(name))} for {name or 'the state'}, and "
            f"predict() returned {form(after.get(name))}; return the state in the form that "
            "init_state() gives, with each array at its full size from the start"
            for name in before | after
            if form(before.get(name)) != form(after.get(name))
        ]
        refuse(changes[:1])
        return after


def _not_by_example(method: Callable[..., Any], result: Any, rows: int) -> Iterator[str]:
    for path, array in jax.tree.leaves_with_path(result):
        if array.shape[:1] != (rows,):
            way_out = f"repeat a value of the whole batch with jnp.full({rows}, value)"
            if (name := getattr(method, "__name__", "decode")) == "decode":
                way_out = "let decode() return only what score() needs"
            yield (
                f"task: {name}() gave {path_name(path) or 'an array'} the shape {array.shape}; "
                f"give one value for each of the {rows} examples, and {way_out}"
            )
