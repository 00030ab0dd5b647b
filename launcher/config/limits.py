"""How large a file of settings may be. Past that, it is most likely another file by mistake."""

from pathlib import Path
from typing import Any

from launcher.config.values import spell_bytes
from launcher.errors import InputError

MOST_BYTES = 2**20
MOST_LEVELS = 32


def refuse_if_large(file: Path) -> None:
    if file.is_file() and (size := file.stat().st_size) > MOST_BYTES:
        raise InputError(
            f"{file}: has {spell_bytes(size)}, and a file of settings may have "
            f"{spell_bytes(MOST_BYTES)}; keep data in files of its own"
        )


def refuse_if_deep(content: Any, source: object) -> None:
    level = [content]
    for _ in range(MOST_LEVELS + 1):
        level = [
            x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list)
        ]
        if not level:
            return
        level = [item for items in level for item in items]
    raise too_deep(source)


def too_deep(source: object) -> InputError:
    return InputError(f"{source}: is nested more than {MOST_LEVELS} levels deep; flatten it")
