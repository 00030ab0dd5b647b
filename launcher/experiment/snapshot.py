"""code/: the copy of the user's code that queued jobs run."""

import hashlib
import importlib.metadata
import json
import os
import shutil
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import unquote, urlparse

from launcher.config.cluster import SnapshotSettings
from launcher.config.values import spell_bytes
from launcher.errors import InputError, refuse
from launcher.experiment.folder import ExperimentWriter
from launcher.experiment.origin import Origin, Snapshot, file_digest
from launcher.experiment.project_files import project_files, project_root

MOST_FILES = 50_000


@dataclass(frozen=True)
class Uses:
    """What the runs are known to do with files."""

    code: Collection[Path]  # imported or run, so it has to be in the snapshot
    inputs: Collection[Path]  # data, which is read where it is
    folders: Collection[Path]  # of data, outputs or the cache
    words: Collection[str]  # of commands; one that names something left out gets a link


@dataclass(frozen=True)
class Selection:
    """What a snapshot will hold. Choosing it writes nothing."""

    working_dir: Path
    trees: list[Path]
    files: list[Path]
    links: list[Path]
    python_path: list[Path]

    @classmethod
    def choose(cls, origin: Origin, settings: SnapshotSettings, uses: Uses) -> Self:
        here, python_path = Path(origin.working_dir), _python_path()
        trees = _trees(here, [*python_path, *map(Path, origin.import_dirs)], uses.code)
        refuse(_missing_paths(settings, here, trees))
        linked = [_absolute(here, path) for path in settings.link]
        left_out = [*uses.folders, *linked]
        files = {file for tree in trees for file in project_files(tree, settings.exclude, left_out)}
        files -= set(uses.inputs)
        for path in (_absolute(here, path) for path in settings.include):
            files |= set(filter(Path.is_file, [path, *path.rglob("*")]))
        _refuse_too_large(files, trees[0], settings.max_megabytes)

        folders = {here, *here.parents, *(folder for file in files for folder in file.parents)}
        refuse(_uncopied_code(uses.code, files, here))
        relative = (word for word in uses.words if word and not word.startswith(("/", "~")))
        named = [*linked, *(_absolute(here, word) for word in relative)]
        links = {_top_left_out(path, folders) for path in named if os.path.exists(path)}  # noqa: PTH110
        kept = (link for link in links - files - folders if _is_in(link, trees))
        python_path = [each for each in python_path if _is_in(each, trees) and each in folders]
        return cls(here, trees, sorted(files), sorted(kept), python_path)

    def copy(self, writer: ExperimentWriter) -> Snapshot:
        """Named by its content, so that a later launch changes nothing under a queued job."""
        scratch, digest = writer.lease.scratch(), hashlib.sha256()
        built = self._placed(scratch)
        Path(str(built.copy_of(str(self.working_dir)))).mkdir(parents=True)
        for path in [*self.files, *self.links]:
            copy = Path(str(built.copy_of(str(path))))
            copy.parent.mkdir(parents=True, exist_ok=True)
            if path.is_file() and path not in self.links:
                content = file_digest(shutil.copy(path, copy))
            else:
                # A link to a folder that is copied too must lead to the copy.
                target = path.resolve()
                inside = path not in self.links and any(target in f.parents for f in self.files)
                content = os.path.relpath(target, path.parent) if inside else str(target)
                copy.symlink_to(content)
            digest.update(repr((str(path), content)).encode())

        folder = writer.experiment.path / "code" / digest.hexdigest()[:10]
        folder.parent.mkdir(exist_ok=True)
        if not folder.exists():
            writer.lease.commit(scratch, folder)
        return self._placed(folder)

    def _placed(self, folder: Path) -> Snapshot:
        names = [tree.name or "root" for tree in self.trees]
        unique = (f"{name}-{n}" if name in names[:n] else name for n, name in enumerate(names))
        pairs = zip(self.trees, unique, strict=True)
        trees = tuple((str(tree), str(folder / name)) for tree, name in pairs)
        copies = (Snapshot(trees, ()).copy_of(str(each)) for each in self.python_path)
        return Snapshot(trees, tuple(filter(None, copies)))


def _absolute(here: Path, path: str) -> Path:
    return Path(os.path.normpath(here / path))


def _is_in(path: Path, folders: Iterable[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def _python_path() -> list[Path]:
    """Where Python finds code that is still being edited: PYTHONPATH, and editable installs."""
    listed = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    folders = [_absolute(Path.cwd(), each) for each in listed]
    for distribution in importlib.metadata.distributions():
        source = json.loads(distribution.read_text("direct_url.json") or "{}")
        if source.get("dir_info", {}).get("editable"):
            project = Path(unquote(urlparse(source["url"]).path))
            folders += [project / "src", project]
    return list(dict.fromkeys(folders))


def _trees(here: Path, import_dirs: list[Path], code: Iterable[Path]) -> list[Path]:
    """The project, and any other folder that the task takes code from."""
    trees = [project_root(here)]
    for file in sorted(code):
        if not _is_in(file, trees):
            holders = (folder for folder in import_dirs if folder in file.parents)
            trees.append(max(holders, key=lambda each: len(each.parts), default=file.parent))
    return trees


def _top_left_out(path: Path, folders: Collection[Path]) -> Path:
    """A virtual environment's Python works only inside its whole folder."""
    return next(each for each in (path, *path.parents) if each.parent in folders)


def _missing_paths(settings: SnapshotSettings, here: Path, trees: list[Path]) -> Iterator[str]:
    for key, paths in (("include", settings.include), ("link", settings.link)):
        for path in paths:
            if not (_absolute(here, path).exists() and _is_in(_absolute(here, path), trees)):
                yield f"cluster.snapshot.{key}={path}: is not in {trees[0]}; check the path"


def _uncopied_code(code: Iterable[Path], files: Collection[Path], here: Path) -> Iterator[str]:
    for file in sorted(code):
        if file not in files and not any(folder in files for folder in file.parents):
            yield (
                f"{file}: the task uses it, and as an ignored file it is left out of the snapshot; "
                f"add {os.path.relpath(file, here)} to cluster.snapshot.include"
            )


def _refuse_too_large(files: Collection[Path], root: Path, megabytes: float) -> None:
    way_out = "leave it out with cluster.snapshot.exclude or .gitignore"
    if len(files) > MOST_FILES:
        raise InputError(
            f"cluster.snapshot: {root} has {len(files):,} files, past the limit of "
            f"{MOST_FILES:,}; if some folder is not code, {way_out}"
        )
    sizes: Counter[str] = Counter()
    for file in filter(Path.is_file, files):
        top = file.relative_to(root).parts[0] if root in file.parents else str(file.parent)
        sizes[top] += file.stat().st_size
    if sizes.total() > megabytes * 1e6:
        largest = ", ".join(f"{name} ({spell_bytes(size)})" for name, size in sizes.most_common(3))
        raise InputError(
            f"cluster.snapshot.max_megabytes={megabytes:g}: the code in {root} takes "
            f"{spell_bytes(sizes.total())}, most of it in {largest}; {way_out}, or raise the limit"
        )
