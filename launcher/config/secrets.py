"""Secrets: which names hold one."""

import re

# The last word of a secret's name. In `token_dropout` or `key_size` it is only an adjective.
SECRET_WORDS = ("token", "key", "password", "passwd", "passphrase", "secret", "credentials")
# With these before it, a token is a tokenizer's and a key is a mapping's.
HARMLESS_WORDS = (
    *("bos", "eos", "pad", "unk", "cls", "sep", "mask", "start", "end", "stop", "special", "per"),
    *("text", "label", "image", "input", "output", "target", "sort", "metric", "data", "cache"),
)


def is_secret_name(name: str) -> bool:
    """Whether a key or variable is named like `hf_token`, `apiKey` or `DB_PASSWORD`."""
    last = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.rpartition(".")[2]).lower()
    *before, word = re.findall(r"[a-z]+", last) or [""]
    return word in (*SECRET_WORDS, "apikey") and not (before and before[-1] in HARMLESS_WORDS)
