"""jobs/: what was handed to a scheduler.

    jobs/<array>/array.json      jobs of one size, and the runs of each; written before it is sent
                 code.sh         leads a job into the snapshot
                 <index>/        where the hosts of one job meet, and how it last ended

A run's status names its job by a ticket, "<array>.<index>". No other job will touch it.
"""

import dataclasses
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from launcher.config.cluster import QueueSettings
from launcher.config.hardware import Resources
from launcher.config.schema import kinds
from launcher.errors import InputError
from launcher.experiment.files import read_versioned, to_json, write_atomically
from launcher.experiment.folder import Experiment
from launcher.experiment.mounts import read_shared

FORMAT_VERSION = 1
RECORD = "array.json"
MAX_SLUG_LENGTH = 30  # Kubernetes allows 63 characters, with all that JobSet appends


@dataclass(frozen=True)
class JobArray:
    folder: Path
    name: str  # by which the scheduler knows it, even if its id never reached us
    settings: QueueSettings
    resources: Resources
    runs: Sequence[Sequence[str]]  # the folders' names, for each job
    is_search: bool = False  # its jobs draw trials until the budget is spent
    id: str | None = None  # None until the scheduler has accepted it

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            record = read_versioned(folder / RECORD, FORMAT_VERSION)
            settings = record["settings"]
            if schema := kinds()["cluster"].get(settings["kind"]):
                record["settings"] = schema.model_validate(settings)
            else:  # its package is not installed here, so only the files can be asked
                record["settings"] = QueueSettings.model_construct(**settings)
            record["resources"] = Resources(**record["resources"])
            return cls(folder, **record)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{folder / RECORD}: cannot be read ({error}); restore it") from None

    def write(self) -> None:
        own = {"settings": self.settings.model_dump(), "resources": vars(self.resources)}
        record = {"format_version": FORMAT_VERSION, **vars(self), **own}
        del record["folder"]
        write_atomically(self.folder / RECORD, to_json(record))

    def accepted_as(self, id: str) -> Self:
        accepted = dataclasses.replace(self, id=id)
        accepted.write()
        return accepted

    @property
    def experiment(self) -> Experiment:
        return Experiment(self.folder.parents[1])

    @property
    def jobs(self) -> list["Job"]:
        return [Job(self, index) for index in range(len(self.runs))]

    @property
    def code_file(self) -> Path:
        return self.folder / "code.sh"

    @property
    def ended_file(self) -> Path:
        """Once it exists, nobody asks the scheduler about this array again."""
        return self.folder / "ended"


@dataclass(frozen=True)
class Job:
    array: JobArray
    index: int

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(JobArray.read(folder.parent), int(folder.name))

    @property
    def ticket(self) -> str:
        return f"{self.array.folder.name}.{self.index}"

    @property
    def folder(self) -> Path:
        return self.array.folder / str(self.index)

    @property
    def log_file(self) -> Path:
        """What the set-up lines and the scheduler print, where that goes to a file."""
        return self.array.folder / f"log-{self.index}.txt"

    def exit_status(self) -> int | None:
        """The job's script leaves it, since a scheduler soon forgets."""
        try:
            return int(read_shared(self.folder / "exit"))
        except (OSError, ValueError):
            return None


def job_arrays(experiment: Experiment) -> list[JobArray]:
    folders = (file.parent for file in experiment.path.glob(f"jobs/*/{RECORD}"))
    return [JobArray.read(each) for each in sorted(folders, key=lambda folder: int(folder.name))]


def next_array_number(experiment: Experiment) -> int:
    return max((int(each.name) for each in experiment.path.glob("jobs/[0-9]*")), default=0) + 1


def array_name(folder: Path, storage: str | None) -> str:
    """`storage` tells apart file systems that are mounted at the same path."""
    slug = re.sub(r"[^a-z0-9]+", "-", folder.parents[1].name.lower()).strip("-")
    slug = slug if slug[:1].isalpha() else f"launcher-{slug}"
    place = repr((str(folder), storage)).encode()
    return f"{slug[:MAX_SLUG_LENGTH].rstrip('-')}-{hashlib.sha256(place).hexdigest()[:8]}"
