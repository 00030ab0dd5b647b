"""The user's own libraries: code that Python imports from a folder where it is still edited."""

import importlib.metadata
import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote, urlparse

# Not `ast`: a script may be written for a newer Python than the launcher's.
IMPORT = re.compile(rb"(?:^|[;:])[ \t]*(?:from +(\w+)|import +([\w., ]+))", re.MULTILINE)


def python_path() -> list[Path]:
    """PYTHONPATH, and editable installs."""
    listed = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    folders = [Path(os.path.normpath(Path.cwd() / each)) for each in listed]
    for distribution in importlib.metadata.distributions():
        source = json.loads(distribution.read_text("direct_url.json") or "{}")
        if source.get("dir_info", {}).get("editable"):
            project = Path(unquote(urlparse(source["url"]).path))
            folders += [project / "src", project]
    return list(dict.fromkeys(folders))


def imported_files(code: Collection[Path], folders: Sequence[Path]) -> set[Path]:
    """By import statements, since a script cannot be run to see. A package counts whole."""
    unread = [file for file in code if file.suffix == ".py"]
    beside = dict.fromkeys(file.parent for file in unread)
    own = [f for f in (*beside, *folders) if f.name not in ("site-packages", "dist-packages")]
    seen, found = {"launcher"}, set[Path]()
    while unread:
        for name in set(_imported_names(unread.pop())) - seen:
            seen.add(name)
            files = next(filter(None, (_source_files(folder, name) for folder in own)), [])
            found.update(files)
            unread += files
    return found


def _imported_names(file: Path) -> Iterator[str]:
    for package, modules in IMPORT.findall(file.read_bytes().removeprefix(b"\xef\xbb\xbf")):
        yield from re.findall(r"(?:^|,) *(\w+)", (package or modules).decode())


def _source_files(folder: Path, name: str) -> list[Path]:
    if (module := folder / f"{name}.py").is_file():
        return [module]
    package = folder / name
    # A copy would lack the compiled parts, and hide the original that has them.
    if not (package / "__init__.py").is_file() or any(package.rglob("*.so")):
        return []
    return [file for file in package.rglob("*.py") if file.is_file()]
