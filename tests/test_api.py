"""`launcher.run`, `launcher.Experiment` and `launcher.load`."""

import importlib
import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy

import launcher
from tests.helpers import (
    OWN_CONF,
    SMALL_BERT,
    SMALL_DECODER,
    ended_runs,
    frozen_run,
    needs,
    own,
    runs_of,
    script,
    train,
    wait_for,
)

TASK = """
import jax.numpy as jnp, numpy as np, launcher

class Scaled(launcher.Task):
    def examples(self, split):
        return [{{"x": np.float32(n), "y": np.float32(2 * n)}} for n in range(1, 6)]
    def init(self, key):
        return {{"w": jnp.zeros(())}}
    def predict(self, params, example, dropout):
        return params["w"] * example["x"] + {offset}
    def losses(self, prediction, example):
        return {{"square": (prediction - example["y"]) ** 2}}
"""
NOTEBOOK = """
import sys, launcher, pandas
experiment = launcher.run({words!r}, multirun=True)
table = pandas.DataFrame(experiment.results())
assert list(table["task.args.n"]) == [1, 2, 3] and list(table["loss"][:2]) == [1, 2]
best = experiment.best()
assert best.config["task"]["args"] == {{"n": 1}} and best.metrics() == [{{"step": 0, "loss": 1}}]
assert [run.state for run in experiment.runs] == ["finished", "finished", "failed"]
try:
    launcher.run("sed=1")
except launcher.InputError as error:
    print(error)
assert "jax" not in sys.modules
"""


def trained(*words):
    """A run in an experiment's folder, trained in this process."""
    return train(*words, folder=frozen_run(*words))


def test_a_notebook_launches_and_reads_without_jax():
    needs("nbclient")
    import nbclient
    import nbformat

    words = script(
        "assert args['n'] != '3'; report(step=0, loss=int(args['n']))", "task.args.n=1,2,3"
    )
    notebook = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell(NOTEBOOK.format(words=words))]
    )
    nbclient.NotebookClient(notebook).execute()
    shown = "".join(output.get("text", "") for output in notebook.cells[0].outputs)
    assert "2 finished, 1 failed" in shown and "did you mean seed" in shown


def test_an_interrupt_stops_the_runs():
    def interrupt():
        wait_for(Path("begun").exists)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        launcher.run(script("open('begun', 'w'); time.sleep(60)", "name=x"))
    assert runs_of("x")[0].status().state == "cancelled"


def test_mistakes_are_input_errors():
    ended_runs("x", *script("", "seed=1,2"), widgets=lambda seed: seed, seed=lambda seed: 9)
    experiment = launcher.Experiment("outputs/x")
    for call, said in [
        (experiment.best, "runs are unranked"),
        (lambda: experiment.best("widgets", "max", where="seed=4"), "no such run"),
        (lambda: launcher.Experiment("nowhere"), "is no experiment"),
        (lambda: launcher.run(["--nothing"]), "unrecognized arguments"),
        (lambda: launcher.run("name='x"), "no closing quotation"),
        (lambda: launcher.load(experiment), "has 2 runs"),
        (lambda: launcher.load(experiment.runs[0]), "saves its own model"),
    ]:
        with pytest.raises(launcher.InputError, match=said):
            call()
    row = experiment.results("widgets", "max")[0]
    assert (row["state"], row["seed"], row["metrics.seed"]) == ("finished", 2, 9)


def test_a_model_is_loaded_with_the_code_that_trained_it(monkeypatch):
    monkeypatch.setattr(sys, "path", [".", *sys.path])
    Path("scaled.py").write_text(TASK.format(offset=0))
    words = [
        "--config-dir",
        str(OWN_CONF),
        "task=own",
        "task._target_=scaled.Scaled",
        "batch.micro=2",
    ]
    words += ["schedule.learning_rate=0.1,0.3", "train.steps=8", "checkpoint.every_steps=4"]
    experiment = launcher.run([*words, "export=false"], multirun=True)
    Path("scaled.py").write_text(TASK.format(offset=1000))
    importlib.invalidate_caches()  # "." may have meant another test's folder
    import scaled

    model = launcher.load(best := experiment.best())
    predicted = model.predict({"x": n} for n in np.arange(1.0, 6))
    assert predicted == pytest.approx(float(model.params["w"]) * np.arange(1, 6))
    loss = np.mean((predicted - 2 * np.arange(1, 6)) ** 2)
    assert loss == pytest.approx(best.metrics()[-1]["eval_loss"], rel=1e-5)
    assert sys.modules.pop("scaled") is scaled
    assert launcher.load(best.folder, step=4).params["w"] != model.params["w"]
    with pytest.raises(launcher.InputError, match="use 4 or 8"):
        launcher.load(best, step=5)


def test_a_decoders_logits_give_its_held_out_loss():
    run = trained(*SMALL_DECODER, "train.steps=2", "task.sample_length=0")
    model = launcher.load(run.path)
    examples = [model.task.generate(np.random.default_rng([4, 1, n])) for n in range(128)]
    labels = np.stack([each["labels"] for each in examples])
    losses = cross_entropy(model.predict(examples)["logits"], labels.clip(0))
    assert losses[labels >= 0].mean() == pytest.approx(run.status().metrics["eval_loss"], rel=1e-5)


def test_a_batch_task_is_loaded_with_its_state_and_sees_its_groups():
    run = trained(*own("batch_tasks.Pairs"), "train.steps=3", "batch.micro=8", "task.group_size=4")
    model = launcher.load(run.path)
    examples = model.task.examples("eval")[:8]
    assert (model.state["steps"], model.predict(examples)["similarities"].shape) == (3, (8, 4))


def test_a_bert_whose_data_is_gone_keeps_its_vocabulary():
    Path("text.txt").write_text("the cat sat on the mat.\nthe dog ran to the tree.\n\n" * 200)
    run = trained(*SMALL_BERT[1:], "task.train_files=text.txt", "train.steps=1")
    Path("text.txt").unlink()
    task = launcher.load(run.path).task
    tokens = (run.path / "vocab.txt").read_text().split()
    assert "cat" in tokens
    assert list(task.vocabulary.tokens) == list(task.masking.vocabulary.tokens) == tokens
