"""The name of a run's folder: a short slug to read, and a hash to tell runs apart."""

import hashlib
import json
import re

from launcher.config.schema import Config

# These cannot change a result, so a command that differs only in them continues the same run.
INCIDENTAL_KEYS = {
    "name",
    "output_dir",
    "cache_dir",
    "rebuild_cache",
    "cluster",
    "log",
    "checkpoint",
}

SLUG_LENGTH = 48


def config_hash(config: Config) -> str:
    # Without the defaults, a key that a later release adds leaves every hash as it was.
    values = config.model_dump(mode="json", exclude=INCIDENTAL_KEYS, exclude_defaults=True)
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:10]


def run_name(config: Config) -> str:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", config.task.target.rpartition(".")[2])
    return f"{_slug(words)}-{config_hash(config)}"


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9_.+]+", "-", text.lower())[:SLUG_LENGTH].strip("-.") or "run"
