"""Reading JSON that people have written or saved."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from launcher.config.limits import refuse_if_deep, refuse_if_large, too_deep
from launcher.errors import InputError


def read_json(file: Path) -> Any:
    try:
        return parse_json(file.read_bytes(), file)
    except OSError as error:
        raise InputError(f"{file}: cannot be read ({error.strerror}); check the path") from None


def parse_json(content: bytes, file: Path) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(mapping := dict(pairs)) < len(pairs):
            ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
            raise InputError(f'{file}: has the key "{key}" twice in one place; keep one')
        return mapping

    try:
        return json.loads(content, object_pairs_hook=without_repeats)
    except UnicodeDecodeError:
        raise InputError(f"{file}: is not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise too_deep(file) from None
    except json.JSONDecodeError as error:
        raise InputError(
            f"{file}, line {error.lineno}, column {error.colno}: is not valid JSON: {error.msg}"
        ) from None
    except ValueError:
        raise InputError(f"{file}: has a number with thousands of digits; shorten it") from None


def read_json_object(file: Path) -> dict[str, Any]:
    if not isinstance(content := read_json(file), dict):
        raise InputError(f'{file}: should hold one object, as in {{"key": value}}')
    return content


def read_settings(file: Path) -> dict[str, Any]:
    """A preset or a hook file. Unlike data, they have limits."""
    refuse_if_large(file)
    content = read_json_object(file)
    refuse_if_deep(content, file)
    return content
