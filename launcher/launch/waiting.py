"""Planning a run again as it starts, when the experiment that it was queued behind has ended."""

import dataclasses
from pathlib import Path

from launcher.config.context import PlanContext
from launcher.errors import InputError
from launcher.experiment.fingerprints import WEIGHTS
from launcher.experiment.folder import Experiment
from launcher.experiment.origin import Provenance
from launcher.experiment.run import ACTIVE, RunWriter, frozen_files
from launcher.experiment.run_inputs import fingerprints_for
from launcher.experiment.spec import RunSpec
from launcher.launch.chains import is_at_work
from launcher.launch.points import planner_of
from launcher.workers.requests import Train


def settled(request: Train) -> Train | None:
    """The request with its best runs chosen and its files found. None if the run fails at that."""
    run = request.folder
    if run.provenance().waiting is None:
        return request
    with run.take() as writer:
        if writer.status.state not in ACTIVE:
            return None
        try:
            spec = _settle(writer, request.spec)
        except InputError as error:
            writer.update(state="failed", reason="; ".join(error.problems))
            return None
    return dataclasses.replace(request, spec=spec)


def _settle(writer: RunWriter, before: RunSpec) -> RunSpec:
    run, provenance = writer.folder, writer.folder.provenance()
    waiting = provenance.waiting
    assert waiting is not None
    _refuse_if_not_ready(waiting.experiment, before)
    values = before.config.to_values()
    values["task"] |= waiting.task
    context = PlanContext(written=set(waiting.chosen_keys), has_waited=True)
    spec = planner_of(provenance.origin).plan_amended(values, [], context)
    if spec.resources != before.resources:
        raise InputError(
            f"what {waiting.experiment} has written makes the run need other devices than were "
            "asked for; launch it again"
        )
    chosen = {**(provenance.chosen or {}), **context.chosen}
    provenance = dataclasses.replace(provenance, waiting=None, has_waited=True, chosen=chosen)
    _record_inputs(Experiment(run.path.parents[1]), spec, provenance, waiting.experiment)
    # origin.json comes last, so that a run which is killed here is settled again.
    for name, text in reversed(frozen_files(spec, provenance).items()):
        writer.write(run.path / name, text)
    kept = [note for note in writer.status.notes if note.startswith(tuple(chosen))]
    writer.update(notes=list(dict.fromkeys([*kept, *spec.notes])))
    return spec


def _refuse_if_not_ready(folder: str, spec: RunSpec) -> None:
    # A resume may have moved the run to a cluster that waits for nothing.
    if spec.config.cluster.awaited_experiment != folder and is_at_work(folder):
        raise InputError(
            f"it needs {folder}, which is still at work; resume it when that has ended"
        )
    if all(run.status().state != "finished" for run in Experiment.find(Path(folder))[1]):
        raise InputError(f"it needs {folder}, of which no run has finished; resume that first")


def _record_inputs(
    experiment: Experiment, spec: RunSpec, provenance: Provenance, awaited: str
) -> None:
    """Take the fingerprints that the launch could not. A program's other paths may be outputs."""
    origin, sources = provenance.origin, [awaited, *(provenance.chosen or {}).values()]
    inputs = spec.inputs(origin.working_dir)
    recorded = experiment.file_versions()[origin.version - 1]
    fingerprints = fingerprints_for(spec.config, origin.working_dir)
    found = {
        name: fingerprints.of(name)
        for name in inputs.data
        if not recorded.get(name)
        if not inputs.command or any(map(Path(name.removeprefix(WEIGHTS)).is_relative_to, sources))
    }
    if found:
        with experiment.editing() as writer:
            writer.add_fingerprints(origin.version, found)
