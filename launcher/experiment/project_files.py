"""Which files of a project are code, config files or secrets, and which ones git would list."""

import os
import re
import shutil
import subprocess
import tempfile
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from launcher.config.override_lines import HINTS
from launcher.config.secrets import is_secret_name
from launcher.config.sources import yaml_holds_secrets
from launcher.errors import InputError

CODE_ENDINGS = (".py", ".sh", ".bash")
CONFIG_ENDINGS = (".yaml", ".yml", ".toml", ".cfg", ".ini", ".conf", ".gin", ".jsonnet")
# JSON is as often data or a result, so it counts as a config file only under such a name.
CONFIG_NAME = re.compile(r"conf|cfg|setting|param|option", re.IGNORECASE)
# A larger file is data, whatever its ending.
MAX_SOURCE_BYTES = 2**21
SECRETS = (".env", ".env.*", "*.env", ".envrc", ".netrc", "*.pem", "*.key", "id_rsa*", "id_ed25519")
SECRET_NAME = re.compile(r"secret|credential|passw", re.IGNORECASE)
# A key and its value, as config files and shells write them. A value with a $ only refers to one.
ASSIGNMENT = re.compile(r"""([\w-]+)["']?[ \t]*[:=][ \t]*["']?(?=([^\s"',}#]+))""")
FLAG = re.compile(r"""(--[\w-]+)["']?[ \t,]+["']?([^\s"',\]-][^\s"',\]]*)""")
SECRET_IN_TEXT = re.compile(r"://[^:/@\s]*:[^$/\s][^/\s]*@|\bBearer [^$\s]{8}")
NO_VALUE = re.compile(r"\$.*|null|none|~|\?\?\?|true|false|[{\[<].*|\d{1,10}", re.IGNORECASE)
# Programs write their own YAML into these.
OUTPUT_FOLDERS = (
    *("outputs", "multirun", "logs", "lightning_logs", "wandb", "mlruns", "runs", "results"),
    "checkpoints",
)
DATA_ENDINGS = (
    *("arrow", "bin", "ckpt", "flac", "gz", "h5", "hdf5", "mp3", "mp4", "npy", "npz", "onnx"),
    *("parquet", "pt", "pth", "safetensors", "tar", "tfrecord", "wav", "zip", "zst"),
)
# A folder that holds one of these is an environment or an experiment.
MARKERS = ("pyvenv.cfg", "conda-meta", ".lease")
LISTING_SECONDS = 60
MAX_WALKED_ENTRIES = 200_000


def project_root(folder: Path) -> Path:
    """The top of the repository that a folder is in, or else the folder itself."""
    top = _repository_of(folder) if shutil.which("git") else None
    return folder if top is None or top == Path.home() else top


def is_environment_or_experiment(names: Iterable[str]) -> bool:
    """Whether a folder with these entries is a Python environment or an experiment."""
    return not set(MARKERS).isdisjoint(names)


def is_config(file: Path) -> bool:
    is_named_so = CONFIG_NAME.search(f"{file.parent.name}/{file.stem}")
    return file.suffix in CONFIG_ENDINGS or (file.suffix == ".json" and bool(is_named_so))


def is_source(file: Path) -> bool:
    """Whether this is code or a config file, going by its name."""
    return file.suffix in CODE_ENDINGS or is_config(file)


def holds_secrets(file: Path) -> bool:
    """Whether a file is named like a store of secrets, or is a config file that sets one."""
    if any(map(file.match, SECRETS)) or SECRET_NAME.search(file.stem):
        return True
    if file.suffix == ".py" or not (is_source(file) or file.suffix == ".json"):
        return False
    text = read_source(file)
    is_parsed = file.suffix in (".yaml", ".yml", ".json") and HINTS.search(text)
    if SECRET_IN_TEXT.search(text) or (is_parsed and yaml_holds_secrets(file)):
        return True
    assignments = [*ASSIGNMENT.findall(text), *FLAG.findall(text)]
    return any(is_secret_name(key) and not NO_VALUE.fullmatch(value) for key, value in assignments)


def read_source(file: Path) -> str:
    """A file's text, or nothing if it cannot be read or is too large to be code."""
    try:
        is_small = file.stat().st_size <= MAX_SOURCE_BYTES
        return file.read_text("utf-8-sig", errors="replace") if is_small else ""
    except OSError:
        return ""


def source_files(root: Path, left_out: Collection[Path] = ()) -> Iterator[Path]:
    """The code and config files under a folder, ignored ones too, nearest first.

    A home folder or a data set may be endless, so the search ends after `MAX_WALKED_ENTRIES`.
    """
    waiting, walked = deque([(root, False)]), 0
    while waiting and walked < MAX_WALKED_ENTRIES:
        folder, is_output = waiting.popleft()
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError:
            continue
        walked += len(entries)
        if folder != root and is_environment_or_experiment(entry.name for entry in entries):
            continue
        is_output &= not any(entry.name == "__init__.py" for entry in entries)
        for entry in entries:
            if entry.name.startswith(".") or entry.name in ("__pycache__", "node_modules"):
                continue
            if entry.is_dir(follow_symlinks=False):
                # In conf/, such a name is a config group's.
                is_group = CONFIG_NAME.search(folder.name)
                is_next_output = is_output or (entry.name in OUTPUT_FOLDERS and not is_group)
                if (path := folder / entry.name) not in left_out:
                    waiting.append((path, is_next_output))
            elif entry.name.endswith((*CODE_ENDINGS, *CONFIG_ENDINGS, ".json")) and not is_output:
                is_small = entry.is_file() and entry.stat().st_size <= MAX_SOURCE_BYTES
                if is_small and is_source(path := folder / entry.name) and path not in left_out:
                    yield path


def excluded(root: Path, files: Collection[Path], patterns: Sequence[str]) -> set[Path]:
    """Those of the files under a folder that match patterns like those of .gitignore."""
    if not patterns:
        return set()
    with tempfile.TemporaryDirectory() as empty:
        _git(root, "init", "--quiet", "--bare", "--template=", empty)
        rules = [f"--exclude={pattern}" for pattern in patterns]
        place = [f"--git-dir={empty}", "--work-tree=."]
        names = _list(root, "--others", "--ignored", "--directory", *rules, place=place)
    matched = {root / name for name in names}
    return {file for file in files if not matched.isdisjoint([file, *file.parents])}


def project_files(root: Path, exclude: Sequence[str], left_out: Sequence[Path]) -> Iterator[Path]:
    """What git would list, without data files. Untracked files count, unless they are hidden."""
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
