import itertools
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from launcher import create_trial
from launcher.cli.summary import print_run_summary
from launcher.errors import InputError
from launcher.trainer import training
from launcher.trainer.checkpoints import store as checkpoints
from launcher.trainer.checkpoints.saver import Saver
from launcher.trainer.config.sections import CheckpointSettings
from launcher.trainer.plan.schedules import Cadence
from launcher.workers.process_group import ProcessGroup
from tests.helpers import (
    SMALL_BERT,
    assert_same_bits,
    column,
    lines,
    saved_arrays,
    snapshot,
    train,
    workload,
)

LINE = ("task=line", "batch.micro=8", "schedule=constant", "schedule.learning_rate=0.05")
POISONED = (*LINE, "task.poison=43", "train.shuffle=false")  # step 5 of each epoch of 8


def test_lines_are_logged_at_the_interval_at_evaluations_and_at_the_end():
    folder = train(*LINE, "train.steps=12", "log.every_steps=5", "eval.every_epochs=1")
    assert column(folder, "step") == [0, 5, 7, 10, 11]
    assert [line["step"] for line in lines(folder) if "eval_loss" in line] == [7, 11]


def test_the_window_averages_over_steps_that_are_not_logged():
    each = column(train(*LINE, "train.steps=9"), "loss")
    averaged = column(train(*LINE, "train.steps=9", "log.window=3", "log.every_steps=4"), "loss")
    assert averaged == pytest.approx([each[0], np.mean(each[2:5]), np.mean(each[6:9])])


def test_evaluation_counts_each_example_once():
    folder = train(*LINE, "train.steps=3")
    arrays, held_out = saved_arrays(folder), workload(*LINE).data.held_out.examples
    kernel, bias = arrays["trained.model.kernel"], arrays["trained.model.bias"]
    expected = np.mean([(each["x"] @ kernel + bias - each["y"]) ** 2 for each in held_out])
    last = lines(folder)[-1]
    assert (last["eval_seen"], last["eval_in_order"]) == (21, 1)
    assert last["eval_loss"] == pytest.approx(expected, rel=1e-5)


def test_tensorboard_reads_the_same_losses_after_a_resume():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = (*LINE, "train.steps=6", "checkpoint.every_steps=3", "log.tensorboard=true")
    folder = train(*run)
    shutil.rmtree(folder.checkpoint(6))
    train(*run, folder=folder)
    events = EventAccumulator(str(folder.tensorboard)).Reload().Scalars("loss")
    assert [event.step for event in events] == list(range(6))
    assert [event.value for event in events] == pytest.approx(column(folder, "loss"))


def test_the_log_level_is_honoured():
    assert "step 0/" in train(*LINE, "train.steps=1").log_file.read_text()
    assert train(*LINE, "train.steps=1", "log.level=WARNING").log_file.read_text() == ""


def test_early_stopping_keeps_the_best_checkpoint():
    worsening = ("schedule=piecewise", "schedule.table={0:0.1,20:50}", "eval.every_steps=10")
    folder = train(
        *LINE, *worsening, "eval.patience=2", "checkpoint.keep_best=true", "checkpoint.keep_last=1"
    )
    status = folder.status()
    assert (status.state, status.steps_done) == ("finished", 40)
    assert "stopped early" in status.reason
    assert status.metrics["best_eval_loss"] == min(column(folder, "eval_loss"))
    assert folder.saved_steps() == [20, 40]


@pytest.mark.parametrize(
    ("overrides", "kept"),
    [
        ("checkpoint.every_steps=3 checkpoint.keep_last=3", [15, 18, 20]),
        ("checkpoint.every_epochs=1 checkpoint.keep_last=9 batch.device_iterations=3", [8, 16, 20]),
        ("checkpoint.keep_last=0", []),
    ],
)
def test_checkpoints_are_saved_and_kept_as_asked(overrides, kept):
    assert train(*LINE, "train.steps=20", *overrides.split()).saved_steps() == kept


