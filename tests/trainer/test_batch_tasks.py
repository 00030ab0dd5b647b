"""A BatchTask's groups: the answer depends on their size, and on no layout."""

import json

import numpy as np
import pytest

import launcher
from launcher.cli.main import run as command
from launcher.trainer.plan.groups import is_batch_task
from tests.helpers import (
    OWN_CONF,
    assert_same_losses,
    column,
    data_problems,
    own,
    plan,
    problems,
    saved_arrays,
    train,
    workload,
    write_files,
)

PAIRS = (*own("batch_tasks.Pairs"), "train.steps=4", "schedule.learning_rate=0.05")
SHUFFLED_DEVICES = "hardware.hosts=2 hardware.assignment=[[[1,1]],[[0,0]],[[1,0]],[[0,1]]]"


@pytest.mark.parametrize(
    ("group", "layout"),
    [
        ("null", "batch.replicas=4 execution_mode=fsdp"),
        (
            "null",
            f"{SHUFFLED_DEVICES} hardware.simulate=true hardware=gpu batch.device_iterations=3",
        ),
        ("4", "batch.micro=4"),
        ("4", "batch.micro=2 batch.replicas=4 execution_mode=fsdp"),
    ],
)
def test_every_layout_gives_one_curve(reference, group, layout):
    words = *PAIRS, "batch.global_size=16", f"task.group_size={group}"
    expected, run = reference(*words), train(*words, *layout.split())
    assert_same_losses(run, expected)
    assert column(run, "eval_rejoined") == [1]
    arrays = saved_arrays(run)
    load = saved_arrays(expected)["model_state.load"]
    np.testing.assert_allclose(arrays["model_state.load"], load, atol=1e-5)
    assert load.sum() == pytest.approx(1 - 0.5**4)  # each step halves the rest, with any groups
    assert (arrays["model_state.steps"], arrays["model_state.least"]) == (4, np.inf)


def test_a_group_is_consecutive_examples(reference):
    run = reference(*PAIRS, "batch.global_size=16", "task.group_size=4")
    loaded = workload(*PAIRS, "batch.global_size=16")
    task, weights = loaded.data.task, saved_arrays(run)["trained.model.encoder"]
    examples = task.examples("eval")
    x, pairs = (np.stack([each[name] for each in examples * 2])[:24] for name in ("x", "pair"))
    x, pairs = x.reshape(6, 4, 4), pairs.reshape(6, 4, 4)
    scores = ((0.9 * x + 0.1 * np.roll(x, 1, 1)) @ weights) @ (pairs @ weights).swapaxes(1, 2)
    losses = np.log(np.exp(scores).sum(-1)) - np.diagonal(scores, axis1=1, axis2=2)
    assert column(run, "eval_match_loss") == pytest.approx([losses.ravel()[:21].mean()], abs=1e-4)


@pytest.mark.parametrize("layout", ["batch.replicas=1", "batch.replicas=4 execution_mode=fsdp"])
def test_few_held_out_examples_do_not_meet_themselves(layout):
    words = *PAIRS, "batch.global_size=16", "eval.max_examples=5", *layout.split()
    run = train(*words, "debug.collections.outputs.save_interval=1")
    weights = saved_arrays(run)["trained.model.encoder"]
    examples = workload(*words).data.task.examples("eval")[:5]
    x, pairs = (np.stack([each[name] for each in examples]) for name in ("x", "pair"))
    scores = ((0.9 * x + 0.1 * np.roll(x, 1, 0)) @ weights) @ (pairs @ weights).T
    losses = np.log(np.exp(scores).sum(-1)) - np.diagonal(scores)
    assert column(run, "eval_match_loss") == pytest.approx([losses.mean()], abs=1e-4)


def test_the_debugger_sees_a_group_and_finds_its_nan():
    words = *PAIRS, "+task.fault=log", "batch.replicas=2", "batch.micro=4", "task.group_size=4"
    run = train(*words, "debug.float_checks=true", "debug.collections.outputs.save_interval=1")
    assert "log (" in run.status().reason and "batch_tasks.py, line" in run.status().reason
    balance = launcher.create_trial(run.tensors).tensor("model_output_0").value(0, "TRAIN")
    assert len(balance) == 8 and len(set(balance[:4])) == 1 and balance[0] != balance[4]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("batch.global_size=64", (64, 1, 64)),
        ("batch.global_size=64 batch.replicas=2", (32, 1, 64)),
        ("batch.global_size=96 task.group_size=24", (24, 4, 24)),
        ("batch.global_size=64 task.group_size=4", (16, 4, 4)),
        ("task.group_size=24 batch.replicas=2", (12, 1, 24)),
    ],
)
def test_the_planner_keeps_groups_whole(words, expected):
    batch = plan(*PAIRS, *words.split()).layout.batch
    assert (batch.micro, batch.accumulation, batch.group) == expected


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("batch.global_size=32 batch.micro=8", "use batch.micro=32 batch.global_size=32"),
        ("batch.micro=8 batch.accumulation=2 batch.replicas=2", "use batch.micro=16"),
        ("batch.micro=8 task.group_size=6", "use task.group_size=4"),
        ("execution_mode=pipeline", "a BatchTask runs as a whole; use replicated or fsdp"),
        ("hardware=ipu_pod4", "PopART cannot run a BatchTask"),
        ("+validation.batch.micro=4", "validation: task.group_size=16"),
    ],
)
def test_what_would_split_a_group_is_refused_at_plan_time(words, expected):
    assert expected in "".join(problems(*PAIRS, *words.split()))


def test_a_class_is_recognised_by_its_source_or_else_by_the_worker(monkeypatch, tmp_path):
    write_files(
        {
            "kit/__init__.py": "raise SystemExit\nfrom .tasks import Mine as Shown",
            "kit/tasks.py": "import launcher as api\nclass Mine(api.BatchTask): ...",
        }
    )
    monkeypatch.syspath_prepend(tmp_path)
    plan(*PAIRS)  # which puts tests/own on the path
    assert all(map(is_batch_task, ["kit.Shown", "kit.tasks:Mine", "batch_tasks.Inherited"]))
    assert not any(map(is_batch_task, ["batch_tasks.Linear", "batch_tasks.Unseen", "gone.Task"]))
    unseen = *own("batch_tasks.Unseen"), "batch.global_size=32"
    assert workload(*unseen).plan.layout.batch.micro == 32
    assert "would split a group" in data_problems(*unseen, "batch.micro=8")


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("grows", "init_state() has float32[4] for load, and predict() returned float32[16, 4]"),
        ("no_pair", "should return a pair"),
        ("scalar", "losses() gave balance the shape (); give one value for each of the 16"),
    ],
)
def test_a_mistake_in_the_task_is_named(fault, expected):
    assert expected in data_problems(*PAIRS, f"+task.fault={fault}")


def test_group_size_is_given_to_a_class_that_names_it_and_refused_for_others():
    assert workload(*own("batch_tasks.OwnGroupSize"), "task.group_size=5").data.task.group_size == 5
    assert "does nothing without" in data_problems(*own("batch_tasks.Linear"), "task.group_size=4")


@pytest.mark.parametrize("example", ["flax_classifier", "contrastive"])
def test_the_examples_are_short_and_have_one_group(example, capsys):
    folder = OWN_CONF.parents[2] / "examples" / example
    (source,) = folder.glob("*.py")
    assert len(source.read_text().splitlines()) < 80
    assert command(["plan", "--json", "--config-dir", f"{folder}/conf", f"task={source.stem}"]) == 0
    assert json.loads(capsys.readouterr().out)["batch"]["group"] == 64
