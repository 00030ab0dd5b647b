import json
import os
import pty
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.helpers import (
    LINE,
    OPTAX_SCHEDULE,
    OWN_CONF,
    ROOT,
    are_gone,
    assert_same_bits,
    column,
    command,
    launcher,
    only_run,
    runs_of,
    saved_arrays,
    snapshot,
    started,
    train,
    wait_for,
)

SLOW = (*LINE, "task.pause_seconds=0.002", "train.steps=300", "log.every_steps=1")


def wait_until_training(name):
    run = only_run(name)
    wait_for(lambda: run.metrics_file.exists() and run.metrics_file.stat().st_size)
    return run


def test_the_example_runs_from_outside_the_checkout():
    example = shutil.copytree(ROOT / "examples" / "spirals", "elsewhere")
    assert len(Path(example, "spirals.py").read_text().splitlines()) < 60
    shown = launcher(
        "--config-dir", "elsewhere/conf", "task=spirals", "schedule.learning_rate=0.02"
    ).stdout

    (run,) = Path("outputs").glob("*/*/runs/spirals-*")
    assert str(run.absolute()) in shown
    assert "step 10/500  loss" in shown
    assert json.loads((run / "status.json").read_text())["metrics"]["eval_accuracy"] > 0.95
    expected = {
        "config.yaml",
        "plan.json",
        "metrics.jsonl",
        "log.txt",
        "tensorboard",
        "checkpoints",
    }
    assert expected <= {file.name for file in run.iterdir()}


@pytest.mark.slow
def test_bert_killed_and_resumed_ends_bit_identical():
    bert = ("task.model.hidden_size=16", "task.sequence_length=16", "train.steps=400")
    bert += ("checkpoint.every_steps=50", "log.every_steps=1", "log.window=4")
    launcher("name=unbroken", *bert)
    with started("name=killed", *bert) as process:
        run = only_run("killed")
        wait_for(run.saved_steps)
        workers = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        wait_for(lambda: run.status().state == "lost", seconds=10)
        wait_for(lambda: are_gone(workers), seconds=10)  # the keeper goes after its worker
    assert run.saved_steps()[-1] < 400

    assert "resuming from the checkpoint" in launcher("resume", "outputs/killed").stdout
    unbroken = only_run("unbroken")
    assert_same_bits(saved_arrays(run), saved_arrays(unbroken))
    assert column(run, "step") == list(range(400))
    assert column(run, "loss") == column(unbroken, "loss")
    assert (run.path / "vocab.txt").read_text().startswith("[PAD]\n")


@pytest.mark.parametrize(
    ("number", "send"),
    [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill), (signal.SIGHUP, os.killpg)],
)
def test_a_signal_saves_and_prints_the_command_that_resumes(number, send):
    with started(*SLOW, "name='a b'", "train.steps=100000") as process:
        run = wait_until_training("a b")
        send(process.pid, number)
        shown = process.communicate(timeout=60)[0]
    assert process.returncode == 128 + number
    assert f"launcher resume '{run.path.parents[1]}'" in shown
    assert "Traceback" not in shown
    status = run.status()
    assert (status.state, run.saved_steps()) == ("cancelled", [status.steps_done])


def test_of_two_launchers_started_together_one_is_refused():
    words = (*SLOW, "name=x", "train.steps=100000")
    with started(*words) as first, started(*words) as second:
        wait_for(lambda: first.poll() is not None or second.poll() is not None)
        loser = first if first.poll() is not None else second
        assert loser.returncode == 2, loser.communicate()[0]


@pytest.mark.slow
def test_a_live_run_is_refused_and_a_superseded_owner_writes_nothing():
    with started(*SLOW, "name=x", "checkpoint.every_steps=20", "cluster.lease_seconds=2") as first:
        run = wait_until_training("x")
        assert "is being run by process" in launcher("resume", "outputs/x", status=2).stderr
        os.killpg(first.pid, signal.SIGSTOP)
        wait_for(lambda: run.status().state == "lost")
        launcher("resume", "outputs/x")
        before = snapshot(run.path)
        os.killpg(first.pid, signal.SIGCONT)
        shown = first.communicate(timeout=60)[0]
    assert first.returncode == 1, shown
    # Paused in the middle of a save, Orbax may print tracebacks. There is none of ours.
    assert "attempt.py" not in shown
    assert "taken the run over" in shown
    assert snapshot(run.path) == before
    assert column(run, "step") == list(range(300))


@pytest.mark.slow
def test_a_named_run_is_kept_and_can_grow_in_another_layout():
    words = (*LINE, "name=x", "train.steps=10", "schedule=constant", "log.every_steps=1")
    launcher(*words)
    launcher(*words, "log.window=5")
    run = only_run("x")
    assert run.status().attempts == 1

    assert "seed=1: was 0" in launcher("resume", "outputs/x", "seed=1", status=2).stderr
    refused = launcher("resume", "outputs/x", "batch.global_size=16", status=2).stderr
    assert "global batch of 16, and this run's is 8" in refused
    launcher("resume", run.path, "train.steps=20", "batch.micro=2", "batch.replicas=2")
    launcher(*words, "name=straight", "train.steps=20")
    assert column(run, "loss") == pytest.approx(column(only_run("straight"), "loss"), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "reason"), [("raise", "is cursed"), ("kill", "SIGKILL")])
