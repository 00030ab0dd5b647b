"""The MLflow tracker, with the real client on a SQLite store."""

import math
import os
import shutil
import threading
from pathlib import Path

import pytest

from launcher.experiment.naming import run_name
from launcher.trackers import mlflow as tracker
from tests.helpers import frozen_run, launcher, needs, plan, run_script, script, train


@pytest.fixture(scope="module")
def empty_store(tmp_path_factory):
    """MLflow's migrations take seconds, so they run once."""
    needs("mlflow")
    from mlflow import MlflowClient

    file = tmp_path_factory.mktemp("mlflow") / "empty.db"
    MlflowClient(f"sqlite:///{file}").get_experiment_by_name("Default")
    return file


@pytest.fixture
def store(empty_store):
    Path("outputs").mkdir()
    return Store(shutil.copyfile(empty_store, "outputs/mlflow.db"))


class Store:
    def __init__(self, file):
        from mlflow import MlflowClient

        self.client = MlflowClient(f"sqlite:///{Path(file).absolute()}")

    def runs(self):
        return self.client.search_runs([self.client.get_experiment_by_name("mine").experiment_id])

    def curve(self, name):
        (run,) = self.runs()
        points = self.client.get_metric_history(run.info.run_id, name)
        return sorted((each.step, each.value) for each in points)


def test_a_scripts_params_metrics_and_status_arrive(store, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "made-up-and-long")
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    code = """
        report(step=0, loss=2.0, **{"acc@1": 0.5, "acc#1": 0.6, "../up//é": 1, "x" * 300: 2})
        report(step=5, loss=None, accuracy=0.7)
        raise KeyError(os.environ["MY_TOKEN"])
    """
    arguments = "task.args={lr:0.1,token:'${oc.env:MY_TOKEN}',notes:" + "n" * 7000 + "}"
    folder = frozen_run(*script(code, "log.mlflow=mine", arguments))
    assert not any("MLflow" in note for note in run_script(folder).notes)

    (run,) = store.runs()
    assert (run.info.run_name, run.info.status) == (folder.path.name, "FAILED")
    assert run.data.tags["launcher.reason"].endswith("KeyError: '***'")
    assert (run.data.params["task.args.lr"], run.data.params["seed"]) == ("0.1", "0")
    assert not any(key.startswith("schedule") for key in run.data.params)
    assert b"made-up-and-long" not in Path("outputs/mlflow.db").read_bytes()
    first, last = store.curve("loss")
    assert (first, last[0], math.isnan(last[1])) == ((0, 2.0), 5, True)
    others = {name: x for name, x in run.data.metrics.items() if name != "loss"}
    assert (others["acc_1"], others["_/up/é"]) == (0.5, 1)
    assert sorted(others.values()) == [0.5, 0.6, 0.7, 1, 2]
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"


def test_a_resumed_training_continues_its_run_and_fills_the_gaps(store):
    common = "task=line", "schedule=constant", "eval.every_steps=2"
    folder = train(*common, "train.steps=2", "log.mlflow=mine")
    train(*common, "train.steps=4", folder=folder)
    train(*common, "train.steps=6", "log.mlflow=mine", folder=folder)

    (run,) = store.runs()
    assert run.info.status == "FINISHED"
    assert [step for step, _ in store.curve("loss")] == list(range(6))
    assert run.data.metrics["best_eval_loss"] == folder.status().metrics["best_eval_loss"]
    assert (run.data.params["train.steps"], run.data.tags["resumed.train.steps"]) == ("2", "6")


def test_a_value_that_a_resume_has_taken_back_is_not_the_runs_last(store):
    code = """
        is_first = not os.path.exists("ran")
        open("ran", "w").close()
        for step in range(8) if is_first else range(2, 5):
            report(step=step, loss=step if is_first else 100 + step)
        sys.exit(is_first)
    """
    folder = frozen_run(*script(code, "log.mlflow=mine"))
    assert run_script(folder).metrics["loss"] == 7
    with folder.take() as writer:
        writer.update(state="pending")
    assert run_script(folder).metrics["loss"] == 104
    assert [run.data.metrics["loss"] for run in store.runs()] == [104]


def test_a_script_that_reports_nothing_is_tracked_where_the_variable_says(empty_store, monkeypatch):
    store = Store(shutil.copyfile(empty_store, "other.db"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///other.db")
    run_script(frozen_run(*script("", "log.mlflow=mine")))
    assert [run.info.status for run in store.runs()] == ["FINISHED"]


def test_a_store_that_cannot_be_opened_fails_no_run(empty_store, monkeypatch):
    Path("broken.db").write_text("no database")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///broken.db")
    status = run_script(frozen_run(*script("report(loss=1)", "log.mlflow=mine")))
    (note,) = status.notes
    assert (status.state, note.startswith("MLflow failed (")) == ("finished", True)


def test_a_store_that_never_answers_holds_no_run_for_long(store, monkeypatch):
    answer = threading.Event()
    monkeypatch.setattr(type(store.client), "log_batch", lambda *_, **__: answer.wait(60))
    monkeypatch.setattr(tracker, "MAX_WAIT_SECONDS", 0.5)
    status = run_script(frozen_run(*script("report(loss=1)", "log.mlflow=mine")))
    answer.set()
    assert status.state == "finished" and "no answer in 0.5 seconds" in status.notes[0]


def test_the_key_is_no_part_of_a_runs_hash():
    needs("mlflow")
    assert run_name(plan("log.mlflow=mine").config) == run_name(plan().config)


@pytest.mark.slow
def test_the_runs_of_a_sweep_create_one_store_side_by_side():
    needs("mlflow")
    words = script("report(loss=float(args['x']))", "task.args.x=1,2", "cluster.workers=2")
    assert "MLflow" not in launcher("-m", *words, "log.mlflow=mine").stdout
    runs = Store("outputs/mlflow.db").runs()
    found = {run.data.params["task.args.x"]: run.data.metrics["loss"] for run in runs}
    assert found == {"1": 1, "2": 2}
