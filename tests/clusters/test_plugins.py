"""Clusters are found by their entry points, also one from a package outside the launcher."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from launcher import Scheduler
from tests.clusters.common import COUNTER, status_of
from tests.helpers import ROOT, are_gone, launcher, runs_of, script, wait_for, write_files

BUILT_IN = ("local", "mpi", "slurm", "kubernetes", "tpu_vm")


@pytest.fixture(scope="module")
def site_packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("background")
    source = shutil.copytree(ROOT / "examples" / "background_cluster", folder / "source")
    offline = ("--no-index", "--no-build-isolation", "--disable-pip-version-check")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", *offline]
    subprocess.run([*pip, "--target", folder / "site-packages", source], check=True)
    return folder / "site-packages"


@pytest.fixture
def installed(site_packages, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(site_packages), prepend=os.pathsep)
    yield
    for lock in Path().glob("outputs/*/jobs/*/*/lock"):
        with suppress(psutil.Error, ProcessLookupError):
            job = psutil.Process(int(lock.read_text()))
            if str(lock.absolute().with_name("job.sh")) in job.cmdline():
                os.killpg(job.pid, signal.SIGKILL)


@pytest.mark.slow
def test_a_sweep_goes_through_a_scheduler_from_another_package(installed):
    until = Path("go-on").absolute()
    words = script(COUNTER + "print('niceness', os.nice(0))", f"+task.args.until={until}")
    launcher("-m", *words, "name=s", "seed=0,1", "cluster=background", "cluster.slots=1")

    wait_for(lambda: any(run.status().steps_done for run in runs_of("s")))
    running, waiting = sorted(status_of("s"), key=lambda run: run["state"], reverse=True)
    assert (running["state"], waiting["state"]) == ("running", "pending")
    assert waiting["reason"] == "queued: waiting for a slot"

    jobs = [psutil.Process(int(run["job_id"])) for run in (running, waiting)]
    assert "2 cancelled" in launcher("cancel", "outputs/s").stdout
    wait_for(lambda: are_gone(jobs))
    assert int(Path(running["folder"], "checkpoints", "step").read_text()) > 0
    assert not Path(waiting["folder"], "log.txt").exists()

    until.touch()
    assert "2 finished" in launcher("resume", "outputs/s", "cluster.wait=true").stdout
    for run in runs_of("s"):
        assert f"niceness {min(os.nice(0) + 10, 19)}" in run.log_file.read_text()


def test_its_keys_have_defaults_and_are_checked(installed):
    words = script("pass", "cluster=background")
    shown = json.loads(launcher("plan", "--json", *words).stdout)["config"]["cluster"]
    assert shown.items() >= {"kind": "background", "slots": 2, "max_retries": 3}.items()
    refusal = launcher("plan", *words, "cluster.niceness=30", "hardware.hosts=2", status=2).stderr
    assert "cluster.niceness=30: should be less than or equal to 19" in refusal
    assert "hardware.hosts=2: cluster=background has only one" in refusal


@pytest.mark.parametrize(
    ("name", "keys"), [("local", ["cluster.workers=2"]), ("slurm", ["cluster.account=007"])]
)
def test_a_plan_imports_only_its_own_cluster(name, keys):
    code = (
        "import sys; from launcher.cli.main import run; assert run(sys.argv[1:]) == 0;"
        f"print([x for x in {BUILT_IN} if f'launcher.clusters.{{x}}' in sys.modules])"
    )
    words = ["plan", "task.data=generated", f"cluster={name}", *keys]
    output = subprocess.check_output([sys.executable, "-c", code, *words], text=True)
    assert output.splitlines()[-1] == repr([name])
    assert ("#SBATCH --account=007" in output) == (name == "slurm")


def test_a_scheduler_that_lacks_a_method_cannot_be_made():
    methods = dict.fromkeys(["render", "pin", "check", "look", "cancel", "output"], print)
    with pytest.raises(TypeError, match="submit"):
        type("Partial", (Scheduler,), methods)()


@pytest.mark.parametrize(
    ("group", "code", "problem"),
    [
        ("trackers", "def (", "cannot be loaded from mine:Mine (SyntaxError: "),
        ("trackers", "class Mine: ...", "is no subclass of Tracker"),
        ("clusters", "class Mine(launcher.QueueCluster): ...", "should define scheduler"),
        ("clusters", "class Mine(launcher.Cluster): ...", "class of its settings in schema"),
    ],
)
def test_a_faulty_plugin_is_refused_with_the_reason(group, code, problem):
    write_files(
        {
            "site/mine.py": f"import launcher\n{code}",
            "site/mine-1.dist-info/METADATA": "Name: mine\nVersion: 1\n",
            "site/mine-1.dist-info/entry_points.txt": f"[launcher.{group}]\nmine = mine:Mine\n",
        }
    )
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path("site").absolute()), str(ROOT)])}
    words = script("pass", "cluster=mine" if group == "clusters" else "seed=0")
    assert problem in launcher("plan", *words, env=env, status=2).stderr


def test_ended_runs_are_ranked_without_their_clusters_package(installed, monkeypatch):
    launcher(*script("report(loss=1)", "name=s", "cluster=background", "cluster.wait=true"))
    Path("outputs/s/jobs/1/ended").unlink(missing_ok=True)  # nobody has seen the job end
    monkeypatch.setenv("PYTHONPATH", os.environ["PYTHONPATH"].partition(os.pathsep)[2])
    assert "finished" in launcher("results", "outputs/s").stdout
    assert "finished" in launcher("status", "outputs/s").stdout
    assert "background is not installed" in launcher("logs", "outputs/s").stdout
    assert "install its package" in launcher("resume", "outputs/s", status=2).stderr
