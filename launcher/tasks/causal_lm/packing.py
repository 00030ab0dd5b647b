"""From documents to examples of one length, in which several may lie side by side.

A window is the tokens of one document that one example can hold, and the token after them. In it,
`~id` stands for a token that is read and not predicted.
"""

import bisect
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from launcher.errors import InputError
from launcher.tasks.causal_lm.documents import Conversation, Document
from launcher.tasks.causal_lm.tokenizer import Tokenizer
from launcher.tasks.protocol import Example

Row = Sequence[np.ndarray]  # the windows of one example

# Documents are packed in blocks, each with the text of about this many examples.
ROWS_PER_BLOCK, CHARACTERS_PER_TOKEN = 256, 4
MAX_BLOCK_CHARACTERS = 2**22
NO_LABEL = -1


def example_of(row: Row, length: int) -> Example:
    """Padding is segment 0, and each document's positions count from 0."""
    tokens, labels, segments, positions = np.zeros((4, length), np.int32)
    labels[:], start = NO_LABEL, 0
    for number, window in enumerate(row, 1):
        own = slice(start, start := start + len(window) - 1)
        tokens[own] = np.where(window < 0, ~window, window)[:-1]
        labels[own] = np.maximum(window[1:], NO_LABEL)
        segments[own], positions[own] = number, np.arange(len(window) - 1)
    return {"tokens": tokens, "labels": labels, "segments": segments, "positions": positions}


@dataclass(frozen=True)
class Packer:
    tokenizer: Tokenizer
    length: int
    packs: bool
    # Of conversations: how many were read, cut short, and left with no reply.
    tally: Counter[str] = field(default_factory=Counter)

    def blocks(self, documents: Iterable[Document]) -> Iterator[list[Document]]:
        limit = min(ROWS_PER_BLOCK * CHARACTERS_PER_TOKEN * self.length, MAX_BLOCK_CHARACTERS)
        block, size = [], 0
        for document in documents:
            block.append(document)
            if (size := size + len(document.text) + CHARACTERS_PER_TOKEN) >= limit:
                yield block
                block, size = [], 0
        if block:
            yield block

    def rows(self, block: Sequence[Document]) -> list[Row]:
        texts = [each for each in block if not isinstance(each, Conversation)]
        encoded = iter(
            self.tokenizer.encode_texts([x.text for x in texts], [x.is_whole for x in texts])
        )
        windows = []
        for document in block:
            if isinstance(document, Conversation):
                windows += self._of_conversation(document)
            else:
                ids = next(encoded)
                windows += [
                    ids[n : n + self.length + 1] for n in range(0, len(ids) - 1, self.length)
                ]
        return _best_fit(windows, self.length) if self.packs else [[each] for each in windows]

    def _of_conversation(self, conversation: Conversation) -> list[np.ndarray]:
        """One that is too long loses its end, since a reply makes no sense without its start."""
        try:
            ids = self.tokenizer.encode_conversation(conversation.messages, conversation.extras)
        except InputError as error:
            raise InputError(f"{conversation.place}: {error}") from None
        window = ids[: self.length + 1]
        has_reply = bool((window[1:] >= 0).any())
        self.tally.update(read=1, cut=bool((ids[len(window) :] >= 0).any()), lost=not has_reply)
        return [window] * has_reply

    def notes(self) -> Iterator[str]:
        if (tally := self.tally)["cut"]:
            yield (
                f"{tally['cut']:,} of {tally['read']:,} conversations are cut at "
                f"task.sequence_length={self.length}, and {tally['lost']:,} of those, with no "
                "reply left, are left out"
            )


def _best_fit(windows: Sequence[np.ndarray], length: int) -> list[Row]:
    """From the longest on, each window goes into the fullest row that has room for it."""
    rows: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # each row's room and number, in order
    for index in sorted(range(len(windows)), key=lambda each: -len(windows[each])):
        size = len(windows[index]) - 1
        place = bisect.bisect_left(rooms, (size, 0))
        room, number = rooms.pop(place) if place < len(rooms) else (length, len(rows))
        rows += [[]] * (number == len(rows))
        rows[number].append(index)
        bisect.insort(rooms, (room - size, number))
    return [[windows[index] for index in row] for row in sorted(map(sorted, rows))]
