"""Every process that serves the launcher has a keeper."""

import resource
import signal
import subprocess
from contextlib import closing

from launcher.tuning.trials import MAIN
from launcher.workers.allocation import Allocation
from launcher.workers.keeper import RLIMIT_LOCKS
from launcher.workers.worker_process import WorkerProcess


def test_what_the_tuners_measuring_process_started_ends_with_it():
    with subprocess.Popen(["sleep", "60"], start_new_session=True) as stray:
        try:
            with closing(WorkerProcess(Allocation(), main=MAIN)) as measuring:
                measuring.exchange("cpu")
                # A child of the measuring process would inherit this mark.
                mark = resource.prlimit(measuring._process.pid, RLIMIT_LOCKS)
                resource.prlimit(stray.pid, RLIMIT_LOCKS, mark)
            assert stray.wait(10) == -signal.SIGKILL
        finally:
            stray.kill()
