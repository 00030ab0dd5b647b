import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from launcher.clusters.mpi.cluster import MpiSettings, mpiexec_command
from tests.helpers import (
    LINE,
    OPTAX_SCHEDULE,
    OWN_CONF,
    STACK,
    assert_same_losses,
    column,
    command,
    launcher,
    only_run,
    started,
    wait_for,
)

pytestmark = pytest.mark.slow

pytest.importorskip("mpi4py", reason="the mpi extra is not installed")

RUN = (*STACK, "batch.global_size=16", "train.shuffle=false")
WORDS = ("--config-dir", OWN_CONF, *RUN, "name=x", "log.every_steps=1", "batch.micro=4")
TWO_RANKS = (*WORDS, "cluster=mpi", "hardware.hosts=2")


def under_mpiexec(*words, status=0):
    """As a user would start it. Each rank notes which examples it reads."""
    done = subprocess.run(
        [*mpiexec_command(MpiSettings(kind="mpi"), 2), *command(*words)],
        env=os.environ | {"NOTE_READS_IN": str(Path.cwd())},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def test_an_optax_schedule_runs_in_the_rank_that_has_planned():
    under_mpiexec(*LINE, "name=x", "log.every_steps=1", *OPTAX_SCHEDULE)
    assert column(only_run("x"), "learning_rate") == pytest.approx([0.04, 0.03, 0.02])


def training_reads(rank):
    # Example 0 is every rank's look at the shapes.
    return {n for n in map(int, Path(f"reads-{rank}").read_text().split()) if 0 < n < 1000}


@pytest.mark.parametrize(
    ("layout", "rows_of_rank_1"),
    [
        ("infeed=per_host execution_mode=fsdp task.fault=slow", {4, 5, 6, 7}),
        ("infeed=single_host execution_mode=phased", set()),
        ("infeed=per_core execution_mode=pipeline batch.replicas=1", {2, 3, 6, 7}),
        ("infeed=partitioned execution_mode=sharded", set()),
    ],
)
def test_two_processes_follow_one(layout, rows_of_rank_1, reference):
    shown = under_mpiexec(*WORDS, *layout.split()).stdout
    run = only_run("x")
    assert_same_losses(run, reference(*RUN))
    assert column(run, "eval_rejoined") == [1]
    assert training_reads(1) == {n for n in range(64) if n % 8 in rows_of_rank_1}
    assert training_reads(0) == set(range(1, 64)) - training_reads(1)
    assert shown.count("finished after") == 1
    assert "step 9/10" in run.rank_log_file(1).read_text()


def test_cluster_mpi_binds_to_loopback_stops_on_a_signal_and_resumes(reference):
    with started(*TWO_RANKS, "train.steps=1000000", "checkpoint.keep_last=9") as process:
        run = only_run("x")
        wait_for(lambda: run.status().steps_done)
        family = psutil.Process(process.pid).children(recursive=True)
        sockets = [c.laddr.ip for each in family for c in each.net_connections() if c.laddr]
        assert sockets
        assert all(address.endswith("127.0.0.1") for address in sockets)
        os.killpg(process.pid, signal.SIGINT)
        shown = process.communicate(timeout=60)[0]
    assert (process.returncode, run.status().state) == (130, "cancelled"), shown
    (saved,) = run.saved_steps()

    launcher("resume", "outputs/x", f"train.steps={saved + 10}")
    expected = reference(*RUN, f"train.steps={saved + 10}")
    assert column(run, "loss")[:20] == pytest.approx(column(expected, "loss")[:20], abs=1e-4)
    assert column(run, "loss")[-10:] == pytest.approx(column(expected, "loss")[-10:], abs=1e-2)


def test_killing_the_launcher_ends_the_ranks():
    with started(*TWO_RANKS, "train.steps=1000000") as process:
        wait_for(lambda: only_run("x").status().steps_done)
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        wait_for(lambda: all(not p.is_running() or p.status() == "zombie" for p in family), 30)
    assert only_run("x").status().state == "lost"


def test_a_rank_that_raises_fails_the_run_with_its_traceback():
    launcher(*TWO_RANKS, "task.fault=raise", status=1)
    run = only_run("x")
    assert run.status().state == "failed"
    assert run.status().reason == "rank 1: ZeroDivisionError: example 46 is cursed"
    assert "own_tasks.py" in run.log_file.read_text()


def test_a_rank_that_is_killed_fails_the_run():
    launcher(*TWO_RANKS, "task.fault=kill", status=1)
    assert only_run("x").status().state == "failed"


def test_a_rank_that_waits_for_a_dead_one_is_ended():
    """Between steps, rank 0 waits inside MPI, which does not notice a death."""
    previous = signal.signal(signal.SIGQUIT, signal.SIG_IGN)  # as in a shell's background job
    try:
        launcher(*TWO_RANKS, "task.fault=kill_between_steps", status=1)
    finally:
        signal.signal(signal.SIGQUIT, previous)
    assert only_run("x").status().state == "failed"


def test_a_wrong_number_of_processes_is_refused():
    shown = under_mpiexec(*WORDS, "hardware.hosts=4", status=2).stderr
    assert shown.count("mpiexec started 2 processes") == 1


def test_a_mistyped_metric_is_refused_before_training():
    shown = under_mpiexec(*WORDS, "eval.metric=rejoind", "eval.goal=max", status=2).stderr
    assert "did you mean rejoined?" in shown


def test_an_mpiexec_that_starts_nothing_fails_the_run():
    assert "never started" in launcher(*TWO_RANKS, "cluster.mpiexec=echo", status=1).stdout
