"""Which files of a folder are its code. Git reads the ignore rules, in a repository or not."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from launcher.errors import InputError

SECRETS = (".env", ".env.*", "*.env", ".envrc", ".netrc", "*.pem")
DATA_ENDINGS = (
    *("arrow", "bin", "ckpt", "flac", "gz", "h5", "hdf5", "mp3", "mp4", "npy", "npz", "onnx"),
    *("parquet", "pt", "pth", "safetensors", "tar", "tfrecord", "wav", "zip", "zst"),
)
# A folder that holds one of these is an environment or an experiment.
MARKERS = ("pyvenv.cfg", "conda-meta", ".lease")
LISTING_SECONDS = 60


def project_root(folder: Path) -> Path:
    """The top of the repository that a folder is in, or else the folder itself."""
    top = _repository_of(folder)
    return folder if top is None or top == Path.home() else top


def project_files(root: Path, exclude: Sequence[str], left_out: Sequence[Path]) -> Iterator[Path]:
    """Uncommitted and untracked files count too, unless they are hidden."""
    inside = (each.relative_to(root) for each in left_out if root in each.parents)
    anchored = ("/" + re.sub(r"([][*?\\ ])", r"\\\1", str(each)) for each in inside)
    patterns = ["__pycache__", *(f"*.{ending}" for ending in DATA_ENDINGS), *SECRETS, *exclude]
    rules = [f"--exclude={pattern}" for pattern in [*patterns, *anchored]]
    untracked = ["--others", "--exclude-standard", "--exclude=.*", *rules]
    if _repository_of(root):
        names = _list(root, "--cached") - _list(root, "--cached", "--ignored", *rules)
        names |= _list(root, *untracked)
    else:
        with tempfile.TemporaryDirectory() as empty:
            _git(root, "init", "--quiet", "--bare", "--template=", empty)
            names = _list(root, *untracked, place=[f"--git-dir={empty}", "--work-tree=."])

    folders = {parent for name in names for parent in Path(name).parents[:-1]}
    marked = {each for each in folders if any((root / each / name).exists() for name in MARKERS)}
    for name in sorted(names):
        if not marked.isdisjoint(Path(name).parents):
            continue
        if (path := root / name).is_symlink() or path.is_file():
            yield path
        elif (path / ".git").exists():  # a submodule, or another repository
            yield from project_files(path, exclude, left_out)


def _repository_of(folder: Path) -> Path | None:
    found = _git(folder, "rev-parse", "--show-cdup")
    up = found.stdout.decode().strip()
    if found.returncode or (up and _git(folder, "check-ignore", "--quiet", ".").returncode == 0):
        return None
    return Path(os.path.normpath(folder / up))


def _list(root: Path, *options: str, place: Sequence[str] = ()) -> set[str]:
    listed = _git(root, *place, "ls-files", "-z", *options)
    if listed.returncode:
        raise InputError(f"{root}: git cannot list it: {os.fsdecode(listed.stderr).strip()}")
    return set(os.fsdecode(listed.stdout).split("\0")[:-1])


def _git(folder: Path, *words: str) -> subprocess.CompletedProcess[bytes]:
    try:
        command = ["git", "-C", str(folder), *words]
        return subprocess.run(command, capture_output=True, timeout=LISTING_SECONDS)
    except FileNotFoundError:
        raise InputError("cluster: a snapshot of your code needs git; install it") from None
    except subprocess.TimeoutExpired:
        raise InputError(
            f"{folder}: has too many files to list for a snapshot; launch from your project's "
            "folder, or add to cluster.snapshot.exclude"
        ) from None
