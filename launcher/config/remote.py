"""Inputs in cloud storage, through fsspec."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from launcher.errors import InputError, needs_extra

EXTRAS = {"gs": "gcs", "s3": "s3"}


def is_address(value: object) -> bool:
    return isinstance(value, str) and re.match(r"[A-Za-z][\w+.-]*://", value) is not None


def find(pattern: str) -> list[str]:
    """The objects that an address names: itself, those below it, or the matches of a glob."""
    with _store_of(pattern) as store:
        if store.isfile(pattern):
            found = [pattern.partition("://")[2]]
        elif re.search(r"[*?[]", pattern):
            matches = store.glob(pattern, detail=True)
            found = [name for name, info in matches.items() if info["type"] == "file"]
        else:
            found = store.find(pattern)
    # Consoles make a folder as an empty object whose name ends in a slash.
    names = (name for name in found if not re.search(r"/(\.[^/]*)?$", name))
    return sorted(f"{pattern.partition('://')[0]}://{name}" for name in names)


def version(address: str) -> str | None:
    """Changes when the object's content does. None if there is no such object."""
    with _store_of(address) as store:
        try:
            info = store.info(address)
        except FileNotFoundError:
            return None
    return f"{info['size']}-{info.get('crc32c') or info.get('ETag')}".replace('"', "")


def download(address: str, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with _store_of(address) as store:
        store.get_file(address, str(file))


@contextmanager
def _store_of(address: str) -> Iterator[Any]:
    if (scheme := address.partition("://")[0]) not in EXTRAS:
        raise InputError(f"{address}: only gs:// and s3:// addresses are read; download it first")
    try:
        import fsspec

        yield fsspec.filesystem(scheme)
    except ImportError:
        raise InputError(f"{address}: {needs_extra(EXTRAS[scheme])}") from None
    except Exception as error:  # each client has its own, for credentials and the network
        raise InputError(
            f"{address}: cannot be read ({type(error).__name__}: {error}); check the address and "
            "your credentials"
        ) from None
