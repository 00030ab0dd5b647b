"""Preparing a text corpus: its vocabulary, its held-out part and its tokens."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from launcher.errors import InputError
from launcher.tasks.bert.build_vocabulary import build_vocabulary
from launcher.tasks.bert.data_version import changes_tokens
from launcher.tasks.bert.vocabulary import Tokenization, Vocabulary
from launcher.tasks.bert_pretraining import corpus
from launcher.tasks.bert_pretraining.documents import (
    Document,
    demo_documents,
    hold_out,
    read_documents,
)
from launcher.tasks.corpus_files import detect_format
from launcher.tasks.protocol import Workspace


@dataclass(frozen=True)
class Text:
    files: Mapping[str, list[Path]]  # by split
    text_field: str | None
    held_out_fraction: float
    vocabulary: Vocabulary | None
    vocab_size: int
    tokenization: Tokenization
    window_length: int

    def prepare(self, workspace: Workspace) -> Path:
        """A folder with vocab.txt, frequencies.npy and a corpus for each split."""
        if self.vocabulary and (size := len(self.vocabulary)) > self.vocab_size:
            raise InputError(
                f"task.model.vocab_size={self.vocab_size}: the vocabulary has {size} tokens; use "
                f"{size} or null"
            )
        settings = {
            "format_version": corpus.FORMAT_VERSION,
            "demo_text": None if self.files["train"] else json.dumps(demo_documents()),
            "train_file_count": len(self.files["train"]),
            "held_out_fraction": self.held_out_fraction,
            "vocabulary": self.vocabulary.tokens if self.vocabulary else self.vocab_size,
            "lowercase": self.tokenization.cache_key,
            "window_length": self.window_length,
        }
        files = [*self.files["train"], *self.files["eval"]]
        formats = [detect_format(file, self.text_field) for file in files]
        has_records = any(format != "plain" for format in formats)
        if has_records:
            settings |= {"formats": formats, "text_field": self.text_field}
        if has_records or changes_tokens(files, self.tokenization, self.vocabulary):
            settings["data_version"] = self.tokenization.data_version
        return workspace.cached("bert_pretraining", files, settings, self._build)

    def _build(self, folder: Path) -> None:
        # A wrong field in the last of many files should not wait for all the others to be read.
        for file in [*self.files["train"], *self.files["eval"]]:
            next(read_documents([file], self.text_field))
        vocabulary = self.vocabulary or build_vocabulary(
            map(" ".join, self._documents("train")), self.vocab_size, self.tokenization
        )
        vocabulary.write(folder / "vocab.txt")
        tokenizer, length = vocabulary.tokenizer(), self.window_length
        counts = corpus.write_split(folder / "train", self._documents("train"), tokenizer, length)
        np.save(folder / "frequencies.npy", counts)
        corpus.write_split(folder / "eval", self._documents("eval"), tokenizer, length)

    def _documents(self, split: str) -> Iterator[Document]:
        if split == "eval" and self.files["eval"]:
            return read_documents(self.files["eval"], self.text_field)
        files = self.files["train"]
        documents = read_documents(files, self.text_field) if files else demo_documents()
        labelled = hold_out(documents, 0.0 if self.files["eval"] else self.held_out_fraction)
        return (document for label, document in labelled if label == split)
