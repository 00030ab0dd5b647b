"""Taking a built-in task's model and tokenizer settings from the weights that it starts from."""

import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from launcher.config import pretrained, remote
from launcher.config.fields import listed
from launcher.config.json_files import read_json_object
from launcher.config.schema import kind_of, kinds
from launcher.config.values import Values, format_value, is_under, leaves, lookup, store
from launcher.errors import InputError
from launcher.tasks.bert import tokenizer
from launcher.tasks.bert.settings import DATA_VERSION, BertSettings, TokenizerSettings
from launcher.tasks.settings import BuiltInTask

# What a run's weights depend on.
OF_THE_TOKENIZER = ("lowercase", "strip_accents", "tokenizer")
OF_THE_WORD_TABLE = ("model.vocab_size", *OF_THE_TOKENIZER)
OF_THE_WEIGHTS = ("model", *OF_THE_TOKENIZER, "mlm_transform", "mlm_bias", "pooler_activation")
# These may differ from the checkpoint's without a word: a mismatch is harmless, or is found later.
FREE = ("model.dropout", "model.attention_dropout", "model.init_std", "model.ff_size")

# A word table is often padded or cut to a round number of rows.
MAX_TABLE_PADDING = 128
LACKS_VOCABULARY = (
    "task.vocab_file=null: no vocab.txt lies with task.init_from, and a new vocabulary would not "
    "fit its weights; name the one that they were trained with"
)
NEW_WORD_TABLE = "learn new word vectors with 'task.init_except=[word_embedding.*]'"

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


def complete_task(task: Values, chosen: Collection[str], is_source_there: bool) -> list[str]:
    """Fill in what a new run takes from its checkpoint and tokenizer, and check that they agree.

    Only defaults that nobody has chosen are replaced. Returns notes on what was done.
    """
    schema = kinds()["task"].get(kind_of(task))
    if not (schema and issubclass(schema, BuiltInTask)):
        return []
    is_bert = issubclass(schema, BertSettings)
    if is_bert and task.get("data_version") is None:
        task["data_version"] = DATA_VERSION
    source = task.get("init_from")
    if source and not (isinstance(source, str) and is_source_there):
        return []
    defaults = schema.model_construct(target="").model_dump()
    with ExitStack() as stack:
        folder = stack.enter_context(pretrained.small_files(source)) if source else None
        described = dict(_describe(folder, is_bert)) if folder else {}
        if not is_bert:
            return _follow(task, described, defaults, chosen, "task.init_from")

        own_file = stack.enter_context(_local_vocabulary(task.get("vocab_file")))
        if task.get("vocab_file") and _starts_new_word_table(task):
            folder = None
            described = {key: x for key, x in described.items() if key not in OF_THE_WORD_TABLE}
        reads_text = task.get("data", "files") == "files" and task.get("format") != "records"
        try:
            if folder:
                described |= _describe_tokenizer(folder, described)
            if own_file and own_file.suffix.lower() == ".json" and not _vocabulary_in(folder):
                described |= tokenizer.describe_tokenizer_json(own_file)
        except InputError:
            if reads_text:
                raise
        origin = "task.init_from" if source else "task.vocab_file"
        notes = _follow(task, described, defaults, chosen, origin)
        if reads_text:
            _check_vocabulary(task, own_file, folder, described.get("model.vocab_size"))
        return notes


def _follow(
    task: Values, described: Values, defaults: Values, chosen: Collection[str], origin: str
) -> list[str]:
    taken, kept = [], []
    for key, value in described.items():
        # A task file of the user's own may be older than the tokenizer's keys.
        own = task.get(key, defaults[key]) if key in OF_THE_TOKENIZER else lookup(task, key, ...)
        if own is ... or own == value:
            continue
        if own == lookup(defaults, key) and not is_under(f"task.{key}", *chosen):
            store(task, key, value)
            shown = (
                f" ({', '.join(value)})" if isinstance(value, dict) else f"={format_value(value)}"
            )
            taken.append(f"task.{key}{shown}")
        elif key not in FREE and value is not None:
            kept.append(f"task.{key}={format_value(own)[:80]} (there {format_value(value)[:80]})")
    notes = {f"taken from {origin}": taken, f"unlike in {origin}": kept}
    return [f"{title}: {', '.join(keys)}" for title, keys in notes.items() if keys]


