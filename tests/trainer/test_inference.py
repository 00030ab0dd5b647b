import itertools
import json
import os
from pathlib import Path

import numpy as np
import pytest

from launcher.trainer import inference
from tests.clusters.common import files_holding
from tests.helpers import (
    LINE,
    SMALL_BERT,
    column,
    data_problems,
    launcher,
    lines,
    needs,
    only_run,
    plan,
    problems,
    train,
    workload,
)

SCORING = (*SMALL_BERT, "inference.enabled=true", "task.generated_examples=21", "batch.micro=2")


@pytest.mark.parametrize(
    ("words", "calls"),
    [
        ("batch.device_iterations=4", 3),
        ("batch.device_iterations=4 inference.low_latency=true infeed.prefetch=0", 11),
    ],
)
def test_passes_are_timed_by_the_call(words, calls, monkeypatch):
    class Clock:
        """The nth call takes n seconds."""

        readings = (time for n in itertools.count(1) for time in (0, n))
        perf_counter = readings.__next__

    monkeypatch.setattr(inference, "time", Clock)
    folder = train(*SCORING, "inference.passes=2", *words.split())
    first, last = lines(folder)
    assert (first["latency_max_ms"], last["latency_max_ms"]) == (1000 * calls, 2000 * calls)
    assert last["latency_p50_ms"] == 1000 * (calls + 0.5)
    assert last["examples_per_second"] == 42 / sum(range(2 * calls + 1))
    assert last["eval_mlm_perplexity"] == pytest.approx(np.exp(last["eval_mlm_loss"]))
    assert (folder.status().state, folder.saved_steps()) == ("finished", [])


def test_inference_holds_no_optimizer_state_and_can_be_stopped():
    assert workload(*SCORING).traced.plain_shapes.optimizer == {}
    assert train(*SCORING, stop=lambda: "enough").status().state == "cancelled"


@pytest.mark.parametrize("is_allowed", [True, False])
def test_realtime_is_used_where_it_is_allowed(is_allowed, monkeypatch):
    policies = []

    def set_scheduler(thread, policy, priority):
        if not is_allowed:
            raise PermissionError
        policies.append(policy)

    monkeypatch.setattr(os, "sched_setscheduler", set_scheduler)
    status = train(*SCORING, "inference.realtime=true").status()
    assert (status.state, inference.NOT_REALTIME in status.notes) == ("finished", not is_allowed)
    assert [*dict.fromkeys(policies)] == [os.SCHED_RR, os.SCHED_OTHER] * is_allowed


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("inference.enabled=true train.steps=3", "train.steps: does nothing with inference"),
        ("inference.passes=3", "does nothing without inference.enabled=true"),
        ("validation.optimizer.beta1=0.5", "validation: optimizer.beta1=0.5: cannot differ"),
        ("validation.hardware.kind=gpu", "cannot differ"),
        ("validation.batch.mikro=2", "validation: batch.mikro=2: unknown key"),
        ("validation.execution_mode=pipline", "did you mean execution_mode=pipeline"),
        ("validation.task.eval_files=nowhere", "validation.task.eval_files=nowhere: no file"),
        ("schedule.start_epoch=3 train.epochs=3", "leaves nothing"),
    ],
)
def test_what_cannot_be_done_is_refused(overrides, words):
    (problem,) = problems(*overrides.split())
    assert words in problem


def test_a_validation_cannot_change_the_model():
    assert "cannot differ" in problems("validation.task.model.num_heads=4")[0]
    assert "changes the parameter" in data_problems(*SMALL_BERT, "validation.task.mlm_bias=false")


def test_a_validation_on_other_files_keeps_the_trainings_vocabulary():
    Path("a.txt").write_text(
        "".join(f"Some words {chr(0x3B1 + n % 9) * (n == 1)} and more.\n\n" for n in range(40))
    )
    words = ("task.train_files=a.txt", "validation.task.eval_files=a.txt", "batch.micro=1")
    loaded = workload(*words, "task.held_out_fraction=0.05", "task.model.hidden_size=4")
    assert loaded.validation.data.task.vocabulary.tokens == loaded.data.task.vocabulary.tokens


@pytest.mark.slow
def test_a_validation_gets_its_own_devices_and_the_trained_weights():
    words = (*LINE, "train.steps=4", "name=x", "validation.batch={micro:1,replicas:3}")
    assert "validation_loss" in launcher(*words).stdout
    metrics = only_run("x").status().metrics
    assert metrics["validation_loss"] == pytest.approx(metrics["eval_loss"])
    assert plan(*words[2:]).layout.machine.devices_needed == 1
    launcher("resume", "outputs/x", "validation.eval.max_examples=1")
    assert only_run("x").status().metrics["validation_loss"] != metrics["validation_loss"]


def test_a_run_can_start_at_a_later_epoch():
    words = (*LINE[2:], "train.epochs=3", "schedule=piecewise", "schedule.unit=epoch")
    folder = train(*words, "schedule.table={1:0.5,2:0.25}", "schedule.start_epoch=2")
    assert (column(folder, "step"), set(column(folder, "learning_rate"))) == (
        [*range(16, 24)],
        {0.25},
    )


@pytest.mark.slow
def test_without_files_a_task_says_everywhere_that_its_data_is_generated():
    words = ("task=mrpc", "name=x", "task.sequence_length=16", "task.model.hidden_size=16")
    summary = launcher(*words, "train.steps=2").stdout.partition("finished after")[2]
    log, results = only_run("x").log_file.read_text(), launcher("results", "outputs/x").stdout
    notes = json.loads(launcher("results", "outputs/x", "--json").stdout)["notes"]
    assert all("generated data" in text for text in (summary, log, results, notes[0]))


@pytest.mark.slow
def test_weights_and_biases_keeps_one_id_across_attempts(monkeypatch):
    needs("wandb")
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "API_KEY": "k" * 40}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    launcher(*LINE, "name=x", "train.steps=2", "log.wandb=my-project")
    launcher("resume", "outputs/x", "train.steps=3")
    records = list(only_run("x").path.glob("wandb/offline-*/*.wandb"))
    assert (len(records), len({file.name for file in records})) == (2, 1)
    assert all(b"my-project" in (x := file.read_bytes()) and b"eval_loss" in x for file in records)
    assert files_holding("k" * 40) == []
