"""Telling a run's inputs from its outputs, and whether the inputs are still as recorded."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from launcher.config import remote
from launcher.config.schema import Config
from launcher.experiment.fingerprints import WEIGHTS, Fingerprints, is_quick_to_read
from launcher.experiment.folder import Experiment
from launcher.experiment.origin import Origin
from launcher.experiment.project_files import is_source
from launcher.experiment.run import RunFolder
from launcher.experiment.spec import RunSpec

# A key or flag with one of these words names where a program writes.
OUTPUT_WORDS = {
    *("o", "out", "output", "outputs", "outdir", "outfile", "save", "savedir", "dest", "export"),
    *("log", "logs", "logdir", "logfile", "logging", "result", "results", "report", "dump"),
    *("cache", "tmp", "temp", "work", "workdir", "tensorboard", "wandb", "destination"),
}
# With these, a folder is written to and a file is read.
CHECKPOINT_WORDS = {"checkpoint", "checkpoints", "ckpt", "run", "exp", "experiment"}
# In a config file or a shell script, a path is an input if it or its key has one of these.
DATA_WORDS = {
    *("data", "datadir", "dataroot", "dataset", "datasets", "corpus", "input", "inputs", "vocab"),
    *("labels", "annotations", "manifest"),
}
SPLIT_KEY = re.compile(r"(train|val|valid|validation|dev|test|eval)[-_](files?|path|csv|set)$")
WORD_IN_LINE = re.compile(r"""([\w./@+~-]+)(["']?[ \t]*[:=])?""")
# As in `${paths.root}/data` or `$ROOT/data`, where it most often stands for the project.
LEADING_VARIABLE = re.compile(r"\$(\{[^}]*\}|\w+)/")
MAX_PATH_LENGTH = 255


def data_named_in(text: str, working_dir: Path) -> Iterator[Path]:
    """The inputs that a config file or shell script names. No run may use one, so none is large."""
    for line in text.splitlines():
        words = WORD_IN_LINE.findall(LEADING_VARIABLE.sub("./", line.partition("#")[0]))
        key = ""
        for (before, _), (word, assigns) in itertools.pairwise([("", ""), *words]):
            key = word if assigns else before if re.match(r"--?\w", before) else key
            if not assigns and _names_data(key, word) and (path := _input(key, word, working_dir)):
                yield from [path] * is_quick_to_read(path)


def data_among(values: Iterable[tuple[str, str]], working_dir: str) -> Iterator[str]:
    """The inputs among a config's texts, by key: files, and folders that are named like data."""
    for key, word in values:
        name = key.rstrip(".0123456789").rpartition(".")[2]
        if path := _input(name, word, Path(working_dir)):
            is_data = _names_data(key, word) and is_quick_to_read(path)
            yield from [str(path)] * bool(is_data or os.path.isfile(path))  # noqa: PTH113


def _names_data(key: str, word: str) -> bool:
    return bool(SPLIT_KEY.search(key) or DATA_WORDS & _words_of(f"{key} {word}"))


def _input(key: str, word: str, working_dir: Path) -> Path | None:
    """The path that a word names, unless that is missing, an output, code or the whole project."""
    if not may_be_a_path(word):
        return None
    path = Path(os.path.normpath(working_dir / os.path.expanduser(word)))  # noqa: PTH111
    if not os.path.exists(path):  # noqa: PTH110
        return None
    is_output = names_an_output(key, path.is_dir()) or working_dir.is_relative_to(path)
    is_code = is_source(path) or os.path.exists(path / "__init__.py")  # noqa: PTH110
    return None if is_output or is_code else path


def fingerprints_for(config: Config, working_dir: str) -> Fingerprints:
    """Fingerprints that skip what `ignore_changes` matches, as a relative path or as a name."""
    patterns = [os.path.normpath(Path(working_dir, each)) for each in config.ignore_changes]
    names = [each for each in config.ignore_changes if "/" not in each]

    def is_ignored(name: str) -> bool:
        path = Path(name.removeprefix(WEIGHTS))
        return any(fnmatchcase(path.name, each) for each in names) or any(
            fnmatchcase(str(part), each) for each in patterns for part in (path, *path.parents)
        )

    cache_dir = Path(config.cache_dir) if config.cache_dir else None
    return Fingerprints(cache_dir, is_ignored if patterns else lambda name: False)


def changed_inputs(run: RunFolder, spec: RunSpec, origin: Origin, has_begun: bool) -> list[str]:
    """What the run reads that is no longer as its version has it. Weights are read only once."""
    experiment = Experiment(run.path.parents[1])
    if not experiment.exists:
        return []
    recorded = experiment.file_versions()[origin.version - 1]
    config, inputs = spec.config, spec.inputs(origin.working_dir)
    names = [*inputs.data, *(origin.snapshot.read_in_place if origin.snapshot else ())]
    if config.cluster.is_queued and inputs.command:
        names = [name for name in names if Path(name).exists()]  # a job may not see the project
    read = {
        name: recorded.get(name)
        for name in names
        if not (has_begun and name.startswith(WEIGHTS)) and not origin.holds_copy_of(name)
    }
    return fingerprints_for(config, origin.working_dir).changes(read)


def local_paths(names: Sequence[str]) -> list[Path]:
    """Those of some inputs or outputs that are on this machine's disks."""
    paths = (name.removeprefix(WEIGHTS) for name in names)
    return [Path(path) for path in paths if path.startswith("/") and not remote.is_address(path)]


def names_an_output(key: str, is_folder: bool) -> bool:
    """Whether a key or flag is named like a place that a program writes to."""
    words = _words_of(key)
    is_loaded = words & {"load", "init", "from", "pretrained", "resume", "input", "data", "dataset"}
    return bool(words & OUTPUT_WORDS or (is_folder and words & CHECKPOINT_WORDS and not is_loaded))


def may_be_a_path(word: str) -> bool:
    is_number = re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?", word)
    is_plain = 0 < len(word.encode(errors="replace")) <= MAX_PATH_LENGTH and word.isprintable()
    return is_plain and not is_number and not remote.is_address(word) and "${" not in word


def _words_of(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def is_own_program(path: Path) -> bool:
    """Whether a file is an executable script that no environment or system has installed."""
    is_in_a_project = (path.parent.parent / ".git").exists()
    if path.parent.name in ("bin", "sbin") and path.suffix == "" and not is_in_a_project:
        return False
    try:
        with path.open("rb") as file:
            return file.read(2) == b"#!"
    except OSError:
        return False
