"""A WordPiece tokenizer's settings, and its files as Google's BERT and Transformers save them.

The tokens stay in their file. All other settings become values of the task's config, so that they
are frozen with the run and pass to any run that starts from it.
"""

import functools
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from launcher.config.fields import Count, Index, Settings, Text
from launcher.config.json_files import read_json_object
from launcher.config.values import Values
from launcher.errors import InputError
from launcher.wording import first_line

# Combining marks that are accents on Latin, Greek or Cyrillic letters, or that decorate symbols.
ACCENTS = (
    "[\u0300-\u036f\u0483-\u0487\u1ab0-\u1abd\u1dc0-\u1dff\u20d0-\u20dc\ufe00-\ufe0f\ufe20-\ufe2f"
    "\U000e0100-\U000e01ef]"
)

# Transformers' classes that cut text as BERT does, and those that only load a tokenizer.json.
BERT_CLASSES = re.compile(
    r"(Bert|DistilBert|Electra|MobileBert|ConvBert|SqueezeBert|LayoutLM|Lxmert|RetriBert|Realm"
    r"|DPR\w+)Tokenizer(Fast)?"
)
GENERIC_CLASSES = ("PreTrainedTokenizerFast", "PreTrainedTokenizer", "TokenizersBackend")
OTHER_MODELS = ("sentencepiece.bpe.model", "spiece.model", "tokenizer.model", "merges.txt")
NO_STEP = {
    "normalizer": {"type": "Sequence", "normalizers": []},
    "pre_tokenizer": {"type": "Sequence", "pretokenizers": []},
}
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class SpecialTokens(Settings):
    pad: Text = "[PAD]"
    unk: Text = "[UNK]"
    cls: Text = "[CLS]"
    sep: Text = "[SEP]"
    mask: Text = "[MASK]"


class AddedToken(Settings):
    """A token that is matched whole, with the flags that the tokenizers library gives it."""

    content: Text
    id: Index | None = None
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = True
    special: bool = False


class TokenizerSettings(Settings):
    """Where a tokenizer differs from BERT's, beside letter case and accents."""

    normalizer: dict[str, Any] | None = None  # as in tokenizer.json
    pre_tokenizer: dict[str, Any] | None = None  # as in tokenizer.json
    split_chinese: bool = True
    clean_text: bool = True
    subword_prefix: str = "##"
    max_word_length: Count = 100
    split_special_tokens: bool = False
    special_tokens: SpecialTokens = SpecialTokens.model_construct()
    added_tokens: tuple[AddedToken, ...] = ()


def has_vowel_signs(texts: Iterable[str]) -> bool:
    """Whether there are combining marks other than accents, as in Hindi, Thai or Japanese."""
    ascii_bytes = bytes(range(128))
    for text in texts:
        others = set(text.encode(errors="replace").translate(None, ascii_bytes).decode())
        characters = re.sub(ACCENTS, "", unicodedata.normalize("NFD", "".join(others)))
        if "Mn" in map(unicodedata.category, characters):
            return True
    return False


def read_tokens(file: Path) -> list[str]:
    """The tokens of a vocab.txt or a tokenizer.json, in the order of their ids."""
    if file.suffix.lower() == ".json":
        return list(_read_tokenizer_json(file)["model"]["vocab"])
    try:
        tokens = [line.strip(" \t") for line in file.read_text("utf-8-sig").split("\n")]
    except UnicodeDecodeError:
        raise InputError(f"{file}: is not UTF-8 text; give a BERT vocab.txt") from None
    while tokens and not tokens[-1]:
        tokens.pop()
    if "" in tokens:
        raise InputError(
            f"{file}, line {tokens.index('') + 1}: is blank, which leaves the ids after it in "
            "doubt; remove the line, or put a token such as [unused0] there"
        )
    return tokens


