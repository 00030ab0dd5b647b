"""Rules that span several of a task's keys."""

from collections.abc import Iterator, Sequence

from launcher.config.fields import unused
from launcher.config.task import LAYERS, TaskSettings
from launcher.config.values import format_value
from launcher.tasks.bert.settings import RECORD_SLOTS, BertSettings, FineTuningSettings
from launcher.tasks.bert_pretraining.settings import BertPretrainingSettings
from launcher.tasks.fastspeech2.settings import FastSpeech2Settings
from launcher.tasks.squad.settings import SquadSettings
from launcher.trainer.config.schema import TrainerConfig

MAX_BUCKETS = 16  # each compiles the model once more


def check_task(config: TrainerConfig) -> Iterator[str]:
    task = config.task
    if not task.is_generated:
        yield from unused(task, "task", ["generated_examples"], "with task.data=files")
    for name in ("train_files", "eval_files", "evaluation_script_file"):
        if task.data != "files" and task.arguments.get(name):
            yield f"task.{name}: is not read with task.data={task.data}; leave one out"
    if not task.init_from:
        yield from unused(task, "task", ["init_except"], "without task.init_from")
    if isinstance(task, BertSettings | FastSpeech2Settings):
        yield from _files(task, config.inference.enabled)
    if isinstance(task, BertSettings):
        yield from _bert(task)
    if buckets := getattr(config.execution_mode, "length_buckets", ()):
        yield from (
            f"execution_mode.length_buckets={format_value(buckets)}: {x}"
            for x in _buckets(config, buckets)
        )
    if isinstance(task, BertPretrainingSettings):
        yield from _pretraining(task)
    if isinstance(task, SquadSettings):
        yield from _squad(task)
    if isinstance(task, FastSpeech2Settings):
        yield from _fastspeech2(task)


def _buckets(config: TrainerConfig, buckets: Sequence[int]) -> Iterator[str]:
    task = config.task
    if not (isinstance(task, FineTuningSettings) and task.model.mask_padding):
        yield "is for squad and mrpc, with task.model.mask_padding=true; leave it out"
    elif max(buckets) >= task.sequence_length or len(buckets) > MAX_BUCKETS:
        yield f"give up to {MAX_BUCKETS}, all below task.sequence_length={task.sequence_length}"


def check_parts(settings: TaskSettings) -> Iterator[str]:
    if (parts := settings.parts) is None:
        return
    names = [*parts.before, *parts.after]
    if not (parts.before and parts.after) or len({*names, LAYERS, "layer"}) != len(names) + 2:
        yield (
            "task.parts: before and after each need a part, "
            f"and {format_value(names)} must differ from "
            f"one another, from layer and from {LAYERS}"
        )
    for part, owner in parts.ties.items():
        if part not in parts.after or owner not in parts.before:
            yield (
                f"task.parts.ties.{part}={owner}: "
                f"should tie one of {format_value(parts.after)} to one "
                f"of {format_value(parts.before)}"
            )
    if type(settings.num_layers) is not int or settings.num_layers < 1:
        yield (
            f"task.model.num_layers={format_value(settings.num_layers)}: "
            "a task with parts gives its "
            "number of layers here; use 1 or more"
        )


def _files(task: BertSettings | FastSpeech2Settings, is_inference: bool) -> Iterator[str]:
    has_a_demo = getattr(task, "format", None) == "text"
    if task.eval_files and not (task.train_files or is_inference or has_a_demo):
        yield (
            "task.train_files=null: there is only task.eval_files; name files to train on, or add "
            "inference.enabled=true"
        )
    holds_none_out = (
        isinstance(task, FineTuningSettings) or getattr(task, "format", "") == "records"
    )
    if is_inference and holds_none_out and task.train_files and not task.eval_files:
        yield "task.eval_files=null: inference needs held-out data; name the files to score"
    if task.eval_files and hasattr(task, "held_out_fraction"):
        yield from unused(task, "task", ["held_out_fraction"], "with task.eval_files")


def _heads(section: str, heads: int, width: int) -> Iterator[str]:
    if width % heads:
        closest = min((n for n in range(1, 257) if width % n == 0), key=lambda n: abs(n - heads))
        yield (
            f"{section}.num_heads={heads}: does not divide {section}.hidden_size={width}; use "
            f"{closest}, say"
        )


def _positions(name: str, length: int, most: int) -> Iterator[str]:
    if length > most:
        yield f"task.{name}={length}: is longer than task.model.max_positions={most}; raise that"


def _bert(task: BertSettings) -> Iterator[str]:
    model = task.model
    yield from _heads("task.model", model.num_heads, model.hidden_size)
    yield from _positions("sequence_length", task.sequence_length, model.max_positions)
    if model.activation != "leaky_relu":
        reason = "without task.model.activation=leaky_relu"
        yield from unused(model, "task.model", ["relu_leak"], reason)
    if task.tokenizer and task.tokenizer.normalizer:
        reason = "with a tokenizer that has its own normalizer"
        yield from unused(task, "task", ["lowercase", "strip_accents"], reason)


def _pretraining(task: BertPretrainingSettings) -> Iterator[str]:
    others = {
        "text": ["duplication_factor", "epochs_in_memory"],
        "records": ["text_field", "held_out_fraction", "mask_fraction"],
    }
    yield from unused(task, "task", others[task.format], f"with task.format={task.format}")
    if task.format == "text" and not (task.train_files or task.eval_files):
        yield from unused(task, "task", ["text_field"], "without task.train_files")
    slots = task.mask_tokens or (RECORD_SLOTS if task.format == "records" else 0)
    if slots >= task.sequence_length:
        yield (
            f"task.mask_tokens={slots}: leaves no room in task.sequence_length="
            f"{task.sequence_length}; lower it"
        )


def _squad(task: SquadSettings) -> Iterator[str]:
    if (task.stride or 0) > task.sequence_length:
        yield (
            f"task.stride={task.stride}: would skip text between windows of "
            f"task.sequence_length={task.sequence_length}; lower it"
        )
    if task.lacks_files:
        yield from unused(
            task, "task", ["evaluation_script_file", "null_threshold"], "without task.eval_files"
        )


def _fastspeech2(task: FastSpeech2Settings) -> Iterator[str]:
    model = task.model
    for name, block in (("encoder", model.encoder), ("decoder", model.decoder)):
        yield from _heads(f"task.model.{name}", block.num_heads, block.hidden_size)
    yield from _positions("sequence_length", task.sequence_length, model.max_positions)
    yield from _positions("max_frames", task.max_frames, model.max_positions)
    if task.samples == 0:
        names = ["output_attentions", "output_hidden_states"]
        yield from unused(task, "task", names, "with task.samples=0")
