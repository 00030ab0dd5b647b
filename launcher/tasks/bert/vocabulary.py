"""A WordPiece vocabulary, and BERT's way of cutting text into its pieces."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from launcher.config.json_files import read_json_object
from launcher.errors import InputError
from launcher.tasks.text_files import read_lines

SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
CONTINUATION = "##"


class Vocabulary:
    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = list(tokens)
        self.ids = {token: index for index, token in enumerate(tokens) if token}
        self.pad, self.unk, self.cls, self.sep, self.mask = map(
            self.ids.__getitem__, SPECIAL_TOKENS
        )

    def __len__(self) -> int:
        return len(self.tokens)

    @classmethod
    def read(cls, file: Path) -> Self:
        """One token per line. A token's id is its line, so a blank line in between is refused."""
        if file.suffix == ".json":
            tokens = _tokens_of_tokenizer(file)
        else:
            tokens = [line.strip(" \t\n") for line in read_lines(file)]
        while tokens and not tokens[-1]:
            tokens.pop()
        if "" in tokens:
            raise InputError(
                f"{file}, line {tokens.index('') + 1}: is blank, which leaves the ids after it in "
                "doubt; remove the line, or put a token such as [unused0] there"
            )
        if missing := [token for token in SPECIAL_TOKENS if token not in tokens]:
            raise InputError(
                f"{file}: lacks {', '.join(missing)}; give a BERT vocab.txt with one token per line"
            )
        return cls(tokens)

    @classmethod
    def numbered(cls, size: int) -> Self:
        """Generated data needs ids, but no words."""
        return cls([*SPECIAL_TOKENS, *map(str, range(size - len(SPECIAL_TOKENS)))])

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

    def tokenizer(self, lowercase: bool) -> Tokenizer:
        tokenizer = Tokenizer(models.WordPiece(self.ids, unk_token="[UNK]"))
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        return tokenizer


def _tokens_of_tokenizer(file: Path) -> list[str]:
    """Transformers 5 saves a tokenizer.json, and no vocab.txt."""
    model = read_json_object(file).get("model")
    if not isinstance(model, dict) or model.get("type", "WordPiece") != "WordPiece":
        raise InputError(f"{file}: is no WordPiece tokenizer; give a BERT vocab.txt")
    return sorted(model["vocab"], key=model["vocab"].get)
