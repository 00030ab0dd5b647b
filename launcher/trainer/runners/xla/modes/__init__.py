"""The execution modes: where the state lives, and how one device takes part in a step."""

from jax.sharding import Mesh

from launcher.trainer.plan.layout import Layout
from launcher.trainer.runners.parameters import Parameters
from launcher.trainer.runners.xla.modes.data_parallel import CoreReplicas, Fsdp, Replicated
from launcher.trainer.runners.xla.modes.mode import Mode
from launcher.trainer.runners.xla.modes.partitioned import Partitioned
from launcher.trainer.runners.xla.modes.phased import Phased
from launcher.trainer.runners.xla.modes.pipeline import Pipeline

MODES: dict[str, type[Mode]] = {
    "replicated": Replicated,
    "fsdp": Fsdp,
    "phased": Phased,
    "sharded": Pipeline,
    "pipeline": Pipeline,
}


def make_mode(layout: Layout, parameters: Parameters, mesh: Mesh) -> Mode:
    if layout.tensor > 1 or layout.batch.group:
        return Partitioned(layout, parameters, mesh)
    return (CoreReplicas if layout.has_core_replicas else MODES[layout.mode])(layout, parameters)
