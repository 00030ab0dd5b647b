import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from launcher.errors import InputError
from launcher.launch.launch import disk_warnings
from launcher.workers.allocation import allocate
from tests.helpers import (
    LINE,
    OWN_CONF,
    are_gone,
    assert_same_bits,
    column,
    launcher,
    only_run,
    runs_of,
    saved_arrays,
    script,
    snapshot,
    started,
    states,
    wait_for,
)

IN_ORDER = (*LINE, "name=x", "train.shuffle=false", "train.steps=8")


def test_four_mistakes_among_100_points_are_named_and_nothing_starts():
    rates, heads = ["0.01"] * 100, ["2"] * 100
    rates[7], rates[31], rates[50], heads[99] = "-1", "'???'", "'${nope}'", "3"
    sweeps = f"schedule.learning_rate={','.join(rates)}", f"task.model.num_heads={','.join(heads)}"
    shown = launcher("-m", "--zip", "seed=range(100)", *sweeps, status=2).stderr
    assert shown.startswith("launcher: 4 problems")
    for words, seed in [("-1", 7), ("no value", 31), ("nope", 50), ("does not divide", 99)]:
        assert any(
            words in problem and f"in 1 point: seed={seed} " in place
            for problem, place in zip(
                shown.splitlines()[1::2], shown.splitlines()[2::2], strict=True
            )
        )
    assert not Path("outputs").exists()


def test_skip_invalid_runs_the_rest_and_lists_what_it_left_out():
    words = ("-m", *IN_ORDER, "task.fault=null,shape", "schedule.learning_rate=0.1,-1")
    assert "in the 2 points with schedule.learning_rate=-1" in launcher(*words, status=2).stderr
    shown = launcher(*words, "--skip-invalid").stderr
    assert "left out 3 invalid points" in shown
    assert "own_tasks.py" in shown
    assert list(states("x")) == ["null 0.1"]


@pytest.mark.slow
def test_failures_cost_one_point_each_and_can_be_retried():
    words = ("--zip", "seed=range(6)", "task.fault=null,raise,kill,null,null,null")
    shown = launcher(
        "-m", *IN_ORDER, *words, "task.poison=null,null,null,9,null,null", status=1
    ).stdout
    found = {point[0]: status for point, status in states("x").items()}
    assert [found[seed].state for seed in "045123"] == ["finished"] * 3 + ["failed"] * 3
    for seed, reason in zip("123", ["is cursed", "SIGKILL", "not finite at step 1"], strict=True):
        assert reason in found[seed].reason
        assert reason in shown
    assert "ZeroDivisionError" in launcher("logs", "outputs/x", "--failed").stdout

    assert "Nothing is left" in launcher("resume", "outputs/x", status=1).stdout
    launcher("resume", "outputs/x", "--failed", "cluster.workers=2", status=1)
    attempts = {point[0]: status.attempts for point, status in states("x").items()}
    assert [attempts[seed] for seed in "045123"] == [1, 1, 1, 2, 2, 2]


@pytest.mark.slow
def test_a_hung_worker_is_replaced_and_the_log_shows_where_it_hung():
    launcher("-m", *IN_ORDER, "task.fault=hang,null", "cluster.stall_seconds=6", status=1)
    found = states("x")
    assert "no progress in cluster.stall_seconds=6" in found["hang"].reason
    assert found["null"].state == "finished"
    assert "in augment" in runs_of("x")[0].log_file.read_text()


