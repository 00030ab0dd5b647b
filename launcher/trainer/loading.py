"""`launcher.load`: a run's trained model, in the caller's process."""

import dataclasses
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from more_itertools import chunked

from launcher.apps.protocol import plan_stored
from launcher.config.targets import as_problem
from launcher.errors import InputError
from launcher.experiment.fingerprints import describe_input
from launcher.experiment.folder import Experiment
from launcher.experiment.relocation import follow_move
from launcher.experiment.run import RunFolder
from launcher.experiment.run_code import edited_code, importing_code_of
from launcher.experiment.run_inputs import changed_inputs
from launcher.experiment.run_result import result_weights
from launcher.tasks.dropout import Dropout
from launcher.tasks.protocol import BaseTask, Example, overrides
from launcher.tasks.target import Target
from launcher.trainer.checkpoints.pretrained_weights import read_tensors
from launcher.trainer.data.fields import conform, route, stack
from launcher.trainer.data.splits import Split, Stream
from launcher.trainer.data.task_data import TaskData, data_for_shapes, load_data
from launcher.trainer.evaluation import task_pytrees
from launcher.trainer.plan.run_plan import RunPlan
from launcher.trainer.runners.batch_model import make_model
from launcher.trainer.runners.parameters import Parameters, Weights
from launcher.trainer.runners.protocol import Batch

# The large files of a run, which its task has not kept.
OWN_FILES = ("model.onnx", "model.onnx.data", "metrics.jsonl", "log.txt")


class TrainedModel:
    """A trained task. `params` and `state` are as its `init` and `init_state` give them."""

    def __init__(
        self, plan: RunPlan, task: BaseTask, tensors: Mapping[str, Any], steps_done: int
    ) -> None:
        self.task, self.steps_done = task, steps_done
        self._passthrough, batch = plan.config.task.passthrough, plan.layout.batch
        self._rows = batch.group or batch.micro
        parameters = Parameters(task, plan.config.task).in_float32()
        one_group = dataclasses.replace(batch, group=None)
        layout = dataclasses.replace(plan.layout, recompute=False, batch=one_group)
        program = dataclasses.replace(plan.program, precision="float32", layout=layout)
        model = make_model(task, parameters, program, training=False)
        model.target = Target(is_serving=True)
        self._weights = _on_the_device(parameters, tensors)
        keys = Dropout(jnp.zeros(2, jnp.uint32), enabled=False)
        self.params, self.state = task_pytrees(model, self._weights, keys)
        self._predict = jax.jit(lambda w, batch: model.by_example(model.predict(w, batch), batch))

    def predict(self, examples: Iterable[Example]) -> Any:
        """The task's prediction as NumPy arrays, with one row for each example.

        The examples are such as the task's `examples` gives, and are treated as in an evaluation.
        """
        if isinstance(examples, Mapping):
            raise InputError("predict: takes a list of examples; write predict([example])")
        if hasattr(examples, "__len__") and hasattr(examples, "__getitem__"):
            split = Split(self.task, examples)  # type: ignore[arg-type]
        else:
            split = Split(self.task, list(examples))
        if len(split) == 0:
            raise InputError("predict: was given no examples")
        with as_problem("predict"):
            batches = (self._batch(split, x) for x in chunked(range(len(split)), self._rows))
            rows = [jax.device_get(self._predict(self._weights, batch)) for batch in batches]
        return jax.tree.map(lambda *parts: np.concatenate(parts), *rows)

    def _batch(self, split: Split, indices: list[int]) -> Batch:
        examples = (split.example(index, [Stream.EVALUATE, index]) for index in indices)
        fed = [route(self.task, each, self._passthrough).fed for each in examples]
        rows = len(fed)
        fields = self.task.collate(fed, 1) if overrides(self.task, "collate") else stack(fed)
        fields = conform(fields[0] if isinstance(fields, list | tuple) else fields, rows, None)
        keys = np.array([[0, index] for index in indices], np.uint32)
        return Batch(
            fields, {}, keys, np.ones(rows, bool), np.full(rows, self.steps_done, np.int32)
        )


def load(run_or_folder: str | os.PathLike[str], step: int | None = None) -> TrainedModel:
    """The model of a trainer's run: its result, or its checkpoint after `step` steps.

    It takes a `Run`, a run's folder, or an experiment of one run. The task is made from the run's
    own config and, where a snapshot has that, its own code. The weights go to one device.
    """
    experiment, run = Experiment.find_one(Path(run_or_folder).expanduser())
    follow_move(experiment)
    plan, origin = plan_stored(run.config()), run.provenance().origin
    if not isinstance(plan, RunPlan):
        raise InputError(f"{run.path}: its program saves its own model; load it from that folder")
    weights = _weights_after(run, step)
    steps = int(weights.name.removeprefix("step-")) if weights.is_dir() else run.status().steps_done
    with importing_code_of(origin), as_problem(f"task._target_={plan.config.task.target}"):
        task = _data_of(plan, run).task
        changed = edited_code(experiment, origin)
        if plan.config.task.TARGET is None:  # its `prepare` may take statistics from its files
            changed += map(describe_input, changed_inputs(run, plan, origin, has_begun=True))
        if changed:
            message = f"{', '.join(changed)}: has changed since the run, so its model may differ"
            warnings.warn(message, stacklevel=2)
        return TrainedModel(plan, task, read_tensors(weights)[1], steps)


def _weights_after(run: RunFolder, step: int | None) -> Path:
    if step is None and (result := result_weights(run)):
        return result
    if not (saved := run.saved_steps()):
        raise InputError(f"{run.path}: has saved no checkpoint; let it run until it does")
    if step not in saved:
        there = " or ".join(map(str, saved))
        raise InputError(f"step={step!r}: {run.path} has no such checkpoint; use {there}")
    return run.checkpoint(int(step))


def _data_of(plan: RunPlan, run: RunFolder) -> TaskData:
    """The prepared task. A built-in one can do without its data, if that is gone."""
    inputs = plan.inputs(run.provenance().origin.working_dir).data
    is_gone = any(name.startswith("/") and not Path(name).exists() for name in inputs)
    files = (file for file in run.path.iterdir() if file.is_file() and file.name not in OWN_FILES)
    kept = {file.name: file.read_bytes() for file in files}
    if is_gone and plan.config.task.TARGET is not None:
        return data_for_shapes(plan, run, kept)
    return load_data(plan, recalled=kept, resumed=run)


def _on_the_device(parameters: Parameters, stored: Mapping[str, Any]) -> Weights:
    tensors = parameters.checked(stored)
    blank = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), parameters.shapes)
    return jax.device_put(parameters.overwritten(blank, tensors))