def _describe(folder: Path, is_bert: bool) -> Iterator[tuple[str, Any]]:
    if task := _task_of_run(folder):
        other = kinds()["task"].get(kind_of(task), object)
        if issubclass(other, BuiltInTask) and issubclass(other, BertSettings) != is_bert:
            raise InputError(
                f"task.init_from={folder}: is a run of task={kind_of(task)}, which is another "
                "model; name a run of this one"
            )
        if is_bert and task.get("tokenizer"):
            yield "tokenizer", task.pop("tokenizer")
        yield from ((key, value) for key, value in leaves(task) if is_under(key, *OF_THE_WEIGHTS))
    elif is_bert and (file := pretrained.first_of(["config.json", "bert_config.json"], folder)):
        yield from _from_transformers(file)


def _describe_tokenizer(folder: Path, described: Values) -> Values:
    """A run's own settings are in `described` already."""
    if not (run := _task_of_run(folder)):
        described = described | tokenizer.describe_tokenizer(folder)
    elif run.get("data_version") not in (None, 1):
        return {}
    # Here a vocabulary with vowel signs keeps them by default. Its own tokenizer strips them.
    strips_all = described.get("lowercase") and described.get("strip_accents") is None
    has_normalizer = (described.get("tokenizer") or {}).get("normalizer")
    if strips_all and not has_normalizer and (file := _vocabulary_in(folder)):
        has_signs = tokenizer.has_vowel_signs(["".join(tokenizer.read_tokens(file))])
        return described | {"strip_accents": has_signs or None}
    return described


def _vocabulary_in(folder: Path | None) -> Path | None:
    return pretrained.first_of(pretrained.VOCABULARIES, folder) if folder else None


@contextmanager
def _local_vocabulary(name: Any) -> Iterator[Path | None]:
    """None for a file that is missing or empty, which is reported where paths are frozen."""
    if remote.is_address(name) and remote.version(name):
        with tempfile.TemporaryDirectory() as folder:
            remote.download(name, file := Path(folder, name.rpartition("/")[2]))
            yield file
    else:
        is_there = isinstance(name, str) and Path(name).is_file() and os.access(name, os.R_OK)
        yield Path(name) if is_there and Path(name).stat().st_size else None


def _starts_new_word_table(task: Values) -> bool:
    patterns = listed(task.get("init_except"))
    return isinstance(patterns, list | tuple) and any(
        fnmatchcase("word_embedding.table", str(pattern)) for pattern in patterns
    )


def _check_vocabulary(task: Values, own_file: Path | None, folder: Path | None, rows: Any) -> None:
    """`folder` is the checkpoint's, and `rows` the size that it states for its word table."""
    if not (file := own_file if task.get("vocab_file") else _vocabulary_in(folder)):
        has_text = kind_of(task) == "bert_pretraining" or task.get("train_files")
        has_words = folder and rows and not _task_of_run(folder)  # a run may have yet to start
        if has_words and (has_text or task.get("eval_files")) and not task.get("vocab_file"):
            raise InputError(LACKS_VOCABULARY)
        return
    try:
        settings = TokenizerSettings.model_validate(task.get("tokenizer") or {})
    except ValidationError:
        return  # reported with the other keys
    tokens = tokenizer.read_tokens(file)
    subject = f"task.vocab_file={task['vocab_file']}" if own_file else f"task.init_from: {file}"
    # Where a checkpoint has both files, Transformers reads tokenizer.json.
    if folder and (theirs := pretrained.first_of(pretrained.VOCABULARIES[::-1], folder)):
        pairs = zip(tokens, tokenizer.read_tokens(theirs), strict=False)
        for index, (token, their_token) in enumerate(pairs):
            if token != their_token and not their_token.startswith("[unused"):
                way_out = f"leave it out, or {NEW_WORD_TABLE}"
                raise InputError(
                    f"{subject}: is not the vocabulary of the checkpoint's tokenizer: id {index} "
                    f"is {token!r} here and {their_token!r} in {theirs}; "
                    + (way_out if own_file else f"name {theirs.name} in task.vocab_file")
                )
    elif folder and not _task_of_run(folder):  # a run's table may have any size
        excess = abs(len(tokens) - rows) if type(rows) is int else 0
        if excess > MAX_TABLE_PADDING:
            raise InputError(
                f"{subject}: has {len(tokens):,} tokens, and the checkpoint's tokenizer had "
                f"{rows:,}; name the vocabulary that it was trained with, or {NEW_WORD_TABLE}"
            )
    size = max(tokenizer.token_ids(tokens, settings, subject).values()) + 1
    limit = lookup(task, "model.vocab_size")
    if kind_of(task) == "bert_pretraining" and type(limit) is int and size > limit:
        raise InputError(
            f"task.model.vocab_size={limit}: the vocabulary has {size} tokens; use {size} or null"
        )


def _task_of_run(folder: Path) -> Values:
    """Empty if the folder is no run's."""
    if not (file := folder / pretrained.RUN_CONFIG).is_file():
        return {}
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
