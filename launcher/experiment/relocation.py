"""Following a project that was moved or copied, since its experiments store absolute paths."""

import json
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from launcher.experiment.files import to_json
from launcher.experiment.fingerprints import ABSENT, Fingerprints
from launcher.experiment.folder import Experiment, writing_to
from launcher.experiment.project_files import is_source
from launcher.experiment.run import RunFolder

# The entries of experiment.json that hold paths.
MOVING_KEYS = {"files", "earlier_versions", "location"}

Pair = tuple[Path, Path]  # where something was, and where it is


@dataclass(frozen=True)
class Move:
    experiment: Pair | None
    project: Pair | None  # None if the experiment has moved without it

    @classmethod
    def of(cls, experiment: Experiment, launched_from: Path | None = None) -> Self | None:
        """How the experiment has moved since it last ran, if it has.

        One that is stored outside its project belongs to the project that it is used from.
        """
        if not experiment.exists or not (location := _last_location(experiment)):
            return None
        (was, working_dir), now = location, Path(os.path.normpath(experiment.path))
        now = was if was.exists() and was.samefile(now) else now
        code = {
            name: fingerprint
            for name, fingerprint in experiment.record()["files"].items()
            if fingerprint not in (None, ABSENT) and name.startswith("/") and is_source(Path(name))
        }
        project = _moved_along(was, now, working_dir, code)
        if project is None and not now.is_relative_to(working_dir):
            project = _used_from(
                launched_from or Path.cwd(), working_dir, code, bool(launched_from)
            )
        return cls((was, now), project) if project or was != now else None

    def applied(self, value: Any) -> Any:
        """Stored values with each path where it is now. Data that stayed behind is read there."""

        def moved(path: str) -> str:
            new = _rebased(path, [self.experiment, self.project])
            has_stayed = new != path and os.path.lexists(path) and not os.path.lexists(new)
            return path if has_stayed and not is_source(Path(path)) else new

        return _with_paths(value, moved)

    def undone(self, value: Any) -> Any:
        return _with_paths(value, lambda x: _rebased(x, [self.project and self.project[::-1]]))


def _rebased(path: str, pairs: Iterable[Pair | None]) -> str:
    for old, new in filter(None, pairs):
        if path == str(old) or path.startswith(f"{old}/"):
            return f"{new}{path.removeprefix(str(old))}"
    return path


def _with_paths(value: Any, change: Callable[[str], str]) -> Any:
    """Plain values with each absolute path changed, also in a key or after an equals sign."""
    if isinstance(value, dict):
        return {_with_paths(key, change): _with_paths(x, change) for key, x in value.items()}
    if isinstance(value, list):
        return [_with_paths(item, change) for item in value]
    found = re.fullmatch(r"([^=/]*=)?(/.*)", value) if isinstance(value, str) else None
    return (found[1] or "") + change(found[2]) if found else value


def follow_move(experiment: Experiment, launched_from: Path | None = None) -> None:
    """Rewrite the paths that an experiment has stored, if it or its project has moved."""
    if (move := Move.of(experiment, launched_from)) is None:
        return
    location = _last_location(experiment)
    assert location is not None
    for run in experiment.runs():
        run.refuse_if_live()
    with experiment.editing() as writer:
        # The old place is written down first and the new one last, so a kill loses nothing.
        record = experiment.record() | {"location": list(map(str, location))}
        writer.write_record(record)
        for run in experiment.runs():
            _rewrite_run(run, move)
        if (file := experiment.path / "search.json").exists():
            writer.lease.write(file, to_json(move.applied(json.loads(file.read_bytes())), indent=1))
        for link in _links_in(experiment.path / "code"):
            if (target := move.applied(old := str(link.readlink()))) != old:
                (scratch := writer.lease.scratch()).symlink_to(target)
                writer.lease.commit(scratch, link)
        moved = {key: move.applied(record[key]) for key in record.keys() & MOVING_KEYS}
        if move.project:
            moved["project_moves"] = [*record.get("project_moves", []), [*map(str, move.project)]]
        writer.write_record(record | moved)


def project_moves(experiment: Experiment) -> list[Move]:
    """The moves of the project that the experiment has followed, in order."""
    pairs = experiment.record().get("project_moves", []) if experiment.exists else []
    return [Move(None, (Path(old), Path(new))) for old, new in pairs]


def _last_location(experiment: Experiment) -> Pair | None:
    """The experiment's folder and the working folder. Older records leave them to the runs."""
    if stored := experiment.record().get("location"):
        return Path(stored[0]), Path(stored[1])
    if not (runs := experiment.runs()):
        return None
    config, working_dir = runs[0].config(), runs[0].provenance().origin.working_dir
    name = config.name or Path(*experiment.path.parts[-2:])
    return Path(config.output_dir, name), Path(working_dir)


def _moved_along(was: Path, now: Path, working_dir: Path, code: dict[str, Any]) -> Pair | None:
    """The folder that has moved, if it holds both the experiment and the code."""
    old, new = was, now
    if old.name != new.name:  # it was renamed as well
        old, new = old.parent, new.parent
    while old.name and old.name == new.name:
        old, new = old.parent, new.parent
    if old == new or not (old.name and working_dir.is_relative_to(old)):
        return None
    inside = [new / Path(name).relative_to(old) for name in code if Path(name).is_relative_to(old)]
    has_code = any(map(Path.exists, inside)) if inside else True
    return (old, new) if has_code and (new / working_dir.relative_to(old)).is_dir() else None


def _used_from(here: Path, working_dir: Path, code: dict[str, Any], is_launch: bool) -> Pair | None:
    """The project's move to `here`. A resume may be typed anywhere, so the code must match."""
    pairs = {
        str(here / Path(name).relative_to(working_dir)): fingerprint
        for name, fingerprint in code.items()
        if Path(name).is_relative_to(working_dir)
    }
    if here == working_dir or not pairs or not all(map(os.path.isfile, pairs)):
        return None
    is_recognised = is_launch or len(Fingerprints().changes(pairs)) < len(pairs)
    return (working_dir, here) if is_recognised or not working_dir.exists() else None


def _rewrite_run(run: RunFolder, move: Move) -> None:
    with writing_to(run.path), run.take() as writer:
        for name in ("origin.json", "plan.json"):
            stored = json.loads((run.path / name).read_bytes())
            if (moved := move.applied(stored)) != stored:
                writer.write(run.path / name, to_json(moved, indent=2))
        stored = yaml.load((run.path / "config.yaml").read_bytes(), yaml.CSafeLoader)
        if (moved := move.applied(stored)) != stored:
            text = yaml.dump(moved, Dumper=yaml.CSafeDumper, sort_keys=False, allow_unicode=True)
            writer.write(run.path / "config.yaml", text)


def _links_in(folder: Path) -> list[Path]:
    entries = (
        Path(top, name) for top, *names in os.walk(folder) for each in names for name in each
    )
    return list(filter(Path.is_symlink, entries))
