"""A WordPiece vocabulary, and the tokenizer that cuts text into its pieces."""

import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from launcher.errors import InputError
from launcher.tasks.bert.settings import DATA_VERSION
from launcher.tasks.bert.tokenizer import (
    ACCENTS,
    TokenizerSettings,
    has_vowel_signs,
    read_tokens,
    token_ids,
)
from launcher.tasks.text_files import open_bytes
from launcher.wording import first_line

CHUNK_CHARACTERS = 1 << 20
OVERLAP_CHARACTERS = 256


@dataclass(frozen=True)
class Tokenization:
    """The rules by which text is split into tokens, apart from the vocabulary itself."""

    lowercase: bool = True
    strip_accents: bool | None = None
    settings: TokenizerSettings = field(default_factory=TokenizerSettings)
    data_version: int = DATA_VERSION

    @property
    def special_tokens(self) -> tuple[str, ...]:
        return tuple(token for _, token in self.settings.special_tokens)

    @property
    def may_keep_vowel_signs(self) -> bool:
        """Whether lowercasing may spare vowel signs, which Hindi or Thai are spelt with.

        BERT's own lowercasing strips every combining mark.
        """
        is_open = self.strip_accents is None and self.settings.normalizer is None
        return self.lowercase and is_open and self.data_version > 1

    @property
    def cache_key(self) -> Any:
        settings = self.settings.model_dump(mode="json", exclude_defaults=True)
        is_usual = self.strip_accents is None and not settings
        return self.lowercase if is_usual else [self.lowercase, self.strip_accents, settings]

    def tokenizer(self, ids: dict[str, int], keeps_vowel_signs: bool) -> Tokenizer:
        settings = self.settings
        tokenizer = Tokenizer(
            models.WordPiece(
                ids,
                unk_token=settings.special_tokens.unk,
                continuing_subword_prefix=settings.subword_prefix,
                max_input_chars_per_word=settings.max_word_length,
            )
        )
        tokenizer.normalizer = self._normalizer(keeps_vowel_signs)
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        steps = {"normalizer": settings.normalizer, "pre_tokenizer": settings.pre_tokenizer}
        if steps := {name: step for name, step in steps.items() if step}:
            try:
                tokenizer = Tokenizer.from_str(json.dumps(json.loads(tokenizer.to_str()) | steps))
            except Exception as error:  # the library raises no narrower class
                raise InputError(
                    f"task.tokenizer: {first_line(error)}; write {' and '.join(steps)} as a "
                    "tokenizer.json does"
                ) from None
        if self.data_version > 1:
            tokenizer.add_special_tokens([token for token in self.special_tokens if token in ids])
        tokenizer.add_tokens(
            [AddedToken(**token.model_dump(exclude={"id"})) for token in settings.added_tokens]
        )
        tokenizer.encode_special_tokens = settings.split_special_tokens
        return tokenizer

    def _normalizer(self, keeps_vowel_signs: bool) -> normalizers.Normalizer:
        cleaning = self.settings.clean_text, self.settings.split_chinese
        if not keeps_vowel_signs:
            return normalizers.BertNormalizer(*cleaning, self.strip_accents, self.lowercase)
        return normalizers.Sequence(
            [
                normalizers.BertNormalizer(*cleaning, strip_accents=False, lowercase=False),
                normalizers.NFD(),
                normalizers.Replace(Regex(ACCENTS), ""),
                normalizers.Lowercase(),
            ]
        )


AS_IN_BERT = Tokenization()
SPECIAL_TOKENS = AS_IN_BERT.special_tokens


class Vocabulary:
    def __init__(
        self,
        tokens: Sequence[str],
        tokenization: Tokenization = AS_IN_BERT,
        source: object = "the vocabulary",
    ) -> None:
        self.tokens, self.tokenization = list(tokens), tokenization
        self.ids = token_ids(tokens, tokenization.settings, source)  # the added tokens' too
        self.pad, self.unk, self.cls, self.sep, self.mask = map(
            self.ids.__getitem__, tokenization.special_tokens
        )
        self._size = max(self.ids.values()) + 1

    def __len__(self) -> int:
        return self._size

    @classmethod
    def read(cls, file: Path, tokenization: Tokenization = AS_IN_BERT) -> Self:
        return cls(read_tokens(file), tokenization, file)

    @classmethod
    def numbered(cls, size: int) -> Self:
        """A vocabulary of numbers, for generated data, which needs ids but no words."""
        return cls([*SPECIAL_TOKENS, *map(str, range(size - len(SPECIAL_TOKENS)))])

    @property
    def keeps_vowel_signs(self) -> bool:
        """Whether vowel signs are kept. Without tokens for them, such words would become [UNK]."""
        return self.tokenization.may_keep_vowel_signs and has_vowel_signs(["".join(self.tokens)])

    def pair(self, first: np.ndarray, second: np.ndarray, length: int) -> dict[str, Any]:
        """[CLS] first [SEP] second [SEP], padded to a length."""
        separator, end = len(first) + 1, len(first) + len(second) + 3
        tokens, segments = np.full(length, self.pad, np.int32), np.zeros(length, np.int32)
        tokens[0] = self.cls
        tokens[1:separator] = first
        tokens[separator + 1 : end - 1] = second
        tokens[separator] = tokens[end - 1] = self.sep
        segments[separator + 1 : end] = 1
        return {"tokens": tokens, "segments": segments, "length": np.int32(end)}

    def write(self, file: Path) -> None:
        file.write_text("".join(f"{token}\n" for token in self.tokens), encoding="utf-8")

    def tokenizer(self) -> Tokenizer:
        ids = {token: index for index, token in enumerate(self.tokens)}
        return self.tokenization.tokenizer(ids, self.keeps_vowel_signs)


def changes_tokens(
    files: Iterable[Path], tokenization: Tokenization, given: Vocabulary | None, other: str = ""
) -> bool:
    """Whether `task.data_version` changes the tokens of these files.

    A run continues only if its prepared data has the names that it had. So the version goes into
    those names only where it matters, and a command repeated after an upgrade still finds its run.
    `other` is a pattern for anything else in the files that version 1 read differently.
    """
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
