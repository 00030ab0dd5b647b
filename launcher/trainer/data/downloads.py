"""A task sees only local paths. What lies in cloud storage is copied into the cache first."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launcher.config import remote
from launcher.config.inputs import is_path_key
from launcher.errors import InputError
from launcher.trainer.data.cache import DataCache


def with_local_copies(arguments: Mapping[str, Any], cache: DataCache) -> dict[str, Any]:
    def local(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(local, value))
        return str(fetch(value, cache)) if remote.is_address(value) else value

    return {name: local(each) if is_path_key(name) else each for name, each in arguments.items()}


def fetch(address: str, cache: DataCache) -> Path:
    """A file or a whole folder, under its own name."""
    parent, _, name = address.rstrip("/").rpartition("/")
    versions = {each: remote.version(each) for each in remote.find(address)}
    if not versions:
        raise InputError(f"{address}: is no longer there; put it back")

    def download(folder: Path) -> None:
        for each in versions:
            place = Path(each.removeprefix(f"{parent}/"))
            if ".." in place.parts or place.is_absolute():
                raise InputError(f"{each}: cannot be a file's name; rename the object")
            remote.download(each, folder / place)

    return cache.cached("download", [], versions, download) / name
