"""How a job counts the starts that a run loses. Each start is a leader that claims the run."""

import os
from pathlib import Path

from launcher.clusters.job.leader import Leader
from launcher.config.cluster import Slurm
from launcher.config.hardware import Resources
from launcher.experiment.jobs import JobArray
from tests.helpers import frozen_run, script


def test_faults_add_up_only_since_the_last_checkpoint():
    run = frozen_run(*script("pass"))
    resources, settings = Resources(1, "cpu", 0, None, None), Slurm(kind="slurm", max_retries=2)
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
