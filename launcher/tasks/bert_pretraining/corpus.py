"""Tokenised text on disk: written as a stream, and read through memory maps.

A split is three flat files: its token ids, the offsets at which sentences start, and its windows.
A window is the text of one example: (start, stop) offsets within one document.
"""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from more_itertools import chunked
from tokenizers import Tokenizer

from launcher.tasks.bert_pretraining.documents import Document

# Part of the cache key. Raise it when the files, or the way text is cut, change.
FORMAT_VERSION = 1

TOKEN, OFFSET = np.dtype("<i4"), np.dtype("<i8")
DOCUMENTS_PER_BATCH = 64
# A and B need a token each.
SHORTEST_WINDOW = 2


def write_split(
    folder: Path, documents: Iterable[Document], tokenizer: Tokenizer, window_length: int
) -> np.ndarray:
    """Return how often each token occurs."""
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
            if len(tokens) < SHORTEST_WINDOW:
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
    starts[-1] = min(starts[-1], stop - SHORTEST_WINDOW)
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
