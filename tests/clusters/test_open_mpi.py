"""Under a real Open MPI, while the mpi extra's MPICH is installed beside Python."""

import os
import subprocess

import pytest

from tests.clusters.servers import require, succeeds
from tests.helpers import command, only_run, script

pytestmark = pytest.mark.slow

pytest.importorskip("mpi4py", reason="the mpi extra is not installed")

# Open MPI listens on every interface, so it gets a network that has only loopback.
OFFLINE = ("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")
MPIRUN = ("mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", "2")
RANKS = "print(os.environ['RANK'], 'of', os.environ['WORLD_SIZE'])"


def run(*words, **variables):
    require(MPIRUN[0])
    variables = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin"} | variables
    if not succeeds(*OFFLINE[:2], "true"):
        pytest.skip("this user may not make a network namespace")
    return subprocess.run(
        [*OFFLINE, *words], env=variables, capture_output=True, text=True, timeout=300
    )


def test_open_mpis_ranks_are_one_launcher():
    done = run(*MPIRUN, *command(*script(RANKS, "name=x")))
    assert done.returncode == 0, done.stderr
    folder = only_run("x")
    logs = [file.read_text() for file in (folder.log_file, folder.rank_log_file(1))]
    assert (logs, folder.status().attempts) == (["0 of 2\n", "1 of 2\n"], 1)


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"OMPI_COMM_WORLD_SIZE": "2", "MPI4PY_LIBMPI": "/nope.so"}, "cannot load MPI from /nope"),
        ({"PMI_SIZE": "2"}, "MPICH, which mpi4py has loaded, sees only one"),
    ],
)
def test_a_library_that_is_not_mpiexecs_is_refused(variables, words):
    done = run(*command(*script(RANKS, "name=x")), **variables)
    assert (done.returncode, words in done.stderr) == (2, True), done.stderr
    assert "set MPI4PY_LIBMPI" in done.stderr