def test_a_save_is_due_by_the_clock():
    time = SimpleNamespace(seconds=0)
    saver = Saver(
        CheckpointSettings(every_minutes=2), Cadence((), 99), ProcessGroup(), lambda: time.seconds
    )
    time.seconds = 119
    assert not saver.is_due(1, is_best=False, is_stopping=False)
    time.seconds = 120
    assert saver.is_due(1, is_best=False, is_stopping=False)


@pytest.mark.parametrize("iterations", [1, 3])
def test_a_non_finite_loss_names_the_step_and_keeps_the_last_good_checkpoint(iterations):
    folder = train(*POISONED, "checkpoint.every_steps=2", f"batch.device_iterations={iterations}")
    assert folder.status().state == "failed"
    assert "loss is not finite at step 5" in folder.status().reason
    assert folder.saved_steps() == [2, 4]
    assert column(folder, "step") == [0, 1, 2, 3, 4]
    assert folder.status().steps_done == 5


def fail_evaluation(monkeypatch, number):
    """Once, and after all its batches, as a mistake in a task's score does."""
    evaluate, calls = training.evaluate_into, itertools.count(1)

    def fail_once(*arguments):
        scores = evaluate(*arguments)
        if next(calls) == number:
            raise KeyError("a mistake in the score")
        return scores

    monkeypatch.setattr(training, "evaluate_into", fail_once)


