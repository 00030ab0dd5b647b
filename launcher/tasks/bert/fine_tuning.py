"""What the fine-tuning tasks share: tokenising texts once, and embedding tables on the host."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from more_itertools import chunked

from launcher.errors import InputError
from launcher.tasks.bert.build_vocabulary import build_vocabulary
from launcher.tasks.bert.model import init_encoder, position_table
from launcher.tasks.bert.names import POSITIONS, WORDS
from launcher.tasks.bert.settings import BertModelSettings
from launcher.tasks.bert.task import BertTask, Params
from launcher.tasks.bert.vocabulary import Vocabulary, changes_tokens
from launcher.tasks.dropout import Dropout
from launcher.tasks.layers import truncated_normal
from launcher.tasks.preparing import cached_with_notes
from launcher.tasks.protocol import Example, Tensors, Workspace
from launcher.wording import counted

TEXTS_PER_BATCH = 1024
NOTABLE_UNKNOWN_SHARE = 0.05

FILE_NAME = "host_embedding.safetensors"


class TextEncoder:
    """Turns texts into token ids, and counts the tokens that become [UNK]."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self._tokenizer, self._unk = vocabulary.tokenizer(), vocabulary.unk
        self._vocab_size = vocab_size
        self._total = self._unknown = self._beyond = 0

    def encode(self, texts: Iterable[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each text's ids, and each token's (start, stop) among its characters."""
        for batch in chunked(texts, TEXTS_PER_BATCH):
            for encoding in self._tokenizer.encode_batch(batch, add_special_tokens=False):
                ids = np.array(encoding.ids, np.int32)
                self._total += len(ids)
                self._unknown += int(np.sum(ids == self._unk))
                self._beyond += int(np.sum(is_beyond := ids >= self._vocab_size))
                ids[is_beyond] = self._unk
                yield ids, np.array(encoding.offsets, np.int32).reshape(-1, 2)

    def notes(self) -> Iterator[str]:
        if self._beyond:
            yield f"[UNK] stands for {counted(self._beyond, 'token')} beyond task.model.vocab_size"
        if self._unknown > NOTABLE_UNKNOWN_SHARE * self._total:
            yield (
                f"{self._unknown / self._total:.0%} of the tokens are [UNK]; see that the "
                "vocabulary and task.lowercase suit the text"
            )


class HostEmbedding:
    """Word and position tables that stay on the host, and are not trained."""

    def __init__(self, kind: str, sizes: BertModelSettings, vocab_size: int) -> None:
        self._kind = kind
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            words, positions = jax.random.split(jax.random.key(0))
            tables = {
                WORDS: truncated_normal(words, (vocab_size, sizes.hidden_size), sizes.init_std)
            }
            if kind != "words":
                tables[POSITIONS] = position_table(positions, sizes)
        self._tables = {name: np.asarray(table) for name, table in tables.items()}

    @property
    def has_positions(self) -> bool:
        return POSITIONS in self._tables

    def take_from(self, tensors: Tensors) -> dict[str, bool]:
        """Move the tables out of pretrained tensors. Returns whether each one was there."""
        found = sorted(tensors.keys() & self._tables.keys())
        for name in found:
            if (shape := tensors[name].shape) != (needed := self._tables[name].shape):
                raise InputError(
                    f"task.init_from: its {name} has shape {list(shape)}, and the model needs "
                    f"{list(needed)}; give task.model the checkpoint's sizes"
                )
            self._tables[name] = np.ascontiguousarray(tensors.pop(name), np.float32)
        return {name: name in found for name in self._tables}

    def keep(self, workspace: Workspace) -> None:
        """Store the tables in the run's folder, since no checkpoint holds them."""

        def write(folder: Path) -> None:
            safetensors.numpy.save_file(self._tables, folder / FILE_NAME)

        # By way of the cache, so that a resume notices if they are no longer the same.
        checksums = {name: zlib.crc32(table.data) for name, table in self._tables.items()}
        workspace.keep(workspace.cached("host_tables", [], checksums, write) / FILE_NAME, FILE_NAME)

    def vectors(self, tokens: np.ndarray) -> Example:
        words = self._tables[WORDS][tokens]
        if not self.has_positions:
            return {"word_vectors": words}
        positions = self._tables[POSITIONS][: len(tokens)]
        if self._kind == "merged":
            return {"word_vectors": words + positions}
        return {"word_vectors": words, "position_vectors": positions}


class FineTuning(BertTask, ABC):
    """The base of the tasks that put a new head on BERT's encoder."""

    # A pattern for what `task.data_version=1` read differently in this task's own format.
    changed_since_version_1 = ""

    def __init__(self, host_embedding: str, skip_invalid: bool, **shared: Any) -> None:
        super().__init__(**shared)
        self.skip_invalid = skip_invalid
        self._on_host = None
        if host_embedding != "none":
            self._on_host = HostEmbedding(host_embedding, self.sizes, self.vocab_size)

    @abstractmethod
    def texts(self, files: list[Path]) -> Iterable[str]:
        """The texts to build a vocabulary from, if none is given."""

    def import_weights(self, tensors: Tensors) -> Tensors:
        tensors = super().import_weights(tensors)
        if self._on_host:
            for name, is_loaded in self._on_host.take_from(tensors).items():
                origin = "loaded" if is_loaded else "not there, and new"
                self._import_notes.append(f"task.init_from: {origin} on the host: {name}")
        return tensors

    def prepare(self, workspace: Workspace) -> None:
        super().prepare(workspace)
        self.refuse_new_vocabulary_for_old_weights()
        given, files = self.given_vocabulary, self.files["train"] or self.files["eval"]

        def build(folder: Path) -> None:
            vocabulary = given or build_vocabulary(
                self.texts(files), self.vocab_size, self.tokenization
            )
            vocabulary.write(folder / "vocab.txt")

        if given:
            settings: list[Any] = given.tokens
        else:
            key = self.tokenization.cache_key
            settings = [type(self).__name__, self.vocab_size, key, *self._version_key(files, None)]
        file = workspace.cached("vocabulary", [] if given else files, settings, build) / "vocab.txt"
        self.vocabulary = Vocabulary.read(file, self.tokenization)
        workspace.keep(file, "vocab.txt")

    def prepare_generated(self, workspace: Workspace) -> None:
        super().prepare_generated(workspace)
        if self._on_host:
            self._on_host.keep(workspace)

    def prepared(
        self,
        name: str,
        split: str,
        settings: Any,
        build: Callable[[Path, TextEncoder], Iterable[str]],
    ) -> Path:
        """The cached folder that `build` fills with a split's tokens. `build` yields notes."""

        def build_with_encoder(folder: Path) -> list[str]:
            encoder = TextEncoder(self.vocabulary, self.vocab_size)
            return [*build(folder, encoder), *encoder.notes()]

        files = self.files[split]
        key = [
            *(settings, split, self.skip_invalid, self.vocabulary.tokens),
            *(self.tokenization.cache_key, self.vocab_size, self.sequence_length),
            *self._version_key(files, self.vocabulary),
        ]
        return cached_with_notes(self.workspace, name, files, key, build_with_encoder, split)

    def _version_key(self, files: list[Path], given: Vocabulary | None) -> list[int]:
        matters = changes_tokens(files, self.tokenization, given, self.changed_since_version_1)
        return [self.tokenization.data_version] if matters else []

    def augment(self, example: Example, rng: np.random.Generator) -> Example:
        return example | self._on_host.vectors(example["tokens"]) if self._on_host else example

    def random_words(self, rng: np.random.Generator, max_length: int) -> np.ndarray:
        return rng.integers(
            self.vocab_size, size=rng.integers(max(max_length // 2, 1), max_length + 1)
        )

    def init_encoder(self, key: jax.Array) -> dict[str, Any]:
        has_positions = not (self._on_host and self._on_host.has_positions)
        params = init_encoder(key, self.sizes, self.vocab_size, has_positions)
        return params | {"word_embedding": None} if self._on_host else params

    def word_embedding(self, params: Params, _: None, example: Example, dropout: Dropout) -> Any:
        if self._on_host:
            return example["word_vectors"] + example.get("position_vectors", 0)
        return super().word_embedding(params, None, example, dropout)
