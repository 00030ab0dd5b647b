"""A run's origin.json: where its configs and code were found, and how it was launched."""

import dataclasses
import filecmp
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from launcher.config.context import Waiting
from launcher.config.targets import allow_imports_from
from launcher.experiment.startup import sitecustomize

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Snapshot:
    """Where the copy of the user's code is."""

    trees: tuple[tuple[str, str], ...]  # each original folder, and its copy
    python_path: tuple[str, ...]  # the copies of what Python would otherwise import in place
    # A local program starts in the original folder, and a queued one in the copy.
    is_local: bool = False
    named: tuple[str, ...] = ()  # the code and config files that a script's command names
    read_in_place: tuple[str, ...] = ()  # those that a local program opens past the copy

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        fields = _with_tuples(record)
        fields["trees"] = tuple(map(tuple, record["trees"]))
        return cls(**fields)

    def copy_of(self, path: str) -> str | None:
        for original, copy in self.trees:
            if Path(path).is_relative_to(original):
                return str(copy / Path(path).relative_to(original))
        return None

    def with_original_paths(self, text: str) -> str:
        """The text, naming the user's own files in place of their copies."""
        for original, copy in self.trees:
            text = text.replace(f"{copy}/", f"{original.rstrip('/')}/")
        return text


@dataclass(frozen=True)
class Origin:
    """Where a launch found the user's configs and code."""

    working_dir: str
    config_dirs: tuple[str, ...] = ()
    config_name: str = "config"
    snapshot: Snapshot | None = None
    version: int = 1  # of the code and inputs, as experiment.json counts them
    app_command: tuple[str, ...] = ()  # what followed `--`, without the overrides

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        snapshot = record["snapshot"] and Snapshot.from_json(record["snapshot"])
        return cls(
            record["working_dir"],
            tuple(record["config_dirs"]),
            record["config_name"],
            snapshot if snapshot and Path(snapshot.trees[0][1]).is_dir() else None,
            record.get("version", 1),
            tuple(record.get("app_command", ())),
        )

    def with_snapshot(self, snapshot: Snapshot | None) -> Self:
        return dataclasses.replace(self, snapshot=snapshot)

    @property
    def code_key(self) -> object:
        """A key that is equal for runs whose code one warm worker can serve.

        The worker that has checked a local sweep imported the same version as its snapshot holds.
        """
        return self.with_snapshot(None) if self.snapshot and self.snapshot.is_local else self

    def in_snapshot(self, path: str) -> str:
        """The snapshot's copy of an absolute path, if it has one."""
        copy = self.snapshot and self.snapshot.copy_of(path)
        return copy if copy and os.path.exists(copy) else path  # noqa: PTH110

    def holds_copy_of(self, file: str) -> bool:
        """Whether the run is unaffected by a change to this file."""
        if self.snapshot is None or (
            self.snapshot.is_local and file in self.snapshot.read_in_place
        ):
            return False
        copy = Path(self.in_snapshot(file))
        return copy.is_file() and copy.resolve() != Path(file).resolve()

    @property
    def flags(self) -> list[str]:
        """The command-line flags that lead to the same configs."""
        words = [word for folder in self.config_dirs for word in ("--config-dir", folder)]
        return words + (["--config-name", self.config_name] if self.config_name != "config" else [])

    @property
    def start_dir(self) -> str:
        is_in_place = self.snapshot is None or self.snapshot.is_local
        return self.working_dir if is_in_place else self.in_snapshot(self.working_dir)

    @property
    def import_dirs(self) -> list[str]:
        beside = (each for folder in self.config_dirs for each in (folder, Path(folder).parent))
        return list(dict.fromkeys(self.in_snapshot(str(x)) for x in (self.working_dir, *beside)))

    def enter(self) -> None:
        """Make this process, and those that it starts, use this code and this working folder."""
        if self.snapshot and self.snapshot.is_local:
            sitecustomize.redirect_imports(self.snapshot.trees)
            os.environ.update(self.environment)
        allow_imports_from(self.import_dirs)
        with suppress(OSError):
            os.chdir(self.start_dir)

    def in_command(self, word: str) -> str:
        """A word of a script's command, leading to the snapshot's copy of a file that it names.

        A local program gets the name of a config file as it was typed, until that file is edited.
        """
        if not (self.snapshot and self.snapshot.is_local):
            return self.in_snapshot(word)
        key, equals, value = word.rpartition("=")
        file = os.path.normpath(Path(self.working_dir, value))
        if file not in self.snapshot.named or (copy := self.in_snapshot(file)) == file:
            return word
        is_program = file.endswith(".py") and not equals
        is_edited = not (Path(file).is_file() and filecmp.cmp(file, copy))
        return key + equals + copy if is_program or is_edited else word

    @property
    def environment(self) -> dict[str, str]:
        """What makes a worker, and a script that it starts, import the snapshot."""
        if self.snapshot is None:
            return {}
        folders, variables = list(self.snapshot.python_path), {}
        if self.snapshot.is_local:
            folders.insert(0, str(Path(sitecustomize.__file__).parent))
            variables[sitecustomize.VARIABLE] = json.dumps(self.snapshot.trees)
        if folders:
            folders += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
            variables["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(folders))
        return variables


@dataclass(frozen=True)
class Resume:
    """A resume that changed what a run computes, after the run had saved something."""

    after_steps: int | None  # None if the run had finished
    overrides: tuple[str, ...]


@dataclass(frozen=True)
class Provenance:
    """The content of a run's origin.json."""

    origin: Origin
    overrides: tuple[str, ...] = ()  # those that give its config as it is now
    swept: tuple[str, ...] = ()  # those of them that a sweep chose
    data: Mapping[str, Any] | None = None  # how many examples, and which prepared data
    launch: int | None = None  # which of the experiment's commands made it, from 0
    earlier_versions: tuple[int, ...] = ()  # under which it got as far as it had
    has_unsteady_inputs: bool = False  # one of them changed while it ran
    resumes: tuple[Resume, ...] = ()
    first_overrides: tuple[str, ...] = ()  # with resumes: those that it was launched with
    interpolations: Mapping[str, Any] | None = None  # by key, as they were before resolving
    stop_after_steps: int | None = None  # set by --resume-at
    waiting: Waiting | None = None  # until it starts, if it was queued behind another experiment
    has_waited: bool = False  # its config was settled after its folder had been named
    chosen: Mapping[str, str] | None = None  # the run's folder for each ${best:...}

    def to_json(self) -> dict[str, Any]:
        record = dataclasses.asdict(self)
        return {"format_version": FORMAT_VERSION, **record.pop("origin"), **record}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        names = {each.name for each in dataclasses.fields(cls)}
        fields = _with_tuples({name: x for name, x in record.items() if name in names})
        fields["resumes"] = tuple(
            Resume(each["after_steps"], tuple(each["overrides"]))
            for each in record.get("resumes", ())
        )
        fields["waiting"] = Waiting(**record["waiting"]) if record.get("waiting") else None
        return cls(Origin.from_json(record), **fields)


def _with_tuples(record: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tuple(x) if isinstance(x, list) else x for key, x in record.items()}
