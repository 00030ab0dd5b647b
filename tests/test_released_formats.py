"""What the first release has stored opens, resumes and grows with today's code."""

import csv
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import launcher as package
from tests.helpers import (
    OWN_CONF,
    ROOT,
    assert_same_bits,
    column,
    launcher,
    needs,
    only_run,
    runs_of,
    saved_arrays,
    script,
    states,
)

pytestmark = pytest.mark.slow

RELEASE = "b3a013d"
LINE = ("--config-dir", "own/conf", "task=line", "batch.micro=8", "schedule=constant")


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The released command."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(
        ["git", "archive", RELEASE, "launcher", "conf"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks the commit {RELEASE}")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)

    def released(*words, **options):
        environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
        return launcher(*words, env=environment | {"PYTHONPATH": str(folder)}, **options)

    assert "--restart" not in released("--help", cwd=folder.parent).stdout
    return released


def results(name):
    return [
        json.loads(x) for x in launcher("results", f"outputs/{name}", "--json").stdout.splitlines()
    ]


def test_a_training_run_with_its_tensors_and_model(release, monkeypatch):
    # The release chooses its own level of optimization, and the bits depend on the level.
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
    shutil.copytree(OWN_CONF.parent, "own")
    words = (*LINE, "debug=full", "debug.every_steps=2", "log.every_steps=1", "name=x")
    release(*words, "train.steps=4")
    shutil.copy(only_run("x").model_file, "old.onnx")
    kernel = package.create_trial("outputs/x").tensor("gradient/kernel.weight")
    stored = kernel.reduction_value(2, "l2", "TRAIN")

    assert "Nothing is left" in launcher(*words, "train.steps=4").stdout
    launcher("resume", "outputs/x", "train.steps=8")
    launcher(*LINE, "log.every_steps=1", "name=unbroken", "train.steps=8")
    assert_same_bits(saved_arrays(only_run("x")), saved_arrays(only_run("unbroken")))
    assert column(only_run("x"), "loss") == column(only_run("unbroken"), "loss")
    kernel = package.create_trial("outputs/x").tensor("gradient/kernel.weight")
    assert kernel.steps("TRAIN") == [0, 2, 4, 6]
    assert kernel.reduction_value(2, "l2", "TRAIN") == stored > 0

    launcher(
        *LINE, "task.init_from=old.onnx", "inference.enabled=true", "name=scored", "schedule=cosine"
    )
    after_four = column(only_run("x"), "eval_loss")[0]
    assert only_run("scored").status().metrics["eval_loss"] == pytest.approx(after_four)


@pytest.mark.parametrize(
    "line",
    [
        "task=bert_pretraining,squad,mrpc,fastspeech2 optimizer=adam,adamw,lamb,sgd",
        "schedule=constant,cosine,exponential,polynomial debug=off,health,full",
        "execution_mode=replicated,fsdp,pipeline,sharded,phased hardware=cpu,gpu,tpu_v5e_8",
        "experiment=bert_base,bert_large,mrpc_base,squad_base task.init_from=null",
        "hardware=ipu_pod4,ipu_pod16 execution_mode=replicated,pipeline",
        "cluster=slurm cluster.demo_data=true seed=0,1",
        "task=script task.command=echo task.args.lr=0.1,1e-3 task.arg_style=flags,hydra",
    ],
)
def test_a_command_gives_its_runs_the_same_hashes(release, line):
    """A run is found by the hash at the end of its name."""
    plans = (each("plan", "-m", "--json", *line.split()).stdout for each in (release, launcher))
    before, now = ([json.loads(run)["run"][-10:] for run in plan.splitlines()] for plan in plans)
    assert now == before != []


def test_a_sweep_that_was_broken_off(release):
    code = """
    import psutil
    if args["x"] == "2" and not os.path.exists("mended"):
        launcher = next(p for p in psutil.Process().parents() if "name=x" in p.cmdline())
        launcher.terminate()
        time.sleep(60)
    report(loss=float(args["x"]) * float(args["lr"]) * int(args["n"]))
    """
    words = ("-m", *script(code), "task.args.lr=1e-3", "task.args.n=${train.steps}", "name=x")
    words += ("optimizer=sgd", "schedule.learning_rate=1", "hardware.hosts=1")
    release(*words, "task.args.x=1,2,3", status=143)
    assert [status.state for status in states("x").values()] == ["finished", "cancelled", "pending"]

    Path("mended").touch()
    launcher(*words, "task.args.x=1,2,3,4")
    assert [status.attempts for status in states("x").values()] == [1, 2, 1, 1]
    assert [x["metrics"]["loss"] for x in results("x")] == [0.5, 1.0, 1.5, 2.0]
    launcher("resume", runs_of("x")[0].path, "train.steps=1000")
    assert runs_of("x")[0].status().metrics["loss"] == 1.0
    table = csv.DictReader(launcher("results", "outputs/x", "--csv").stdout.splitlines())
    assert sorted(row["task.args.x"] for row in table) == ["1", "2", "3", "4"]


def test_a_search(release):
    needs("optuna")
    words = ("-m", *script("report(loss=float(args['x']))"), "task.args.x=interval(0,1)")
    release(*words, "search.trials=2", "name=x")
    launcher(*words, "search.trials=3", "name=x")
    launcher("resume", "outputs/x", "search.trials=4")
    launcher(*words, "search.trials=4", "name=unbroken")
    drawn = [[run.path.name for run in runs_of(name)] for name in ("x", "unbroken")]
    assert drawn[0] == drawn[1]
    assert len(drawn[0]) == 4


def test_a_tuning_database(release):
    needs("alembic")
    convolution = "MIOpenDriver conv -c 2 -k 2 -H 6 -W 6 -F 1"
    release("tune", "import-configs", "-t", "layer", "-b", "1", "-d", convolution)
    release("tune", "session", "--label", "old")
    release("tune", "load-job", "--session_id", "1", "-t", "layer", "--solvers", "DirectNHWC")
    release("tune", "run", "--session_id", "1")
    before = release("tune", "status", "--session_id", "1").stdout

    assert launcher("tune", "status", "--session_id", "1").stdout == before
    launcher("tune", "load-job", "--session_id", "1", "-t", "layer", "--solvers", "DirectNCHW")
    launcher("tune", "run", "--session_id", "1")
    launcher("tune", "export-db", "--session_id", "1", "--find_db", "--filename", "found")
    (exported,) = Path().rglob("found*")
    assert "DirectNHWC" in exported.read_text()
    assert "DirectNCHW" in exported.read_text()

    Path("lines").write_text("task=mrpc\ntask=squad optimizer=sgd\nexecution_mode=pipeline\n")
    lines = ("-f", "lines", "-t", "runs")
    assert "New configs added: 3" in release("tune", "import-configs", *lines).stdout
    assert "New configs added: 0" in launcher("tune", "import-configs", *lines).stdout
