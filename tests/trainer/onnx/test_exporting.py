from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from launcher.trainer.checkpoints.pretrained_weights import named_weights
from launcher.trainer.checkpoints.weight_files import read_weights
from tests.helpers import (
    LINE,
    SMALL_BERT,
    column,
    launcher,
    only_run,
    saved_arrays,
    train,
    workload,
)

SHORT = ("train.steps=2", "export=true")


@pytest.mark.slow
def test_a_run_can_start_from_anothers_model_alone():
    task = ("task=mrpc", *SMALL_BERT, "task.host_embedding=words", "task.generated_examples=64")
    first = train(*task, *SHORT, "precision=bfloat16")
    alone = first.model_file.rename("alone.onnx").absolute()
    weights = dict(named_weights(saved_arrays(first)))
    exported = read_weights(alone)
    assert exported.pop("word_embedding.table").shape == (64, 16)
    np.testing.assert_equal(exported, weights)
    again = workload(*task, "seed=1", f"task.init_from={first.path}").data
    assert any("loaded on the host: word_embedding" in note for note in again.cache.notes)
    scoring = ("inference.enabled=true", "precision=bfloat16", "export=true")
    scoring += ("eval.max_examples=8",)
    second = train(*task, *scoring, f"task.init_from={alone}")
    assert column(second, "eval_loss") == pytest.approx(column(first, "eval_loss"))
    assert second.model_file.read_bytes() == alone.read_bytes()


def test_parameters_that_are_one_bare_array_are_read_back():
    folder = train("task=fields", *SHORT, "checkpoint.keep_last=0")
    loaded = workload("task=fields", f"task.init_from={folder.path}").pretrained_weights
    assert loaded.source == folder.model_file and loaded.loaded[""] < 0


def test_a_run_stands_although_its_task_cannot_be_exported():
    folder = train(*LINE[2:], *SHORT, "task._target_=own_tasks.Unlowerable", "task.fault=sort")
    assert (folder.status().state, folder.saved_steps()) == ("finished", [2])
    assert "model.onnx was not written: task: JAX's sort" in folder.status().notes[-1]
    assert not folder.model_file.exists()


def test_a_run_that_trains_on_drops_its_old_model():
    folder = train(*LINE[2:], *SHORT)
    assert folder.model_file.exists()
    train(*LINE[2:], "train.steps=9", "export=true", folder=folder, stop=lambda: "by a test")
    assert (folder.status().state, folder.model_file.exists()) == ("cancelled", False)


@pytest.mark.slow
def test_the_command_exports_any_checkpoint_at_any_batch_size():
    launcher(*LINE, "name=line", "train.steps=4", "checkpoint.every_steps=2")
    run, x = only_run("line"), np.arange(12, dtype=np.float32).reshape(3, 4)
    done = launcher("export", "outputs/line", "--step=2", "--batch-size=3", "-o", "early.onnx")
    assert done.stdout.strip() == str(Path("early.onnx").absolute())
    for file, steps, rows in (("early.onnx", 2, x), (run.model_file, 4, x[:1])):
        (found,) = onnxruntime.InferenceSession(file).run(["output"], {"x": rows})
        weights = dict(named_weights(saved_arrays(run, steps)))
        np.testing.assert_allclose(found, (rows @ weights["kernel"] + weights["bias"])[:, 0], 1e-5)
    assert "use 2 or 4" in launcher("export", run.path, "--step=3", status=2).stderr
    assert "use --output" in launcher("export", run.path, "--step=2", status=2).stderr
