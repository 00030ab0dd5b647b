"""A WordPiece vocabulary, and the tokenizer that cuts text into its pieces."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from launcher.errors import InputError
from launcher.tasks.bert.settings import DATA_VERSION, TokenizerSettings
from launcher.tasks.bert.tokenizer import ACCENTS, has_vowel_signs, read_tokens, token_ids
from launcher.wording import first_line


@dataclass(frozen=True)
class Tokenization:
    """All that decides how text is cut, but for the tokens."""

    lowercase: bool = True
    strip_accents: bool | None = None
    settings: TokenizerSettings = field(default_factory=TokenizerSettings)
    data_version: int = DATA_VERSION

    @property
    def special_tokens(self) -> tuple[str, ...]:
        return tuple(token for _, token in self.settings.special_tokens)

    @property
    def may_keep_vowel_signs(self) -> bool:
        """BERT's lowercasing strips every combining mark, though Hindi or Thai spell with them."""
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
        """Generated data needs ids, but no words."""
        return cls([*SPECIAL_TOKENS, *map(str, range(size - len(SPECIAL_TOKENS)))])

    @property
    def keeps_vowel_signs(self) -> bool:
        """Without tokens for them, words that kept their signs would become [UNK]."""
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
