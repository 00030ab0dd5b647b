"""`cluster=mpi`: one process per host, started by mpiexec."""

import contextlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from typing import Literal

from launcher.clusters.protocol import Cluster
from launcher.config.cluster import ClusterSettings
from launcher.config.fields import Text, Texts, unused_without
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.experiment.run import ACTIVE
from launcher.experiment.spec import RunSpec
from launcher.wording import last_line
from launcher.workers.allocation import Allocation
from launcher.workers.mpi_group import MISSING_EXTRA
from launcher.workers.requests import Reply, Request, Train, Worker
from launcher.workers.worker_process import DryRunWorker

# MPI's transports listen on every interface that they find, even for a job on one machine.
LOOPBACK_ONLY = {"UCX_NET_DEVICES": "lo", "FI_TCP_IFACE": "lo", "FI_SOCKETS_IFACE": "lo"}


class MpiSettings(ClusterSettings):
    kind: Literal["mpi"]
    mpiexec: Text | None = None
    """The program that starts the ranks; null stays on this machine and opens no port."""
    arguments: Texts = ()
    """More arguments for that program, such as [-hosts, "a,b"]."""

    def problems(self, config: Config) -> Iterator[str]:
        if self.mpiexec is None:
            yield from unused_without(self, "cluster", ["arguments"], "cluster.mpiexec")


class MpiCluster(Cluster):
    schema = MpiSettings
    settings: MpiSettings
    has_preview = True

    def start_worker(self, spec: RunSpec, allocation: Allocation) -> Worker:
        return MpiJob(self.settings, spec.resources.hosts, allocation)

    def command_line(self, request: Train) -> str:
        mpiexec = mpiexec_command(self.settings, request.spec.resources.hosts)
        return shlex.join([*mpiexec, *_rank_command(request)])


def mpiexec_command(settings: MpiSettings, processes: int) -> list[str]:
    # The MPICH wheel puts its mpiexec beside Python, which need not be on PATH.
    folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    # MPICH's usual mpiexec listens on every interface, and its gforker on none.
    names = [settings.mpiexec] if settings.mpiexec else ["mpiexec.gforker", "mpiexec"]
    program = next(filter(None, (shutil.which(name, path=folders) for name in names)), None)
    if importlib.util.find_spec("mpi4py") is None:
        raise InputError(MISSING_EXTRA)
    if program is None:
        raise InputError(f"cluster.mpiexec={names[-1]}: no such program; name your mpiexec")
    return [program, *settings.arguments, "-n", str(processes)]


def _rank_command(request: Train) -> list[str]:
    main = [sys.executable, "-P", "-m", "launcher.clusters.mpi.ranks", str(request.folder.path)]
    return [*main, "--quiet"] if request.is_quiet else main


class MpiJob:
    """A worker whose training is an MPI job. A check takes only one process, on the CPU."""

    def __init__(self, settings: MpiSettings, processes: int, allocation: Allocation) -> None:
        self._command = mpiexec_command(settings, processes)
        self._allocation = allocation.with_environment({} if settings.mpiexec else LOOPBACK_ONLY)
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, request: Request) -> Reply:
        if not isinstance(request, Train):
            with contextlib.closing(DryRunWorker(self._allocation)) as worker:
                return worker.ask(request)
        errors = request.folder.path / "log-mpiexec.txt"
        with errors.open("ab") as stream:
            # In a session of its own, mpiexec misses Ctrl-C, on which it would kill the ranks.
            self._process = subprocess.Popen(
                [*self._command, *_rank_command(request)],
                stdin=subprocess.PIPE,
                stderr=stream,
                bufsize=0,
                env={**os.environ, **self._allocation.environment},
                start_new_session=True,
            )
        code = self._process.wait()
        self.close()
        # MPICH's gforker exits with 0 when a signal killed a rank.
        if code or request.folder.recorded_status().state in ACTIVE:
            last = last_line(errors.read_text(errors="replace"))[:200]
            return Reply(death=f"a rank died or never started; {errors.name} ends: {last}")
        return Reply()

    def close(self) -> None:
        self.kill()

    def send_signal(self, number: int) -> None:
        if self._process and self._process.stdin:
            with contextlib.suppress(OSError, ValueError):
                self._process.stdin.write(bytes([number]))

    def kill(self) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.close()  # rank 0 exits at that, and mpiexec ends the rest
