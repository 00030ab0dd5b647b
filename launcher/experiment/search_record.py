"""search.json: what a search was asked to do, and the trials that it has drawn."""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from launcher.errors import InputError
from launcher.experiment.files import read_versioned, to_json
from launcher.experiment.folder import RECORD, Experiment, ExperimentWriter
from launcher.experiment.origin import Origin

FORMAT_VERSION = 1
FILE = "search.json"


@dataclass(frozen=True)
class Trial:
    params: dict[str, float | int | str]
    run: str | None  # the folder's name; trials that drew the same point share one
    problems: list[str] = field(default_factory=list)  # why it has no run


@dataclass
class SearchRecord:
    origin: Origin
    overrides: list[str]
    space: str  # a digest of all that decides what a trial means
    config_dirs: list[str]  # copies of the user's, inside the experiment
    found_files: dict[str, list[str]]
    settings: dict[str, Any]  # the `search` section, which a resume may change
    trials: list[Trial]

    @classmethod
    def read(cls, experiment: Experiment) -> Self | None:
        file = experiment.path / FILE
        try:
            record = read_versioned(file, FORMAT_VERSION)
            record["trials"] = [Trial(**trial) for trial in record["trials"]]
            record["origin"] = Origin.from_json(record["origin"])
            return cls(**record)
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{file}: is damaged ({error}); restore it") from None

    def write(self, writer: ExperimentWriter) -> None:
        text = to_json({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1)
        writer.lease.write(writer.experiment.path / FILE, text)


def copy_configs(writer: ExperimentWriter, origin: Origin) -> list[str]:
    """Later trials are composed from these copies, so editing the originals changes nothing."""
    scratch, target = writer.lease.scratch(), writer.experiment.path / "conf"
    scratch.mkdir()
    for number, folder in enumerate(origin.config_dirs):
        (scratch / str(number)).mkdir()
        for file in _yaml_files(folder):
            copy = scratch / str(number) / file.relative_to(folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(file.read_bytes())
    if target.exists():
        writer.lease.remove(target)
    writer.lease.commit(scratch, target)
    return [f"conf/{number}" for number in range(len(origin.config_dirs))]


def _yaml_files(root: str) -> Iterator[Path]:
    for folder, folders, files in os.walk(root, followlinks=True):
        # A config folder may be a whole project, with experiments and a venv inside.
        if {RECORD, ".lease", "pyvenv.cfg"} & {*files, *folders}:
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths = (Path(folder, name) for name in files if name.endswith(".yaml"))
        yield from filter(Path.is_file, paths)
