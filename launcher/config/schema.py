"""The whole config, and which schema each option of a group has."""

import functools
import operator
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Discriminator, Tag

from launcher.config import cluster, task
from launcher.config.fields import Index, Settings, Text, Texts
from launcher.config.sections import (
    BatchSettings,
    CheckpointSettings,
    EvalSettings,
    InferenceSettings,
    LogSettings,
    SearchSettings,
    TrainSettings,
    TuningSettings,
)
from launcher.tasks.bert import settings as bert
from launcher.tasks.fastspeech2 import settings as fastspeech2
from launcher.trainer.config import hardware, layout, optimizer, schedule
from launcher.trainer.debug.settings import DebugSettings, ProfileSettings

# The kind of a section that names the user's own code in `_target_`.
OWN = "_target_"

BUILT_IN_TASKS = {
    "launcher.tasks.bert_pretraining.BertPretraining": "bert_pretraining",
    "launcher.tasks.squad.Squad": "squad",
    "launcher.tasks.mrpc.Mrpc": "mrpc",
    "launcher.tasks.fastspeech2.FastSpeech2": "fastspeech2",
    "script": "script",
}

KINDS: dict[str, dict[str, type[Settings]]] = {
    "task": {
        "bert_pretraining": bert.BertPretrainingSettings,
        "squad": bert.SquadSettings,
        "mrpc": bert.MrpcSettings,
        "fastspeech2": fastspeech2.FastSpeech2Settings,
        "script": task.ScriptSettings,
        OWN: task.TaskSettings,
    },
    "execution_mode": {
        "replicated": layout.Replicated,
        "sharded": layout.Sharded,
        "pipeline": layout.Pipeline,
        "phased": layout.Phased,
        "fsdp": layout.Fsdp,
    },
    "schedule": {
        "cosine": schedule.Cosine,
        "constant": schedule.Constant,
        "piecewise": schedule.Piecewise,
        "exponential": schedule.Exponential,
        "polynomial": schedule.Polynomial,
        OWN: schedule.OwnSchedule,
    },
    "hardware": {
        "cpu": hardware.Cpu,
        "gpu": hardware.Gpu,
        "tpu": hardware.Tpu,
        "ipu": hardware.Ipu,
    },
    "optimizer": {
        "adamw": optimizer.AdamW,
        "adam": optimizer.Adam,
        "sgd": optimizer.Sgd,
        "lamb": optimizer.Lamb,
        OWN: optimizer.OwnOptimizer,
    },
    "infeed": dict.fromkeys(get_args(layout.InfeedKind), layout.InfeedSettings),
    "cluster": {
        "local": cluster.Local,
        "mpi": cluster.Mpi,
        "slurm": cluster.Slurm,
        "kubernetes": cluster.Kubernetes,
        "tpu_vm": cluster.TpuVm,
    },
}


def kind_of(section: Any) -> str:
    """Which of its group's schemas a section has."""
    if isinstance(section, Settings):
        section = {"kind": getattr(section, "kind", None), OWN: getattr(section, "target", None)}
    if not isinstance(section, dict):
        return ""
    if section.get(OWN) is not None:
        return BUILT_IN_TASKS.get(str(section[OWN]), OWN)
    return str(section.get("kind"))


def _one_of(group: str) -> Any:
    tagged: list[Any] = [Annotated[schema, Tag(kind)] for kind, schema in KINDS[group].items()]
    return Annotated[functools.reduce(operator.or_, tagged), Discriminator(kind_of)]


if TYPE_CHECKING:
    AnyTask = task.TaskSettings
    AnyExecutionMode = layout.ModeSettings
    AnySchedule = schedule.ScheduleSettings
    AnyHardware = hardware.HardwareSettings
    AnyOptimizer = optimizer.OptimizerSettings
    AnyInfeed = layout.InfeedSettings
    AnyCluster = cluster.ClusterSettings
else:
    AnyTask = _one_of("task")
    AnyExecutionMode = _one_of("execution_mode")
    AnySchedule = _one_of("schedule")
    AnyHardware = _one_of("hardware")
    AnyOptimizer = _one_of("optimizer")
    AnyInfeed = _one_of("infeed")
    AnyCluster = _one_of("cluster")

Precision = Literal["float32", "bfloat16", "float16"]


# What only training reads.
TRAINING_KEYS = (
    *("train", "optimizer", "schedule", "checkpoint", "validation", "log.every_steps"),
    *("log.histograms", "debug.every_steps", "debug.float_checks"),
    *("log.window", "eval.every_steps", "eval.every_epochs", "eval.patience", "eval.min_delta"),
    *("task.frozen", "task.duplication_factor", "task.epochs_in_memory"),
    *("execution_mode.scale_learning_rate", "execution_mode.learning_rate_offset"),
    *("execution_mode.scale_momentum", "execution_mode.momentum_offset"),
    *("execution_mode.dampening_offset", "execution_mode.length_buckets"),
)


class Config(Settings):
    name: Text | None = None
    seed: Index = 0
    precision: Precision = "float32"
    output_dir: Text = "outputs"
    cache_dir: Text | None = None
    rebuild_cache: bool = False
    export: bool = True
    ignore_changes: Texts = ()
    preset: Text | None = None

    task: AnyTask
    execution_mode: AnyExecutionMode
    schedule: AnySchedule
    hardware: AnyHardware
    optimizer: AnyOptimizer
    infeed: AnyInfeed
    cluster: AnyCluster

    batch: BatchSettings = BatchSettings.model_construct()
    train: TrainSettings = TrainSettings.model_construct()
    eval: EvalSettings = EvalSettings.model_construct()
    inference: InferenceSettings = InferenceSettings.model_construct()
    # Changes to this config, which config/validation.py applies. `~validation` turns it off.
    validation: Annotated[dict[str, Any], BeforeValidator(lambda section: section or {})] = {}
    log: LogSettings = LogSettings.model_construct()
    checkpoint: CheckpointSettings = CheckpointSettings.model_construct()
    debug: DebugSettings = DebugSettings.model_construct()
    profile: ProfileSettings = ProfileSettings.model_construct()
    tuning: TuningSettings = TuningSettings.model_construct()
    # `~search` turns a recipe's search off, to run one of its points alone.
    search: Annotated[SearchSettings, BeforeValidator(lambda section: section or {})] = (
        SearchSettings.model_construct()
    )

    def to_values(self) -> dict[str, Any]:
        """Plain dicts, lists and scalars, as in a YAML file."""
        return _plain(self.model_dump())


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value
