"""The process group of ranks that mpiexec has started."""

import os
import shutil
import signal
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from launcher.errors import InputError, needs_extra
from launcher.workers.process_group import SECONDS_TO_REPORT, DistributedGroup, RankFailure, Value

if TYPE_CHECKING:
    from launcher.experiment.run import FailureKind

# Set by the mpiexec of MPICH and Intel MPI, and by that of Open MPI.
OPEN_MPI_SIZE = "OMPI_COMM_WORLD_SIZE"
SIZE_VARIABLES = ("PMI_SIZE", OPEN_MPI_SIZE)
OPEN_MPI_LIBRARY = "libmpi.so.40"  # of releases 3 to 5
LIBRARY_VARIABLE = "MPI4PY_LIBMPI"
LIBRARY_ADVICE = f"set {LIBRARY_VARIABLE} to the libmpi.so that belongs to your mpiexec"
MISSING_EXTRA = f"cluster: MPI {needs_extra('mpi')}"
POLL_SECONDS = 0.1


class MpiGroup(DistributedGroup):
    def __init__(self) -> None:
        _choose_library()
        try:
            from mpi4py import MPI
            from mpi4py.util.pkl5 import Intracomm
        except ImportError:
            raise InputError(MISSING_EXTRA) from None
        except RuntimeError:
            if LIBRARY_VARIABLE not in os.environ:
                raise InputError(MISSING_EXTRA) from None
            tried = os.environ[LIBRARY_VARIABLE]
            raise InputError(f"cluster: cannot load MPI from {tried}; {LIBRARY_ADVICE}") from None
        # Under another MPI's mpiexec, each process would take itself for the only one.
        if MPI.COMM_WORLD.size == 1 and is_under_mpiexec():
            raise InputError(
                f"cluster: mpiexec started several processes, but {MPI.get_vendor()[0]}, which "
                f"mpi4py has loaded, sees only one; {LIBRARY_ADVICE}"
            )
        # A shell's background jobs ignore this signal, and mpiexec may have no stronger one.
        signal.signal(signal.SIGQUIT, signal.SIG_DFL)
        # Unlike the plain communicator, this one carries more than 2 GB.
        self._world: Any = Intracomm(MPI.COMM_WORLD)
        self._alarms: Any = MPI.COMM_WORLD.Dup()
        super().__init__(self._world.rank, self._world.size)
        self._is_leaving = threading.Event()
        self._listener = threading.Thread(target=self._await_alarm, daemon=True)
        if self.is_leader:
            self._listener.start()

    def broadcast(self, value: Value, root: int = 0) -> Value:
        return self._world.bcast(value, root)

    def gather(self, value: Value) -> list[Value]:
        return self._world.gather(value) or []

    def all_gather(self, value: Value) -> list[Value]:
        return self._world.allgather(value)

    def fail(self, report: str, kind: "FailureKind") -> NoReturn:
        self._alarms.send(RankFailure(self.rank, report, kind), dest=0)
        time.sleep(SECONDS_TO_REPORT)
        os._exit(1)

    def leave(self) -> None:
        """MPI may not be finalised while a thread is still calling it."""
        self._is_leaving.set()
        self._listener.join()

    def _await_alarm(self) -> None:
        while not self._alarms.iprobe():  # a blocking receive would spin
            if self._is_leaving.wait(POLL_SECONDS):
                return
        try:
            self.record_failure(self._alarms.recv())
        finally:
            os._exit(1)  # upon which mpiexec ends the others


def _choose_library() -> None:
    """Left alone, mpi4py takes the MPICH beside Python, even under a site's Open MPI."""
    if OPEN_MPI_SIZE in os.environ:
        # The installation on PATH comes before one that the system happens to have.
        tool = shutil.which("ompi_info")
        beside = Path(tool).resolve().parents[1].glob(f"lib*/{OPEN_MPI_LIBRARY}") if tool else ()
        os.environ.setdefault(LIBRARY_VARIABLE, str(min(beside, default=OPEN_MPI_LIBRARY)))


def is_under_mpiexec() -> bool:
    return any(int(os.environ.get(name, 1)) > 1 for name in SIZE_VARIABLES)
