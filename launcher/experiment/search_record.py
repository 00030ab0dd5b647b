"""search.json: what a search was asked to do, and the trials that it has drawn."""

import stat
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from launcher.config.sources import text_without_secrets
from launcher.errors import InputError
from launcher.experiment.files import read_versioned, to_json
from launcher.experiment.folder import Experiment, ExperimentWriter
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


def copy_configs(writer: ExperimentWriter, origin: Origin, files: Collection[Path]) -> list[str]:
    """Copy the config files from which later trials are composed, so that edits change nothing.

    A copy has its original's permissions, and references in place of its secrets.
    """
    scratch, target = writer.lease.scratch(), writer.experiment.path / "conf"
    scratch.mkdir()
    for number, folder in enumerate(map(Path, origin.config_dirs)):
        copies = scratch / str(number)
        for name in [Path(), *(x.relative_to(folder) for x in files if x.is_relative_to(folder))]:
            # A defaults list may reach out of the folder, where the copy has no place.
            if ".." not in name.parts:
                _copy(folder, copies, name)
    if target.exists():
        writer.lease.remove(target)
    writer.lease.commit(scratch, target)
    return [f"conf/{number}" for number in range(len(origin.config_dirs))]


def _copy(folder: Path, copies: Path, name: Path) -> None:
    """Copy a file or a folder, with the folders above it, keeping them writable by the owner."""
    for part in [*reversed(name.parents), name]:
        mode = stat.S_IMODE((folder / part).stat().st_mode)
        if (folder / part).is_dir():
            (copies / part).mkdir(mode | stat.S_IRWXU, exist_ok=True)
        else:
            (copies / part).touch(mode | stat.S_IWUSR)
            (copies / part).write_text(text_without_secrets(folder, part.as_posix()), "utf-8")
            with suppress(OSError):  # a mounted bucket has one mode for all its files
                (copies / part).chmod(mode)
