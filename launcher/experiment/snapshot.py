"""code/: the copy of the user's code that a sweep or a queued job runs.

Code and config files are copied. All else is linked, so that paths beside the code still lead
somewhere, and so are files that hold secrets.
"""

import glob
import hashlib
import os
import shutil
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from launcher.config.cluster import SnapshotSettings
from launcher.config.values import format_bytes
from launcher.errors import InputError, refuse
from launcher.experiment.fingerprints import file_digest
from launcher.experiment.folder import ExperimentWriter
from launcher.experiment.origin import Origin, Snapshot
from launcher.experiment.project_files import (
    excluded,
    holds_secrets,
    project_files,
    project_root,
    source_files,
)
from launcher.experiment.used_code import LAUNCHER, python_path

MAX_FILES = 50_000
# Of a larger project, a local sweep copies only what it is known to use.
MAX_LOCAL_FILES, MAX_LOCAL_BYTES = 5_000, 50_000_000


@dataclass(frozen=True)
class FileUsage:
    """What the runs are known to do with files."""

    code: Collection[Path]  # imported, run or read as a config, so it has to be in the snapshot
    data: Collection[Path] = ()  # files and folders of inputs, outputs or the cache
    words: Collection[str] = ()  # of commands, which may name anything by a relative path
    named: Collection[Path] = ()  # the code that a script's command names
    read_in_place: Collection[Path] = ()  # the code that a relative path in other code leads to


@dataclass(frozen=True)
class Selection:
    """What a snapshot will hold. Choosing it writes nothing."""

    working_dir: Path
    trees: list[Path]  # the project, and any other folder that code comes from
    files: set[Path]
    uses: FileUsage
    is_local: bool
    needed_links: Collection[Path] = ()  # those that a job is known to follow

    @classmethod
    def for_this_machine(cls, origin: Origin, uses: FileUsage) -> Self:
        """The files for a local sweep. It may start anywhere, so no git and no limit applies."""
        trees = _trees(origin, uses.code)
        files = {file for tree in trees for file in source_files(tree, {*uses.data, LAUNCHER})}
        if len(files) > MAX_LOCAL_FILES or sum(f.stat().st_size for f in files) > MAX_LOCAL_BYTES:
            files = set()
        files = {file for file in {*files, *uses.code} if not holds_secrets(file)}
        return cls(Path(origin.working_dir), trees, files, uses, is_local=True)

    @classmethod
    def for_a_queue(cls, origin: Origin, settings: SnapshotSettings, uses: FileUsage) -> Self:
        """The files for a job, which may not see the project: also the small ones git lists."""
        here, trees = Path(origin.working_dir), _trees(origin, uses.code)
        refuse(_missing_paths(settings, here, trees))
        linked = [_absolute(here, path) for path in settings.link]
        files = {f for tree in trees for f in _files_in(tree, settings, uses, linked)}
        _refuse_too_large(files, trees[0], settings.max_megabytes)
        files = {file for file in files if not holds_secrets(file)}
        for path in (_absolute(here, path) for path in settings.include):
            files |= set(filter(Path.is_file, [path, *path.rglob("*")]))
        _refuse_too_large(files, trees[0], settings.max_megabytes)
        named = [*linked, *_named_paths(uses.words, here, trees[0]), *uses.code]
        needed = _links_to(named, files, _folders_of(files, here, trees), here)
        if len(needed) > MAX_FILES:
            folder = Counter(link.parent for link in needed).most_common(1)[0][0]
            raise InputError(
                f"cluster.snapshot: would need {len(needed):,} links, past the limit of "
                f"{MAX_FILES:,}; add {os.path.relpath(folder, here)} to cluster.snapshot.link"
            )
        return cls(here, trees, files, uses, is_local=False, needed_links=needed)

    def copy(self, writer: ExperimentWriter) -> Snapshot:
        """Write the snapshot. Its name is a hash of its content, so no later launch changes it."""
        folders = _folders_of(self.files, self.working_dir, self.trees)
        links = {*self.needed_links, *self._other_links(folders, writer.experiment.path)}
        scratch, digest = writer.lease.scratch(), hashlib.sha256()
        built = Snapshot(self._trees_in(scratch), ())
        for folder in sorted(folders):
            # A folder that only its owner may enter stays so.
            Path(str(built.copy_of(str(folder)))).mkdir(folder.stat().st_mode | 0o700, True, True)
        for path in sorted({*self.files, *links}):
            copy = Path(str(built.copy_of(str(path))))
            if path.is_file() and path in self.files:
                content = file_digest(shutil.copy(path, copy))
            else:
                # A link to a folder that is copied too must lead to the copy.
                is_inside = path.is_symlink() and (target := path.resolve()) in folders
                content = os.path.relpath(target, path.parent) if is_inside else str(path)
                copy.symlink_to(content)
            digest.update(repr((str(path), content)).encode())
        folder = writer.experiment.path / "code" / digest.hexdigest()[:10]
        folder.parent.mkdir(exist_ok=True)
        if not folder.exists():
            writer.lease.commit(scratch, folder)
        placed = Snapshot(self._trees_in(folder), ())
        filled = {parent for file in self.files for parent in file.parents}
        copies = (placed.copy_of(str(each)) for each in python_path() if each in filled)
        return Snapshot(
            placed.trees,
            tuple(filter(None, copies)),
            self.is_local,
            tuple(sorted(map(str, self.uses.named))),
            tuple(sorted(map(str, {*self.uses.read_in_place, *set(self.uses.code) - self.files}))),
        )

    def _other_links(self, folders: Set[Path], experiment: Path) -> Iterator[Path]:
        """The entries beside the copied files, which become links."""
        budget = MAX_FILES
        for folder in sorted(folders, key=lambda each: len(each.parts)):
            entries = (entry for entry in folder.iterdir() if entry.name != "__pycache__")
            for entry in (x for x in entries if x not in folders and x not in self.files):
                if (budget := budget - 1) < 0:
                    raise InputError(
                        f"{folder}: a snapshot of your code would need over {MAX_FILES:,} links to "
                        "the files beside it; move the data into a folder without code"
                    )
                # A link back into the experiment would make `cp -L` and `scp -r` go round for ever.
                if not experiment.is_relative_to(entry):
                    yield entry

    def _trees_in(self, folder: Path) -> tuple[tuple[str, str], ...]:
        names = [tree.name or "root" for tree in self.trees]
        unique = (f"{name}-{n}" if name in names[:n] else name for n, name in enumerate(names))
        pairs = zip(self.trees, unique, strict=True)
        return tuple((str(tree), str(folder / name)) for tree, name in pairs)