def token_ids(tokens: Sequence[str], settings: TokenizerSettings, source: object) -> dict[str, int]:
    """With the added tokens, which are in the vocabulary or follow it."""
    ids = {token: index for index, token in enumerate(tokens)}
    next_id = len(ids)  # as the tokenizers library counts
    for added in settings.added_tokens:
        if added.content not in ids:
            ids[added.content], next_id = next_id, next_id + 1
        if added.id not in (None, ids[added.content]):
            raise InputError(
                f"{source}: gives the added token {added.content!r} id {ids[added.content]}, and "
                f"task.tokenizer gives it {added.id}; use the tokenizer's own vocabulary"
            )
    if missing := [token for _, token in settings.special_tokens if token not in ids]:
        raise InputError(
            f"{source}: lacks {', '.join(missing)}; give a BERT vocab.txt with one token per line"
        )
    return ids


def _read_tokenizer_json(file: Path) -> Values:
    """In the library's present form, with the vocabulary as a tuple. Callers share the result."""
    status = file.stat()
    return _parsed_tokenizer_json(file, (status.st_mtime_ns, status.st_size))


@functools.lru_cache(maxsize=4)  # each point of a sweep asks
def _parsed_tokenizer_json(file: Path, version: tuple[int, int]) -> Values:
    from tokenizers import Tokenizer

    content = read_json_object(file)
    model = content.get("model")
    kind = model.get("type", "WordPiece") if isinstance(model, dict) else "no"
    if kind != "WordPiece" or "merges" in content["model"]:
        raise InputError(
            f"{file}: has {'BPE' if kind == 'WordPiece' else kind} for its tokenizer's model, and "
            "BERT's tasks read only WordPiece; use a checkpoint that has that"
        )
    defaults = {"unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    content["model"] = defaults | {"max_input_chars_per_word": 100} | content["model"]
    try:
        tokenizer = Tokenizer.from_str(json.dumps(content | {"padding": None, "truncation": None}))
    except Exception as error:  # the library raises no narrower class
        raise InputError(f"{file}: is no valid tokenizer ({first_line(error)}); mend it") from None
    # A token that was twice in vocab.txt has left its first id unused.
    by_id = {index: token for token, index in content["model"]["vocab"].items()}
    if max(by_id, default=0) >= 2 * len(by_id):
        raise InputError(f"{file}: most of its ids have no token; give a BERT vocab.txt")
    tokens = tuple(by_id.get(index, f"[unused-id-{index}]") for index in range(max(by_id) + 1))
    content["model"]["vocab"] = tokens
    content["empty_pair"] = tokenizer.encode("", "").tokens
    return content


def describe_tokenizer(folder: Path) -> Values:
    """The task's keys that a checkpoint's tokenizer files decide."""

    def optional(name: str) -> Values:
        return read_json_object(folder / name) if (folder / name).is_file() else {}

    config, file = optional("tokenizer_config.json"), folder / "tokenizer.json"
    saved = _read_tokenizer_json(file) if file.is_file() else {}
    name = config.get("tokenizer_class") or optional("config.json").get("tokenizer_class")
    is_generic = name in GENERIC_CLASSES and bool(saved)
    if name and not (is_generic or BERT_CLASSES.fullmatch(str(name))):
        raise InputError(
            f"task.init_from: the tokenizer in {folder} is a {name}, and BERT's tasks read only "
            "BERT's WordPiece; use a checkpoint that has that"
        )
    vocabulary = file if saved else folder / "vocab.txt"
    if not (tokens := read_tokens(vocabulary) if vocabulary.is_file() else []):
        if others := [other for other in OTHER_MODELS if (folder / other).is_file()]:
            raise InputError(
                f"task.init_from: {folder / others[0]} is no WordPiece tokenizer, and BERT's tasks "
                "read no other; use a checkpoint that has one"
            )
        if not config:
            return {}

    try:
        options = {} if is_generic else config
        if "added_tokens_decoder" not in config:  # as Transformers saved them before 4.34
            config = config | optional("special_tokens_map.json")
        described = _describe(saved, options, config, optional("added_tokens.json"), len(tokens))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"task.init_from: the tokenizer's files in {folder} are not as Transformers saves them "
            f"({first_line(error)}); save the tokenizer again"
        ) from None
    # Google's checkpoints have only the vocabulary to go by.
    if not (saved or (folder / "tokenizer_config.json").is_file()):
        described["lowercase"] = not any("A" <= token[0] <= "Z" for token in tokens)
    return described


