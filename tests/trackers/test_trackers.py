import errno
import os
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from launcher.errors import disk_fault
from launcher.trackers.event_file import EventFile
from tests.helpers import column, frozen_run, run_script, script, train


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
    wandb = SimpleNamespace(Settings=dict, __spec__=ModuleSpec("wandb", None))
    for name in ("init", "define_metric", "log", "finish", "teardown"):
        setattr(wandb, name, lambda *_, name=name, **__: calls.append(name) or wandb)
    setattr(wandb, broken, raising(ConnectionResetError("the helper is gone")))
    monkeypatch.setitem(sys.modules, "wandb", wandb)

    run = tracked("log.wandb=project", "log.tensorboard=true")
    (note,) = run.status().notes
    assert "W&B failed (ConnectionResetError: the helper is gone)" in note
    assert calls[-1] == "teardown"
    assert len(EventAccumulator(str(run.tensorboard)).Reload().Scalars("loss")) == 3


def test_wandb_may_find_the_home_folder_read_only(monkeypatch):
    error = OSError(errno.EROFS, os.strerror(errno.EROFS), "/home/ada/.config/wandb")
    wandb = SimpleNamespace(Settings=dict, init=raising(error), teardown=lambda: None)
    wandb.__spec__ = ModuleSpec("wandb", None)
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
