"""Against a real API server and Job controller. There is no kubelet, so the tests play it."""

import base64
import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml

from tests.clusters.common import COUNTER, NASTY, TOKEN, files_holding, quoted, status_of
from tests.clusters.servers import create, create_volume, daemon, kubernetes_api, run, succeeds
from tests.helpers import column, launcher, only_run, script, states, wait_for

pytestmark = pytest.mark.slow

CLUSTER = (
    *("cluster=kubernetes", "cluster.image=team/train:v1", "cluster.volume=shared", "name=x"),
    f"cluster.python={sys.executable}",
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with kubernetes_api():
        create_volume("shared")
        kubectl("create", "secret", "generic", "launcher", f"--from-literal=MY_TOKEN={TOKEN}")
        flags = ["--controllers=job", "--leader-elect=false", "--secure-port=0"]
        flags += ["--bind-address=127.0.0.1", f"--kubeconfig={os.environ['KUBECONFIG']}"]
        with daemon(tmp_path_factory.mktemp("controller"), "kube-controller-manager", *flags):
            yield


@pytest.fixture(autouse=True)
def empty_namespace(server):
    yield
    kubectl("delete", "jobsets,jobs,pods", "--all", "--wait=false")


def kubectl(*words, **options):
    return run("kubectl", *words, **options)


def listed(kind, *options):
    return json.loads(kubectl("get", kind, "--output=json", *options))["items"]


def set_status(kind, item, status):
    patch = ["--subresource=status", "--type=merge", f"--patch={json.dumps({'status': status})}"]
    kubectl("patch", kind, item["metadata"]["name"], *patch)


def job_of(jobset):
    return jobset["spec"]["replicatedJobs"][0]["template"]["spec"]


def make_pods(jobset):
    """As JobSet's controller would, by way of a Job."""
    name, spec = f"{jobset['metadata']['name']}-w-0", job_of(jobset)
    create("batch/v1", "Job", {"name": name}, spec)
    selector = f"--selector=job-name={name}"
    wait_for(lambda: len(listed("pods", selector)) == spec["completions"])
    return listed("pods", selector)


def start(pod):
    """The pod's own command and environment, as a local process."""
    (container,), variables = pod["spec"]["containers"], {}
    for entry in container["env"]:
        if secret := entry["valueFrom"].get("secretKeyRef"):
            (found,) = listed("secrets", f"--field-selector=metadata.name={secret['name']}")
            value = base64.b64decode(found["data"][secret["key"]]).decode()
        elif (path := entry["valueFrom"]["fieldRef"]["fieldPath"]) == "status.podIP":
            value = "127.0.0.1"
        else:
            section, key = re.fullmatch(r"metadata\.(\w+)\['(.*)'\]", path).groups()
            value = pod["metadata"][section][key]
        variables[entry["name"]] = value

    def expand(found):
        return "$" if found[0] == "$$" else variables.get(found[1], found[0])

    command = [re.sub(r"\$\$|\$\(([^)]*)\)", expand, word) for word in container["command"]]
    return subprocess.Popen(command, env=variables | {"PATH": os.defpath}, cwd="/")


def verdict(jobset, pod, code, conditions=()):
    """The JobSet rule that meets the real Job controller's words for this ending."""
    ended = {"name": "main", "image": "x", "imageID": "", "ready": False, "restartCount": 0}
    ended["state"] = {"terminated": {"exitCode": code, "reason": "Error", "message": "a\nlast"}}
    set_status(
        "pod", pod, {"phase": "Failed", "containerStatuses": [ended], "conditions": conditions}
    )
    selector = f"--field-selector=metadata.name={pod['metadata']['labels']['job-name']}"
    failure = wait_for(lambda: listed("jobs", selector)[0]["status"].get("conditions"))[0]
    for rule in jobset["spec"]["failurePolicy"]["rules"]:
        patterns = rule.get("onJobFailureMessagePatterns", [""])
        is_met = any(re.search(pattern, failure["message"]) for pattern in patterns)
        if is_met and failure["reason"] in rule["onJobFailureReasons"]:
            return rule["action"]
    return "a counted restart"


@pytest.mark.parametrize(
    ("hardware", "pods", "limits", "selectors"),
    [
        ("hardware=tpu_v5e_8", 1, {"google.com/tpu": "8"}, ["tpu-v5-lite-podslice", "2x4"]),
        ("hardware=tpu_v5e_16", 4, {"google.com/tpu": "4"}, ["tpu-v5-lite-podslice", "4x4"]),
        ("hardware=gpu hardware.devices_per_host=2", 1, {"nvidia.com/gpu": "2"}, []),
        (
            "hardware=gpu hardware.hosts=2 hardware.devices_per_host=8 cluster.gpu_type=nvidia-l4",
            *(2, {"nvidia.com/gpu": "8"}, ["nvidia-l4"]),
        ),
    ],
)
def test_the_server_accepts_what_plan_shows(hardware, pods, limits, selectors):
    name = f"name={'9_Long' * 20}"
    words = script("pass", *CLUSTER, name, "cluster.queue=1e3", *hardware.split())
    shown = launcher("plan", *words).stdout.partition("<==\n")[2]
    launcher(*words)
    assert shown == next(Path("outputs").glob("*/jobs/1/jobsets.yaml")).read_text()
    (jobset,) = listed("jobsets")
    assert jobset["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "1e3"
    # JobSet's webhook, which is not here, wants room in a pod's name for what it appends.
    assert re.fullmatch(r"[a-z][a-z0-9-]{1,45}", jobset["metadata"]["name"])
    spec = job_of(jobset)["template"]["spec"]
    assert job_of(jobset)["completions"] == job_of(jobset)["parallelism"] == pods
    assert {k: str(v) for k, v in spec["containers"][0]["resources"]["limits"].items()} == limits
    assert list(spec.get("nodeSelector", {}).values()) == selectors
    assert yaml.safe_load(shown)["kind"] == "JobSet"


def test_the_pods_run_the_snapshot_with_their_ranks_and_secrets():
    code = "print(json.dumps([os.environ['RANK'], args['text'], os.environ['MY_TOKEN'][::-1]]))"
    folder = Path(f"{NASTY}$(MY_TOKEN)")
    words = (
        f"task.args.text={quoted(NASTY)}",
        f"output_dir={quoted(str(folder).replace(':', ''))}",
    )
    launcher(*script(code, *CLUSTER, *words, "hardware.hosts=2", "cluster.env=MY_TOKEN"))
    Path("script.py").write_text("broken: [")
    (jobset,) = listed("jobsets")
    assert [each.wait() for each in [*map(start, make_pods(jobset))]] == [0, 0]
    for rank, name in enumerate(["log.txt", "log-rank1.txt"]):
        (log,) = Path().glob(f"*/x/runs/*/{name}")
        assert json.loads(log.read_text()) == [str(rank), NASTY, TOKEN[::-1]]
    assert TOKEN not in json.dumps(jobset)
    assert (files_holding(TOKEN), list(Path().rglob("hacked"))) == ([], [])


def test_an_evicted_pod_saves_and_the_restart_goes_on():
    launcher(*script(COUNTER, f"task.args.until={Path.cwd()}/end", *CLUSTER, "hardware.hosts=2"))
    (jobset,) = listed("jobsets")
    processes = [*map(start, pods := make_pods(jobset))]
    wait_for(lambda: only_run("x").status().steps_done)
    processes[1].terminate()
    assert [each.wait() for each in processes] == [143, 143]
    evicted = [{"type": "DisruptionTarget", "status": "True"}]
    assert verdict(jobset, pods[1], 143, evicted) == "RestartJobSetAndIgnoreMaxRestarts"
    assert status_of("x")[0]["state"] == "pending"
    Path("end").touch()
    assert [each.wait() for each in [*map(start, pods)]] == [0, 0]
    steps = column(only_run("x"), "step")
    assert (only_run("x").status().attempts, steps) == (2, list(range(len(steps))))


def test_only_machine_faults_restart():
    launcher("-m", *script("sys.exit(int(args['code']))", *CLUSTER, "task.args.code=1,75"))
    found = []
    for jobset in listed("jobsets"):
        (pod,) = make_pods(jobset)
        found.append(verdict(jobset, pod, start(pod).wait()))
    assert found == ["FailJobSet", "RestartJobSetAndIgnoreMaxRestarts"]


def test_a_pod_that_loses_the_first_host_leaves_the_counting_to_the_job():
    launcher(*script(COUNTER, "task.args.until=never", *CLUSTER, "hardware.hosts=2"))
    (jobset,) = listed("jobsets")
    first, second = sorted(make_pods(jobset), key=lambda pod: pod["spec"]["hostname"])
    leader, follower = start(first), start(second)
    wait_for(lambda: only_run("x").status().steps_done)
    # As when its node goes: the whole pod at once.
    processes = [psutil.Process(leader.pid), *psutil.Process(leader.pid).children(recursive=True)]
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                act(process)
    leader.wait()
    assert verdict(jobset, second, follower.wait()) == "RestartJobSetAndIgnoreMaxRestarts"


def test_an_overlay_reaches_the_pods():
    site = {
        "metadata": {"labels": {"team": "speech"}},
        "spec": {
            "hostNetwork": False,
            "dnsPolicy": None,
            "tolerations": [{"key": "spot", "operator": "Exists", "effect": "NoSchedule"}],
            "imagePullSecrets": [{"name": "registry"}],
            "securityContext": {"runAsUser": 1000},
            "volumes": [{"name": "keys", "secret": {"secretName": "launcher"}}],
            "containers": [
                {
                    "name": "main",
                    "env": [{"name": "NCCL_DEBUG", "value": "1e3"}],
                    "resources": {"limits": {"rdma/ib": 1}},
                    "volumeMounts": [{"name": "keys", "mountPath": "/keys"}],
                }
            ],
        },
    }
    Path("conf/cluster").mkdir(parents=True)
    option = {"defaults": ["kubernetes", "_self_"], "pod": site}
    Path("conf/cluster/site.yaml").write_text(json.dumps(option))
    words = ("cluster=site", *CLUSTER[1:], "hardware=tpu_v5e_8", "cluster.pod.spec.subdomain=a")
    launcher("-cd", "conf", *script("pass", *words))
    (pod,) = make_pods(*listed("jobsets"))
    spec, (main,) = pod["spec"], pod["spec"]["containers"]
    assert {"team", "accel-launcher/array"} <= pod["metadata"]["labels"].keys()
    assert (spec.get("hostNetwork"), spec["dnsPolicy"]) == (None, "ClusterFirst")
    assert (site["spec"]["tolerations"][0] in spec["tolerations"], spec["subdomain"]) == (True, "a")
    for field in ("imagePullSecrets", "securityContext"):
        assert spec[field] == site["spec"][field]
    assert [each["name"] for each in spec["volumes"]] == ["experiments", "shared-memory", "keys"]
    assert spec["volumes"][2]["secret"]["secretName"] == "launcher"
    assert [each["mountPath"] for each in main["volumeMounts"]][1:] == ["/dev/shm", "/keys"]
    assert main["resources"]["limits"] == {"google.com/tpu": "8", "rdma/ib": "1"}
    values = {each["name"]: each.get("value") for each in main["env"]}
    assert (values["NCCL_DEBUG"], "LAUNCHER_RANK" in values) == ("1e3", True)


@contextlib.contextmanager
def jobset_without(field):
    """The schema as it was before a field of the failure policy came."""
    policy = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/failurePolicy"
    path = f"{policy}/properties/{field}"
    rule = {"name": "a", "action": "FailJobSet", "onJobFailureMessagePatterns": ["b"]}
    probe = {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "metadata": {"name": "a"}}
    Path("probe.json").write_text(
        json.dumps(probe | {"spec": {"failurePolicy": {"rules": [rule]}}})
    )
    crd = ("crd", "jobsets.jobset.x-k8s.io")
    schema = json.loads(kubectl("get", *crd, "--output=json"))
    for step in path.split("/")[1:]:
        schema = schema[int(step) if step.isdecimal() else step]

    def change(**how):
        kubectl("patch", *crd, "--type=json", f"--patch={json.dumps([{'path': path, **how}])}")
        trial = ("kubectl", "create", "--dry-run=server", "--filename=probe.json")
        wait_for(lambda: succeeds(*trial) == ("value" in how), pause=0.3)

    change(op="remove")
    try:
        yield
    finally:
        change(op="add", value=schema)


def test_a_jobset_before_0_10_restarts_what_was_interrupted_and_gives_up_a_failed_run():
    with jobset_without("rules/items/properties/onJobFailureMessagePatterns"):
        launcher("-m", *script("sys.exit(int(args['code']))", *CLUSTER, "task.args.code=1,75"))
        jobsets, found = listed("jobsets"), []
    pods = [make_pods(jobset)[0] for jobset in jobsets]
    for jobset, pod in zip(jobsets, pods, strict=True):
        found.append(verdict(jobset, pod, start(pod).wait()))
    assert found == ["a counted restart", "RestartJobSetAndIgnoreMaxRestarts"]
    assert start(pods[0]).wait() == 42
    assert (states("x")["1"].state, states("x")["1"].attempts) == ("failed", 1)


def test_a_jobset_before_0_6_is_refused_by_version():
    with jobset_without("rules"):
        assert "needs JobSet 0.6 or later" in launcher(*script("pass", *CLUSTER), status=2).stderr
    assert not Path("outputs/x").exists()


def test_a_set_up_line_cannot_restart_for_ever():
    launcher(*script("pass", *CLUSTER, "cluster.setup='exit 75'"))
    (jobset,) = listed("jobsets")
    (pod,) = make_pods(jobset)
    assert verdict(jobset, pod, start(pod).wait()) == "a counted restart"


def test_status_logs_and_cancel_go_through_kubectl():
    launcher("-m", *script("pass", *CLUSTER, "seed=0,1,2"))
    crashed, stuck, deleted = listed("jobsets")
    assert verdict(crashed, make_pods(crashed)[0], 127) == "a counted restart"
    failed = {"type": "Failed", "status": "True", "reason": "ReachedMaxRestarts", "message": "m"}
    failed["lastTransitionTime"] = "2026-01-01T00:00:00Z"
    set_status("jobset", crashed, {"terminalState": "Failed", "conditions": [failed]})
    unplaced = {"type": "PodScheduled", "status": "False", "message": "0/3 nodes are available"}
    set_status("pod", make_pods(stuck)[0], {"conditions": [unplaced]})
    kubectl("delete", "jobset", deleted["metadata"]["name"])
    assert [(each["state"], each["reason"].split(": ")[-1]) for each in status_of("x")] == [
        ("failed", "Error, status 127 last"),
        ("pending", "0/3 nodes are available"),
        ("lost", "its job is gone, and left no word"),
    ]
    assert "kubectl says" not in launcher("logs", "outputs/x").stdout
    launcher("cancel", "outputs/x")
    assert [each["metadata"]["name"] for each in listed("jobsets")] == [crashed["metadata"]["name"]]
    assert status_of("x")[1]["state"] == "cancelled"


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("cluster.volume=nope", 'persistentvolumeclaims "nope" not found'),
        ("cluster.env=OTHER", "the Secret launcher holds no such key"),
        ("cluster.node_selector={a:'not a label'}", "a valid label must be"),
        ("cluster.pod.spec.toleration=[]", 'template.spec.toleration"'),
        ("cache_dir=/elsewhere", "the pods see only"),
    ],
)
def test_what_could_not_run_is_refused(override, words):
    assert words in launcher(*script("pass", *CLUSTER, override), status=2).stderr
    assert (listed("jobsets"), Path("outputs/x").exists()) == ([], False)
