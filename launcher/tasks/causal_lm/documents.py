"""The documents in a corpus, which are texts or conversations, and which are held out."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from launcher.errors import InputError
from launcher.tasks.bert_pretraining.documents import demo_documents
from launcher.tasks.causal_lm.tokenizer import Message, is_learned
from launcher.tasks.corpus_files import detect_format, json_records, read_texts
from launcher.tasks.text_files import is_unicode, read_lines

# A plain file is one text, which is read in passages of about this length.
PASSAGE_CHARACTERS = 16_000
# Only so many of a file's documents are candidates, or a large corpus would hold out too much.
HELD_OUT_FROM_FIRST = 10_000
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")


class Text(NamedTuple):
    text: str
    is_whole: bool = True  # false for a passage that its file goes on from


class Conversation(NamedTuple):
    messages: list[Message]
    extras: dict[str, Any]  # for the template, such as the tools
    place: str

    @property
    def text(self) -> str:
        return "\n".join(each["content"] or "" for each in self.messages)


Document = Text | Conversation


@dataclass(frozen=True)
class Reader:
    text_field: str | None
    messages_field: str | None
    held_out_fraction: float

    def documents(self, file: Path | None) -> Iterator[Document]:
        """A file's, or without one those of Python's own help."""
        if file is None:
            found: Iterator[Document] = (Text(" ".join(each)) for each in demo_documents())
        elif self.holds_conversations(file):
            found = self._conversations(file)
        elif self.text_field is None or (format := detect_format(file, self.text_field)) == "plain":
            found = _passages(file)
        else:
            found = map(Text, read_texts(file, format, self.text_field))
        if (first := next(found, None)) is None:
            raise InputError(
                f"{file}: holds only blank lines or empty texts; fill it or leave it out"
            )
        return itertools.chain([first], found)

    def is_held_out(self, file_number: int, index: int) -> bool:
        """Evenly spread, from the second on, also where each file is one document."""
        if not self.held_out_fraction or index >= HELD_OUT_FROM_FIRST:
            return False
        return (file_number + index) % round(1 / self.held_out_fraction) == 1

    def of_split(self, files: Sequence[tuple[int, Path | None]], split: str) -> Iterator[Document]:
        """Of these numbered training files: the documents that are held out, or the others."""
        for number, file in files:
            limit = HELD_OUT_FROM_FIRST if split == "eval" else None
            for index, document in enumerate(itertools.islice(self.documents(file), limit)):
                if self.is_held_out(number, index) == (split == "eval"):
                    yield document

    def holds_conversations(self, file: Path) -> bool:
        if not (field := self.messages_field) or detect_format(file, self.text_field) != "json":
            return False
        _, first = next(json_records(file, field), (None, None))
        return isinstance(first, dict) and field.lower() in _in_lower_case(first)

    def _conversations(self, file: Path) -> Iterator[Conversation]:
        assert self.messages_field is not None
        for place, record in json_records(file, self.messages_field):
            record = _in_lower_case(record) if isinstance(record, dict) else {}
            messages = record.get(self.messages_field, record.get(self.messages_field.lower()))
            if problem := _problem_of(messages):
                raise InputError(
                    f"{file}, {place}: {self.messages_field} {problem}; write it as "
                    '[{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'
                )
            extras = {name: record[name] for name in ("tools", "documents") if record.get(name)}
            yield Conversation([*map(_tidied, messages or ())], extras, f"{file}, {place}")


def _in_lower_case(record: dict[str, Any]) -> dict[str, Any]:
    """The record with each field under its name in lower case too."""
    return {name.strip().lower(): value for name, value in record.items()} | record


def _tidied(message: Message) -> Message:
    message = _in_lower_case(message)
    return message | {
        "role": message["role"].strip().lower(),
        "content": message.get("content") or "",
    }


def _problem_of(messages: Any) -> str | None:
    if not isinstance(messages, list) or not messages:
        return "is missing" if messages is None else f"is {repr(messages)[:40]}"
    for number, each in enumerate(messages, 1):
        each = _in_lower_case(each) if isinstance(each, dict) else {}
        if str(role := each.get("role")).strip().lower() not in ROLES:
            return f"has the role {role!r} in message {number}, and not {', '.join(ROLES)}"
        content = each.get("content")
        is_call = content is None and each.get("tool_calls")
        if not (is_call or (isinstance(content, str) and is_unicode(content))):
            return f"has the content {repr(content)[:40]} in message {number}, which is no text"
        if each.get("weight") not in (None, 0, 1):
            return f"has the weight {repr(each['weight'])[:40]} in message {number}, and not 0 or 1"
    has_reply = any(is_learned(_tidied(each)) for each in messages)
    return None if has_reply else "has no reply of the assistant to learn from"


def _passages(file: Path) -> Iterator[Text]:
    """Cut at a blank line if one comes soon enough, and otherwise at a line's end."""
    lines: list[str] = []
    size, is_after_gap = 0, False
    for line in read_lines(file):
        if line.strip() and size >= PASSAGE_CHARACTERS * (1 if is_after_gap else 2):
            yield Text("".join(lines), is_whole=False)
            lines, size = [], 0
        if lines or line.strip():
            lines.append(line)
            size += len(line)
        is_after_gap = not line.strip()
    if lines:
        yield Text("".join(lines).rstrip())