@pytest.mark.parametrize("failing", [4, 8], ids=["on the way", "at the end"])
def test_a_failed_evaluation_is_made_up_for(failing, monkeypatch, reference, capsys):
    run = (*LINE, "train.steps=8", "eval.every_steps=4", "log.every_steps=3", "log.window=2")
    run += ("checkpoint.keep_best=true", "debug.hook.save_interval=1")
    unbroken = reference(*run)
    fail_evaluation(monkeypatch, failing // 4)
    folder = train(*run)
    assert folder.status().reason == "KeyError: 'a mistake in the score'"
    assert folder.saved_steps()[-1] == folder.status().steps_done == failing
    print_run_summary(folder)
    assert "to continue, once that is mended: launcher resume" in capsys.readouterr().out

    train(*run, folder=folder)
    assert folder.status().state == "finished"
    assert_same_bits(saved_arrays(folder), saved_arrays(unbroken))
    for name in ("step", "loss", "eval_loss"):
        assert column(folder, name) == column(unbroken, name)
    assert create_trial(folder.path).steps() == create_trial(unbroken.path).steps()
    ours, theirs = (checkpoints.read(x.checkpoint(failing)).host_state for x in (folder, unbroken))
    assert "unscored" not in ours["recorder"]
    assert (ours["best"], ours["debug"]) == (theirs["best"], theirs["debug"])


def test_patience_counts_an_evaluation_that_was_made_up_for(monkeypatch):
    run = (*LINE, "train.steps=20", "eval={every_steps:2,patience:2,min_delta:1e9}")
    fail_evaluation(monkeypatch, 3)
    folder = train(*run, folder=train(*run))
    assert (folder.status().state, folder.status().steps_done) == ("finished", 6)


def test_a_failed_evaluation_saves_nothing_if_no_checkpoint_is_wanted(monkeypatch):
    fail_evaluation(monkeypatch, 1)
    folder = train(*LINE, "train.steps=2", "checkpoint.keep_last=0")
    assert (folder.status().state, folder.saved_steps()) == ("failed", [])


def test_a_rescue_that_fails_is_logged_beside_the_evaluations_error(monkeypatch):
    fail_evaluation(monkeypatch, 1)
    monkeypatch.setattr(checkpoints, "write_part", lambda *_: Path("absent/file").touch())
    folder = train(*LINE, "train.steps=2")
    assert folder.status().reason == "KeyError: 'a mistake in the score'"
    assert "and so did saving: [Errno 2]" in folder.log_file.read_text()


def test_dynamic_scaling_skips_and_counts_an_overflow():
    dynamic = "schedule.loss_scale={dynamic:true,value:16,growth_interval:4}"
    folder = train(
        *POISONED, dynamic, "train.steps=7", "checkpoint.every_steps=1", "checkpoint.keep_last=3"
    )
    assert column(folder, "loss_scale") == [16, 16, 16, 16, 32, 32, 16]
    assert column(folder, "skipped_steps") == [0, 0, 0, 0, 0, 1, 1]
    before, after = (
        {name: x for name, x in saved_arrays(folder, done).items() if "loss_scale" not in name}
        for done in (5, 6)
    )
    assert_same_bits(before, after)


def test_float16_finds_its_own_scale():
    folder = train(*LINE, "precision=float16", "train.steps=60")
    assert lines(folder)[-1]["skipped_steps"] > 0
    assert lines(folder)[-1]["loss_scale"] < lines(folder)[0]["loss_scale"] == 32768
    assert saved_arrays(folder)["trained.model.kernel"].dtype == np.float32
    assert lines(folder)[-1]["eval_loss"] < lines(folder)[0]["loss"] / 2


def test_dynamic_scaling_gives_up_on_a_loss_that_is_never_finite():
    folder = train(*LINE, "task.size=8", "task.poison=0", "schedule.loss_scale.dynamic=true")
    assert "even at the smallest loss scale" in folder.status().reason


def damage(checkpoint, how):
    largest = max(
        (f for f in checkpoint.rglob("d/*") if f.is_file()), key=lambda f: f.stat().st_size
    )
    if how == "manifest":
        (checkpoint / "checkpoint.json").write_text('{"format_')
    elif how == "missing":
        shutil.rmtree(checkpoint / "state")
    else:
        for file in checkpoint.rglob("d/*"):
            file.write_bytes(b"" if how == "truncated" else bytes(largest.stat().st_size))


@pytest.mark.parametrize("how", ["manifest", "missing", "truncated", "zeroed"])
def test_a_damaged_newest_checkpoint_falls_back(how):
    run = (*LINE, "train.steps=8", "checkpoint.every_steps=4", "log.window=3")
    folder = train(*run)
    weights, losses = saved_arrays(folder), column(folder, "loss")
    damage(folder.checkpoint(8), how)
    train(*run, folder=folder)
    assert "WARNING step-00000008 is damaged" in folder.log_file.read_text()
    assert_same_bits(saved_arrays(folder), weights)
    assert column(folder, "loss") == losses


def test_when_all_are_damaged_nothing_is_overwritten():
    folder = train(*LINE, "train.steps=8", "checkpoint.every_steps=4")
    for done in (4, 8):
        damage(folder.checkpoint(done), "zeroed")
    before = snapshot(folder.path / "checkpoints"), lines(folder)
    train(*LINE, "train.steps=12", folder=folder)
    assert folder.status().state == "failed"
    assert "every checkpoint is damaged" in folder.status().reason
    assert (snapshot(folder.path / "checkpoints"), lines(folder)) == before


@pytest.mark.slow
def test_synthetic_data_never_leaves_the_device(monkeypatch):
    from launcher.trainer.runners.xla.runner import XlaRunner

    placed, place = [], XlaRunner.place
    monkeypatch.setattr(XlaRunner, "place", lambda *args: placed.append(1) or place(*args))
    folder = train(
        *SMALL_BERT, "task.data=synthetic", "batch.micro=8", "train.steps=5", "eval.max_examples=0"
    )
    assert (len(placed), len(lines(folder))) == (1, 5)
    assert "synthetic data" in folder.status().notes[0]


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("task.fault=shape", r"TypeError: dot_general.*own_tasks.py, line \d+"),
        ("+task.sise=3", "did you mean task.size"),
        ("task.size=4", "4 training examples, fewer than one global batch of 8"),
        ("task.data=generated", "has no generate"),
        ("eval={metric:sen,goal:max}", "did you mean seen"),
        ("task.fault=score", "KeyError: .idnex"),
        ("task.fault=list", r"score\(\) gave seen=\[0"),
        ("task.frozen=*", "no parameter is left to train"),
    ],
)
def test_a_mistake_in_the_task_is_found_before_any_compile(override, words):
    with pytest.raises(InputError, match=words):
        workload(*LINE, override)
