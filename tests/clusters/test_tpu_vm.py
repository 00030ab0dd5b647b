"""Against a recorder that runs the workers' commands here.

With REAL_GCLOUD naming the real program, each call is also put to its parser. Do that offline:
unshare -n pytest tests/queues/test_tpu_vm.py, with the loopback interface up.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.clusters.common import COUNTER, NASTY, TOKEN, files_holding, status_of
from tests.clusters.tpu_slice import SLICE, describe, preempt, recorded_slice
from tests.helpers import column, launcher, only_run, runs_of, script, wait_for

pytestmark = pytest.mark.slow

CLUSTER = (
    *("cluster=tpu_vm", "cluster.slice=pod", "cluster.zone=us-west4-a", "name=x"),
    *("hardware=tpu_v5e_8", "hardware.hosts=2", "hardware.simulate=true"),
    *(f"cluster.python={sys.executable}", "cluster.ssh_flags=--internal-ip"),
)
OFFLINE_GCLOUD = {
    "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",
    "CLOUDSDK_METRICS_ENVIRONMENT": "test",
    "CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true",
    "CLOUDSDK_CORE_DISABLE_USAGE_REPORTING": "true",
    "CLOUDSDK_CORE_DISABLE_PROMPTS": "1",
    "CLOUDSDK_CORE_PROJECT": "p",
}


@pytest.fixture(autouse=True)
def a_slice(in_scratch_folder, monkeypatch):
    with recorded_slice(monkeypatch):
        yield
    if real := os.environ.get("REAL_GCLOUD"):
        variables = os.environ | OFFLINE_GCLOUD | {"CLOUDSDK_CONFIG": str(SLICE / "config")}
        for line in set((SLICE / "calls.jsonl").read_text().splitlines()):
            done = subprocess.run([real, *json.loads(line)], env=variables, capture_output=True)
            assert b"do not currently have an active account" in done.stderr, done.stderr


def test_a_sweep_runs_on_all_workers_after_the_set_up_lines(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", TOKEN + NASTY)
    code = "print(json.dumps([os.environ['RANK'], os.environ['A'], os.environ['MY_TOKEN'][::-1]]))"
    words = ("-m", "seed=0,1", "cluster.setup='export A=set'", "cluster.env=MY_TOKEN")
    shown = launcher("plan", *script(code, *CLUSTER, *words)).stdout
    launcher(*script(code, *CLUSTER, *words, "cluster.wait=true"))
    assert shown.endswith(Path("outputs/x/jobs/1/job.sh").read_text())
    logs = [log for each in runs_of("x") for log in (each.log_file, each.rank_log_file(1))]
    expected = [[rank, "set", (TOKEN + NASTY)[::-1]] for rank in "0101"]
    assert [json.loads(log.read_text()) for log in logs] == expected
    assert (files_holding(TOKEN), list(Path().rglob("hacked"))) == ([], [])


def test_a_run_is_stopped_and_goes_on_on_a_recreated_slice(monkeypatch):
    words = script(COUNTER, f"task.args.until={Path.cwd()}/end", *CLUSTER)
    launcher(*words)
    wait_for(lambda: only_run("x").status().steps_done)
    monkeypatch.setenv("USER", "colleague")
    assert "is running on cluster.slice=pod" in launcher(*words, "name=y", status=2).stderr
    launcher("cancel", "outputs/x")
    saved = int((only_run("x").path / "checkpoints" / "step").read_text())
    wait_for(lambda: status_of("x")[0]["job_id"] is None)

    launcher("resume", "outputs/x")
    wait_for(lambda: only_run("x").status().steps_done > saved)
    preempt()
    wait_for(lambda: status_of("x")[0]["reason"] == "the slice pod is preempted")
    assert "is PREEMPTED, not READY" in launcher("resume", "outputs/x", status=2).stderr
    describe()
    Path("end").touch()
    launcher("resume", "outputs/x", "cluster.wait=true")
    assert column(only_run("x"), "step")[:saved] == list(range(saved))


def test_a_set_up_line_that_fails_on_one_worker_ends_the_job():
    line = "cluster.setup='[[ $TMPDIR = *-0 ]] || no-such-tool'"
    launcher(*script("pass", *CLUSTER, line, "cluster.wait=true"), status=1)
    assert "no-such-tool: command not found" in launcher("logs", "outputs/x").stdout


def test_another_slice_than_the_config_names_is_refused():
    describe(workers=4)
    assert "with 4 workers" in launcher(*script("pass", *CLUSTER), status=2).stderr
    (SLICE / "description.json").unlink()
    assert "NOT_FOUND" in launcher(*script("pass", *CLUSTER), status=2).stderr
    assert not Path("outputs").exists()
