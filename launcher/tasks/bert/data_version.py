"""Whether `task.data_version` changes the tokens of some files.

A run continues only if its prepared data has the names that it had. So the version goes into those
names only where it matters, and a command that is repeated after an upgrade still finds its run.
"""

import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from launcher.tasks.bert.tokenizer import has_vowel_signs
from launcher.tasks.bert.vocabulary import Tokenization, Vocabulary
from launcher.tasks.text_files import open_bytes

CHUNK_CHARACTERS = 1 << 20
OVERLAP_CHARACTERS = 256


def changes_tokens(
    files: Iterable[Path], tokenization: Tokenization, given: Vocabulary | None, other: str = ""
) -> bool:
    """`other` is a pattern for anything else in the files that version 1 read differently."""
    if tokenization.data_version == 1:
        return False
    if given and given.keeps_vowel_signs:
        return True
    special = "|".join(map(re.escape, tokenization.special_tokens))
    patterns = [re.compile(pattern) for pattern in (special, other) if pattern]
    looks_for_signs = not given and tokenization.may_keep_vowel_signs
    return any(
        any(pattern.search(chunk) for pattern in patterns)
        or (looks_for_signs and has_vowel_signs([chunk, _escaped_characters(chunk)]))
        for file in files
        for chunk in _chunks(file)
    )


def _chunks(file: Path) -> Iterator[str]:
    with open_bytes(file) as content:
        stream, tail = io.TextIOWrapper(content, encoding="utf-8", errors="replace"), ""
        while chunk := stream.read(CHUNK_CHARACTERS):
            yield tail + chunk
            tail = chunk[-OVERLAP_CHARACTERS:]


def _escaped_characters(json_text: str) -> str:
    codes = set(re.findall(r"\\u([0-9a-fA-F]{4})", json_text))
    return "".join(chr(int(code, 16)) for code in codes)