def _absolute(here: Path, path: str) -> Path:
    return Path(os.path.normpath(here / path))


def _is_in(path: Path, folders: Iterable[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def _trees(origin: Origin, code: Iterable[Path]) -> list[Path]:
    trees = [project_root(Path(origin.working_dir))]
    import_dirs = [*python_path(), *map(Path, origin.import_dirs)]
    for file in sorted(code):
        if not _is_in(file, trees):
            holders = (folder for folder in import_dirs if folder in file.parents)
            trees.append(max(holders, key=lambda each: len(each.parts), default=file.parent))
    return trees


def _folders_of(files: Iterable[Path], here: Path, trees: list[Path]) -> set[Path]:
    """The folders that the snapshot creates, and does not link."""
    parents = {
        parent for file in {file.parent for file in files} for parent in (file / "x").parents
    }
    return {each for each in (*parents, here, *here.parents, *trees) if _is_in(each, trees)}


def _files_in(
    tree: Path, settings: SnapshotSettings, uses: FileUsage, linked: list[Path]
) -> set[Path]:
    left_out = {*uses.data, *linked}
    listed = set(project_files(tree, settings.exclude, [*filter(Path.is_dir, left_out)]))
    ignored = set(source_files(tree, left_out)) - listed
    used = {file for file in uses.code if tree in file.parents and not _is_in(file, linked)}
    files = (listed | (ignored - excluded(tree, ignored, settings.exclude))) - left_out | used
    # Git lists a link to a folder as a file. One that holds used code is copied as a folder.
    return files - {parent for file in used for parent in file.parents}


def _named_paths(words: Iterable[str], here: Path, root: Path) -> Iterator[Path]:
    """What exists of the relative paths and globs among a command's words."""
    for word in sorted(words):
        if word and not word.startswith(("/", "~")):
            is_literal = os.path.exists(here / word)  # noqa: PTH110
            found = [word] if is_literal else glob.glob(word, root_dir=here, recursive=True)  # noqa: PTH207
            for path in (_absolute(here, each) for each in found):
                if not path.is_relative_to(root):
                    raise InputError(
                        f"{word}: is outside {root}, and jobs start in a copy of that; "
                        f"write it as {_absolute(here, word)}"
                    )
                if is_literal or not path.name.startswith("."):
                    yield path


def _links_to(named: Iterable[Path], files: Set[Path], folders: Set[Path], here: Path) -> set[Path]:
    """The fewest links that make each named path whole, beside the copied files."""

    def left_out_of(path: Path) -> Iterator[Path]:
        if path not in folders:
            # A virtual environment's Python works only inside its whole folder.
            yield next(each for each in (path, *path.parents) if each.parent in folders)
        elif not here.is_relative_to(path):
            for entry in path.iterdir():
                if not entry.name.startswith((".", "__pycache__")):
                    yield from left_out_of(entry)

    return {link for path in named for link in left_out_of(path)} - files


def _missing_paths(settings: SnapshotSettings, here: Path, trees: list[Path]) -> Iterator[str]:
    for key, paths in (("include", settings.include), ("link", settings.link)):
        for path in paths:
            if not (_absolute(here, path).exists() and _is_in(_absolute(here, path), trees)):
                yield f"cluster.snapshot.{key}={path}: is not in {trees[0]}; check the path"


def _refuse_too_large(files: Collection[Path], root: Path, megabytes: float) -> None:
    way_out = "leave it out with cluster.snapshot.exclude"
    if len(files) > MAX_FILES:
        raise InputError(
            f"cluster.snapshot: {root} has {len(files):,} files, past the limit of "
            f"{MAX_FILES:,}; if some folder is not code, {way_out}"
        )
    sizes: Counter[str] = Counter()
    for file in filter(Path.is_file, files):
        top = file.relative_to(root).parts[0] if root in file.parents else str(file.parent)
        sizes[top] += file.stat().st_size
    if sizes.total() > megabytes * 1e6:
        largest = ", ".join(f"{name} ({format_bytes(size)})" for name, size in sizes.most_common(3))
        raise InputError(
            f"cluster.snapshot.max_megabytes={megabytes:g}: the code in {root} takes "
            f"{format_bytes(sizes.total())}, most of it in {largest}; {way_out}, or raise the limit"
        )
