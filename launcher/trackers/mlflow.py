"""MLflow as a tracker."""

import math
import os
import queue
import re
import shutil
import threading
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from more_itertools import chunked

from launcher.config.secrets import masked
from launcher.config.values import format_value
from launcher.experiment.metrics import Line, read_metrics
from launcher.experiment.run import ENDED, Status
from launcher.trackers.tracker import TrackedRun, Tracker

SQLITE = "sqlite:///"
ID_TAG = "launcher.id"
# MLflow's limits, less room for the prefix or suffix that a name may get.
MAX_NAME_LENGTH, MAX_VALUE_LENGTH, MAX_METRICS_PER_REQUEST = 230, 5000, 1000
SEND_EVERY_SECONDS = 2.0
# How long an attempt's end waits for one answer from MLflow. A stopped run may be about to be
# killed, and its resume will send what is missing.
MAX_WAIT_SECONDS, MAX_WAIT_SECONDS_IF_STOPPED = 60.0, 10.0
STATUSES = {"finished": "FINISHED", "failed": "FAILED", "pending": "SCHEDULED"}


class MLflow(Tracker):
    """One MLflow run for all of a run's attempts.

    A thread sends the metrics, since the client retries for minutes while a server is down.
    """

    title = "MLflow"
    key_help = "An MLflow experiment to send the params and metrics to; needs the mlflow extra."
    requires, extra = ("mlflow",), "mlflow"

    def __init__(self, value: str, run: TrackedRun) -> None:
        super().__init__(value, run)
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # it is read at the import
        self._remote = _RemoteRun(value, run)
        # Lines with their time, and whether an earlier attempt may have sent them.
        self._unsent: queue.SimpleQueue[tuple[Sequence[Line], float, bool]] = queue.SimpleQueue()
        self._status: Status | None = None
        self._error: Exception | None = None
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._send, name="mlflow", daemon=True)
        self._thread.start()

    def start(self, first_step: int) -> None:
        """MLflow lacks earlier lines if it was off or down then, or if the worker was killed."""
        earlier = [x for x in read_metrics(self.run.writer.folder) if x["step"] < first_step]
        self._unsent.put((earlier, time.time(), True))

    def add_lines(self, lines: Sequence[Line]) -> None:
        if self._error:
            raise self._error
        self._unsent.put((lines, time.time(), False))

    def close(self, status: Status) -> None:
        self._status, self._remote.last_answer = status, time.monotonic()
        self._is_closed.set()
        limit = MAX_WAIT_SECONDS if status.state in ENDED else MAX_WAIT_SECONDS_IF_STOPPED
        while self._thread.is_alive() and not self.run.writer.is_lost:
            if time.monotonic() - self._remote.last_answer > limit:
                self._error = TimeoutError(f"no answer in {limit:g} seconds")
                break
            self.run.writer.note_progress()
            self._thread.join(0.2)
        if self._error:
            raise self._error

    def _send(self) -> None:
        try:
            self._remote.connect()
            while True:
                is_last = self._is_closed.wait(SEND_EVERY_SECONDS)
                if self._error or self.run.writer.is_lost:
                    return  # the MLflow run may be the next attempt's by now
                batches = [self._unsent.get() for _ in range(self._unsent.qsize())]
                self._remote.log([x for batch in batches for x in self._remote.metrics(*batch)])
                if is_last and self._status:
                    self._remote.cover_void_steps(read_metrics(self.run.writer.folder))
                    return self._remote.end(self._status)
        except Exception as error:
            self._error = error


