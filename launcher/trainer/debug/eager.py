"""`debug.eager`: running a task's code on real values, where a breakpoint can show them.

The steps themselves stay compiled, and breakpoints are passed over while those are traced.
"""

import dataclasses
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from launcher.tasks.protocol import BaseTask
from launcher.trainer.plan.run_plan import Program, RunPlan
from launcher.trainer.runners.batch_model import make_model
from launcher.trainer.runners.parameters import Parameters, Weights
from launcher.trainer.runners.protocol import Batch

_usual_hook = sys.breakpointhook


@contextmanager
def breakpoints(are_on: bool) -> Iterator[None]:
    before = sys.breakpointhook
    sys.breakpointhook = _usual_hook if are_on else lambda *_, **__: None
    try:
        yield
    finally:
        sys.breakpointhook = before


def run_eagerly(
    task: BaseTask, parameters: Parameters, program: Program, weights: Weights, batch: Batch
) -> None:
    """Take a batch through the model to its losses, one example or group after another."""
    layout = dataclasses.replace(program.layout, recompute=False)
    is_training = program.update_rule is not None
    model = make_model(task, parameters, dataclasses.replace(program, layout=layout), is_training)
    model.map = _one_by_one  # type: ignore[method-assign]
    with jax.disable_jit(), breakpoints(are_on=True):
        weights, batch = jax.tree.map(jnp.asarray, (weights, batch))
        model.losses(model.predict(weights, batch), batch)


def _one_by_one(function: Callable[..., Any], *arguments: Any) -> Any:
    rows = range(len(jax.tree.leaves(arguments)[0]))
    results = [function(*jax.tree.map(lambda x, row=row: x[row], arguments)) for row in rows]
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *results)


@contextmanager
def looking_at_a_failure(plan: RunPlan, task: BaseTask, example: Batch) -> Iterator[None]:
    """If the task cannot be traced, run it on its first example, up to that failure."""
    try:
        yield
    except Exception:
        if plan.config.debug.eager:
            rows = plan.layout.batch.group or 1
            batch = jax.tree.map(lambda x: np.broadcast_to(x, (rows, *x.shape)), example)
            with suppress(Exception):
                parameters = Parameters(task, plan.config.task)
                weights = parameters.init(jax.random.key(plan.config.seed))
                run_eagerly(task, parameters, plan.program, weights, batch)
        raise
