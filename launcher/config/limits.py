"""How large a file of settings may be. Past that, it is most likely another file by mistake."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from launcher.config.values import Values, format_bytes, leaves
from launcher.errors import InputError

MAX_BYTES = 2**20
MAX_LEVELS = 32
MAX_VALUES = 20_000
# The leading dots and the key of ${a.b}, ${..b}, ${a[0]} and ${oc.select:a.b,1}.
REFERENCE = re.compile(r"(?<!\\)\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]+)\s*[},]")


def refuse_if_large(file: Path) -> None:
    if file.is_file() and (size := file.stat().st_size) > MAX_BYTES:
        raise InputError(
            f"{file}: has {size:,} bytes, and a file of settings may have "
            f"{format_bytes(MAX_BYTES)}; keep data in files of its own"
        )


def refuse_if_deep(content: Any, source: object) -> None:
    level = [content]
    for _ in range(MAX_LEVELS + 1):
        level = [
            x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list)
        ]
        if not level:
            return
        level = [item for items in level for item in items]
    raise too_deep(source)


def bracket_levels(text: str) -> int:
    """How deep brackets are nested. Hydra's and OmegaConf's parsers slow down with each level."""
    return max(itertools.accumulate((x in "[{(") - (x in "]})") for x in text), default=0)


@dataclass
class _Collection:
    anchor: str | None
    values_before: int
    levels: int = 1


def refuse_oversized_yaml(events: Iterable[yaml.Event], source: object) -> None:
    """Refuse too many values or levels. An alias counts as all that it stands for."""
    total, sizes = 0, dict[str | None, tuple[int, int]]()
    unfinished: list[_Collection] = []
    for event in events:
        levels = 0  # of the value that ends here
        if isinstance(event, yaml.AliasEvent):
            values, levels = sizes.get(event.anchor, (1, 0))
            is_circular = any(each.anchor == event.anchor for each in unfinished)
            total += MAX_VALUES if is_circular else values
        elif isinstance(event, yaml.ScalarEvent) and "${" in event.value:
            levels = bracket_levels(event.value)
        elif isinstance(event, yaml.CollectionStartEvent):
            unfinished.append(_Collection(event.anchor, total))
        elif isinstance(event, yaml.CollectionEndEvent):
            ended = unfinished.pop()
            levels = ended.levels
            sizes[ended.anchor] = total - ended.values_before, levels
        total += 1
        if unfinished:
            unfinished[-1].levels = max(unfinished[-1].levels, levels + 1)
        if len(unfinished) + levels > MAX_LEVELS:
            raise too_deep(source)
        if total > MAX_VALUES:
            raise InputError(
                f"{source}: has over {MAX_VALUES:,} values; keep data in its own files"
            )


def refuse_long_interpolations(values: Values) -> None:
    """Refuse chains that would take long: OmegaConf follows each anew whenever it meets it."""
    texts = {key: str(x) for key, x in leaves(values, into_lists=True) if "${" in str(x)}
    under = defaultdict(list)
    for key in texts:
        for section in itertools.accumulate(key.split("."), "{}.{}".format):
            under[section].append(key)

    def sources(key: str) -> Iterator[str]:
        for dots, name in REFERENCE.findall(texts[key]):
            names = re.findall(r"[\w-]+", name)
            yield from under[".".join([*key.split(".")[: -len(dots)], *names])]

    total = 0
    for key in texts:
        level, met, depth = [key], {key}, 0
        # A row longer than its keys is a circle. That is left to OmegaConf, which says so.
        while level and depth < len(met):
            total, depth = total + len(level), depth + 1
            if depth > MAX_LEVELS or total > MAX_VALUES:
                raise InputError(
                    f"{key}={texts[key]}: interpolations may lead through {MAX_LEVELS} keys in a "
                    f"row, and {MAX_VALUES:,} in all; write some of the values out"
                )
            following = itertools.chain.from_iterable(map(sources, level))
            level = list(itertools.islice(following, MAX_VALUES))
            met.update(level)


def too_deep(source: object) -> InputError:
    return InputError(f"{source}: is nested more than {MAX_LEVELS} levels deep; flatten it")
