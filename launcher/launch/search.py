"""A search: it draws trials up to its budget, gives each a run, and prunes the poor ones."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from optuna.trial import TrialState

from launcher.config.schema import root_app
from launcher.config.sweep import Sweep, read_sweep
from launcher.errors import InputError, nearest
from launcher.experiment.files import Tail
from launcher.experiment.folder import Experiment
from launcher.experiment.metrics import Line, parse_lines, read_metrics, series
from launcher.experiment.naming import config_hash, hash_in
from launcher.experiment.origin import Origin
from launcher.experiment.ranking import default_objective
from launcher.experiment.run import RunFolder, Stop
from launcher.experiment.run_result import result_status
from launcher.experiment.search_record import SearchRecord, Trial, copy_configs
from launcher.launch.launch import train_request
from launcher.launch.older_runs import older_hash
from launcher.launch.points import Planner, Point
from launcher.launch.resuming import amended_lines
from launcher.launch.study import (
    Outcome,
    Study,
    as_typed_choices,
    chosen_lines,
    distributions,
    probes,
)
from launcher.workers.requests import Train

# If so many trials finish without the objective, and none with it, its name is wrong.
TRIALS_TO_GIVE_UP = 3


class Search:
    """Draws, records and prunes trials. `probes` are valid points, with the shared settings."""

    def __init__(
        self,
        planner: Planner,
        sweep: Sweep,
        probes: Sequence[Point],
        record: SearchRecord | None,
        is_resumed: bool = False,
    ) -> None:
        self.probes, self._sweep, self._planner = probes, sweep, planner
        self._record, self._is_resumed = record, is_resumed
        self._values, self._settings = probes[0].config.to_values(), probes[0].config.search
        self._space, self._objective = distributions(sweep), self._settings.objective
        self._trials = record.trials if record else []
        self._ended: dict[str, Outcome] = {}
        self._has_objective: list[bool] = []  # of each finished trial
        self._watched: dict[RunFolder, tuple[Tail, list[Line]]] = {}
        self.problem: str | None = None  # why it gave up before its budget
        if record and not is_resumed and record.space not in self._digests():
            raise InputError(
                f"name={probes[0].config.name}: holds a search with other keys or values; repeat "
                "its command, or use another name"
            )

    @property
    def trials_left(self) -> int:
        return max((self._settings.trials or 0) - len(self._trials), 0)

    def begin(self, experiment: Experiment, origin: Origin | None = None) -> None:
        """Record the search. `origin` is given if its trials are to run from a new snapshot."""
        origin, found, old = origin or self._planner.origin, self._planner.paths.found, self._record
        with experiment.editing() as writer:
            latest = SearchRecord.read(experiment)
            record = SearchRecord(
                origin=origin,
                overrides=list(self._sweep.lines),
                space=old.space if old else self._digests()[0],
                config_dirs=old.config_dirs
                if old and self._is_resumed
                else copy_configs(writer, origin, self._planner.composer.files_read),
                found_files=found,
                settings=self._values["search"],
                trials=latest.trials if latest else [],
            )
            record.write(writer)
        self._planner = planner_for(experiment, record, self._planner.hosts)
        self._planner.composer.prepare(self._sweep.lines)
        self.join(experiment, None)

    def join(self, experiment: Experiment, ticket: str | None) -> None:
        """Work on a search that has begun, as the job with this ticket."""
        self._experiment, self._ticket = experiment, ticket

    def next_run(self) -> Train | None:
        """The request for the next trial, or None once the budget is spent."""
        with self._experiment.editing() as writer:
            record = SearchRecord.read(self._experiment)
            assert record is not None
            self._trials = record.trials
            while self.trials_left and not self._experiment.stop_file.exists():
                study = self._study()
                if self.problem:
                    break
                point = self._draw(study, record)
                if point:
                    writer.add_runs([(point.name, point.spec, point.provenance, self._ticket)])
                record.write(writer)
                if point:
                    return train_request(self._experiment, point, is_quiet=True)
        return None

    def on_tick(self, running: Sequence[Train]) -> None:
        for request in running if self._settings.prune else ():
            run = request.folder
            tail, lines = self._watched.setdefault(run, (Tail(run.metrics_file), []))
            lines += (new := list(parse_lines(tail.new_lines())))
            if metric := self._pruned_metric(new):
                self._consider_pruning(run, metric, series(lines, metric))

    def on_end(self, request: Train, failure: str | None) -> None:
        self._watched.pop(request.folder, None)
        self._study()  # takes note of the outcome, and of an objective that is missing

    def _digests(self) -> list[str]:
        """The hash of the search space: today's, and the one that the first release gave it."""
        lines, config = sorted(axis.line for axis in self._sweep.axes), self.probes[0].spec.identity
        hashes = config_hash(config), older_hash(config, ())
        return [hashlib.sha256(repr((lines, x)).encode()).hexdigest()[:10] for x in hashes]

    def _draw(self, study: Study, record: SearchRecord) -> Point | None:
        """Add a trial to the record, and return its point unless it needs no run of its own."""
        tried = {hash_in(trial.run) for trial in record.trials if trial.run}
        runs = self._experiment.runs_by_hash()
        for params in study.draws():
            try:
                chosen = chosen_lines(self._sweep, params)
                point = self._planner.point(self._sweep, chosen, len(record.trials))
            except InputError as error:
                trial = Trial(params, None, error.problems)
                continue
            earlier = point.run_among(runs)
            trial = Trial(params, earlier.path.name if earlier else point.name)
            if hash_in(trial.run or "") not in tried:
                record.trials.append(trial)
                is_waiting = earlier is None or earlier.status().state == "pending"
                return Point(point.spec, point.provenance, earlier) if is_waiting else None
        record.trials.append(trial)
        return None

    def _study(self) -> Study:
        goal = default_objective(self._values, ()).goal
        assert goal is not None  # planning refuses an unknown direction
        trials = (Trial(as_typed_choices(self._sweep, x.params), x.run) for x in self._trials)
        return Study(self._settings, goal, self._space, [*map(self._outcome, trials)])

    def _outcome(self, trial: Trial) -> Outcome:
        if trial.run is None:
            return Outcome(trial.params, TrialState.FAIL)
        if trial.run in self._ended:
            return self._ended[trial.run]
        run = self._experiment.run(trial.run)
        status = result_status(run)
        if status.state not in ("finished", "pruned", "failed"):
            return Outcome(trial.params, TrialState.RUNNING)
        metric = default_objective(self._values, list(status.metrics)).metric
        if status.state == "finished":
            self._note_finished(metric, list(status.metrics))
        value = status.metrics.get(metric)
        if value is None or status.state == "failed":
            outcome = Outcome(trial.params, TrialState.FAIL)
        else:
            state = TrialState.PRUNED if status.state == "pruned" else TrialState.COMPLETE
            lines = read_metrics(run) if self._settings.prune else []
            outcome = Outcome(trial.params, state, value, series(lines, _curve_of(metric)))
        self._ended[trial.run] = outcome
        return outcome

    def _note_finished(self, metric: str, reported: Sequence[str]) -> None:
        self._has_objective.append(metric in reported)
        if metric in reported:
            self._objective, self.problem = metric, None
        elif not any(self._has_objective):
            is_sure = len(self._has_objective) >= TRIALS_TO_GIVE_UP or not self.trials_left
            self.problem = _no_such_objective(metric, reported) if is_sure else None

    def _pruned_metric(self, new: Sequence[Line]) -> str | None:
        """The objective, if the new lines report it. Only a finished run shows which that is."""
        names = [name for line in new for name in line]
        metric = self._objective and _curve_of(self._objective)
        return metric if metric in names else None

    def _consider_pruning(self, run: RunFolder, metric: str, curve: dict[int, float]) -> None:
        params = next((trial.params for trial in self._trials if trial.run == run.path.name), None)
        params = params and as_typed_choices(self._sweep, params)
        if params and self._study().should_prune(Outcome(params, TrialState.RUNNING, None, curve)):
            reason = f"{metric} at step {max(curve)} was worse than the finished trials' median"
            run.request_stop(Stop("pruned", reason))


