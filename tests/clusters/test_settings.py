"""What needs no scheduler."""

import dataclasses
import os
import re
import subprocess
from pathlib import Path

import pytest

from launcher.clusters.queued_jobs import QueuedJobs
from launcher.clusters.slurm import scheduler as slurm
from launcher.errors import InputError
from launcher.experiment.folder import Experiment
from launcher.experiment.origin import Origin
from launcher.launch.launch import PendingRuns
from launcher.launch.points import Planner
from launcher.launch.submission import arrange
from tests.clusters.common import put_on_path
from tests.helpers import asked, launcher, plan, problems, script

SLURM = ("cluster=slurm", "task.data=generated")


def arrays(*words):
    work = PendingRuns(asked(*SLURM, *words).planned.points)
    return [array for array, _ in arrange(work, Experiment(Path("/x")), {})]


def directives(*words):
    (array,) = arrays(*words)
    text = slurm.SlurmScheduler().render(array)
    subprocess.run(["bash", "-n"], input=text, text=True, check=True)
    return {line.removeprefix("#SBATCH ") for line in text.splitlines() if "#SBATCH" in line}


def test_resources_follow_from_the_hardware():
    gpus = ("hardware=gpu", "hardware.hosts=2", "hardware.devices_per_host=4")
    keys = ("gpu_type=a100", "cpus=8", "memory=32gb", "account=lab", "sbatch=[--constraint\\=ib]")
    assert directives(*gpus, *(f"cluster.{key}" for key in keys)) >= {
        *("--nodes=2", "--ntasks-per-node=1", "--gres=gpu:a100:4", "--cpus-per-task=8"),
        *("--mem=32G", "--account=lab", "--constraint=ib"),
    }


@pytest.mark.parametrize(
    ("time", "expected"),
    [
        *[(time, "1:30:00") for time in ("90", "90m", "1:30:00", "90:00", "0-1:30")],
        *[(time, "48:00:00") for time in ("2d", "48h", "2-0", "48:00:00")],
    ],
)
def test_a_time_means_the_same_typed_and_in_yaml(time, expected):
    assert f"--time={expected}" in directives(f"cluster.time={time}")
    Path("cluster").mkdir()
    Path("cluster/mine.yaml").write_text(f"# 日本語\ndefaults: [slurm, _self_]\ntime: {time}\n")
    planner = Planner(Origin(str(Path.cwd()), (str(Path.cwd()),)))
    assert planner.plan(["cluster=mine", SLURM[1]]).config.cluster.time == time


def test_arrays_are_grouped_by_resources_and_split():
    sweep = ("hardware.hosts=1,2", "batch.replicas=2,4", "seed=range(5)")
    found = arrays(*sweep, "cluster.points_per_job=3", "cluster.max_array_size=3")
    assert [(each.resources.hosts, [*map(len, each.runs)]) for each in found] == [
        *((1, [3, 3, 3]), (1, [1]), (2, [3, 3, 3]), (2, [1]))
    ]
    assert [len(each.runs) for each in arrays("seed=range(1002)")] == [1001, 1]


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("cluster.partition='a\n#SBATCH --hold'", "should be a name"),
        ("cluster.account='$(id)'", "should be a name"),
        ("cluster.sbatch='--a\nid'", "on one line"),
        ("cluster.sbatch='--hold --array=1'", "--array is the launcher's"),
        ("cluster.sbatch='--time=2'", "set cluster.time in place of --time"),
        ("cluster.annotations.a/b=c", "as in 'cluster.annotations={a/...:value}'"),
        ("cluster.memory=32", "should have a unit"),
        ("cluster.time=soon", "90m"),
        ("cluster.gpu_type=a100", "does nothing without hardware=gpu"),
        ("cluster.env='KEY=hunter2'", "KEY=...: should be only a variable's name"),
        ("task.data=files", "cluster.demo_data=true"),
        ("output_dir=gs://bucket/runs", "mount the bucket"),
    ],
)
def test_mistakes_are_named(override, advice):
    (problem,) = problems(*SLURM, override)
    assert advice in problem


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("tolerations=[]", "try spec.tolerations"),
        ("spec=3", "should be a mapping"),
        ("spec.restartPolicy=Always", "is the launcher's to set"),
        ("spec.containers=[{name:helper}]", "a sidecar goes in initContainers"),
        ("spec.containers=[{name:main,command:[ls]}]", "use cluster.setup"),
        ("metadata.labels={accel-launcher/index:3}", "no accel-launcher/ label"),
    ],
)
def test_a_pod_overlay_cannot_break_the_job(override, advice):
    cluster = ("cluster=kubernetes", "cluster.image=i", "cluster.volume=v", "task.data=generated")
    (problem,) = problems(*cluster, f"cluster.pod.{override}")
    assert problem.startswith("cluster.pod")
    assert advice in problem


def test_a_pod_overlay_stores_no_secret():
    cluster = ("cluster=kubernetes", "cluster.image=i", "cluster.volume=v", "task.data=generated")
    env = "cluster.pod.spec.containers=[{name:main,env:[{%s}]}]"
    (problem,) = problems(*cluster, env % "value:madeup,name:HF_TOKEN")
    assert "HF_TOKEN would be stored" in problem
    assert "madeup" not in problem
    plan(*cluster, env % "name:HF_TOKEN,valueFrom:{secretKeyRef:{name:hub,key:token}}")
    plan(*cluster, env % "name:GOOGLE_APPLICATION_CREDENTIALS,value:/keys/bucket.json")


