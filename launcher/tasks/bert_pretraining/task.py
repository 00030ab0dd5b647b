"""The pretraining task: its data and masking, its heads and its losses.

Shapes: S positions, M masked positions, H width, V vocabulary.
"""

import dataclasses
import logging
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from launcher.errors import InputError
from launcher.tasks.bert import model as bert
from launcher.tasks.bert.task import BertTask, Params
from launcher.tasks.bert.vocabulary import Vocabulary
from launcher.tasks.bert_pretraining import records
from launcher.tasks.bert_pretraining.corpus import Corpus, CorpusBuilder
from launcher.tasks.bert_pretraining.records import NO_PAIR_LABEL, RecordFormat, Records
from launcher.tasks.bert_pretraining.settings import RECORD_SLOTS
from launcher.tasks.dropout import Dropout
from launcher.tasks.layers import Dense, cross_entropy
from launcher.tasks.preparing import cached_with_notes
from launcher.tasks.protocol import Example, Results, Workspace

logger = logging.getLogger(__name__)

Heads = dict[str, jax.Array]


@dataclass(frozen=True)
class Masking:
    """Makes a masked example from a pair of token sequences."""

    vocabulary: Vocabulary
    sequence_length: int
    mask_fraction: float
    mask_tokens: int | None

    @property
    def window_length(self) -> int:
        """The room for text beside [CLS] and two [SEP]."""
        return self.sequence_length - 3

    @property
    def slots(self) -> int:
        return self.mask_tokens or self.predictions_for(self.window_length)

    def predictions_for(self, text_length: int) -> int:
        return min(max(round(self.mask_fraction * text_length), 1), self.mask_tokens or text_length)

    def example(
        self, first: np.ndarray, second: np.ndarray, is_random: bool, rng: np.random.Generator
    ) -> Example:
        vocabulary = self.vocabulary
        pair = vocabulary.pair(first, second, self.sequence_length)
        tokens, separator, length = pair["tokens"], len(first) + 1, int(pair["length"])

        count = self.predictions_for(length - 3)
        chosen = 1 + np.sort(rng.permutation(length - 3)[:count])
        chosen += chosen >= separator
        positions, labels = np.zeros((2, self.slots), np.int32)
        positions[:count], labels[:count] = chosen, tokens[chosen]

        # Of the chosen tokens, 80% become [MASK], 10% a random token, and 10% stay.
        draws = rng.random(count)
        others = np.where(draws < 0.9, rng.integers(len(vocabulary), size=count), tokens[chosen])
        tokens[chosen] = np.where(draws < 0.8, vocabulary.mask, others)
        return pair | {
            "masked_positions": positions,
            "masked_labels": labels,
            "masked_count": np.int32(count),
            "is_random_next": np.int32(is_random),
        }


