"""The name of a run's folder: a short slug to read, and a hash to tell runs apart."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence

from launcher.config.fields import Key
from launcher.config.schema import Config, built_in_targets, has_mark, keys_with
from launcher.config.sweep import key_of
from launcher.config.values import lookup

SLUG_LENGTH = 48


def config_hash(config: Config, swept_keys: Iterable[str] = ()) -> str:
    # Without the defaults, a key that a later release adds leaves every hash as it was.
    values = config.model_dump(mode="json", exclude_defaults=True)
    swept = {key: lookup(values, key, ...) for key in swept_keys if has_mark(key, Key.INCIDENTAL)}
    values = {key: value for key, value in values.items() if key not in keys_with(Key.INCIDENTAL)}
    values |= {key: value for key, value in swept.items() if value is not ...}
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:10]


def run_name(config: Config, swept: Sequence[str] = ()) -> str:
    """The folder name of a run. `swept` holds the overrides that a sweep chose for it."""
    pairs = [line.partition("=")[::2] for line in swept]
    words = "-".join(f"{key.rpartition('.')[2]}_{_short(value)}" for key, value in pairs)
    own_name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", config.task.target.rpartition(".")[2])
    task = config.task.title or built_in_targets().get(config.task.target, own_name)
    return f"{_slug(words or task)}-{config_hash(config, map(key_of, swept))}"


def hash_in(name: str) -> str:
    """The hash in a run's name. Another command may give the same config another slug."""
    return name.rpartition("-")[2]


def _short(value: str) -> str:
    if len(value) > 6 and re.fullmatch(r"-?\d+\.\d+(e-?\d+)?", value):
        return f"{float(value):.3g}"
    return value.strip("'\"").rstrip("/").rpartition("/")[2][:16]


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9_.]+", "-", text.lower())[:SLUG_LENGTH].strip("-._") or "run"
