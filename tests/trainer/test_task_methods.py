"""What a task may add: metrics, evaluate, the step, types by pattern and its own optimizer."""

import math
import os
import re
import subprocess

import numpy as np
import onnxruntime
import pytest

from tests.helpers import (
    OWN_CONF,
    STACK,
    column,
    command,
    data_problems,
    lines,
    own,
    problems,
    saved_arrays,
    train,
    workload,
)

SHORT = ("train.steps=4", "schedule.learning_rate=0.1", "eval.every_steps=2")
TABLES = (*own("batch_tasks.Tables"), "train.steps=1", "task.trained=[head]", "precision=bfloat16")


def test_metrics_are_logged_and_never_minimised():
    plain = train(*own("batch_tasks.Linear"), *SHORT)
    run = train(*own("batch_tasks.Measured"), *SHORT, "batch.micro=4", "batch.global_size=16")
    for name in ("loss", "eval_loss"):
        assert column(run, name) == pytest.approx(column(plain, name), abs=1e-5)
    assert column(run, "seen_step") == [0, 1, 2, 3] and column(run, "eval_seen_step") == [2, 4]
    assert column(run, "odd") == [None] * 4 and run.status().state == "finished"

    arrays, task = saved_arrays(run), workload(*own("batch_tasks.Linear")).data.task
    x, y = (np.stack([each[name] for each in task.examples("eval")]) for name in "xy")
    hits = (x @ arrays["trained.model.kernel"] + arrays["trained.model.bias"]).argmax(1) == y
    last = lines(run)[-1]
    assert last["eval_accuracy"] == pytest.approx(hits.mean())
    assert last["eval_of_zeros"] == pytest.approx(hits[y == 0].mean())
    assert last["eval_corner"] == arrays["trained.model.kernel"][0, 0]
    assert len(set(column(run, "eval_noise"))) == 1
    assert (run.path / "eval" / "sample.txt").read_text() == "step 4"


def test_evaluate_needs_no_held_out_data_and_may_choose_the_best():
    words = *own("batch_tasks.OnlySampled"), *SHORT, "checkpoint.keep_best=true"
    assert "name a score of evaluate() in eval.metric" in data_problems(*words)
    run = train(*words, "eval.metric=corner", "eval.goal=max")
    assert run.status().metrics["best_eval_corner"] == max(column(run, "eval_corner"))


@pytest.mark.parametrize("name", ["loss", "step", "class", "eval_x"])
def test_a_metric_cannot_take_the_name_of_another_number(name):
    assert "give it another name" in data_problems(*own("batch_tasks.Measured", name=name))


@pytest.mark.parametrize("how", ["mixup", "centred", "random"])
@pytest.mark.parametrize("micro", [1, 16])
def test_a_collate_whose_rows_depend_on_each_other_is_refused(how, micro):
    found = data_problems(*own("batch_tasks.Mixing", how=how), f"batch.micro={micro}")
    assert "a row of x from collate()" in found and "launcher.BatchTask" in found


def test_a_named_axis_leads_to_batch_tasks():
    found = data_problems(*own("batch_tasks.Gathering"))
    assert "launcher.BatchTask" in found and "batch_tasks.py, line" in found


def test_a_collate_of_independent_rows_is_kept():
    loaded = workload(*own("batch_tasks.Mixing", how="alone"))
    assert (loaded.batcher.example.fields["x"] == 2 * loaded.data.main.examples[0]["x"]).all()


def test_tables_stay_float32_while_frozen_weights_are_bfloat16():
    run = train(*TABLES, "task.param_dtypes={base.*:bfloat16}", "export=true")
    last = lines(run)[-1]
    assert last["eval_cosine_error"] < 1e-3 and last["eval_noise_error"] < 1e-4
    assert last["eval_bits"] == 16
    frozen = {n[18:]: x.dtype.name for n, x in saved_arrays(run).items() if n.startswith("frozen")}
    assert frozen == {
        "kernel": "bfloat16",
        "b1": "bfloat16",
        "frequencies": "float32",
        "survival": "float32",
    }
    inputs = {"position": np.array([1], np.int32), "x": np.ones((1, 8), np.float32)}
    (output,) = onnxruntime.InferenceSession(run.model_file).run(["output"], inputs)
    assert output == pytest.approx(2 * saved_arrays(run)["trained.model.head"].sum())


def test_a_type_can_be_chosen_by_name():
    run = train(*TABLES, "task.compute_dtypes={base.frequencies:bfloat16,*.kernel:float32}")
    assert lines(run)[-1]["eval_cosine_error"] > 0.1 and lines(run)[-1]["eval_bits"] == 32


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ((*TABLES, "task.param_dtypes={head:bfloat16}"), "head is trained"),
        ((*TABLES, "task.compute_dtypes={haed:float32}"), "the nearest is head"),
        ((*STACK, "task.compute_dtypes={layers.1.*:float16}"), "a stack has one type"),
        ((*STACK, "task.trained=[head.*]", "task.frozen=[*.bias]"), "no parameter is left"),
    ],
)
def test_a_pattern_that_cannot_work_is_refused(words, expected):
    assert expected in data_problems(*words)


def test_an_optimizer_sees_full_names():
    words = (
        *STACK,
        "train.steps=2",
        "checkpoint.every_steps=1",
        "+optimizer._target_=batch_tasks.only",
    )
    run = train(*words, "+optimizer.prefix=head.")
    before, after = saved_arrays(run, 1), saved_arrays(run, 2)
    moved = [x for x in before if x.startswith("trained") and (before[x] != after[x]).any()]
    assert moved == ["trained.head.bias"]
    assert "treats layers.1 otherwise" in data_problems(*words, "+optimizer.prefix=layers.0.")


def test_an_optimizer_gets_the_loss():
    words = *own("batch_tasks.Linear"), *SHORT, "+optimizer._target_=batch_tasks.on_plateau"
    run = train(*words, "schedule.loss_scale.value=8")
    best = saved_arrays(run)["optimizer.model.own.1.best_value"]
    assert best == pytest.approx(min(column(run, "loss")))


def test_an_average_is_the_same_in_every_mode(reference):
    words = *STACK, "ema.decay=0.5"
    run = train(*words, "execution_mode=pipeline", "execution_mode.offload_optimizer=true")
    expected = reference(*words)
    assert column(run, "eval_loss") == pytest.approx(column(expected, "eval_loss"), abs=1e-5)
    assert not math.isclose(column(run, "eval_loss")[0], column(reference(*STACK), "eval_loss")[0])
    assert "PopART keeps no such average" in "".join(problems(*words, "hardware=ipu_pod4"))


def test_the_traceback_comes_on_request(monkeypatch):
    assert "Traceback" not in data_problems("task=line", "task.fault=shape")
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    assert 'own_tasks.py", line' in data_problems("task=line", "task.fault=shape")


@pytest.mark.slow
def test_a_breakpoint_shows_real_values():
    words = *own("batch_tasks.Stopping"), "train.steps=1", "batch.micro=2", "export=false"
    done = subprocess.run(
        command("--config-dir", OWN_CONF, *words, "debug.eager=true"),
        input="p 'seen', float(logits[0])\nc\n" * 2,
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONBREAKPOINT": ""},
        timeout=120,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    seen = re.findall(r"\('seen', (-?[\d.]+)\)", done.stdout)
    assert len(set(seen)) == done.stdout.count("batch_tasks.py(") == 2
