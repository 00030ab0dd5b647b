"""How large a file of settings may be. Past that, it is most likely another file by mistake."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from launcher.config.values import spell_bytes
from launcher.errors import InputError

MOST_BYTES = 2**20
MOST_LEVELS = 32
MOST_VALUES = 20_000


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


def refuse_if_unwieldy(events: Iterable[yaml.Event], source: object) -> None:
    """For YAML, where an alias counts as all that it stands for."""
    total, sizes = 0, dict[str | None, int]()
    unfinished: list[tuple[str | None, int]] = []
    for event in events:
        if isinstance(event, yaml.AliasEvent):
            is_circular = any(anchor == event.anchor for anchor, _ in unfinished)
            total += MOST_VALUES if is_circular else sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((event.anchor, total))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unfinished.pop()
            sizes[anchor] = total - before
        total += 1
        if len(unfinished) > MOST_LEVELS:
            raise too_deep(source)
        if total > MOST_VALUES:
            raise InputError(
                f"{source}: has over {MOST_VALUES:,} values; keep data in its own files"
            )


def too_deep(source: object) -> InputError:
    return InputError(f"{source}: is nested more than {MOST_LEVELS} levels deep; flatten it")
