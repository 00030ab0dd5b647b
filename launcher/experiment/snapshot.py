"""code/: the copy of the user's code that queued jobs run."""

import hashlib
import os
import shutil
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from launcher.config.cluster import SnapshotSettings
from launcher.config.values import spell_bytes
from launcher.errors import InputError, refuse
from launcher.experiment import libraries
from launcher.experiment.folder import ExperimentWriter
from launcher.experiment.origin import Origin, Snapshot, file_digest
from launcher.experiment.project_files import project_files, project_root
from launcher.experiment.snapshot_links import links_to, named_paths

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
        here, import_dirs = Path(origin.working_dir), libraries.python_path()
        imported = libraries.imported_files(uses.code, [here, *import_dirs])
        root = project_root(here)
        code = {*uses.code, *(file for file in imported if root not in file.parents)}
        trees = _trees(root, [*import_dirs, *map(Path, origin.import_dirs)], code)
        refuse(_missing_paths(settings, here, trees))
        files = _files(here, trees, settings, uses)
        _refuse_too_large(files, root, settings.max_megabytes)
        refuse(_uncopied_code(code, files, here))
        links = _links(here, root, files, settings, uses)
        filled = {folder for file in files for folder in file.parents}
        python_path = [each for each in import_dirs if _is_in(each, trees) and each in filled]
        return cls(here, trees, sorted(files), sorted(links), python_path)

    def copy(self, writer: ExperimentWriter) -> Snapshot:
        """Named by its content, so that a later launch changes nothing under a queued job."""
        scratch, digest = writer.lease.scratch(), hashlib.sha256()
        built = self._placed(scratch)
        Path(str(built.copy_of(str(self.working_dir)))).mkdir(parents=True)
        links = set(self.links)
        for path in [*self.files, *self.links]:
            copy = Path(str(built.copy_of(str(path))))
            copy.parent.mkdir(parents=True, exist_ok=True)
            if path.is_file() and path not in links:
                content = file_digest(shutil.copy(path, copy))
            else:
                # A link to a folder that is copied too must lead to the copy.
                target = path.resolve()
                inside = path not in links and any(target in f.parents for f in self.files)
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


def _trees(root: Path, import_dirs: list[Path], code: Iterable[Path]) -> list[Path]:
    """The project, and any other folder that the task takes code from."""
    trees = [root]
    for file in sorted(code):
        if not _is_in(file, trees):
            holders = (folder for folder in import_dirs if folder in file.parents)
            trees.append(max(holders, key=lambda each: len(each.parts), default=file.parent))
    return trees


def _files(here: Path, trees: list[Path], settings: SnapshotSettings, uses: Uses) -> set[Path]:
    left_out = [*uses.folders, *(_absolute(here, path) for path in settings.link)]
    files = {file for tree in trees for file in project_files(tree, settings.exclude, left_out)}
    files -= set(uses.inputs)
    for path in (_absolute(here, path) for path in settings.include):
        files |= set(filter(Path.is_file, [path, *path.rglob("*")]))
    return files


def _links(
    here: Path, root: Path, files: set[Path], settings: SnapshotSettings, uses: Uses
) -> set[Path]:
    named = list(named_paths(uses.words, here))
    refuse(
        f"{word}: is outside {root}, and jobs start in a copy of that; "
        f"write it as {_absolute(here, word)}"
        for word in dict.fromkeys(word for word, path in named if not path.is_relative_to(root))
    )
    asked = (_absolute(here, path) for path in settings.link)
    links = links_to([*asked, *(path for _, path in named)], files, here)
    if len(links) > MOST_FILES:
        folder = Counter(link.parent for link in links).most_common(1)[0][0]
        raise InputError(
            f"cluster.snapshot: would need {len(links):,} links, past the limit of {MOST_FILES:,}; "
            f"add {os.path.relpath(folder, here)} to cluster.snapshot.link"
        )
    return links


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
