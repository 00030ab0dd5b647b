"""Describing a run's PopART sessions to the driver."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from launcher.experiment.cache_folder import note_use
from launcher.trainer.onnx.graph import save
from launcher.trainer.plan.run_plan import RunPlan
from launcher.trainer.runners.ipu.backend import ipu_of
from launcher.trainer.runners.ipu.marks import marked
from launcher.trainer.runners.ipu.program import LOSS, IpuGraph
from launcher.trainer.runners.ipu.rules import pipeline_depth

# A session's number of steps per call is compiled in, so a shorter call goes one step at a time.
TRAINING, SINGLE_STEPS, SCORING = "training", "single_steps", "scoring"


@dataclass(frozen=True)
class Session:
    name: str
    plan: RunPlan
    lowered: IpuGraph

    @property
    def steps_per_call(self) -> int:
        batch = self.plan.layout.batch
        return {TRAINING: batch.device_iterations, SINGLE_STEPS: 1}.get(
            self.name, batch.accumulation
        )

    @property
    def accumulation(self) -> int:
        return 1 if self.name == SCORING else self.plan.layout.batch.accumulation

    @property
    def mode(self) -> str:
        """The plan's mode, or sharded if a call has too few micro batches to fill a pipeline."""
        layout = self.plan.layout
        depth = self.accumulation if self.accumulation > 1 else self.steps_per_call
        is_short = depth < pipeline_depth(layout.placement, is_training=self.name != SCORING)
        return "sharded" if layout.mode == "pipeline" and is_short else layout.mode

    @property
    def has_constant_weights(self) -> bool:
        return self.plan.is_inference and ipu_of(self.plan.program).constant_weights

    def write(self, weights: Mapping[str, np.ndarray], folder: Path) -> dict[str, Any]:
        """Write its ONNX file. Returns the settings that the driver needs for it."""
        graph = marked(self.lowered.graph, self.plan.program, self.mode)
        typed = {name: np.asarray(weights[name], x.dtype) for name, x in graph.weights.items()}
        fixed = [x for x in typed if x not in self.lowered.trained and self.name != SCORING]
        save(graph, typed, folder / f"{self.name}.onnx", fixed)

        config, layout, ipu = self.plan.config, self.plan.layout, ipu_of(self.plan.program)
        compiled_in = typed if self.has_constant_weights else {name: typed[name] for name in fixed}
        return {
            "file": f"{self.name}.onnx",
            "loss": LOSS,
            "anchors": [name for name in graph.outputs if name != LOSS],
            "mode": self.mode,
            "phases": 1 + max(node.attributes.get("__execution_phase", 0) for node in graph.nodes),
            "ipus": layout.machine.devices_requested,
            "replicas": layout.batch.replicas,
            "batches_per_step": self.steps_per_call,
            "accumulation": self.accumulation,
            "recompute": layout.recompute,
            "offload_optimizer": layout.offload_optimizer,
            "constant_weights": self.has_constant_weights,
            "low_latency": self.plan.is_inference and config.inference.low_latency,
            "is_synthetic": config.task.data == "synthetic",
            "cache": _cache(str(config.cache_dir), compiled_in) if ipu.engine_cache else None,
            "hardware": ipu.model_dump(),
        }


def _cache(cache_dir: str, compiled_in: Mapping[str, np.ndarray]) -> str:
    """The engine cache's folder, named by the weights that are compiled in: PopART ignores them."""
    digest = hashlib.sha256()
    for array in compiled_in.values():
        digest.update(array.tobytes())
    note_use(Path(cache_dir), folder := Path(cache_dir, "ipu", digest.hexdigest()[:16]))
    return str(folder)
