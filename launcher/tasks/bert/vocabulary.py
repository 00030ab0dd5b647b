"""A WordPiece vocabulary, and BERT's way of cutting text into its pieces."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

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

    def write(self, file: Path) -> None:
        file.write_text("".join(f"{token}\n" for token in self.tokens), encoding="utf-8")

    def tokenizer(self, lowercase: bool) -> Tokenizer:
        tokenizer = Tokenizer(models.WordPiece(self.ids, unk_token="[UNK]"))
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        return tokenizer