def describe_tokenizer_json(file: Path) -> Values:
    """The task's keys that a tokenizer.json decides by itself."""
    return _describe(_read_tokenizer_json(file), {}, {}, {}, len(read_tokens(file)))


def _describe(
    saved: Values, options: Values, names: Values, added_ids: Values, size: int
) -> Values:
    """The `options` of tokenizer_config.json beat what is `saved` in tokenizer.json."""
    steps = {step: saved.get(step) or empty for step, empty in NO_STEP.items()} if saved else {}
    normalizer, model = steps.get("normalizer", {}), saved.get("model", {})
    if normalizer.get("type") == "BertNormalizer":
        del steps["normalizer"]
    if steps.get("pre_tokenizer", {}).get("type") == "BertPreTokenizer":
        del steps["pre_tokenizer"]

    def option(name: str, name_in_normalizer: str, default: Any) -> Any:
        if "normalizer" in steps:
            return default
        return options.get(name, normalizer.get(name_in_normalizer, default))

    special = _special_tokens(saved, names)
    settings = TokenizerSettings(
        **steps,
        split_chinese=option("tokenize_chinese_chars", "handle_chinese_chars", True),
        clean_text=normalizer.get("clean_text", True),
        subword_prefix=model.get("continuing_subword_prefix", "##"),
        max_word_length=model.get("max_input_chars_per_word", 100),
        split_special_tokens=names.get("split_special_tokens") or False,
        special_tokens=SpecialTokens(**special),
        added_tokens=tuple(_added_tokens(saved, names, added_ids, special, size)),
    )
    lowercase = bool(option("do_lower_case", "lowercase", True))
    strip_accents = option("strip_accents", "strip_accents", None)
    return {
        "lowercase": lowercase,
        "strip_accents": None if strip_accents == lowercase else strip_accents,
        "tokenizer": settings.model_dump(mode="json", exclude_defaults=True) or None,
    }


def _content(token: str | Values) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _special_tokens(saved: Values, names: Values) -> dict[str, str]:
    special = SpecialTokens().model_dump()
    if saved:
        special["unk"] = saved["model"]["unk_token"]
        special["pad"] = (saved.get("padding") or {}).get("pad_token", special["pad"])
        if pair := saved["empty_pair"]:
            if len(pair) != 3 or pair[1] != pair[2]:
                raise InputError(
                    f"tokenizer.json: marks a pair of texts with {' '.join(pair)}, and BERT's "
                    "tasks build only [CLS] A [SEP] B [SEP]; use a checkpoint that takes that"
                )
            special["cls"], special["sep"] = pair[:2]
    return {role: _content(names.get(f"{role}_token") or own) for role, own in special.items()}


def _added_tokens(
    saved: Values, names: Values, added_ids: Values, special: dict[str, str], size: int
) -> Iterator[Any]:
    """Those that are matched whole in a text, but for special ones that are matched as usual.

    `size` is that of the vocabulary, or 0 if it is not known.
    """
    extra = names.get("additional_special_tokens") or names.get("extra_special_tokens") or []
    extra = [*map(_content, extra.values() if isinstance(extra, dict) else extra)]
    found: dict[str, Values] = {token: {"special": True, "normalized": False} for token in extra}
    for content, index in added_ids.items():
        is_special = content in extra or content in special.values()
        found[content] = {"id": index, "special": is_special, "normalized": not is_special}
    found |= {token["content"]: token for token in saved.get("added_tokens") or ()}
    for index, token in (names.get("added_tokens_decoder") or {}).items():
        found[token["content"]] = token | {"id": int(index)}

    for content, token in sorted(found.items(), key=lambda item: item[1].get("id", math.inf)):
        flags = {flag: bool(token.get(flag)) for flag in TOKEN_FLAGS}
        is_usual = content in special.values() and not (flags["single_word"] or flags["normalized"])
        is_appended = 0 < size <= token.get("id", 0)
        if is_appended or not is_usual:
            yield {"content": content, "id": token.get("id"), **flags}
