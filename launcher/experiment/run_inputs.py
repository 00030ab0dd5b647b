"""Telling a run's inputs from its outputs, and whether the inputs are still as recorded."""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from launcher.config import remote
from launcher.config.cluster import Queue
from launcher.config.schema import Config
from launcher.experiment.fingerprints import WEIGHTS, Fingerprints
from launcher.experiment.folder import Experiment
from launcher.experiment.origin import Origin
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


def fingerprints_for(config: Config, working_dir: str) -> Fingerprints:
    """They pass over what `ignore_changes` matches, as a path from the working folder or a name."""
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
    """What the run reads that is no longer as its version has it. First weights are read once."""
    experiment = Experiment(run.path.parents[1])
    if not experiment.exists:
        return []
    recorded = experiment.file_versions()[origin.version - 1]
    config, inputs = spec.config, spec.inputs(origin.working_dir)
    names = [*inputs.data, *(origin.snapshot.read_in_place if origin.snapshot else ())]
    if isinstance(config.cluster, Queue) and inputs.words:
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
    words = set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower()))
    is_loaded = words & {"load", "init", "from", "pretrained", "resume", "input", "data", "dataset"}
    return bool(words & OUTPUT_WORDS or (is_folder and words & CHECKPOINT_WORDS and not is_loaded))
