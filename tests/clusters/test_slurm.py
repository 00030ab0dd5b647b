"""Against a real two-node Slurm, which has no accounting, cgroups or GPUs."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

from launcher.cli import cancel
from launcher.clusters import cancelling
from launcher.clusters.queued_jobs import look_up_jobs
from launcher.experiment.folder import Experiment
from tests.clusters.common import (
    COUNTER,
    NASTY,
    TOKEN,
    files_holding,
    put_on_path,
    quoted,
    status_of,
)
from tests.clusters.servers import drain, hurry, queue, run, slurm_cluster
from tests.helpers import (
    LINE,
    OWN_CONF,
    STACK,
    assert_same_bits,
    assert_same_losses,
    column,
    launcher,
    only_run,
    runs_of,
    saved_arrays,
    script,
    states,
    train,
    wait_for,
)

pytestmark = pytest.mark.slow

SLURM = ("cluster=slurm", "name=x")
WAITING = (*SLURM, "cluster.wait=true")


@pytest.fixture(scope="module")
def cluster():
    with slurm_cluster(max_array_size=3):
        yield


@pytest.fixture(autouse=True)
def empty_queue(cluster):
    yield
    run("scancel", "--me", "--full", "--signal=KILL", "--quiet", "--state=running")
    run("scancel", "--me", "--quiet")
    wait_for(lambda: not queue())


def int_parts(id):
    return [*map(int, id.split("_"))]


@contextlib.contextmanager
def held():
    run("scontrol", "update", "PartitionName=debug", "State=DOWN")
    try:
        yield
    finally:
        run("scontrol", "update", "PartitionName=debug", "State=UP")


def counter(*words):
    launcher(*script(COUNTER, f"task.args.until={Path.cwd()}/end", *SLURM, *words))
    wait_for(lambda: any(each.status().steps_done for each in runs_of("x")))


def test_a_held_sweep_runs_the_submitted_code_and_config():
    shutil.copytree(OWN_CONF.parent, "project", ignore=shutil.ignore_patterns("__pycache__"))
    words = ("task=line", "batch.micro=8", "train.steps=6", "log.every_steps=1")
    with held():
        sweep = ("-m", "-cd", "project/conf", *words, "seed=0,1", "cluster.points_per_job=2")
        shown = launcher("plan", *sweep, *SLURM).stdout
        launcher(*sweep, *SLURM)
        assert shown.endswith(run("scontrol", "write", "batch_script", *queue(), "-"))
        for file in ("project/own_tasks.py", "project/conf/task/line.yaml"):
            Path(file).write_text("broken: [")
        assert [each["state"] for each in status_of("x")] == ["pending"] * 2
        assert "2 were queued or running already" in launcher("resume", "outputs/x").stdout
        moved = launcher("resume", "outputs/x", "cluster.partition=urgent", status=2)
        assert "cancel them, and then resume" in moved.stderr
        assert len(queue()) == 1
    drain()
    first, second = runs_of("x")
    assert_same_losses(second, train(*words, "seed=1"))
    assert ["compiled the train" in each.log_file.read_text() for each in (first, second)] == [
        *(True, False)
    ]
    resumed = launcher("resume", first.path, "cluster=local", "train.steps=7")
    assert "keep to their snapshot" in resumed.stderr


def test_two_nodes_follow_one_process(reference):
    words = (*STACK, "batch.global_size=16", "train.shuffle=false")
    layout = ("hardware.hosts=2", "batch.micro=4", "execution_mode=fsdp", "log.every_steps=1")
    launcher("-cd", OWN_CONF, *words, *layout, *WAITING)
    assert_same_losses(only_run("x"), reference(*words))
    assert "step 9/10" in only_run("x").rank_log_file(1).read_text()


def test_a_rank_that_raises_fails_the_run_and_is_not_retried():
    words = (*STACK, "batch.global_size=16", "train.shuffle=false", "batch.micro=4")
    launcher("-cd", OWN_CONF, *words, "hardware.hosts=2", "task.fault=raise", *WAITING, status=1)
    (status,) = status_of("x")
    assert status["reason"] == "rank 1: ZeroDivisionError: example 46 is cursed"
    assert (status["state"], status["attempts"]) == ("failed", 1)


def test_a_script_gets_its_ranks_its_text_and_only_named_secrets(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", TOKEN)
    monkeypatch.setenv("UNNAMED", "1")
    Path(".env").write_text(f"MY_TOKEN={TOKEN}")
    names = "RANK WORLD_SIZE SLURMD_NODENAME SET_UP WRAPPED UNNAMED"
    code = f"""
    seen = [os.environ.get(name) for name in {names.split()}]
    print(json.dumps([*seen, args["text"], os.environ["MY_TOKEN"][::-1]]))
    """
    launcher(
        *script(code, *WAITING, "hardware.hosts=2"),
        f"task.args.text={quoted(NASTY)}",
        f"output_dir={quoted(NASTY)}",
        *("cluster.env=MY_TOKEN", "cluster.inherit_env=false", "cluster.setup='export SET_UP=a'"),
        *("cluster.container='env WRAPPED=b'", f"cluster.python={sys.executable}"),
    )
    (folder,) = Path(NASTY).glob("x/runs/*")
    for rank, name in enumerate(["log.txt", "log-rank1.txt"]):
        expected = [str(rank), "2", f"n{rank + 1}", "a", "b", None, NASTY, TOKEN[::-1]]
        assert json.loads((folder / name).read_text()) == expected
    assert (files_holding(TOKEN), list(Path().rglob("hacked"))) == ([Path(".env")], [])


def test_a_warned_run_is_requeued_and_ends_with_the_same_weights():
    words = ("train.steps=120", "log.every_steps=1")
    launcher(*LINE, *words, "task.pause_seconds=0.004", *SLURM)
    folder = only_run("x")
    wait_for(lambda: folder.status().steps_done)
    run("scancel", "--batch", "--signal=USR1", *queue())  # as Slurm does before the time limit
    drain()
    assert (folder.status().state, folder.status().attempts) == ("finished", 2)
    assert "resuming from the checkpoint" in folder.log_file.read_text()
    assert_same_bits(saved_arrays(folder), saved_arrays(train(*LINE[2:], *words)))
    assert column(folder, "step") == list(range(120))


@pytest.mark.parametrize("cause", ["warning", "preemption"])
def test_an_interrupted_script_saves_and_goes_on(cause):
    counter("hardware.hosts=2")
    if cause == "warning":
        run("scancel", "--signal=USR1", *queue())  # to every process of the step
    else:
        preempt()
    saved = only_run("x").path / "checkpoints" / "step"
    wait_for(lambda: saved.exists() and "PENDING debug" in queue("%T %P"))
    assert status_of("x")[0]["state"] == "pending"
    Path("end").touch()
    drain()
    (status,) = status_of("x")
    assert (status["state"], status["attempts"], status["faults"]) == ("finished", 2, 0)
    assert column(only_run("x"), "step") == list(range(int(saved.read_text())))


def preempt():
    run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")


def test_a_job_that_saves_within_its_grace_time_goes_on_until_it_is_cancelled():
    counter("hardware.hosts=2", "cluster.partition=graceful")
    (id,), folder = queue(), only_run("x")
    preempt()
    wait_for(lambda: not {f"{id} RUNNING", f"{id} SIGNALING"} & {*queue("%i %T")}, pause=0.2)
    saved = int((folder.path / "checkpoints" / "step").read_text())
    assert status_of("x")[0]["state"] in ("pending", "running")
    wait_for(lambda: hurry() and folder.status().steps_done > saved, pause=0.3)
    assert (folder.status().attempts, folder.status().faults) == (2, 0)
    assert column(folder, "step")[: saved + 1] == list(range(saved + 1))

    # As a preemption does, this signals only the step. The earlier one must not count for it.
    run("scancel", "--signal=TERM", id)
    drain()
    assert (status_of("x")[0]["state"], folder.status().attempts) == ("cancelled", 2)


def test_a_job_that_is_cancelled_within_its_grace_time_stays_cancelled():
    slow = COUNTER + "open(args['until'] + '.saving', 'w'); time.sleep(600)"
    words = (f"task.args.until={Path.cwd()}/end", "task.grace_seconds=5")
    launcher(*script(slow, *SLURM, *words, "cluster.partition=graceful"))
    wait_for(lambda: only_run("x").status().steps_done)
    (id,) = queue()
    preempt()
    wait_for(Path("end.saving").exists)
    run("scancel", id)
    drain()
    assert [(each["state"], each["attempts"]) for each in status_of("x")] == [("cancelled", 1)]


def test_a_held_job_says_what_to_type():
    counter()
    run("scontrol", "requeuehold", *queue())  # as Slurm does at MaxBatchRequeue
    wait_for(lambda: queue("%T") in (["PENDING"], ["REQUEUE_HOLD"]))
    advice = launcher("status", "outputs/x").stdout.splitlines()[-1]
    assert "is held and needs action" in advice
    Path("end").touch()
    for typed in advice.partition("; type ")[2].split("&&"):
        launcher(*shlex.split(typed)[1:])
    drain()
    assert (only_run("x").status().state, only_run("x").status().attempts) == ("finished", 2)


def test_a_cancelled_job_stays_cancelled():
    counter("-m", "seed=0,1,2", "cluster.max_parallel=2")
    wait_for(lambda: [each.state for each in states("x").values()].count("running") == 2)
    run("scancel", "--batch", "--signal=USR1", first := min(queue(), key=int_parts))
    run("scancel", first)
    launcher("cancel", "outputs/x")
    drain()
    assert [each["state"] for each in status_of("x")] == ["cancelled"] * 3
    assert max(each.attempts for each in states("x").values()) == 1


def test_jobs_that_are_cancelled_while_they_wait_show_so():
    with held():
        launcher(*script("pass", *SLURM, "-m", "seed=range(6)"))
        run("scancel", min(queue(), key=int_parts), max(queue("%F"), key=int))
        found = [each["state"] for each in status_of("x")]
    assert found == ["cancelled", "pending", "pending", *["cancelled"] * 3]


@pytest.mark.parametrize(
    ("victim", "reason"),
    [
        ("local_main", "rank 1: the worker was killed by SIGKILL"),
        ("slurm_script", "was killed by SIGKILL"),
    ],
)
def test_a_killed_job_shows_as_failed(victim, reason):
    counter("hardware.hosts=2")
    (id,) = queue("%A")
    ours = [
        p for p in psutil.process_iter() if is_in_job(p, id) and victim in " ".join(p.cmdline())
    ]
    os.kill(max(ours, key=lambda each: each.cmdline()).pid, signal.SIGKILL)
    drain()
    (status,) = status_of("x")
    assert (status["state"], status["attempts"], reason in status["reason"]) == ("failed", 1, True)


def is_in_job(process, id):
    with contextlib.suppress(psutil.Error):
        variables = process.environ()
        own = variables.get("SLURM_CONF") == os.environ["SLURM_CONF"]
        return own and variables.get("SLURM_JOB_ID") == id


def test_machine_faults_are_retried_to_a_limit_and_other_failures_are_not():
    sweep = ("-m", "task.args.code=75,1", "cluster.max_retries=1")
    launcher(*script("sys.exit(int(args['code']))", *SLURM, *sweep))
    drain()
    found = states("x")
    assert {code: (each.state, each.attempts) for code, each in found.items()} == {
        "75": ("failed", 2),
        "1": ("failed", 1),
    }
    assert "cluster.max_retries=1" in found["75"].reason


def test_a_failed_set_up_line_is_the_reason():
    launcher(*script("pass", *WAITING, "cluster.setup='modul load cuda'"), status=1)
    assert "modul: command not found" in status_of("x")[0]["reason"]
    assert "modul: command not found" in launcher("logs", "outputs/x").stdout


def test_the_reason_is_the_error_and_not_what_srun_says_after_it():
    launcher(*script("pass", *WAITING, "cluster.python=/nope/python"), status=1)
    assert "/nope/python: No such file" in status_of("x")[0]["reason"]


def test_arrays_are_split_and_a_broken_submission_is_completed_once(monkeypatch):
    real = {name: shutil.which(name) for name in ("sbatch", "squeue", "sacct", "scontrol")}
    for name, program in real.items():
        put_on_path(
            monkeypatch, name, f'#!/bin/sh\necho {name} >> {Path.cwd()}/.calls\nexec {program} "$@"'
        )
    # The second array reaches Slurm, and the launcher dies before it hears of that.
    dying = f'#!/bin/sh\n{real["sbatch"]} "$@"\ncase $PWD in */jobs/2) kill -9 $PPID;; esac'
    put_on_path(monkeypatch, "sbatch", dying)
    sweep = ("-m", "seed=range(7)", "cluster.max_parallel=2", "cluster.memory=10M")
    with held():
        launcher(*script("pass", *SLURM, *sweep), status=-signal.SIGKILL)
        Path(".calls").unlink()
        assert "1 did not reach the scheduler" in launcher("status", "outputs/x").stdout
        assert Path(".calls").read_text().split() == ["squeue"]
        launcher("resume", "outputs/x")
        launcher("resume", "outputs/x")
        waits_for = sorted(line.count("afterany") for line in queue("%E"))
        assert waits_for == [0, 0, 0, 1, 1, 1, 2]
    drain()
    assert [(each.state, each.attempts) for each in states("x").values()] == [("finished", 1)] * 7
    assert not look_up_jobs(Experiment(Path("outputs/x").absolute())).jobs


def test_an_experiment_waits_for_an_earlier_one():
    after = ("cluster=slurm", "cluster.after=outputs/x")
    counter()
    launcher(*script("pass", *after, "name=y"))
    # Slurm gives a reason only once its scheduler has looked at the job.
    wait_for(lambda: "Dependency" in queue("%r"))
    assert status_of("y")[0]["reason"] == "queued: Dependency"
    launcher("cancel", "outputs/x")
    drain()
    assert "an earlier experiment failed" in launcher("status", "outputs/y").stdout
    assert "resume that first" in launcher("resume", "outputs/y", status=2).stderr
    Path("end").touch()
    launcher("resume", "outputs/x")
    launcher("resume", "outputs/y", "cluster.wait=true")


def test_a_chain_goes_on_from_the_best_run_with_no_process_on_the_login_side():
    stage = (*LINE, "schedule=constant", "train.steps=4", "cluster=slurm", "export=false")
    after = "cluster.after=outputs/x", "cluster.after_needs=any"
    with held():
        rates = "schedule.learning_rate=0.001,0.1,1e30"
        launcher("-m", *stage, "name=x", rates, "cluster.points_per_job=3")
        launcher(*stage, "name=y", *after, "task.init_from=${best:outputs/x}")
        here = [x for x in psutil.process_iter(["cwd"]) if x.info["cwd"] == str(Path.cwd())]
        assert not [x for x in here if "launcher" in x.cmdline()]
    drain()
    _, best, diverged = runs_of("x")
    assert diverged.status().failure_kind == "divergence"
    second = only_run("y")
    assert second.status().state == "finished" and second.config().task.init_from == str(best.path)
    assert "of 2 finished runs (of 3)" in second.status().notes[0]
    expected = train(*stage[2:-2], f"task.init_from={best.path}")
    assert column(second, "eval_loss") == pytest.approx(column(expected, "eval_loss"))


def test_a_run_that_was_cancelled_and_resumed_does_not_fail_what_waits_for_it():
    with held():
        launcher(*script("pass", *SLURM, "-m", "seed=0,1"))
        launcher("cancel", runs_of("x")[0].path)
        launcher("resume", "outputs/x")
        launcher(*script("pass", "cluster=slurm", "cluster.after=outputs/x", "name=y"))
    drain()
    assert [each["state"] for each in status_of("x") + status_of("y")] == ["finished"] * 3


def test_the_jobs_of_a_deleted_experiment_do_not_run_its_successor():
    with held():
        launcher(*script("pass", *SLURM))
        shutil.rmtree("outputs/x")
        launcher(*script("pass", *SLURM, "cluster.cpus=2"))
        assert queue("%C") == ["2"]


def test_another_cluster_does_not_take_the_jobs_for_lost():
    with held():
        launcher(*script("pass", *SLURM))
        with pytest.MonkeyPatch.context() as elsewhere:
            put_on_path(elsewhere, "squeue", "#!/bin/sh")
            put_on_path(elsewhere, "scontrol", "#!/bin/sh\necho ClusterName = other")
            assert "go to a login node of test" in launcher("status", "outputs/x").stderr
        assert status_of("x")[0]["state"] == "pending"
        launcher("cancel", "outputs/x")
        assert not queue()


def test_cancel_leaves_a_slow_save_its_time(monkeypatch):
    slow = COUNTER + "while not os.path.exists('saved'): time.sleep(0.1)"
    launcher(*script(slow, "task.args.until=never", *SLURM))
    wait_for(lambda: only_run("x").status().steps_done)
    monkeypatch.setattr(cancelling, "WAIT_SECONDS", 0.5)
    cancel.main(["outputs/x"])
    assert queue("%T") == ["RUNNING"]
    Path(only_run("x").provenance().origin.start_dir, "saved").touch()
    drain()
    assert status_of("x")[0]["state"] == "cancelled"


def test_a_search_needs_no_process_on_the_login_node():
    pytest.importorskip("optuna", reason="the search extra is not installed")
    search = ("-m", "task.args.x=interval(0,1)", "search.trials=5", "cluster.search_workers=2")
    with held():
        launcher(*script("report(loss=float(args['x']))", *SLURM, *search))
        Path("script.py").write_text("broken: [")
        launcher("resume", "outputs/x")
        assert (len(queue()), runs_of("x")) == (2, [])
    drain()
    launcher("resume", "outputs/x", "search.trials=6", "cluster.wait=true")
    assert [each.state for each in states("x").values()] == ["finished"] * 6
    best = launcher("results", "outputs/x").stdout.rpartition("launcher ")[2]
    launcher("plan", *shlex.split(best))


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("cluster.partition=nope", "invalid partition"),
        ("hardware.hosts=3", "Requested node configuration is not available"),
        ("hardware=gpu", "Invalid generic resource"),
        ("cluster.name=other", "belongs to the Slurm cluster test"),
    ],
)
def test_what_slurm_cannot_run_is_refused_in_its_words(override, words):
    assert words.lower() in launcher(*script("pass", *SLURM, override), status=2).stderr.lower()
    assert (queue(), Path("outputs").exists()) == ([], False)
