"""The best checkpoint is a run's result, and a run with a checkpoint needs no source."""

import json
import shutil
from pathlib import Path

import pytest

from launcher.errors import InputError
from launcher.experiment.origin import Origin
from launcher.experiment.run import RunFolder
from launcher.experiment.run_result import LAST_WEIGHTS_USED, result_status, result_weights
from launcher.trainer.checkpoints.pretrained_weights import read_tensors
from launcher.trainer.checkpoints.weight_files import read_weights
from launcher.trainer.onnx.export_requests import weights_to_export
from launcher.trainer.onnx.model_file import export_run
from launcher.trainer.plan.planning import make_plan
from launcher.trainer.requests import Export
from launcher.trainer.worker import run_workload
from launcher.trainer.workload import Workloads
from launcher.workers.attempt import Attempt
from launcher.workers.process_group import ProcessGroup
from launcher.workers.requests import Train
from tests.helpers import (
    OWN_CONF,
    assert_same_bits,
    launcher,
    only_run,
    saved_arrays,
    train,
    workload,
)

# After n steps w is n / 4, so the best evaluation is that after 4.
RISING = ("task=overshoot", "optimizer=sgd", "optimizer.momentum=0", "optimizer.clip_norm=null")
RISING += ("schedule=constant", "schedule.learning_rate=0.25", "eval.every_steps=2")


def w_of(path):
    return read_tensors(path)[1]["w"].item()


@pytest.mark.parametrize(
    ("words", "last"),
    [
        ("eval.patience=2", 8),
        ("eval.patience=2 eval.metric=accuracy checkpoint.keep_last=0", 8),
        ("checkpoint.keep_best=true checkpoint.every_steps=2", 12),
    ],
)
def test_the_best_checkpoint_is_ranked_exported_validated_and_handed_on(words, last):
    more = ("train.steps=12", "export=true", "validation.batch.micro=4")
    run = train(*RISING, *more, *words.split())
    status = result_status(run)
    assert (status.state, status.steps_done) == ("finished", last)
    figures = ("eval_loss", "eval_w", "validation_w", "best_steps_done")
    assert [status.metrics[name] for name in figures] == [0, 1, 1, 4]
    assert result_weights(run) == weights_to_export(run, None, True) == run.checkpoint(4)
    assert w_of(run.model_file) == w_of(run.path) == 1
    assert (run.path / "eval/w.txt").read_text() == "1.0"


def test_without_patience_or_keep_best_the_last_weights_are_the_result():
    run = train(*RISING, "train.steps=8", "checkpoint.every_steps=4")
    assert result_status(run).metrics["eval_w"] == w_of(run.path) == 2


def test_the_best_holds_across_resumes_that_lengthen_the_run():
    words, run = (*RISING, "checkpoint.keep_best=true", "export=true"), None
    for steps, best in (2, 0.5), (6, 1), (10, 1):
        run = train(*words, f"train.steps={steps}", folder=run)
        assert run.status().metrics["eval_w"] == w_of(run.model_file) == w_of(run.path) == best
    assert saved_arrays(run, 10)["trained.model.w"] == 2.5  # it went on from the last
    with pytest.raises(InputError, match="is for the run's result"):
        weights_to_export(run, 10, is_in_place=True)


def test_a_folder_whose_status_has_the_last_scores_is_judged_by_its_best():
    run = train(*RISING, "train.steps=12", "eval.patience=2")
    with run.take() as writer:
        writer.update(metrics={"eval_loss": 1.0, "eval_w": 2.0, "best_eval_loss": 0.0})
    assert result_status(run).metrics["eval_w"] == w_of(run.path) == 1
    shutil.rmtree(run.checkpoint(4))
    assert result_weights(run) == run.checkpoint(8)
    assert LAST_WEIGHTS_USED in result_status(run).notes


def resume(run, steps):
    """As a worker does, from the frozen config. Returns the entries of the prepared data."""
    config = run.config()
    config = config.model_copy(update={"train": config.train.model_copy(update={"steps": steps})})
    loaded = Workloads(ProcessGroup()).load(make_plan(config), run=run)
    with run.take() as writer:
        writer.freeze(loaded.plan, run.provenance())
    attempt = Attempt(
        Train(loaded.plan, Origin(str(Path.cwd())), run), ProcessGroup(), lambda: None
    )
    attempt.run(lambda attempt: run_workload(loaded, attempt))
    assert run.status().state == "finished", run.status().reason
    return loaded.data.cache.entries


@pytest.mark.slow
def test_a_fine_tuning_resumes_validates_and_exports_without_its_source():
    for name, word in ("first", "word"), ("second", "wordy text"):
        rows = (f"{n % 2}\t1\t2\t{word} {n}\tother\n" for n in range(16))
        Path(f"{name}.tsv").write_text("".join(rows))
    model = ("task=mrpc", "task.sequence_length=8", "task.host_embedding=all", "schedule=constant")
    model += ("task.model.hidden_size=8", "task.model.num_layers=1", "task.eval_files=first.tsv")
    source = train(*model, "task.train_files=first.tsv", "task.model.init_std=0.3", "train.steps=1")
    words = (*model, "task.train_files=second.tsv", f"task.init_from={source.path}")
    words += ("task.model.init_std=0.1", "validation.batch.micro=16")
    unbroken, new = (train(*words, f"train.steps={steps}") for steps in (4, 2))
    entries, tables = workload(*words).data.cache.entries, read_tensors(source.path)[1]
    shutil.rmtree(source.path)

    # Earlier releases kept only what the task asked them to.
    old = RunFolder(shutil.copytree(new.path, Path("old").absolute()))
    shutil.rmtree(old.path / "init_from")
    record = json.loads((old.path / "init_from.json").read_bytes())
    del record["is_self_contained"]
    (old.path / "init_from.json").write_text(json.dumps(record))

    for run in new, old:
        assert resume(run, 4) == entries
        assert_same_bits(saved_arrays(run), saved_arrays(unbroken))
        scores = [each.status().metrics["validation_loss"] for each in (run, unbroken)]
        assert scores[0] == scores[1]
        assert any("tensors loaded" in note for note in run.status().notes)
        origin = run.provenance().origin
        request = Export(make_plan(run.config()), origin, run.checkpoint(4), run.model_file, 1)
        export_run(make_plan(run.config()), request)
        table = read_weights(run.model_file)["word_embedding.table"]
        assert (table == tables["word_embedding.table"][: len(table)]).all()


def test_what_a_task_keeps_from_import_weights_outlives_the_source():
    source = train(*RISING, "train.steps=4")
    words = (*RISING, "task._target_=drifting_tasks.Taught", f"task.init_from={source.path}")
    run = train(*words, "train.steps=1")
    shutil.rmtree(source.path)
    resume(run, 2)
    assert w_of(run.path) == 2.5  # each step halves the way from 1 to 3


@pytest.mark.slow
def test_the_commands_resume_and_export_a_run_whose_source_was_deleted():
    words = ("--config-dir", OWN_CONF, *RISING, "train.steps=2")
    launcher(*words, "name=source")
    launcher(*words, "name=x", "task.init_from=outputs/source", "checkpoint.keep_best=true")
    shutil.rmtree("outputs/source")
    done = launcher("resume", "outputs/x", "train.steps=6")
    assert "step-00000002, the best" in done.stdout
    assert done.stderr == ""  # no library's noise
    launcher("export", "outputs/x", "--output", "best.onnx")
    assert (w_of(Path("best.onnx")), w_of(only_run("x").checkpoint(6))) == (1, 2)
