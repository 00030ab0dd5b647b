"""Documents, from a corpus or from Python's own help, and which of them are held out."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from launcher.errors import refuse
from launcher.tasks.corpus_files import detect_format, read_texts
from launcher.tasks.text_files import MAX_LINE_CHARACTERS, read_lines

# The sentences of one document.
Document = list[str]

# A longer document is cut, so that a file with no blank lines still has some to hold out.
MAX_DOCUMENT_CHARACTERS = 8_000
RECORDS_HINT = ", or for Graphcore's binary records set task.format=records"

SENTENCE_END = re.compile(r"(?:(?<=[.!?])|(?<=[.!?][\"'\u201d\u2019)]))\s+(?![a-z])|(?<=\u3002)")


def read_documents(files: Sequence[Path], text_field: str | None = "text") -> Iterator[Document]:
    """The documents of a corpus. A blank line, a record or a file starts a new one."""
    blank_files = []
    for file in files:
        count = 0
        for document in _group(_lines(file, text_field)):
            count += 1
            yield document
        if count == 0:
            blank_files.append(file)
    refuse(
        f"{file}: holds only blank lines or empty texts; fill it or leave it out"
        for file in blank_files
    )


def _lines(file: Path, text_field: str | None) -> Iterator[str]:
    """A file's lines. Records give those that a plain file would, with a blank one after each."""
    format = detect_format(file, text_field)
    if text_field is None or format == "plain":
        yield from read_lines(file, RECORDS_HINT)
        return
    for text in read_texts(file, format, text_field):
        stream = io.StringIO(text, newline=None)
        while line := stream.readline(MAX_LINE_CHARACTERS):
            yield line
        yield ""


def demo_documents() -> list[Document]:
    """The topics of `help()`. Many quote one another, so each sentence is kept only once."""
    from pydoc_data.topics import topics

    seen: set[str] = set()
    lines = []
    # Shortest first, so that a section is kept as its own topic and not inside its chapter.
    for text in sorted(topics.values(), key=lambda text: (len(text), text)):
        for paragraph in re.split(r"\n\s*\n", re.sub(r"[-=*~+|^]{4,}|\s\|\s", " ", text)):
            for sentence in SENTENCE_END.split(" ".join(paragraph.split())):
                if sentence and sentence.lower() not in seen:
                    seen.add(sentence.lower())
                    lines.append(sentence)
        lines.append("")
    return list(_group(lines))


def _group(lines: Iterable[str]) -> Iterator[Document]:
    document: Document = []
    size = 0
    for line in lines:
        sentences = [each for each in SENTENCE_END.split(line.strip()) if each]
        if document and not sentences:
            yield document
            document, size = [], 0
        for sentence in sentences:
            if size >= MAX_DOCUMENT_CHARACTERS:
                yield document
                document, size = [], 0
            document.append(sentence)
            size += len(sentence)
    if document:
        yield document


def hold_out(documents: Iterable[Document], fraction: float) -> Iterator[tuple[str, Document]]:
    """Name each document's split. The held-out ones are spread evenly, from the second on."""
    held = total = 0
    for document in documents:
        size = sum(map(len, document))
        is_held = held < fraction * total
        held += size * is_held
        total += size
        yield "eval" if is_held else "train", document
