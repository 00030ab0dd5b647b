"""A real Slurm cluster and a real Kubernetes API server, both on loopback."""

import contextlib
import ctypes
import getpass
import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.helpers import shared, wait_for

SLURM_CONF = """\
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=10
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
KillWait=30
MaxArraySize={max_array_size}
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=n1 NodeHostname={host} NodeAddr={address} Port={ports[1]} CPUs=4 RealMemory=4000
NodeName=n2 NodeHostname={host} NodeAddr={address} Port={ports[2]} CPUs=4 RealMemory=4000
PartitionName=debug Nodes=n1,n2 Default=YES State=UP
PartitionName=graceful Nodes=n1,n2 GraceTime=600 State=UP
PartitionName=urgent Nodes=n1,n2 PriorityTier=2 State=UP
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def succeeds(*command):
    return subprocess.run(command, capture_output=True).returncode == 0


def require(*programs):
    for program in programs:
        if shutil.which(program) is None:
            pytest.skip(f"{program} is not on PATH; .ci/install-servers installs it")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


@contextlib.contextmanager
def daemon(folder, *command):
    with (folder / "daemons.log").open("a") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, cwd=folder)
    try:
        yield
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
        process.kill()
        process.wait()


@contextlib.contextmanager
def scratch_with_variables():
    # Short, since it holds sockets.
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        Path(name).chmod(0o755)
        yield Path(name), patch


@contextlib.contextmanager
def slurm_cluster(max_array_size):
    with scratch_with_variables() as (folder, patch), contextlib.ExitStack() as stack:
        patch.setenv("PATH", f"{os.environ['PATH']}:/usr/sbin")
        require("munged", "slurmctld", "slurmd", "sbatch")
        host, wrapper = socket.gethostname().partition(".")[0], []
        if not (address := socket.gethostbyname(socket.gethostname())).startswith("127."):
            # Slurm listens on the address of its host name, so it gets another name.
            host, address = "localhost", "127.0.0.1"
            wrapper = ["unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "sh"]
        values = {"host": host, "address": address, "ports": free_ports(3), "folder": folder}
        (folder / "slurm.conf").write_text(
            SLURM_CONF.format(**values, user=getpass.getuser(), max_array_size=max_array_size)
        )
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))

        run("mungekey", "--create", "--keyfile", folder / "munge.key")
        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        options = [f"--{option}={folder}/munge.{ending}" for option, ending in files.items()]
        stack.enter_context(daemon(folder, "munged", "--foreground", "--force", *options))
        wait_for((folder / "munge.socket").exists)
        stack.enter_context(daemon(folder, *wrapper, "slurmctld", "-D", "-c"))
        for node in ("n1", "n2"):
            stack.enter_context(daemon(folder, *wrapper, "slurmd", "-D", "-N", node))
        wait_for(lambda: run("sinfo", "-h", "-p", "debug", "-o", "%D %T") == "2 idle\n")
        yield


def queue(columns="%i"):
    return run("squeue", "--array", "--noheader", f"--format={columns}").splitlines()


def hurry():
    """Spare requeued jobs Slurm's wait. Return the jobs that have not ended."""
    for line in (jobs := queue("%i %r")):
        if line.endswith("BeginTime"):
            time.sleep(1.5)  # a node refuses a job in the second in which it last killed it
            run("scontrol", "update", f"JobId={line.split()[0]}", "StartTime=now")
    return jobs


def drain():
    wait_for(lambda: not hurry(), seconds=300, pause=0.3)


@contextlib.contextmanager
def own_network():
    """As `unshare -n` does, for this thread and all that it starts. There is only loopback."""
    require("ip")
    libc, new_network = ctypes.CDLL(None), 0x40000000
    with Path("/proc/thread-self/ns/net").open() as usual:
        if libc.unshare(new_network):
            pytest.skip("a network namespace needs root")
        try:
            run("ip", "link", "set", "lo", "up")
            run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # or Slurm resolves no name
            yield
        finally:
            libc.setns(usual.fileno(), new_network)


@contextlib.contextmanager
def kubernetes_api():
    """It has JobSet's schema, and no controller or node, so it starts no pod."""
    require("etcd", "kube-apiserver", "kubectl", "openssl")
    schema = shared("kubernetes/jobset-crd.yaml")
    with scratch_with_variables() as (folder, patch), contextlib.ExitStack() as stack:
        clients, peers, api = (f"127.0.0.1:{port}" for port in free_ports(3))
        etcd = {
            "listen-client-urls": f"http://{clients}",
            "advertise-client-urls": f"http://{clients}",
            "listen-peer-urls": f"http://{peers}",
            "initial-advertise-peer-urls": f"http://{peers}",
            "initial-cluster": f"default=http://{peers}",
        }
        token = secrets.token_hex()
        (folder / "tokens.csv").write_text(f"{token},test,1,system:masters\n")
        run("openssl", "genrsa", "-out", folder / "accounts.key", 2048)
        server = {
            "etcd-servers": f"http://{clients}",
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": api.partition(":")[2],
            "endpoint-reconciler-type": "none",
            "cert-dir": "certificates",
            "token-auth-file": "tokens.csv",
            "anonymous-auth": "false",
            "authorization-mode": "RBAC",
            "service-account-issuer": f"https://{api}",
            "service-account-key-file": "accounts.key",
            "service-account-signing-key-file": "accounts.key",
            "service-cluster-ip-range": "10.0.0.0/24",
            "disable-admission-plugins": "ServiceAccount",
        }
        for program, flags in (("etcd", etcd), ("kube-apiserver", server)):
            stack.enter_context(daemon(folder, program, *(f"--{k}={v}" for k, v in flags.items())))

        place = {"server": f"https://{api}", "certificate-authority": "certificates/apiserver.crt"}
        config = {
            "clusters": [{"name": "test", "cluster": place}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "config").write_text(json.dumps(config))
        patch.setenv("KUBECONFIG", str(folder / "config"))
        patch.setenv("KUBECACHEDIR", str(folder / "cache"))
        wait_for(lambda: succeeds("kubectl", "get", "--raw", "/readyz"))
        run("kubectl", "apply", "--server-side", "--filename", schema)
        wait_for(lambda: succeeds("kubectl", "get", "jobsets"))
        yield


def create(version, kind, metadata, spec):
    manifest = {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}
    run("kubectl", "create", "--filename=-", input=json.dumps(manifest))


def create_volume(name):
    size = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
    create("v1", "PersistentVolumeClaim", {"name": name}, size)
