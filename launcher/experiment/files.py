"""Versioned JSON files."""

import json
import math
from pathlib import Path
from typing import Any

from launcher.errors import InputError


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which has no NaN or infinity: those become null."""
    return json.dumps(_finite(value), indent=indent, ensure_ascii=False) + "\n"


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_versioned(file: Path, newest_version: int) -> dict[str, Any]:
    """Raises OSError or ValueError if the file is missing or damaged."""
    record = json.loads(file.read_bytes())
    if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
        raise ValueError("it has no format_version")
    if (version := record.pop("format_version")) > newest_version:
        raise InputError(
            f"{file}: has format version {version}, and this release reads up to "
            f"{newest_version}; upgrade accel-launcher"
        )
    return record
