"""Secrets: which names hold one, and the references that stand in for their values.

A secret's value lives only in an environment variable. Commands, overrides and configs hold
`${secret:VARIABLE}`, and the value is put back where the user's code is called.
"""

import functools
import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from launcher.config.values import Values, leaves, map_leaves
from launcher.errors import Problem, refuse

REFERENCE = re.compile(r"\$\{secret:(\w+)\}")
# Begins the name of the variable that takes a value which was typed, or written in a file.
OWN_PREFIX = "LAUNCHER_SECRET_"
MASK = "***"
# Shorter values turn up in ordinary text, where masking them would give them away.
MIN_MASKED_LENGTH = 4
# The same for a variable that no config names, which may be a mere switch.
MIN_UNNAMED_LENGTH = 12

# These patterns are matched against a name's lower-case words, joined by underscores.
_CREDENTIAL = re.compile(
    r"(passwords?|passwd|passphrase|secrets?|credentials?|authorization"
    r"|(api|access|private|license)_?keys?|(api|access|auth|bearer|refresh|hf|hub)_?tokens?)(_|$)"
    r"|(db|smtp|user|admin|root|sql|redis|proxy)_pass$|[a-z]_pwd$|(gh|github|gitlab)_pat$"
)
_TOKEN_OR_KEY = re.compile(r"(?:^|([a-z]+)_)(?:token|key)$|[a-z]token$")
# As its last word, these make a name say something about a secret, as `password_file` does.
ABOUT_A_SECRET = (
    *("file", "files", "path", "dir", "name", "env", "var", "type", "length", "len", "size"),
    *("dim", "prob", "rate", "count", "ttl", "seed", "mode", "method", "policy", "ratio", "bits"),
    *("steps", "epochs", "weight", "scale", "fraction", "column", "field", "loss"),
)
# With these before it, a token is a tokenizer's and a key is a mapping's or a generator's.
HARMLESS_WORDS = (
    *("bos", "eos", "eot", "eod", "sos", "pad", "padding", "unk", "unknown", "oov", "cls", "sep"),
    *("mask", "blank", "start", "begin", "end", "stop", "special", "per", "class", "null", "next"),
    *("first", "last", "max", "min", "num", "prefix", "suffix", "prompt", "placeholder", "word"),
    *("delimiter", "separator", "lang", "language", "text", "label", "labels", "image", "audio"),
    *("video", "input", "output", "target", "source", "src", "tgt", "sort", "metric", "data"),
    *("cache", "loss", "monitor", "score", "reward", "obs", "observation", "action", "state"),
    *("group", "join", "index", "id", "primary", "foreign", "partition", "split", "column"),
    *("field", "feature", "dict", "query", "question", "answer", "response", "content", "caption"),
    *("rng", "prng", "random", "seed", "dropout", "init", "model", "checkpoint", "ckpt", "dataset"),
    *("train", "eval", "val", "batch", "layer", "weight", "param", "embedding", "config", "x", "y"),
)

_variables_in_use: set[str] = set()


def _words(name: str) -> str:
    last = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.rpartition(".")[2]).lower()
    return "_".join(re.findall(r"[a-z]+", last))


@functools.lru_cache(4096)
def is_credential_name(name: str) -> bool:
    """Whether a name can only be a secret's, as `password` and `api_key`, but not `key`."""
    words = _words(name)
    return bool(_CREDENTIAL.search(words)) and words.rpartition("_")[2] not in ABOUT_A_SECRET


@functools.lru_cache(4096)
def is_secret_name(name: str) -> bool:
    """Whether a key or variable is named like `hf_token`, `apiKey` or `DB_PASSWORD`."""
    found = _TOKEN_OR_KEY.search(_words(name))
    return is_credential_name(name) or bool(found and found[1] not in HARMLESS_WORDS)


def reference_to(variable: str) -> str:
    _variables_in_use.add(variable)
    return f"${{secret:{variable}}}"


def as_from_variables(text: str) -> str:
    """The text with `${oc.env:...}` for each reference, which stock Hydra can resolve."""
    return REFERENCE.sub(r"${oc.env:\1}", text)


def move_to_environment(value: str, place: str) -> str:
    """Move a value into the environment, and return a reference that depends only on its place."""
    variable = OWN_PREFIX + re.sub(r"[^A-Z0-9]", "_", place.upper().replace(".", "__"))
    os.environ[variable] = value
    return reference_to(variable)


def references(values: Values) -> Iterator[tuple[str, str]]:
    """Each key that refers to a secret, with the name of the variable."""
    for key, value in leaves(values, into_lists=True) if "${secret:" in repr(values) else ():
        if isinstance(value, str):
            yield from ((key, variable) for variable in REFERENCE.findall(value))


def environment_for(values: Values) -> dict[str, str]:
    """The secrets that a config refers to, as far as they are set. `masked` then knows them."""
    found = {name: os.environ[name] for _, name in references(values) if name in os.environ}
    _variables_in_use.update(found)
    return found


def missing_secrets(values: Values) -> Iterator[str]:
    for key, variable in references(values):
        if variable not in os.environ:
            key = re.sub(r"\.\d+$", "", key)
            yield Problem(
                f"{key}: needs a secret, which is never stored; export {variable}, "
                f"or add {key}=... to the command",
                key,
            )


def revealed(value: Any, key: str) -> Any:
    """A copy of the value under this key, with the secrets put back."""
    refuse(missing_secrets({key: value}))

    def reveal(_: str, item: Any) -> Any:
        if not (isinstance(item, str) and REFERENCE.search(item)):
            return item
        _variables_in_use.update(REFERENCE.findall(item))
        return REFERENCE.sub(lambda found: os.environ[found[1]], item)

    return map_leaves(reveal, value, key)


def values_to_mask() -> list[str]:
    """The secrets that this process has handled or that the user's code may read, longest first."""
    values = {os.environ.get(variable, "") for variable in _variables_in_use} | {
        value
        for name, value in os.environ.items()
        if len(value) >= MIN_UNNAMED_LENGTH and not value.startswith("/") and is_secret_name(name)
    }
    return sorted((x for x in values if len(x) >= MIN_MASKED_LENGTH), key=len, reverse=True)


def masked(text: str) -> str:
    """The text with a mask for each secret, as for the message of a user's exception."""
    for value in values_to_mask():
        text = text.replace(value, MASK)
    return text


# A PostgreSQL address's password travels in libpq's own variable.
PASSWORD_VARIABLE = "PGPASSWORD"

IN_THE_QUERY = re.compile(r"([?&])password=([^&]*)&?")

# A user's name may hold an @. What only looks like a password is a port, with an @ in the query.
AFTER_THE_USER = re.compile(r"(://[^:/\s]*):(?!\d+/\w*\?)(.*)(?=@)")


def without_password(text: str) -> str:
    """A URL's password goes into the environment."""

    def take(found: re.Match[str]) -> str:
        os.environ[PASSWORD_VARIABLE] = unquote(found[2])
        return found[1]

    return AFTER_THE_USER.sub(take, IN_THE_QUERY.sub(take, text)) if "://" in text else text