def continued_search(
    experiment: Experiment,
    record: SearchRecord,
    overrides: Sequence[str] = (),
    hosts: int | None = None,
) -> Search:
    planner = planner_for(experiment, record, hosts)
    planner.composer.prepare(lines := amended_lines(record.overrides, overrides))
    sweep = read_sweep(planner.composer, lines)
    _recall_secrets(record, sweep)
    if sweep.axes != read_sweep(planner.composer, record.overrides).axes:
        raise InputError(f"{' '.join(overrides)}: would change what is searched; launch anew")
    planned = planner.points(sweep, probes(sweep))
    if not planned.points:
        raise InputError(*planned.problems.describe())
    return Search(planner, sweep, planned.points, record, is_resumed=True)


def _recall_secrets(record: SearchRecord, sweep: Sweep) -> None:
    """Read the secrets from the user's YAML files, since the experiment's copies hold none."""
    with suppress(InputError):  # planning names what is still missing
        if (origin := record.origin).app_command:
            return  # the app reads its own
        composer = root_app().composer(origin.config_dirs, origin.config_name, origin.working_dir)
        for chosen in probes(sweep) if origin.config_dirs else ():
            composer.compose(sweep.overrides(chosen), [])


def planner_for(experiment: Experiment, record: SearchRecord, hosts: int | None) -> Planner:
    copies = [str(experiment.path / folder) for folder in record.config_dirs]
    # An option that the launch did not read, such as a resume's cluster, comes from its own folder.
    originals = [
        x for x in map(record.origin.in_snapshot, record.origin.config_dirs) if Path(x).is_dir()
    ]
    planner = Planner(record.origin, hosts, [*copies, *originals], record.found_files)
    # Trials can be compared only if they all start from the same `${best:...}`.
    trials = {trial.run for trial in record.trials}
    for run in experiment.runs():
        if run.path.name in trials:
            planner.chains.kept |= run.provenance().chosen or {}
    return planner


def _curve_of(metric: str) -> str:
    return metric.removeprefix("best_") if metric.startswith("best_eval_") else metric


def _no_such_objective(metric: str, reported: Sequence[str]) -> str:
    advice = f"did you mean {nearest(metric, reported)}?" if reported else "it reported nothing."
    return (
        f"search.objective={metric}: no finished trial has such a metric; {advice} "
        "Resume with another search.objective"
    )
