"""The keys, checks and notes of `task=causal_lm`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from launcher.config import pretrained
from launcher.config.fields import (
    BelowOne,
    Count,
    Index,
    Key,
    NonNegative,
    Positive,
    Settings,
    Text,
    Texts,
    invalid,
    listed,
    unused,
    unused_without,
)
from launcher.config.task import ModelSize, Parts
from launcher.config.values import Values, is_under, lookup
from launcher.errors import InputError, Problem
from launcher.tasks.causal_lm.model_settings import (
    DEFAULT_VOCAB_SIZE,
    DecoderSettings,
    from_transformers,
)
from launcher.tasks.settings import (
    BuiltInTask,
    check_heads,
    check_positions,
    task_of_run,
    transformer_size,
)

Matrix = Literal["query", "key", "value", "output", "gate", "up", "down"]
LORA_PATTERN = "*.lora_*"


class LoraSettings(Settings):
    rank: Count | None = None
    """Train only adapters of this rank; null trains the weights themselves."""
    alpha: Positive | None = None
    """An adapter is scaled by alpha / rank; null is twice the rank."""
    targets: Annotated[tuple[Matrix, ...], BeforeValidator(listed), Field(min_length=1)] = (
        *("query", "key", "value", "output"),
        *("gate", "up", "down"),
    )
    """The matrices of each layer that get one."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha and self.rank else 2.0


class CausalLmSettings(BuiltInTask):
    TARGET = "launcher.tasks.causal_lm.CausalLm"
    INHERITED_KEYS = ("model", "lora")
    SIDECAR_FILES = {
        "tokenizer_file": ("tokenizer.json",),
        "tokenizer_config_file": ("tokenizer_config.json",),
        "chat_template_file": ("chat_template.jinja",),
    }

    parts: Parts = Parts.model_construct(
        before=("embedding",), after=("head",), ties={"head": "embedding"}
    )
    model: Annotated[DecoderSettings, Key.OF_THE_WEIGHTS] = DecoderSettings.model_construct()
    lora: Annotated[LoraSettings, Key.OF_THE_WEIGHTS] = LoraSettings.model_construct()
    sequence_length: Annotated[Count, Field(ge=8)] = 256
    """Tokens per example."""
    tokenizer_file: Annotated[Text | None, Key.OF_THE_WEIGHTS] = None
    """A tokenizer.json; null is that of init_from, or is learned from the training text."""
    tokenizer_config_file: Annotated[Text | None, Key.OF_THE_WEIGHTS] = None
    """Names the end-of-text token; null is the tokenizer_config.json beside the tokenizer."""
    chat_template_file: Annotated[Text | None, Key.OF_THE_WEIGHTS] = None
    """A Jinja template for conversations; null is the tokenizer's."""
    text_field: Text | None = "text"
    """The field or column with the text; null reads every file as plain text."""
    messages_field: Text | None = "messages"
    """A JSON file whose first record has this field holds conversations."""
    held_out_fraction: Annotated[BelowOne, Field(le=0.5)] = 0.02
    """The share of documents held out when there are no eval_files. It is rounded to one in every
    so many, and taken from the first 10,000 of each file."""
    packing: bool = True
    """Fill an example with several documents, which do not see each other."""
    mixture: Annotated[dict[Text, Positive], Key.TABLE | Key.NO_SECRET | Key.TRAINING_ONLY] = {}
    """Pattern of train_files to its weight among the examples, such as {code/*: 1, web/*: 3}."""
    streaming: Annotated[bool, Key.TRAINING_ONLY] = False
    """Tokenise while training, and without end, in place of once before it."""
    prompts: Texts = ()
    """Continued at each evaluation; empty takes the start of two held-out documents."""
    sample_length: Index = 32
    """Tokens to add to each prompt; 0 samples nothing."""
    temperature: NonNegative = 0.0
    """Of the samples; 0 takes the likeliest token."""

    @property
    def lacks_files(self) -> bool:
        return False

    @property
    def has_demo_data(self) -> bool:
        return True

    @property
    def holds_out_data(self) -> bool:
        return True

    @property
    def heads(self) -> dict[str, int]:
        model = self.model
        grouped = {"task.model.num_kv_heads": model.num_kv_heads} if model.num_kv_heads else {}
        return {"task.model.num_heads": model.num_heads} | grouped

    @property
    def parameter_counts(self) -> tuple[int, int] | None:
        model, width = self.model, self.model.hidden_size
        if model.vocab_size is None:
            return None
        attention = 2 * model.head_width * (model.num_heads + model.kv_heads)
        stack = model.num_layers * width * (attention + 3 * model.ff_width + 2)
        return stack + width * (1 + model.vocab_size * (2 - model.tie_embeddings)), stack

    @property
    def size_estimate(self) -> ModelSize:
        model = self.model.model_copy(
            update={"vocab_size": self.model.vocab_size or DEFAULT_VOCAB_SIZE}
        )
        total, stack = self.model_copy(update={"model": model}).parameter_counts or (0, 0)
        width = model.hidden_size
        multiplied = stack + width * (model.vocab_size or 0)
        return transformer_size(total, multiplied, model.num_layers * width, self.sequence_length)

    @classmethod
    def complete(cls, task: Values, chosen: Collection[str], is_source_there: bool) -> list[str]:
        notes, source = [], task.get("init_from")
        if source and isinstance(source, str) and is_source_there:
            with pretrained.small_files(source) as folder:
                found = {}
                if run := task_of_run(folder):
                    inherited = cls.inherited_from_run(folder).items()
                    skipped = [
                        "model.rope_scaling",
                        *([] if lookup(run, "lora.rank") else ["lora"]),
                    ]
                    found = {k: x for k, x in inherited if not is_under(k, *skipped)}
                    found["model.rope_scaling"] = lookup(run, "model.rope_scaling")
                    if not (found.get("model.vocab_size") or _was_given_a_tokenizer(run)):
                        # A tokenizer that is learned from little text does not fill the table.
                        found["model.vocab_size"] = DEFAULT_VOCAB_SIZE
                elif (folder / "config.json").is_file():
                    found = from_transformers(folder / "config.json")
                notes = cls.adopt(task, found, chosen, "task.init_from")
                _refuse_other_adapters(task, run)
        if lookup(task, "lora.rank") and not task.get("trained"):
            task["trained"] = [LORA_PATTERN]
        return notes

    def problems(self, is_inference: bool) -> Iterator[str]:
        yield from super().problems(is_inference)
        model = self.model
        if model.head_size is None:
            yield from check_heads("task.model", model.num_heads, model.hidden_size)
        yield from model.problems()
        yield from check_positions(
            "task.sequence_length", self.sequence_length, model.max_positions
        )
        if not self.lora.rank:
            yield from unused_without(
                self.lora, "task.lora", ["alpha", "targets"], "task.lora.rank"
            )
        if not self.sample_length:
            yield from unused(self, "task", ["prompts", "temperature"], "with task.sample_length=0")
        if not self.streaming:
            yield from unused_without(self, "task", ["data_shards"], "task.streaming=true")
        if not self.train_files:
            yield from unused_without(self, "task", ["mixture", "streaming"], "task.train_files")
        elif self.mixture:
            try:
                sources(self.train_files, self.mixture)
            except InputError as error:
                yield from error.problems

    def data_notes(self, is_inference: bool) -> Iterator[str]:
        if not (self.train_files or (is_inference and self.eval_files)):
            yield "demo data: the text of Python's own help; name yours in task.train_files"