def test_a_failed_run_gives_status_1_and_its_reason(fault, reason):
    shown = launcher(*LINE, "name=x", "train.shuffle=false", f"task.fault={fault}", status=1).stdout
    assert reason in shown
    assert only_run("x").status().state == "failed"


@pytest.mark.slow
def test_changed_code_or_input_is_refused_until_it_is_adopted():
    shutil.copytree(OWN_CONF.parent, "mine")
    Path("notes.txt").write_text("one")
    Path("mine/noted.py").write_text(
        "import own_tasks\nclass Noted(own_tasks.Line):\n"
        "    def __init__(self, notes_file, **rest): super().__init__(**rest)\n"
    )
    words = (
        "-cd",
        "mine/conf",
        "task=line",
        "task._target_=noted.Noted",
        "name=x",
        "train.steps=2",
    )
    words += ("+task.notes_file=notes.txt",)
    launcher(*words)
    before = snapshot(Path("outputs"))
    Path("notes.txt").write_text("two")
    with Path("mine/own_tasks.py").open("a") as code:
        code.write("# edited")

    for again in (words, ("resume", "outputs/x", "train.steps=4")):
        refused = launcher(*again, status=2).stderr
        assert "notes.txt: has changed" in refused
        assert "own_tasks.py: has changed" in refused
    assert snapshot(Path("outputs")) == before

    launcher("resume", Path("outputs/x").absolute(), "train.steps=4", "--adopt", cwd="/")
    (later,) = json.loads(Path("outputs/x/experiment.json").read_text())["later_commands"]
    assert [Path(file).name for file in later["adopted"]] == ["own_tasks.py", "notes.txt"]
    assert only_run("x").status().steps_done == 4


def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    process = subprocess.Popen(command(*SLOW, "train.steps=60"), stdout=theirs, env=environment)
    os.close(theirs)
    shown = b""
    with pytest.raises(OSError, match="Input/output"):  # how a terminal says that it has closed
        while chunk := os.read(ours, 4096):
            shown += chunk
    assert process.wait() == 0
    assert all(word in shown.decode() for word in ("━", "loss", "rate", "examples/s", "left"))
    assert b"step 10/60" not in shown


@pytest.mark.slow
def test_hydras_own_launcher_runs_the_points():
    launcher(
        "-m", *LINE, "hydra/launcher=basic", "hydra.sweep.dir=outputs", "train.steps=2", "seed=1,2"
    )
    assert [runs_of(number)[0].config().seed for number in "01"] == [1, 2]


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("schedule=own", "own.yaml, line 2: is not valid YAML"),
        ("schedule=listless", "defaults must be a list"),
        ("sede=1", "override 'sede'"),
        ("seed=${seed}", "seed=${seed}: Recursive"),
        ("hydra.mode=foo", "expected one of [RUN, MULTIRUN]"),
        ("hydra.run.dir=conf/schedule/own.yaml", "File exists: 'conf/schedule/own.yaml'"),
    ],
)
def test_stock_hydra_refuses_a_bad_config_in_words(override, words):
    Path("conf/schedule").mkdir(parents=True)
    Path("conf/schedule/own.yaml").write_text("table: [\n")
    Path("conf/schedule/listless.yaml").write_text("defaults: 5\n")
    assert words in launcher("--config-dir", "conf", "hydra.job.name=x", override, status=2).stderr


@pytest.mark.slow
def test_a_schedule_that_computes_with_jax_leaves_the_devices_to_the_worker(monkeypatch):
    # The launcher's own process would fail if it looked for this platform, as the worker does not.
    monkeypatch.setenv("JAX_PLATFORMS", "absent")
    launcher(*LINE, *OPTAX_SCHEDULE, "name=x", "log.every_steps=1", "batch.replicas=2")
    assert column(only_run("x"), "learning_rate") == pytest.approx([0.04, 0.03, 0.02])


def test_an_own_optimizer_and_schedule_may_make_arrays_when_they_are_imported():
    start = "import jax.numpy as jnp\nimport optax\nHALF = jnp.array([0.5])\n"
    Path("own_rates.py").write_text(
        f"{start}def rate(): return lambda step: HALF[0] / 10\n"
        "def sgd(learning_rate, links): return optax.chain(*links, optax.sgd(learning_rate))\n"
    )
    Path("own_link.py").write_text(f"{start}def halve(): return optax.scale(HALF[0])\n")
    own = ("+schedule._target_=own_rates.rate", "+optimizer._target_=own_rates.sgd")
    run = (*LINE, "train.steps=3", "log.every_steps=1")
    launcher(*run, "name=own", *own, "+optimizer.links=[{_target_:own_link.halve}]")
    plain = ("+optimizer._target_=optax.sgd", "schedule=constant", "schedule.learning_rate=0.025")
    expected = column(train(*run[2:], *plain), "loss")
    assert column(only_run("own"), "loss") == pytest.approx(expected)
