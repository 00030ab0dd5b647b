"""Taking BERT's model and tokenizer settings from the weights that a run starts from."""

import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from launcher.config import pretrained, remote
from launcher.config.fields import invalid, listed
from launcher.config.json_files import read_json_object
from launcher.config.values import Values, lookup
from launcher.errors import InputError, Problem
from launcher.tasks.bert import tokenizer
from launcher.tasks.settings import BuiltInTask, task_of_run

TOKENIZER_KEYS = ("lowercase", "strip_accents", "tokenizer")
WORD_TABLE_KEYS = ("model.vocab_size", *TOKENIZER_KEYS)
GOOGLES_CONFIG = "bert_config.json"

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


def complete_from_files(
    schema: type[BuiltInTask], task: Values, chosen: Collection[str], is_pretraining: bool
) -> list[str]:
    """Fill in what a new run takes from its checkpoint and tokenizer, and check that they agree.

    Returns notes on what was done.
    """
    for key in TOKENIZER_KEYS:  # a task file of the user's own may be older than these
        task.setdefault(key, schema.model_fields[key].default)
    with ExitStack() as stack:
        source, folder, described = task.get("init_from"), None, {}
        if source:
            folder = stack.enter_context(pretrained.small_files(source, GOOGLES_CONFIG))
            described = _describe_model(schema, folder)
        own_file = stack.enter_context(_local_vocabulary(task.get("vocab_file")))
        if task.get("vocab_file") and _starts_new_word_table(task):
            folder = None
            described = {key: x for key, x in described.items() if key not in WORD_TABLE_KEYS}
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
        notes = schema.adopt(task, described, chosen, origin)
        if reads_text:
            rows = described.get("model.vocab_size")
            _check_vocabulary(task, own_file, folder, rows, is_pretraining)
        return notes


def _describe_model(schema: type[BuiltInTask], folder: Path) -> Values:
    """The task's keys that a run's config, or else a Transformers config, decides."""
    if run := task_of_run(folder):
        # A tokenizer's settings are taken whole.
        whole = {"tokenizer": run["tokenizer"]} if run.get("tokenizer") else {}
        inherited = schema.inherited_from_run(folder).items()
        return whole | {key: x for key, x in inherited if not key.startswith("tokenizer.")}
    file = pretrained.first_of(["config.json", GOOGLES_CONFIG], folder)
    return dict(_from_transformers(file)) if file else {}


def _describe_tokenizer(folder: Path, described: Values) -> Values:
    """The keys that a checkpoint's tokenizer decides. A run's are in `described` already."""
    if not (run := task_of_run(folder)):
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
    """The vocabulary as a local file. None if it is missing or empty, as is reported elsewhere."""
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


def _check_vocabulary(
    task: Values, own_file: Path | None, folder: Path | None, rows: Any, is_pretraining: bool
) -> None:
    """Refuse a vocabulary that does not fit the checkpoint or the model.

    `folder` is the checkpoint's, and `rows` the size that it states for its word table. Pretraining
    always has text to read, and needs a row for every token.
    """
    if not (file := own_file if task.get("vocab_file") else _vocabulary_in(folder)):
        has_text = is_pretraining or task.get("train_files")
        has_words = folder and rows and not task_of_run(folder)  # a run may have yet to start
        if has_words and (has_text or task.get("eval_files")) and not task.get("vocab_file"):
            raise InputError(LACKS_VOCABULARY)
        return
    try:
        settings = tokenizer.TokenizerSettings.model_validate(task.get("tokenizer") or {})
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
    elif folder and not task_of_run(folder):  # a run's table may have any size
        excess = abs(len(tokens) - rows) if type(rows) is int else 0
        if excess > MAX_TABLE_PADDING:
            raise InputError(
                f"{subject}: has {len(tokens):,} tokens, and the checkpoint's tokenizer had "
                f"{rows:,}; name the vocabulary that it was trained with, or {NEW_WORD_TABLE}"
            )
    size = max(tokenizer.token_ids(tokens, settings, subject).values()) + 1
    limit = lookup(task, "model.vocab_size")
    if is_pretraining and type(limit) is int and size > limit:
        raise InputError(
            invalid(
                "task.model.vocab_size",
                limit,
                f"the vocabulary has {size} tokens; use {size} or null",
            )
        )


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
                Problem(
                    f"task.init_from: {file} has {key}={config[key]}; use a model with "
                    f"{' or '.join(known)}",
                    "task.init_from",
                )
            )
    for ours, theirs in MODEL_KEYS.items():
        if found := [config[name] for name in theirs if config.get(name) is not None]:
            yield f"model.{ours}", ACTIVATIONS.get(str(found[0]), found[0])
    yield "model.attention_bias", True
    if config.get("model_type") == "distilbert":
        yield from {"model.segments": False, "pooler_activation": "relu"}.items()
