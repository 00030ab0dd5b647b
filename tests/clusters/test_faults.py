"""Which failures are the machine's, and how a job counts the starts that a run loses to them."""

import errno
import json
import os
import pickle
import signal
from contextlib import closing
from pathlib import Path

import pytest
from jax.errors import JaxRuntimeError

from launcher.clusters.job.leader import Leader
from launcher.clusters.slurm.settings import SlurmSettings
from launcher.config.hardware import Resources
from launcher.errors import InputError, MachineProblem
from launcher.experiment.jobs import JobArray
from launcher.experiment.origin import Origin
from launcher.trainer.runners.xla.failures import machine_fault
from launcher.workers.allocation import Allocation
from launcher.workers.attempt import Attempt
from launcher.workers.process_group import ProcessGroup
from launcher.workers.requests import Check, Train
from launcher.workers.worker_process import WorkerProcess
from tests.helpers import frozen_run, launcher, plan, script, states, workload


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (JaxRuntimeError("INTERNAL: uncorrectable ECC error encountered"), "machine"),
        (JaxRuntimeError("UNAVAILABLE: the connection was reset"), "machine"),
        (ValueError("UNKNOWN: Gloo all-reduce failed: Connection closed by peer"), "machine"),
        (OSError(errno.ESTALE, "Stale file handle"), "machine"),
        (JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory"), "program"),
        (ValueError("my NCCL option is UNAVAILABLE"), "program"),
        (RuntimeError("the script exited with status 75"), "program"),
        (OSError(errno.ENOSPC, "No space left on device"), "program"),
    ],
)
def test_an_error_gets_its_kind_where_it_is_caught(error, kind):
    def work(attempt):
        raise error

    run = frozen_run(*script("pass"))
    request = Train(plan(*script("pass")), run.provenance().origin, run)
    Attempt(request, ProcessGroup(), lambda: None, machine_fault).run(work)
    assert (run.status().state, run.status().failure_kind) == ("failed", kind)
    with run.take() as writer:
        writer.update(state="pending")
    assert run.status().failure_kind is None


def test_only_its_exit_status_makes_a_scripts_failure_the_machines():
    code = """
    if args["code"] == "1":
        raise RuntimeError("the script exited with status 75")
    sys.exit(75)
    """
    launcher("-m", *script(code, "name=x", "task.args.code=1,75"), status=1)
    kinds = {code: status.failure_kind for code, status in states("x").items()}
    assert kinds == {"1": "program", "75": "machine"}


@pytest.mark.parametrize(
    ("number", "kind"), [(signal.SIGBUS, "machine"), (signal.SIGKILL, "program")]
)
def test_a_dead_worker_gives_the_kind_of_its_death(number, kind):
    with closing(WorkerProcess(Allocation())) as worker:
        worker.send_signal(number)
        reply = worker.ask(Check(plan(*script("pass")), Origin(str(Path.cwd()))))
    assert (reply.exit_code, reply.failure_kind) == (-number, kind)


def test_missing_devices_are_the_machines_fault_on_every_rank():
    with pytest.raises(InputError) as caught:
        workload("task=line", "hardware=gpu")
    (problem,) = pickle.loads(pickle.dumps(caught.value.problems))
    assert isinstance(problem, MachineProblem)


def test_a_status_from_before_failures_had_kinds_opens():
    run = frozen_run(*script("pass"))
    run.status_file.write_text(json.dumps({"format_version": 1, "state": "failed", "reason": "x"}))
    assert (run.status().state, run.status().reason) == ("failed", "x")


def test_faults_add_up_only_since_the_last_checkpoint():
    """Each start is a leader that claims the run."""
    run = frozen_run(*script("pass"))
    resources, settings = (
        Resources(1, "cpu", 0, None, None),
        SlurmSettings(kind="slurm", max_retries=2),
    )
    folder = run.path.parents[1] / "jobs" / "1"
    (job,) = JobArray(folder, "x", settings, resources, [[run.path.name]]).jobs
    checkpoint = Path(run.path, "checkpoints", "last.pt")
    checkpoint.parent.mkdir()

    def killed_and_started_again(saved_at=None):
        with run.take() as writer:
            writer.update(state="running", job=job.ticket)
        if saved_at:
            checkpoint.touch()
            os.utime(checkpoint, (saved_at, saved_at))
        Leader(job, pool=None)._next_run()
        return run.status().state, run.status().faults

    assert [killed_and_started_again(time) for time in range(1, 7)] == [("pending", 1)] * 6
    assert killed_and_started_again() == ("pending", 2)
    assert killed_and_started_again(7) == ("pending", 1)
    assert [killed_and_started_again() for _ in range(2)] == [("pending", 2), ("failed", 3)]
