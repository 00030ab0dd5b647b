"""Exporting a model's predictions as a standard graph, in float32."""

import dataclasses
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from launcher.config.targets import as_problem
from launcher.tasks.protocol import BaseTask
from launcher.tasks.target import Target
from launcher.trainer.checkpoints.weight_files import UNNAMED, Tensors
from launcher.trainer.onnx.graph import Graph, Value, data_file, save
from launcher.trainer.plan.run_plan import Program
from launcher.trainer.runners.batch_model import make_model
from launcher.trainer.runners.graphs import ModelGraph, by_path
from launcher.trainer.runners.parameters import Parameters
from launcher.trainer.runners.protocol import Batch
from launcher.trainer.runners.skeleton import is_float


class Exporter:
    """Writes ONNX files of a model, which it lowers once for all the runs that share it."""

    def __init__(
        self,
        program: Program,
        task: BaseTask,
        parameters: Parameters,
        example: Batch,
        rows: int = 1,
    ) -> None:
        one_group = dataclasses.replace(program.layout.batch, group=None)
        layout = dataclasses.replace(program.layout, recompute=False, batch=one_group)
        plain = dataclasses.replace(program, precision="float32", layout=layout)
        self._model = make_model(task, parameters.in_float32(), plain, training=False)
        self._model.target = Target(is_serving=True)
        self._example, self._rows, self._target = example, rows, program.task.target
        self._graph: Graph | None = None

    def write(self, weights: Tensors, target: Path, scratch: Path | None = None) -> None:
        """Write the model with all weights, even unused ones, so that a run can start from it.

        `scratch` is a folder on the target's file system. The target appears whole or not at all.
        """
        weights = self._model.parameters.checked(weights)
        self._graph = self._graph or self._lower()
        widened = self._model.parameters.named_shapes()
        named = {
            name or UNNAMED: np.asarray(x, np.float32 if name in widened and is_float(x) else None)
            for name, x in weights.items()
        }
        with tempfile.TemporaryDirectory(dir=scratch or target.parent, prefix=".") as folder:
            save(self._graph, named, draft := Path(folder, target.name))
            if data_file(draft).exists():
                data_file(draft).replace(data_file(target))
            else:
                data_file(target).unlink(missing_ok=True)
            draft.replace(target)

    def _lower(self) -> Graph:
        with as_problem(f"task._target_={self._target}"):
            traced = ModelGraph(self._model, self._example, self._rows)
        taken = set(self._model.parameters.named_shapes())
        inputs = _uniquely_named(by_path(traced.batch.fields), "input", taken)
        outputs = _uniquely_named(by_path(traced.prediction), "output", taken | set(inputs))
        # Each of these stays only if the prediction reads it. A task's own noise comes from the
        # keys, and is refused where it is drawn.
        batch = traced.batch
        context = by_path({"mask": batch.mask, "step": batch.step}, "context")
        return traced.finish(inputs | context | {"(keys)": batch.keys}, outputs)


def _uniquely_named(values: Mapping[str, Value], kind: str, taken: set[str]) -> dict[str, Value]:
    """The values under names that are free, as ONNX has one namespace for all of them."""
    return {
        f"{kind}.{name}".rstrip(".") if name in taken or not name[:1].isalpha() else name: value
        for name, value in values.items()
    }
