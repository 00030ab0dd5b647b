import errno
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from launcher.config.validate import parse_config
from launcher.errors import InputError, disk_fault
from launcher.trackers.event_file import EventFile
from launcher.trackers.tensorboard import TensorBoard
from tests.helpers import (
    ROOT,
    column,
    frozen_run,
    launcher,
    needs,
    plan,
    problems,
    run_script,
    script,
    train,
    write_files,
)

WANDB_SPEC = ModuleSpec("wandb", None, origin="wandb.py")


def raising(error):
    def fail(*arguments, **options):
        raise error

    return fail


def tracked(*overrides):
    run = frozen_run(*script("for step in range(3): report(step=step, loss=1.0)", *overrides))
    assert run_script(run).state == "finished"
    return run


@pytest.mark.parametrize("broken", ["init", "define_metric", "log", "finish"])
def test_an_error_of_wandb_becomes_one_note(broken, monkeypatch):
    calls = []
    wandb = SimpleNamespace(Settings=dict, __spec__=WANDB_SPEC)
    for name in ("init", "define_metric", "log", "finish", "teardown"):
        setattr(wandb, name, lambda *_, name=name, **__: calls.append(name) or wandb)
    setattr(wandb, broken, raising(ConnectionResetError("the helper is gone")))
    monkeypatch.setitem(sys.modules, "wandb", wandb)

    run = tracked("log.wandb=project", "log.tensorboard=true")
    (note,) = run.status().notes
    assert "W&B failed (ConnectionResetError: the helper is gone)" in note
    assert calls[-1] == "teardown"
    assert len(EventAccumulator(str(run.tensorboard)).Reload().Scalars("loss")) == 3


@pytest.mark.parametrize("broken", ["__init__", "add_scalars", "close"])
def test_a_tracker_that_exits_fails_no_run(broken, monkeypatch):
    monkeypatch.setattr(EventFile, broken, raising(SystemExit("log in first")))
    (note,) = tracked("log.tensorboard=true").status().notes
    assert "(SystemExit: log in first)" in note


def test_a_tracker_may_change_what_it_is_given(monkeypatch):
    seen = []
    wandb = SimpleNamespace(Settings=dict, __spec__=WANDB_SPEC)
    for name in ("init", "define_metric", "finish", "teardown"):
        setattr(wandb, name, lambda *_, **__: wandb)
    wandb.log = lambda line, **_: seen.append(line.get("loss"))
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setattr(TensorBoard, "add_lines", lambda _, lines: [x.clear() for x in lines])
    monkeypatch.setattr(TensorBoard, "close", lambda _, status: status.metrics.clear())

    run = tracked("log.wandb=project", "log.tensorboard=true")
    assert (seen, run.status().metrics) == ([1.0] * 3, {"step": 2, "loss": 1.0})


def test_wandb_may_find_the_home_folder_read_only(monkeypatch):
    error = OSError(errno.EROFS, os.strerror(errno.EROFS), "/home/ada/.config/wandb")
    wandb = SimpleNamespace(Settings=dict, init=raising(error), teardown=lambda: None)
    wandb.__spec__ = WANDB_SPEC
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    (note,) = tracked("log.wandb=project").status().notes
    assert note.startswith("W&B failed (OSError: [Errno 30] Read-only file system")


@pytest.mark.parametrize("broken", ["__init__", "add_scalars", "add_histogram", "close"])
def test_a_run_finishes_whatever_goes_wrong_with_tensorboard(broken, monkeypatch):
    monkeypatch.setattr(EventFile, broken, raising(PermissionError("no")))
    run = train("task=line", "train.steps=3", "log.tensorboard=true", "log.histograms=true")
    assert (run.status().state, column(run, "step")) == ("finished", [0, 1, 2])
    assert sum("TensorBoard failed (PermissionError: no)" in x for x in run.status().notes) == 1


def test_a_full_disk_is_still_reported(monkeypatch):
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    monkeypatch.setattr(EventFile, "add_scalars", raising(full))
    status = train("task=line", "train.steps=3", "log.tensorboard=true").status()
    assert (status.state, status.reason) == ("failed", disk_fault(full))


OUTSIDE = """
import json
import launcher

class Diary(launcher.Tracker):
    requires = ["diary_client"]
    key_is_path = True

    def add_lines(self, lines):
        self.write(lines)

    def close(self, status):
        self.write([status.state, self.run.params["task.args.x"]])

    def write(self, entries):
        with open(self.value, "a") as file:
            file.writelines(json.dumps(each) + "\\n" for each in entries)
"""


def test_a_package_adds_a_tracker_by_its_entry_point():
    write_files(
        {
            "site/diary.py": OUTSIDE,
            "diary_client/log.txt": "",
            "site/diary-1.dist-info/METADATA": "Name: diary\nVersion: 1\n",
            "site/diary-1.dist-info/entry_points.txt": "[launcher.trackers]\ndiary = diary:Diary\n",
        }
    )
    installed = os.environ | {"PYTHONPATH": f"{Path.cwd() / 'site'}{os.pathsep}{ROOT}"}
    words = script("report(loss=1)", "task.args.x=3", "name=x", "log.diary=diary.txt")
    refused = launcher("plan", *words, env=installed, status=2)
    assert f"log.diary={Path.cwd()}/diary.txt: needs the module diary_client" in refused.stderr

    write_files({"site/diary_client.py": "raise SystemExit('it is only looked for')"})
    launcher(*words, env=installed)
    assert Path("diary.txt").read_text() == '{"step": 0, "loss": 1.0}\n"finished"\n3\n'


def test_a_run_opens_after_a_tracker_that_it_did_not_use_is_uninstalled():
    values = plan().config.to_values()
    assert parse_config(values | {"log": values["log"] | {"gone": None}}).to_values() == values
    assert "unknown key" in problems("log.gone=null")[0]


def test_a_run_names_the_uninstalled_tracker_that_it_used():
    values = plan().config.to_values()
    with pytest.raises(InputError, match="gone=here: the run uses a tracker that is not installed"):
        parse_config(values | {"log": values["log"] | {"gone": "here"}})


def test_plan_imports_no_trackers_library():
    needs("mlflow")
    needs("wandb")
    words = script("", "log.mlflow=a", "log.wandb=b", "log.tensorboard=true")
    report = launcher("plan", *words, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "pydantic" in imported
    assert imported.isdisjoint({"mlflow", "wandb", "tensorboardX", "google_crc32c", "numpy"})