@pytest.mark.slow
def test_a_killed_sweep_resumes_without_touching_finished_points():
    shutil.copytree(OWN_CONF.parent, "mine")
    words = ("-m", "-cd", "mine/conf", "task=line", "name=x", "task.pause_seconds=0.001")
    words += ("train.steps=60", "log.every_steps=1", "checkpoint.every_steps=20")
    with started(*words, "seed=range(4)") as process:
        second = wait_for(lambda: runs_of("x")[1:])[0]
        Path("mine/conf/task/line.yaml").write_text("broken: [")
        wait_for(second.saved_steps)
        workers = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        wait_for(lambda: are_gone(workers), seconds=10)
    assert [each.state for each in states("x").values()] == [
        "finished",
        "lost",
        "pending",
        "pending",
    ]
    assert "no launcher is at work" in launcher("status", "outputs/x").stdout

    first, before = runs_of("x")[0], snapshot(runs_of("x")[0].path)
    launcher("resume", "outputs/x")
    assert snapshot(first.path) == before
    assert all(column(run, "step") == list(range(60)) for run in runs_of("x"))

    shutil.copy(OWN_CONF / "task" / "line.yaml", "mine/conf/task")
    assert "1 to run" in launcher(*words, "seed=3,4").stdout
    assert [each.attempts for each in states("x").values()] == [1, 2, 1, 1, 1]


def test_rates_decay_and_seeds_share_a_compile_and_change_no_result():
    sweep = ("schedule.learning_rate=0.1,0.01", "optimizer.weight_decay=0,0.5", "seed=1,2")
    common = (*LINE, "train.steps=20", "cluster.workers=2")
    launcher("-m", *common, "name=x", *sweep, env=os.environ | {"JAX_LOG_COMPILES": "1"})
    logs = "".join(run.log_file.read_text() for run in runs_of("x"))
    assert logs.count("Compiling jit(train)") == logs.count("compiled the train step") == 2

    last = max(runs_of("x"), key=lambda run: run.status_file.stat().st_mtime_ns)
    launcher(*common, "name=alone", *last.provenance().swept)
    assert_same_bits(saved_arrays(last), saved_arrays(only_run("alone")))
    assert len({column(run, "eval_loss")[-1] for run in runs_of("x")}) == 8


@pytest.mark.slow
def test_points_with_other_device_counts_get_another_worker():
    launcher(
        "-m", *LINE[:3], "name=x", "train.steps=4", "batch.global_size=8", "batch.replicas=1,2"
    )
    first, second = (column(run, "loss") for run in runs_of("x"))
    assert first == pytest.approx(second, abs=1e-4)


def test_workers_get_their_own_cores():
    cores = len(os.sched_getaffinity(0))
    words = script("print('cores', sorted(os.sched_getaffinity(0)))", "seed=0,1")
    launcher("-m", *words, "name=x", "cluster.workers=2")
    seen = {run.log_file.read_text() for run in runs_of("x")}
    assert len(seen) == min(cores, 2)
    assert all(text.count(",") + 1 == max(cores // 2, 1) for text in seen)


def test_workers_get_their_own_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7,9")
    assert [each.environment["CUDA_VISIBLE_DEVICES"] for each in allocate(2, 2)] == ["4,5", "6,7"]
    with pytest.raises(InputError, match=r"need 6 GPUs, and 5 are visible; use cluster.workers=2"):
        allocate(3, 2)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["cancel", "ctrl-c"])
def test_stopping_a_sweep_saves_what_runs_and_starts_no_more(how):
    words = (*LINE, "name=x", "task.pause_seconds=0.002", "train.steps=100000", "seed=0,1")
    with started("-m", *words) as process:
        first = wait_for(lambda: runs_of("x"))[0]
        wait_for(lambda: first.status().steps_done)
        if how == "cancel":
            assert launcher("cancel", "outputs/x").stdout == "2 cancelled\n"
        else:
            os.killpg(process.pid, signal.SIGINT)
        assert "to continue: launcher resume" in process.communicate(timeout=60)[0]
    assert process.returncode == (1 if how == "cancel" else 130)
    assert first.saved_steps() == [first.status().steps_done]
    assert states("x")["1"].attempts == 0


def test_checkpoints_that_cannot_fit_give_a_warning(tmp_path):
    free = shutil.disk_usage(tmp_path).free
    assert not list(disk_warnings(tmp_path / "not" / "yet", free // 2))
    assert "iB free" in next(disk_warnings(tmp_path / "not" / "yet", 2 * free))