class _RemoteRun:
    """The run in MLflow's store. It is found by a tag, so the run's folder needs no record."""

    def __init__(self, experiment: str, run: TrackedRun) -> None:
        import mlflow

        self._mlflow, self._entities = mlflow, mlflow.entities
        self._experiment, self._name, self._uri = experiment, run.name, _tracking_uri(run)
        self._tags = {
            ID_TAG: run.id,
            "launcher.experiment": run.experiment,
            "launcher.folder": str(run.folder),
        }
        names = _Names()
        self._params = {names[key]: _text(value) for key, value in run.params.items()}
        self._metric_names = _Names()
        self._earlier_steps: dict[str, int] = {}  # each metric's last step before this attempt
        self.last_answer = time.monotonic()

    def connect(self) -> None:
        if self._uri.startswith(SQLITE):
            self._create_store(Path(self._uri.removeprefix(SQLITE).partition("?")[0]))
        self._client = client = self._mlflow.MlflowClient(self._uri)
        experiment = self._experiment_id()
        found = client.search_runs([experiment], f"tags.`{ID_TAG}` = '{self._tags[ID_TAG]}'")
        if found:
            client.update_run(found[0].info.run_id, "RUNNING")
        run = found[0] if found else client.create_run(experiment, None, self._tags, self._name)
        self._id, stored = run.info.run_id, run.data.params
        self._earlier_steps = _highest_steps(run)
        # A param can never change, so a resume's new value becomes a tag.
        resumed = {
            f"resumed.{key}": value
            for key, value in self._params.items()
            if stored.get(key, value) != value or f"resumed.{key}" in run.data.tags
        }
        new = [
            self._entities.Param(*each) for each in self._params.items() if each[0] not in stored
        ]
        self._log_batch(params=new, tags=self._as_tags(resumed | {"launcher.state": "running"}))

    def metrics(self, lines: Sequence[Line], seconds: float, may_be_sent: bool) -> Iterator[Any]:
        for line in lines:
            for name, value in line.items():
                key, step = self._metric_names[name], line["step"]
                is_sent = may_be_sent and step <= self._earlier_steps.get(key, -1)
                if name != "step" and not is_sent:
                    number = math.nan if value is None else float(value)
                    yield self._entities.Metric(key, number, int(seconds * 1000), step)

    def log(self, metrics: Sequence[Any]) -> None:
        for chunk in chunked(metrics, MAX_METRICS_PER_REQUEST):
            self._log_batch(metrics=chunk)

    def cover_void_steps(self, lines: Iterable[Line]) -> None:
        """Make MLflow's tables show each metric's last value in these lines.

        They show the value at the highest step, which may be a step that the run has taken back.
        """
        last = {name: (x["step"], value) for x in lines for name, value in x.items()}
        highest = _highest_steps(self._client.get_run(self._id))
        covers = (
            {"step": top, name: value}
            for name, (step, value) in last.items()
            if name != "step" and step < (top := highest.get(self._metric_names[name], -1))
        )
        self.log([*self.metrics([*covers], time.time(), False)])

    def end(self, status: Status) -> None:
        """The status has a few metrics that no line has, such as `best_eval_loss`."""
        summary = {x: y for x, y in status.metrics.items() if x not in self._metric_names}
        line = summary | {"step": max(status.steps_done - 1, 0)}
        tags = {"launcher.state": status.state, "launcher.reason": _text(status.reason or "")}
        self._log_batch(
            metrics=[*self.metrics([line], time.time(), True)], tags=self._as_tags(tags)
        )
        self._client.set_terminated(self._id, STATUSES.get(status.state, "KILLED"))

    def _log_batch(self, **content: Sequence[Any]) -> None:
        self._client.log_batch(self._id, **content, synchronous=True)
        self.last_answer = time.monotonic()

    def _as_tags(self, tags: dict[str, str]) -> list[Any]:
        return [self._entities.RunTag(*each) for each in tags.items()]

    def _experiment_id(self) -> str:
        if found := self._client.get_experiment_by_name(self._experiment):
            return found.experiment_id
        try:
            return self._client.create_experiment(self._experiment)
        except self._mlflow.MlflowException:  # another run of the sweep may have been quicker
            if found := self._client.get_experiment_by_name(self._experiment):
                return found.experiment_id
            raise

    def _create_store(self, file: Path) -> None:
        """A SQLite store appears whole: MLflow's own migrations break if two run at once."""
        if file.exists():
            return
        file.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory() as folder:
            self._mlflow.MlflowClient(f"{SQLITE}{folder}/new.db").get_experiment_by_name("Default")
            # Another run of the sweep may be quicker.
            with TemporaryDirectory(dir=file.parent) as beside, suppress(FileExistsError):
                file.hardlink_to(shutil.copyfile(f"{folder}/new.db", f"{beside}/new.db"))


class _Names(dict[str, str]):
    """For each name, one that MLflow accepts and that no other name has been given."""

    def __missing__(self, name: str) -> str:
        parts = re.sub(r"[^-/\w. :]", "_", name)[:MAX_NAME_LENGTH].split("/")
        accepted = "/".join(re.sub(r"^\.+", "_", part) for part in parts if part) or "_"
        if accepted in self.values():
            accepted += f"-{zlib.crc32(name.encode(errors='replace')):08x}"
        self[name] = accepted
        return accepted


def _highest_steps(run: Any) -> dict[str, int]:
    return {each.key: each.step for each in run.data.to_proto().metrics}


def _tracking_uri(run: TrackedRun) -> str:
    """A queued run starts in a snapshot, so a SQLite file is never left relative."""
    uri = os.environ.get("MLFLOW_TRACKING_URI")
    if not uri:
        return f"{SQLITE}{Path(run.spec.config.output_dir, 'mlflow.db')}"
    if uri.startswith(SQLITE):
        launch_dir = run.writer.folder.provenance().origin.working_dir
        return f"{SQLITE}{Path(launch_dir, uri.removeprefix(SQLITE))}"
    return uri


def _text(value: Any) -> str:
    return masked(format_value(value))[:MAX_VALUE_LENGTH]
