"""A tokenised corpus on disk: built from text as a stream, and read through memory maps.

A split is three flat files: its token ids, the offsets at which sentences start, and its windows.
A window is the text of one example: (start, stop) offsets within one document.
"""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from more_itertools import chunked
from tokenizers import Tokenizer

from launcher.errors import InputError
from launcher.tasks.bert.build_vocabulary import build_vocabulary
from launcher.tasks.bert.vocabulary import Tokenization, Vocabulary, changes_tokens
from launcher.tasks.bert_pretraining.documents import (
    Document,
    demo_documents,
    hold_out,
    read_documents,
)
from launcher.tasks.corpus_files import detect_format
from launcher.tasks.protocol import Workspace

# Part of the cache key. Raise it when the files, or the way text is cut, change.
FORMAT_VERSION = 1

TOKEN, OFFSET = np.dtype("<i4"), np.dtype("<i8")
DOCUMENTS_PER_BATCH = 64
# Each sentence of a pair needs a token.
MIN_WINDOW_TOKENS = 2


@dataclass(frozen=True)
class CorpusBuilder:
    """Prepares a corpus from text: its vocabulary, its held-out part and its tokens."""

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
            "format_version": FORMAT_VERSION,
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
        counts = write_split(folder / "train", self._documents("train"), tokenizer, length)
        np.save(folder / "frequencies.npy", counts)
        write_split(folder / "eval", self._documents("eval"), tokenizer, length)

    def _documents(self, split: str) -> Iterator[Document]:
        if split == "eval" and self.files["eval"]:
            return read_documents(self.files["eval"], self.text_field)
        files = self.files["train"]
        documents = read_documents(files, self.text_field) if files else demo_documents()
        labelled = hold_out(documents, 0.0 if self.files["eval"] else self.held_out_fraction)
        return (document for label, document in labelled if label == split)


def write_split(
    folder: Path, documents: Iterable[Document], tokenizer: Tokenizer, window_length: int
) -> np.ndarray:
    """Write one split's files, and return how often each token occurs."""
    folder.mkdir()
    frequencies = np.zeros(max(tokenizer.get_vocab().values()) + 1, np.int64)
    start = 0
    with (
        (folder / "tokens").open("wb") as tokens_file,
        (folder / "sentences").open("wb") as sentences_file,
        (folder / "windows").open("wb") as windows_file,
    ):
        for sentences in _tokenised(documents, tokenizer):
            tokens = np.fromiter(itertools.chain.from_iterable(sentences), TOKEN)
            if len(tokens) < MIN_WINDOW_TOKENS:
                continue
            offsets = start + np.cumsum([0, *map(len, sentences)])
            tokens_file.write(tokens.tobytes())
            sentences_file.write(offsets[:-1].astype(OFFSET).tobytes())
            windows_file.write(_windows(start, start + len(tokens), window_length).tobytes())
            np.add.at(frequencies, tokens, 1)
            start += len(tokens)
    return frequencies


def _tokenised(documents: Iterable[Document], tokenizer: Tokenizer) -> Iterator[list[list[int]]]:
    for batch in chunked(documents, DOCUMENTS_PER_BATCH):
        texts = [sentence for document in batch for sentence in document]
        encodings = iter(tokenizer.encode_batch_fast(texts, add_special_tokens=False))
        for document in batch:
            sentences = (encoding.ids for encoding in itertools.islice(encodings, len(document)))
            yield [ids for ids in sentences if ids]


def _windows(start: int, stop: int, length: int) -> np.ndarray:
    starts = np.arange(start, stop, length)
    stops = np.minimum(starts + length, stop)
    starts[-1] = min(starts[-1], stop - MIN_WINDOW_TOKENS)
    return np.stack([starts, stops], axis=1).astype(OFFSET)


def _mapped(file: Path, dtype: np.dtype) -> np.ndarray:
    # An empty file cannot be mapped. A plain view slices much faster than np.memmap does.
    return np.asarray(np.memmap(file, dtype, "r")) if file.stat().st_size else np.empty(0, dtype)


class Corpus:
    """The windows of one split. An item is only an index: `sentence_pair` does the reading."""

    def __init__(self, folder: Path) -> None:
        self.tokens = _mapped(folder / "tokens", TOKEN)
        self._sentences = _mapped(folder / "sentences", OFFSET)
        self._windows = _mapped(folder / "windows", OFFSET).reshape(-1, 2)

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: int) -> tuple["Corpus", int]:
        return self, index

    def sentence_pair(
        self, index: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, bool]:
        """A window cut in two where a sentence starts, and whether B was swapped for other text."""
        start, stop = self._windows[index]
        first, last = np.searchsorted(self._sentences, [start + 1, stop])
        cut = self._sentences[rng.integers(first, last)] if last > first else (start + stop) // 2
        is_random = len(self) > 1 and rng.random() < 0.5
        if not is_random:
            return self.tokens[start:cut], self.tokens[cut:stop], False

        other = (index + rng.integers(1, len(self))) % len(self)
        source = self._windows[other, 0]
        if last > first:
            # Like a true B, it must start a sentence, or its first word would give it away.
            source = self._sentences[np.searchsorted(self._sentences, source, "right") - 1]
        return self.tokens[start:cut], self.tokens[source : source + stop - cut], source != cut
