"""What a user should know about a plan that is valid."""

from collections.abc import Iterator

from launcher.config.fields import Key
from launcher.config.schema import keys_with
from launcher.config.values import lookup
from launcher.trainer.backends import backend_of
from launcher.trainer.config.layout import Pipeline
from launcher.trainer.config.schedule import Piecewise
from launcher.trainer.config.schema import TrainerConfig
from launcher.trainer.plan.layout import Layout


def notes_on(config: TrainerConfig, layout: Layout) -> Iterator[str]:
    yield from _data(config)
    yield from _hardware(layout, config.inference.enabled)
    yield from backend_of(config.hardware).notes(config, layout)
    yield from _inference(config, layout) if config.inference.enabled else _training(config)


def _inference(config: TrainerConfig, layout: Layout) -> Iterator[str]:
    if not config.task.init_from:
        yield "inference on random weights; name trained ones in task.init_from"
    values = config.model_dump(exclude_defaults=True)
    left_out = [key for key in keys_with(Key.TRAINING_ONLY) if _is_set(lookup(values, key))]
    if left_out:
        yield f"inference trains nothing, and does not read the keys of {', '.join(left_out)}"
    if (
        config.inference.low_latency
        and layout.batch.accumulation * layout.batch.device_iterations > 1
    ):
        yield "inference.low_latency hands over one micro batch per call, whatever batch says"


def _is_set(value: object) -> bool:
    return bool(value.keys() - {"kind"}) if isinstance(value, dict) else value is not None


def _training(config: TrainerConfig) -> Iterator[str]:
    if start := config.schedule.start_epoch:
        yield f"the run starts at epoch {start}, with that epoch's data and rates"
    schedule, mode = config.schedule, config.execution_mode
    table = schedule.table if isinstance(schedule, Piecewise) else None
    is_overruled = (table or {}).get(0) not in (None, schedule.learning_rate)
    if is_overruled and schedule.differs_from_default("learning_rate"):
        yield "schedule.table has a key 0, which takes the place of schedule.learning_rate"
    if config.train.steps and (schedule.warmup_steps or 0) >= config.train.steps:
        yield f"the run ends before its {schedule.warmup_steps:,} steps of warm-up do"
    if isinstance(mode, Pipeline) and (mode.scale_learning_rate or mode.scale_momentum):
        yield "per-stage scaling is on, so the losses depend on the stages"


def _data(config: TrainerConfig) -> Iterator[str]:
    task = config.task
    if task.data != "files":
        yield f"{task.data} data: the losses mean nothing"
    elif task.lacks_files:
        key = "task.eval_files" if config.inference.enabled else "task.train_files"
        yield f"generated data: the losses mean nothing; name yours in {key}"
    else:
        yield from task.data_notes(config.inference.enabled)


def _hardware(layout: Layout, is_inference: bool) -> Iterator[str]:
    machine, batch = layout.machine, layout.batch
    if machine.is_simulated:
        yield f"simulated: this {machine.kind.upper()} plan runs on virtual CPU devices"
    if machine.kind != "cpu" and machine.devices_needed < machine.devices_requested:
        yield f"only {machine.devices_needed} of the {machine.devices_requested} devices are in use"
    if machine.platform == "gpu" and not machine.is_deterministic:
        yield (
            "hardware.deterministic=false: the last bits differ from run to run, so neither a "
            "repeat nor a resume is bit-identical, and layouts may drift apart"
        )
    if layout.mode == "fsdp" and batch.replicas == 1 and not is_inference:
        yield "fsdp with one replica shards nothing; raise batch.replicas"
