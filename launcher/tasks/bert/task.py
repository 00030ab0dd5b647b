"""What all BERT tasks share: the vocabulary, the encoder's parts, and others' weights.

Shapes: S positions, H width.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from launcher.config import pretrained
from launcher.errors import InputError
from launcher.tasks.bert import export, names, sliced
from launcher.tasks.bert.model import EncoderLayer
from launcher.tasks.bert.pretrained_settings import LACKS_VOCABULARY
from launcher.tasks.bert.settings import DEFAULT_VOCAB_SIZE, BertModelSettings
from launcher.tasks.bert.tokenizer import TokenizerSettings
from launcher.tasks.bert.vocabulary import Tokenization, Vocabulary
from launcher.tasks.dropout import Dropout
from launcher.tasks.protocol import Example, Slices, Task, Tensors, Workspace

Params = Mapping[str, Any]


class BertTask(Task):
    HEAD: ClassVar[str]  # as in Transformers' BertFor...

    def __init__(
        self,
        model: Mapping[str, Any],
        train_files: list[str] | None,
        eval_files: list[str] | None,
        vocab_file: str | None,
        lowercase: bool,
        sequence_length: int,
        strip_accents: bool | None = None,
        tokenizer: Mapping[str, Any] | None = None,
        data_version: int | None = None,
    ) -> None:
        self.sizes = BertModelSettings(**model)
        self.files = {
            "train": [Path(file) for file in train_files or ()],
            "eval": [Path(file) for file in eval_files or ()],
        }
        self.vocab_file = vocab_file
        settings = TokenizerSettings(**tokenizer or {})
        self.tokenization = Tokenization(lowercase, strip_accents, settings, data_version or 1)
        self.sequence_length = sequence_length
        self.vocab_size = (
            self.sizes.vocab_size or len(self.given_vocabulary or ()) or DEFAULT_VOCAB_SIZE
        )
        self.vocabulary = Vocabulary.numbered(self.vocab_size)  # until there is real text
        self._is_pretrained = False
        self._import_notes: list[str] = []

    @functools.cached_property
    def given_vocabulary(self) -> Vocabulary | None:
        return (
            Vocabulary.read(Path(self.vocab_file), self.tokenization) if self.vocab_file else None
        )

    def prepare(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.prepare_generated(workspace)

    def prepare_generated(self, workspace: Workspace) -> None:
        if file := workspace.recall("vocab.txt"):
            self.vocabulary = self.given_vocabulary = Vocabulary.read(file, self.tokenization)
        for note in sorted(self._import_notes):
            workspace.note(note)

    def refuse_new_vocabulary_for_old_weights(self) -> None:
        if self._is_pretrained and not self.vocab_file:
            raise InputError(LACKS_VOCABULARY)

    def import_weights(self, tensors: Tensors) -> Tensors:
        tensors = names.renamed(tensors, self.sizes.hidden_size)
        self._is_pretrained = names.WORDS in tensors
        for name in tensors.keys() & {names.WORDS, "mlm_head.bias"}:
            if (rows := len(tensor := tensors[name])) != self.vocab_size:
                zeros = np.zeros((max(self.vocab_size - rows, 0), *tensor.shape[1:]), tensor.dtype)
                tensors[name] = np.concatenate([tensor[: self.vocab_size], zeros])
                self._import_notes.append(
                    f"task.init_from: {name} has {rows:,} rows, and is "
                    f"{'cut' if rows > self.vocab_size else 'padded'} to {self.vocab_size:,}"
                )
        return tensors

    def export_weights(self, tensors: Tensors) -> Tensors:
        return export.exported(tensors, self.is_distilled)

    @property
    def is_distilled(self) -> bool:
        """Whether DistilBERT is the class that can hold this model."""
        return False

    def transformers_config(self, run: Path) -> dict[str, Any]:
        return export.config(self.sizes, self.vocab_size, self.HEAD, self.is_distilled)

    def tokenizer_files(self, run: Path) -> dict[str, bytes]:
        if not (file := pretrained.first_of(pretrained.VOCABULARIES, run)):
            return {}
        vocabulary = Vocabulary.read(file, self.tokenization)
        return export.tokenizer_files(vocabulary, self.sizes.max_positions, not self.is_distilled)

    def axes(self) -> Mapping[str, Sequence[str | None]]:
        return {
            names.WORDS: ("vocab", "embed"),
            "mlm_head.bias": ("vocab",),
            "*.attention.qkv.kernel": ("embed", "heads"),
            "*.attention.qkv.bias": ("heads",),
            "*.attention.output.kernel": ("heads", "embed"),
            "*.ff_in.kernel": ("embed", "mlp"),
            "*.ff_in.bias": ("mlp",),
            "*.ff_out.kernel": ("mlp", "embed"),
        }

    def word_embedding(self, params: Params, _: None, example: Example, dropout: Dropout) -> Any:
        words_SH = params["word_embedding"]["table"][example["tokens"]]
        # As in Transformers, padding does not train its row.
        trained = example["length"] if self.sizes.train_word_lookup else 0
        is_trained_S1 = jnp.arange(len(words_SH))[:, None] < trained
        return jnp.where(is_trained_S1, words_SH, jax.lax.stop_gradient(words_SH))

    def input_embedding(
        self, params: Params, words_SH: jax.Array, example: Example, dropout: Dropout
    ) -> jax.Array:
        return params["input_embedding"](words_SH, example["segments"], dropout)

    def layer(
        self, layer: EncoderLayer, x_SH: jax.Array, example: Example, dropout: Dropout
    ) -> jax.Array:
        return layer(x_SH, self.is_token(example), dropout)

    def sliced_methods(self, slices: Slices) -> Mapping[str, Callable[..., Any]]:
        return sliced.sliced_methods(self, slices)

    def is_token(self, example: Example) -> jax.Array:
        size = len(example["segments"])
        return jnp.arange(size) < (example["length"] if self.sizes.mask_padding else size)