class BertPretraining(BertTask):
    HEAD = "PreTraining"

    def __init__(
        self,
        format: str,
        held_out_fraction: float,
        mask_fraction: float,
        mask_tokens: int | None,
        duplication_factor: int,
        epochs_in_memory: int,
        mlm_transform: bool,
        mlm_bias: bool,
        perplexity: bool,
        text_field: str | None = "text",
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self.is_text, self.held_out_fraction = format == "text", held_out_fraction
        self.text_field = text_field if self.tokenization.data_version > 1 else None
        self.duplication_factor, self.epochs_in_memory = duplication_factor, epochs_in_memory
        self.has_transform, self.has_bias, self.has_perplexity = mlm_transform, mlm_bias, perplexity
        slots = mask_tokens or (None if self.is_text else RECORD_SLOTS)
        self.masking = Masking(self.vocabulary, self.sequence_length, mask_fraction, slots)
        self.word_losses: np.ndarray | None = None

    # Data

    def prepare(self, workspace: Workspace) -> None:
        super().prepare(workspace)
        if self.is_text:
            self._prepare_text(workspace)
        elif self.vocab_file:  # records hold ids, but a run that starts from this one needs words
            is_json = self.vocab_file.endswith(".json")
            workspace.keep(self.vocab_file, "tokenizer.json" if is_json else "vocab.txt")

    def prepare_generated(self, workspace: Workspace) -> None:
        super().prepare_generated(workspace)
        self.masking = dataclasses.replace(self.masking, vocabulary=self.vocabulary)

    def _prepare_text(self, workspace: Workspace) -> None:
        self.refuse_new_vocabulary_for_old_weights()
        self.folder = CorpusBuilder(
            self.files,
            self.text_field,
            self.held_out_fraction,
            self.given_vocabulary,
            self.vocab_size,
            self.tokenization,
            self.masking.window_length,
        ).prepare(workspace)
        workspace.keep(self.folder / "vocab.txt", "vocab.txt")

        self.vocabulary = Vocabulary.read(self.folder / "vocab.txt", self.tokenization)
        self.masking = dataclasses.replace(self.masking, vocabulary=self.vocabulary)
        counts = np.load(self.folder / "frequencies.npy")
        _check_unknown_share(counts[self.vocabulary.unk] / max(counts.sum(), 1))
        frequencies = counts + 1
        self.word_losses = -np.log(frequencies / frequencies.sum())

    def examples(self, split: str) -> Corpus | Records | None:
        if self.is_text:
            return Corpus(self.folder / split)
        if not (files := self.files[split]):
            return None
        format = RecordFormat(self.sequence_length, self.masking.slots, self.vocab_size)
        copies, in_memory = (
            (self.duplication_factor, self.epochs_in_memory) if split == "train" else (1, 0)
        )
        settings = [records.FORMAT_VERSION, dataclasses.astuple(format), copies]
        cached_with_notes(
            self.workspace, "records", files, settings, lambda _: format.check(files, copies), split
        )
        return Records(files, format, copies, in_memory)

    def augment(self, example: Any, rng: np.random.Generator) -> Example:
        if not self.is_text:
            return example  # a record is masked already
        text, index = example
        first, second, is_random = text.sentence_pair(index, rng)
        return self.masking.example(first, second, is_random, rng)

    def generate(self, rng: np.random.Generator) -> Example:
        longest = self.masking.window_length
        words = rng.integers(self.vocab_size, size=rng.integers(longest // 2, longest + 1))
        first, second = np.array_split(words, 2)
        return self.masking.example(first, second, rng.random() < 0.5, rng)

    # Model

    def init(self, key: jax.Array) -> Params:
        encoder, classifier, dense = jax.random.split(key, 3)
        width, std = self.sizes.hidden_size, self.sizes.init_std
        transform = {
            "dense": Dense.init(dense, width, width, std),
            "norm": bert.new_norm(self.sizes),
        }
        return {
            **bert.init_encoder(encoder, self.sizes, self.vocab_size),
            "nsp_head": bert.init_classifier(classifier, self.sizes),
            "mlm_transform": transform if self.has_transform else None,
            "mlm_head": {"bias": jnp.zeros(self.vocab_size)} if self.has_bias else None,
        }

    def transformers_config(self, run: Path) -> dict[str, Any]:
        if not self.has_transform:
            raise InputError(
                "--format hf: Transformers' BERT has no form without task.mlm_transform; use "
                "--format onnx"
            )
        return super().transformers_config(run)

    def mlm_transform(
        self, params: Params, x_SH: jax.Array, example: Example, dropout: Dropout
    ) -> Heads:
        # Only the masked positions go on to the costly projection onto the vocabulary.
        x_MH = jax.nn.one_hot(example["masked_positions"], len(x_SH), dtype=x_SH.dtype) @ x_SH
        if transform := params["mlm_transform"]:
            x_MH = transform["norm"](bert.activate(transform["dense"](x_MH), self.sizes))
        return {"mlm": x_MH, "nsp": x_SH[0]}

    def mlm_head(self, params: Params, heads: Heads, example: Example, dropout: Dropout) -> Heads:
        logits_MV = heads["mlm"] @ params["word_embedding"]["table"].T
        return heads | {
            "mlm": logits_MV + params["mlm_head"]["bias"] if self.has_bias else logits_MV
        }

    def nsp_head(self, params: Params, heads: Heads, example: Example, dropout: Dropout) -> Heads:
        head = params["nsp_head"]
        return heads | {"nsp": head["classifier"](jnp.tanh(head["pooler"](heads["nsp"])))}

    # Losses and scores

    def losses(self, prediction: Heads, example: Example) -> dict[str, jax.Array]:
        losses_M = cross_entropy(prediction["mlm"], example["masked_labels"])
        is_masked_M = jnp.arange(len(losses_M)) < example["masked_count"]
        label = example["is_random_next"]
        return {
            "mlm": jnp.sum(losses_M * is_masked_M),
            "nsp": cross_entropy(prediction["nsp"], label) * (label != NO_PAIR_LABEL),
        }

    def counts(self, example: Example) -> dict[str, float]:
        return {"mlm": example["masked_count"], "nsp": example["is_random_next"] != NO_PAIR_LABEL}

    def decode(self, prediction: Heads, example: Example) -> Heads:
        guesses = {name: logits.argmax(-1) for name, logits in prediction.items()}
        return guesses | {"mlm_loss": self.losses(prediction, example)["mlm"]}

    def score(self, results: Results) -> dict[str, float]:
        sums: defaultdict[str, float] = defaultdict(float)
        for example, guess in results:
            labels = example["masked_labels"][: example["masked_count"]]
            sums["words"] += len(labels)
            sums["right_words"] += int(np.sum(guess["mlm"][: len(labels)] == labels))
            sums["loss"] += float(guess["mlm_loss"])
            sums["unigram_loss"] += (
                0 if self.word_losses is None else self.word_losses[labels].sum()
            )
            sums["pairs"] += int(example["is_random_next"] != NO_PAIR_LABEL)
            sums["right_pairs"] += int(guess["nsp"] == example["is_random_next"])
        words, pairs = max(sums["words"], 1), max(sums["pairs"], 1)
        scores = {
            "mlm_accuracy": sums["right_words"] / words,
            "nsp_accuracy": sums["right_pairs"] / pairs,
        }
        if self.has_perplexity:
            scores["mlm_perplexity"] = float(np.exp(sums["loss"] / words))
        if self.word_losses is not None:
            # What word frequencies alone score on the same words: the loss to beat.
            scores["unigram_loss"] = sums["unigram_loss"] / words
        return scores


def _check_unknown_share(share: float) -> None:
    message = (
        f"task.vocab_file: {share:.0%} of the text becomes [UNK]; see that the vocabulary is in "
        "the text's language and large enough, and that task.lowercase suits it"
    )
    if share > 0.9:
        raise InputError(message)
    if share > 0.05:
        logger.warning(message)
