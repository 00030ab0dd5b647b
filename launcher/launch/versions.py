"""Which version of the code and inputs each run of a launch uses, and when a change is refused.

An experiment records fingerprints of the files that its runs use. Accepting a change to any of them
starts the next version, and `results` never averages runs of different versions.
"""

import dataclasses
import functools
import time
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from launcher.config.schema import Config
from launcher.errors import InputError, refuse
from launcher.experiment.fingerprints import ABSENT, WEIGHTS, Fingerprint, describe_input
from launcher.experiment.folder import Experiment, FileChanges
from launcher.experiment.origin import Origin
from launcher.experiment.project_files import is_source
from launcher.experiment.run import RunFolder
from launcher.experiment.run_inputs import fingerprints_for, is_own_program
from launcher.experiment.spec import RunInputs
from launcher.experiment.used_code import UsedCode
from launcher.launch.points import Point

PREPARED_DATA = "the task's data"
MAX_LISTED = 10


class Versions:
    """Assigns versions to a launch's points, and refuses changes that the user has not adopted.

    A repeated command asks for results of the code as it is now, and a resume does not.
    """

    def __init__(
        self, experiment: Experiment | None, like: Point, adopt: bool, is_resume: bool
    ) -> None:
        self._experiment = experiment if experiment and experiment.exists else None
        self._adopt, self._is_resume = adopt, is_resume
        self.working_dir = like.origin.working_dir
        self._fingerprints = fingerprints_for(like.config, self.working_dir)
        self._recorded = self._experiment.file_versions() if self._experiment else [{}]
        self._changes_since = functools.cache(self._changes)
        self._changed = self._changes_since(len(self._recorded))
        self._is_accepted = adopt
        self._started = time.time_ns()
        self._used: dict[str, UsedCode] = {}
        self._inputs: dict[tuple[str, str], RunInputs] = {}
        self._named: dict[object, list[str]] = {}
        self._noted: set[object] = set()
        self._imported: set[str] = set()
        self._to_record: set[str] = set()
        self._file_changes: FileChanges | None = None
        self.warnings: list[str] = []

    def assign(self, points: Sequence[Point]) -> list[Point]:
        """Give each point its version, and take its snapshot if it is to run edited code."""
        if not (self._is_resume and points):
            self._check_all_changes(points)
        return [self._assigned(point) for point in points]

    def note_checked(self, point: Point, imported: Collection[str]) -> None:
        """Record what a sound point uses, given the modules that checking it has loaded."""
        inputs = self.inputs_of(point)
        if (key := (id(inputs), point.origin, frozenset(imported))) in self._noted:
            return
        self._noted.add(key)
        self._to_record.update(_without_upstream_outputs(inputs.data, point.config))
        if point.origin.snapshot is None:
            self._imported.update(() if inputs.command else imported)
            used = self.used_code(point.origin)
            if inputs.command:
                used.add_inputs(inputs)
                self._to_record.update(_without_upstream_outputs(map(str, used.data), point.config))
            used.add_modules(map(Path, imported))

    def note_other_data(self, point: Point) -> None:
        """Record that a run's task gives other examples than before, with no file changed."""
        assert point.earlier is not None
        if point.origin.version == point.earlier.provenance().origin.version:
            self._refuse_unless(self._adopt or not self._has_results, [PREPARED_DATA])
            self._is_accepted = True
            self._changed = list(dict.fromkeys([*self._changed, PREPARED_DATA]))

    def reassigned(self, point: Point) -> Point:
        """The point, in the version that a change of the task's data has started."""
        if PREPARED_DATA not in self._changed or point.origin.snapshot:
            return point
        return self._in_live_version(point)

    def inputs_of(self, point: Point) -> RunInputs:
        config, here = point.config, point.origin.working_dir
        if (
            key := (repr((config.task, getattr(config, "validation", None))), here)
        ) not in self._inputs:
            self._inputs[key] = point.spec.inputs(here)
        return self._inputs[key]

    def used_code(self, origin: Origin) -> UsedCode:
        if origin.working_dir not in self._used:
            self._used[origin.working_dir] = UsedCode(Path(origin.working_dir))
        return self._used[origin.working_dir]

    @property
    def starts_new_version(self) -> bool:
        return bool(self._changed) and self._is_accepted

    def file_changes(self) -> FileChanges:
        """What the experiment is to record, once all points are checked."""
        self._file_changes = self._file_changes or self._find_file_changes()
        return self._file_changes

    def _find_file_changes(self) -> FileChanges:
        code = {str(file) for used in self._used.values() for file in used.files - used.composed}
        refuse(
            f"{name}: has changed while the runs were being checked; repeat the command"
            for name in sorted({*self._imported, *self._to_record})
            if Path(name).is_file()
            and self._started < Path(name).stat().st_mtime_ns < time.time_ns()
        )
        recorded, changed = self._recorded[-1], self._changed if self._is_accepted else []
        names = {name for name in (*code, *self._to_record) if not self._keeps_its_record(name)}
        files: dict[str, Fingerprint] = {
            name: self._fingerprints.afresh(name, recorded.get(name))
            for name in sorted({*names, *changed} - {PREPARED_DATA})
        }
        optional = {str(file) for used in self._used.values() for file in used.optional}
        for name in sorted(optional):
            if not ({**recorded, **files}.get(name) or Path(name).exists()):
                files[name] = ABSENT
        return FileChanges(len(self._recorded), files, changed)

    def _keeps_its_record(self, name: str) -> bool:
        """Whether a file needs no new fingerprint. One that appeared during runs is an output."""
        if name not in (recorded := self._recorded[-1]):
            return False
        return bool(recorded[name]) or (self._has_results and not name.startswith(WEIGHTS))

    def _changes(self, version: int) -> list[str]:
        """What has changed since a version. Deleted pretrained weights do not count."""
        return [
            name
            for name in self._fingerprints.changes(self._recorded[version - 1])
            if not name.startswith(WEIGHTS) or self._fingerprints.of(name)
        ]

    @functools.cached_property
    def _has_results(self) -> bool:
        runs = self._experiment.runs() if self._experiment else ()
        return any(has_saved(run) or run.owner() for run in runs)

    def _check_all_changes(self, points: Sequence[Point]) -> None:
        changed = self._changed
        if self._is_resume and self._experiment:  # of runs that have all ended
            origins = {run.provenance().origin for run in self._experiment.runs()}
            changed = [name for name in changed if not name.startswith(WEIGHTS)]
            changed = changed if self._adopt else self._outside_snapshots(changed, origins)
        if changed:
            is_retry = points and all(x.earlier and not has_saved(x.earlier) for x in points)
            self._refuse_unless(self._may_accept(changed, bool(is_retry)), changed)
            self._is_accepted = True

    def _assigned(self, point: Point) -> Point:
        if point.earlier is None and not self._is_resume:
            return point.moved(dataclasses.replace(point.origin, version=self._live_version))
        origin, stale = point.origin, self._stale(point)
        is_unsaved = point.earlier is not None and not has_saved(point.earlier)
        is_queued = point.config.cluster.is_queued
        if origin.snapshot and (self._adopt or (is_unsaved and self._is_worth_retrying(point))):
            point = point.moved(origin := origin.with_snapshot(None))
        elif origin.snapshot and origin.snapshot.is_local and is_queued:
            # A job may not see the project, and needs a snapshot that was made for that.
            kept = dataclasses.replace(origin.snapshot, is_local=False) if stale else None
            point = point.moved(origin := origin.with_snapshot(kept))
        if not (stale := self._outside_snapshots(stale, [origin])):
            return point
        self._refuse_unless(self._may_accept(stale, is_unsaved), stale)
        self._is_accepted = True
        return self._in_live_version(point.moved(origin.with_snapshot(None)))

    def _stale(self, point: Point) -> list[str]:
        """The code and the point's own inputs that differ from those of its version."""
        changed = self._changes_since(point.origin.version)
        own = self._data_of(point) if changed else ()
        has_weights = point.earlier is not None and point.earlier.saved_steps()
        return [
            name
            for name in changed
            if (name in own or _is_code(name)) and not (has_weights and name.startswith(WEIGHTS))
        ]

    def _data_of(self, point: Point) -> list[str]:
        """A point's inputs, with those that its config files and shell scripts name."""
        inputs = self.inputs_of(point)
        if (key := (point.origin.working_dir, *inputs.command, *inputs.code)) not in self._named:
            used = UsedCode(Path(point.origin.working_dir))
            used.add_inputs(inputs)
            self._named[key] = [*map(str, used.data)]
        return [*inputs.data, *self._named[key]]

    def _is_worth_retrying(self, point: Point) -> bool:
        """Whether an unsaved run gets the edited code. One that only waits keeps its snapshot."""
        assert point.earlier is not None
        has_failed = point.earlier.recorded_status().state == "failed"
        return has_failed or (bool(self._stale(point)) and not self._has_results)

    def _may_accept(self, changed: Sequence[str], is_unsaved: bool) -> bool:
        is_fix = is_unsaved and all(map(_is_code, changed))
        return self._adopt or is_fix or not self._has_results

    @property
    def _live_version(self) -> int:
        return len(self._recorded) + bool(self._changed)

    def _in_live_version(self, point: Point) -> Point:
        old, earlier = point.origin.version, point.provenance.earlier_versions
        if old == self._live_version:
            return point
        is_mixed = point.earlier is not None and has_saved(point.earlier)
        provenance = dataclasses.replace(
            point.provenance,
            origin=dataclasses.replace(point.origin, version=self._live_version),
            earlier_versions=(*earlier, old) if is_mixed else (),
            has_unsteady_inputs=is_mixed and point.provenance.has_unsteady_inputs,
        )
        return dataclasses.replace(point, provenance=provenance)

    def _outside_snapshots(self, changed: list[str], origins: Collection[Origin]) -> list[str]:
        frozen = [x for x in changed if origins and all(o.holds_copy_of(x) for o in origins)]
        if frozen and not self.warnings:
            self.warnings.append(
                f"{frozen[0]} has changed, and the runs keep to their snapshot; --adopt takes the "
                "code as it is now"
            )
        return [name for name in changed if name not in frozen]

    def _refuse_unless(self, is_allowed: bool, changed: Sequence[str]) -> None:
        if is_allowed:
            return
        problems = [
            f"{describe_input(name)}: has changed since the experiment began; put it back, use "
            "another name, go on with --adopt, or start over with --restart"
            for name in changed[:MAX_LISTED]
        ]
        more = [f"and {len(changed) - MAX_LISTED:,} more"] if changed[MAX_LISTED:] else []
        raise InputError(*problems, *more)


def has_saved(run: RunFolder) -> bool:
    """Whether a run has a result, or anything to go on from."""
    return run.recorded_status().state in ("finished", "pruned") or bool(run.last_save())


def _is_code(name: str) -> bool:
    is_named_so = is_source(Path(name)) or name.endswith(".so")
    return not name.startswith(WEIGHTS) and (is_named_so or is_own_program(Path(name)))


def _without_upstream_outputs(names: Iterable[str], config: Config) -> Iterable[str]:
    """What an experiment that the runs wait for writes is expected to change."""
    after = config.cluster.awaited_experiment
    return (x for x in names if not (after and Path(x.removeprefix(WEIGHTS)).is_relative_to(after)))
