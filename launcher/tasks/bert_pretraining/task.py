"""The pretraining task: its data, its parts and its losses.

Shapes: S positions, M masked positions, H width, V vocabulary.
"""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from launcher.config.task import BertModelSettings
from launcher.errors import InputError
from launcher.tasks.bert import model as bert
from launcher.tasks.bert.build_vocabulary import build_vocabulary
from launcher.tasks.bert.vocabulary import SPECIAL_TOKENS, Vocabulary
from launcher.tasks.bert_pretraining import corpus
from launcher.tasks.bert_pretraining.corpus import Corpus
from launcher.tasks.bert_pretraining.documents import (
    Document,
    demo_documents,
    hold_out,
    read_documents,
)
from launcher.tasks.bert_pretraining.masking import Masking
from launcher.tasks.dropout import Dropout
from launcher.tasks.protocol import Example, Task, Workspace

logger = logging.getLogger(__name__)

DEFAULT_VOCAB_SIZE = 2048

Params = Mapping[str, Any]
Heads = dict[str, jax.Array]


class BertPretraining(Task):
    def __init__(
        self,
        model: Mapping[str, Any],
        train_files: list[str] | None,
        eval_files: list[str] | None,
        held_out_fraction: float,
        vocab_file: str | None,
        lowercase: bool,
        sequence_length: int,
        mask_fraction: float,
    ) -> None:
        self.sizes = BertModelSettings(**model)
        self.train_files = [Path(file) for file in train_files or ()]
        self.eval_files = [Path(file) for file in eval_files or ()]
        self.held_out_fraction = 0.0 if eval_files else held_out_fraction
        self.lowercase = lowercase

        self.given_vocabulary = given = Vocabulary.read(Path(vocab_file)) if vocab_file else None
        self.vocab_size = self.sizes.vocab_size or (len(given) if given else DEFAULT_VOCAB_SIZE)
        if given and len(given) > self.vocab_size:
            raise InputError(
                f"task.model.vocab_size={self.vocab_size}: {vocab_file} has {len(given)} tokens; "
                f"use {len(given)} or null"
            )
        # Generated data needs ids but no words. Real text replaces this in `prepare`.
        numbers = map(str, range(self.vocab_size - len(SPECIAL_TOKENS)))
        vocabulary = given or Vocabulary([*SPECIAL_TOKENS, *numbers])
        self.masking = Masking(vocabulary, sequence_length, mask_fraction)
        self.word_losses = np.full(len(vocabulary), np.log(len(vocabulary)))

    # Data

    def prepare(self, workspace: Workspace) -> None:
        settings = {
            "format_version": corpus.FORMAT_VERSION,
            "demo_text": None if self.train_files else json.dumps(demo_documents()),
            "train_file_count": len(self.train_files),
            "held_out_fraction": self.held_out_fraction,
            "vocabulary": self.given_vocabulary.tokens
            if self.given_vocabulary
            else self.vocab_size,
            "lowercase": self.lowercase,
            "window_length": self.masking.window_length,
        }
        files = [*self.train_files, *self.eval_files]
        self.folder = workspace.cached("bert_pretraining", files, settings, self._build)
        workspace.keep(self.folder / "vocab.txt", "vocab.txt")

        vocabulary = Vocabulary.read(self.folder / "vocab.txt")
        self.masking = Masking(vocabulary, self.masking.sequence_length, self.masking.mask_fraction)
        counts = np.load(self.folder / "frequencies.npy")
        _check_unknown_share(counts[vocabulary.unk] / max(counts.sum(), 1))
        frequencies = counts + 1
        self.word_losses = -np.log(frequencies / frequencies.sum())

    def _build(self, folder: Path) -> None:
        vocabulary = self.given_vocabulary or build_vocabulary(
            map(" ".join, self._documents("train")), self.vocab_size, self.lowercase
        )
        vocabulary.write(folder / "vocab.txt")
        tokenizer, length = vocabulary.tokenizer(self.lowercase), self.masking.window_length
        counts = corpus.write_split(folder / "train", self._documents("train"), tokenizer, length)
        np.save(folder / "frequencies.npy", counts)
        corpus.write_split(folder / "eval", self._documents("eval"), tokenizer, length)

    def _documents(self, split: str) -> Iterator[Document]:
        if split == "eval" and self.eval_files:
            return read_documents(self.eval_files)
        documents = read_documents(self.train_files) if self.train_files else demo_documents()
        labelled = hold_out(documents, self.held_out_fraction)
        return (document for label, document in labelled if label == split)

    def examples(self, split: str) -> Corpus:
        return Corpus(self.folder / split)

    def augment(self, example: tuple[Corpus, int], rng: np.random.Generator) -> Example:
        text, index = example
        return self.masking.example(*text.sentence_pair(index, rng), rng)

    def generate(self, rng: np.random.Generator) -> Example:
        longest = self.masking.window_length
        words = rng.integers(
            len(self.masking.vocabulary), size=rng.integers(longest // 2, longest + 1)
        )
        first, second = np.array_split(words, 2)
        return self.masking.example(first, second, rng.random() < 0.5, rng)

    # Model

    def init(self, key: jax.Array) -> Params:
        encoder, pooler, classifier, transform = jax.random.split(key, 4)
        width, std = self.sizes.hidden_size, self.sizes.init_std
        return {
            **bert.init_encoder(encoder, self.sizes, self.vocab_size),
            "nsp_head": {
                "pooler": bert.Dense.init(pooler, width, width, std),
                "classifier": bert.Dense.init(classifier, width, 2, std),
            },
            "mlm_transform": {
                "dense": bert.Dense.init(transform, width, width, std),
                "norm": bert.LayerNorm.init(self.sizes),
            },
            "mlm_head": {"bias": jnp.zeros(self.vocab_size)},
        }

    def word_embedding(self, params: Params, _: None, example: Example, dropout: Dropout) -> Any:
        return params["word_embedding"]["table"][example["tokens"]]

    def input_embedding(
        self, params: Params, words_SH: jax.Array, example: Example, dropout: Dropout
    ) -> jax.Array:
        return params["input_embedding"](words_SH, example["segments"], dropout)

    def layer(
        self, layer: bert.EncoderLayer, x_SH: jax.Array, example: Example, dropout: Dropout
    ) -> jax.Array:
        return layer(x_SH, jnp.arange(len(x_SH)) < example["length"], dropout)

    def mlm_transform(
        self, params: Params, x_SH: jax.Array, example: Example, dropout: Dropout
    ) -> Heads:
        # Only the masked positions go on to the costly projection onto the vocabulary.
        x_MH = jax.nn.one_hot(example["masked_positions"], len(x_SH), dtype=x_SH.dtype) @ x_SH
        transform = params["mlm_transform"]
        return {"mlm": transform["norm"](bert.gelu(transform["dense"](x_MH))), "nsp": x_SH[0]}

    def mlm_head(self, params: Params, heads: Heads, example: Example, dropout: Dropout) -> Heads:
        logits_MV = heads["mlm"] @ params["word_embedding"]["table"].T + params["mlm_head"]["bias"]
        return heads | {"mlm": logits_MV}

    def nsp_head(self, params: Params, heads: Heads, example: Example, dropout: Dropout) -> Heads:
        head = params["nsp_head"]
        return heads | {"nsp": head["classifier"](jnp.tanh(head["pooler"](heads["nsp"])))}

    # Losses and scores

    def losses(self, prediction: Heads, example: Example) -> dict[str, jax.Array]:
        losses_M = bert.cross_entropy(prediction["mlm"], example["masked_labels"])
        is_masked_M = jnp.arange(len(losses_M)) < example["masked_count"]
        return {
            "mlm": jnp.sum(losses_M * is_masked_M),
            "nsp": bert.cross_entropy(prediction["nsp"], example["is_random_next"]),
        }

    def counts(self, example: Example) -> dict[str, float]:
        return {"mlm": example["masked_count"]}

    def decode(self, prediction: Heads, example: Example) -> Heads:
        return {name: logits.argmax(-1) for name, logits in prediction.items()}

    def score(self, results: Iterable[tuple[Example, Heads]]) -> dict[str, float]:
        words = right_words = pairs = right_pairs = 0
        frequency_loss = 0.0
        for example, guess in results:
            labels = example["masked_labels"][: example["masked_count"]]
            words += len(labels)
            right_words += int(np.sum(guess["mlm"][: len(labels)] == labels))
            frequency_loss += self.word_losses[labels].sum()
            pairs += 1
            right_pairs += int(guess["nsp"] == example["is_random_next"])
        return {
            "mlm_accuracy": right_words / words,
            "nsp_accuracy": right_pairs / pairs,
            # What word frequencies alone score on the same words: the loss to beat.
            "unigram_loss": frequency_loss / words,
        }


def _check_unknown_share(share: float) -> None:
    message = (
        f"task.vocab_file: {share:.0%} of the text becomes [UNK]; see that the vocabulary is in "
        "the text's language and large enough, and that task.lowercase suits it"
    )
    if share > 0.9:
        raise InputError(message)
    if share > 0.05:
        logger.warning(message)