def _was_given_a_tokenizer(run: Values) -> bool:
    return bool(run.get("tokenizer_file") or run.get("init_from"))


def _refuse_other_adapters(task: Values, run: Values) -> None:
    """A run's adapters are loaded as they are, and would be lost or misread under other keys."""
    if not lookup(run, "lora.rank"):
        return
    for name in LoraSettings.model_fields:
        ours, theirs = (_adapter_key(each, name) for each in (task, run))
        if ours != theirs:
            reason = (
                "differs from the adapters of task.init_from; start from its export --format hf"
            )
            raise InputError(invalid(f"task.lora.{name}", ours, reason, "task.init_from"))


def _adapter_key(task: Values, name: str) -> Any:
    """The key's value, in one form for all the ways of writing it."""
    value = lookup(task, f"lora.{name}")
    if name == "targets":
        return sorted({*map(str, listed(value) if isinstance(value, str) else value or ())})
    return 2 * lookup(task, "lora.rank") if name == "alpha" and value is None else value


def sources(files: Sequence[str], mixture: Mapping[str, float]) -> list[tuple[list[str], float]]:
    """The files and the share of each part of a mixture. A pattern may leave a path's start out."""

    def fits(file: str, pattern: str) -> bool:
        return any(fnmatchcase(file, form.format(pattern)) for form in ("{}", "*/{}", "*/{}/*"))

    if not mixture:
        return [(list(files), 1.0)]
    for file in files:
        if len(found := [pattern for pattern in mixture if fits(file, pattern)]) != 1:
            raise InputError(
                Problem(
                    f"task.mixture: {file} matches {' and '.join(found) or 'no pattern'}; give "
                    "each of task.train_files exactly one",
                    *("task.mixture", "task.train_files"),
                )
            )
    parts = {pattern: [file for file in files if fits(file, pattern)] for pattern in mixture}
    if empty := [pattern for pattern, own in parts.items() if not own]:
        text = f"task.mixture: {empty[0]} matches none of task.train_files; leave it out"
        raise InputError(Problem(text, "task.mixture", "task.train_files"))
    return [
        (parts[each], weight / sum(mixture.values())) for each, weight in sorted(mixture.items())
    ]


SETTINGS = CausalLmSettings
