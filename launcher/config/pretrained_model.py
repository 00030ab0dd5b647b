"""Taking a built-in task's model settings from the weights that it starts from."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import yaml

from launcher.config import pretrained
from launcher.config.bert import BertSettings
from launcher.config.json_files import read_json_object
from launcher.config.schema import KINDS, kind_of
from launcher.config.task import BuiltInTask
from launcher.config.values import Values, is_under, leaves, lookup, spell, store
from launcher.errors import InputError

# Beside `model`, what a run's weights depend on.
OF_THE_WEIGHTS = ("model", "lowercase", "mlm_transform", "mlm_bias", "pooler_activation")
# These may differ from the checkpoint's without a word: a mismatch is harmless, or is found later.
FREE = ("model.dropout", "model.attention_dropout", "model.init_std", "model.ff_size")

# Ours, by BERT's and DistilBERT's names.
MODEL_KEYS = {
    "num_layers": ("num_hidden_layers", "n_layers"),
    "hidden_size": ("hidden_size", "dim"),
    "num_heads": ("num_attention_heads", "n_heads"),
    "ff_size": ("intermediate_size", "hidden_dim"),
    "vocab_size": ("vocab_size",),
    "max_positions": ("max_position_embeddings",),
    "dropout": ("hidden_dropout_prob", "dropout"),
    "attention_dropout": ("attention_probs_dropout_prob", "attention_dropout"),
    "layer_norm_eps": ("layer_norm_eps",),
    "activation": ("hidden_act", "activation"),
}
ACTIVATIONS = {
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "gelu_tanh"),
    "quick_gelu": "gelu_sigmoid",
}


def follow_checkpoint(task: Values, chosen: Collection[str]) -> list[str]:
    """Replace the defaults that nobody has chosen. Returns notes on what was done."""
    schema = KINDS["task"].get(kind_of(task))
    source = task.get("init_from")
    if not (schema and issubclass(schema, BuiltInTask) and isinstance(source, str) and source):
        return []
    defaults = schema.model_construct(target="").model_dump()
    with pretrained.small_files(source) as folder:
        described = dict(_describe(folder, issubclass(schema, BertSettings)))

    taken, kept = [], []
    for key, value in described.items():
        own = lookup(task, key, ...)
        if own is ... or own == value:
            continue
        if own == lookup(defaults, key) and not is_under(f"task.{key}", *chosen):
            store(task, key, value)
            taken.append(f"task.{key}={spell(value)}")
        elif key not in FREE and value is not None:
            kept.append(f"task.{key}={spell(own)} (there {spell(value)})")
    notes = {"taken from task.init_from": taken, "unlike in task.init_from": kept}
    return [f"{title}: {', '.join(keys)}" for title, keys in notes.items() if keys]


def _describe(folder: Path, is_bert: bool) -> Iterator[tuple[str, Any]]:
    if (folder / pretrained.RUN_CONFIG).is_file():
        task = _task_of_run(folder / pretrained.RUN_CONFIG)
        other = KINDS["task"].get(kind_of(task), object)
        if issubclass(other, BuiltInTask) and issubclass(other, BertSettings) != is_bert:
            raise InputError(
                f"task.init_from={folder}: is a run of task={kind_of(task)}, which is another "
                "model; name a run of this one"
            )
        yield from ((key, value) for key, value in leaves(task) if is_under(key, *OF_THE_WEIGHTS))
    elif is_bert:
        if file := pretrained.first_of(["config.json", "bert_config.json"], folder):
            yield from _from_transformers(file)
        if (lowercase := _is_lowercase(folder)) is not None:
            yield "lowercase", lowercase


def _task_of_run(file: Path) -> Values:
    try:
        return dict(yaml.load(file.read_bytes(), yaml.CSafeLoader)["task"])
    except (yaml.YAMLError, KeyError, TypeError, ValueError):
        return {}  # another program's file of this name


def _from_transformers(file: Path) -> Iterator[tuple[str, Any]]:
    config = read_json_object(file)
    if "popart_dtype" in config:
        return  # Graphcore's options, which are for `preset` to read
    for key, known in (
        ("model_type", ("bert", "distilbert")),
        ("position_embedding_type", ("absolute",)),
    ):
        if config.get(key, known[0]) not in known:
            raise InputError(
                f"task.init_from: {file} has {key}={config[key]}; use a model with "
                f"{' or '.join(known)}"
            )
    for ours, theirs in MODEL_KEYS.items():
        if found := [config[name] for name in theirs if config.get(name) is not None]:
            yield f"model.{ours}", ACTIVATIONS.get(str(found[0]), found[0])
    yield "model.attention_bias", True
    if config.get("model_type") == "distilbert":
        yield from {"model.segments": False, "pooler_activation": "relu"}.items()


def _is_lowercase(folder: Path) -> bool | None:
    if (file := folder / "tokenizer_config.json").is_file():
        return bool(read_json_object(file).get("do_lower_case", True))
    if (file := folder / "vocab.txt").is_file():
        return not any(line[:1].isupper() for line in file.read_bytes().splitlines())
    return None