def test_demo_data_can_be_asked_for():
    assert plan("cluster=slurm", "cluster.demo_data=true").config.task.train_files is None


def test_plan_needs_no_scheduler_and_a_launch_names_what_is_missing():
    bare = os.environ | {"PATH": ""}
    assert "#SBATCH --array=0-0" in launcher("plan", *SLURM, env=bare).stdout
    assert "there is no sbatch on PATH" in launcher(*SLURM, env=bare, status=2).stderr
    unset = script("pass", "cluster=slurm", "cluster.env=NOT_SET")
    assert "cluster.env=NOT_SET" in launcher(*unset, env=bare, status=2).stderr
    assert not Path("outputs").exists()


def squeue_prints(monkeypatch, *rows):
    """Return what is seen of an array of one job. Each field is padded, as squeue does."""
    array = dataclasses.replace(arrays()[0], id="7")
    widths = [int(column.partition(":")[2]) for column in slurm.COLUMNS.split(",")]
    lines = ("".join(map(str.ljust, (array.name, "7_0", *row), widths)) for row in rows)
    Path("listing").write_text("\n".join(["Welcome to the cluster", *lines, ""]))
    put_on_path(monkeypatch, "squeue", f"#!/bin/sh\ncat {Path('listing').absolute()}")
    return array, slurm.SlurmScheduler().look([array])


@pytest.mark.parametrize("form", [0, 1], ids=["22.05", "23.02 and later"])
@pytest.mark.parametrize(
    ("state", "exit_codes", "why", "outcome", "reason"),
    [
        ("FAILED", ("256", "1:0"), "NonZeroExitCode", "failed", "exited with status 1"),
        ("FAILED", ("10752", "42:0"), "NonZeroExitCode", "failed", "exited with status 42"),
        ("FAILED", ("36608", "143:0"), "NonZeroExitCode", "cancelled", "stopped by SIGTERM"),
        ("FAILED", ("9", "0:9"), "RaisedSignal:9(Killed)", "failed", "was killed by SIGKILL"),
        ("FAILED", ("53", "0:53"), "JobLaunchFailure", "failed", "could not open its log"),
        ("OUT_OF_MEMORY", ("253", "0:125"), "OutOfMemory", "failed", "raise cluster.memory"),
        ("CANCELLED", ("-2", "0:0"), "None", "cancelled", "it was cancelled"),
        ("PREEMPTED", ("15", "0:15"), "None", "lost", "preempted, and not requeued"),
        ("RUNNING", ("0", "0:0"), "None", "running", "^$"),
        ("PENDING", ("0", "0:0"), "Priority", "pending", "^Priority$"),
        ("PENDING", ("0", "0:0"), "ReqNodeNotAvail, Nodes:held1", "pending", "^ReqNode.*held1$"),
    ],
)
def test_squeue_is_read_in_each_form(monkeypatch, form, state, exit_codes, why, outcome, reason):
    seen = squeue_prints(monkeypatch, (state, exit_codes[form], why))[1]["1.0"]
    assert (seen.state, seen.id, seen.is_held) == (outcome, "7_0", False)
    assert re.search(reason, seen.reason)


def test_a_row_of_unknown_form_is_not_taken_for_a_job_that_is_gone(monkeypatch):
    with pytest.raises(InputError, match=r"unknown form: \S+ 7_0 RUNNING N/A"):
        squeue_prints(monkeypatch, ("RUNNING", "N/A", "None"))


@pytest.mark.parametrize(
    ("state", "why", "words"),
    [
        ("REQUEUE_HOLD", "JobHoldMaxRequeue", "as often as Slurm allows"),
        ("PENDING", "JobHoldMaxPreemptRequeue", "as often as Slurm allows"),
        ("PENDING", "JobHeldAdmin", "type launcher cancel /x/runs/"),
        ("PENDING", "launch_failed_requeued_held", " && launcher resume /x/runs/"),
        ("SPECIAL_EXIT", "None", "SPECIAL_EXIT; type launcher cancel"),
        ("PENDING", "JobHeldUser", "type scontrol release 7_0"),
    ],
)
def test_a_held_job_needs_action(monkeypatch, state, why, words):
    array, seen = squeue_prints(monkeypatch, (state, "0:0", why))
    queued = QueuedJobs({"1.0": array.jobs[0]}, seen)
    (advice,) = queued.hold_advice()
    assert advice.startswith("job 7_0 is held and needs action: ")
    assert (words in advice, queued.is_stuck) == (True, True)


def test_accounting_tells_of_jobs_that_squeue_has_forgotten(monkeypatch):
    put_on_path(monkeypatch, "squeue", "#!/bin/sh")
    lines = ["7_0|OUT_OF_MEMORY|0:125", "7_1|CANCELLED by 5|0:0", "7_2|FAILED|0:9"]
    put_on_path(monkeypatch, "sacct", "#!/bin/sh\n" + "".join(f"echo '{x}'\n" for x in lines))
    (array,) = arrays("seed=range(4)")
    seen = slurm.SlurmScheduler().look([dataclasses.replace(array, id="7")])
    assert [each.state for each in seen.values()] == ["failed", "cancelled", "failed"]
    assert ("cluster.memory" in seen["1.0"].reason, "SIGKILL" in seen["1.2"].reason) == (True, True)
