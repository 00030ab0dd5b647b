"""The public Python API: experiments and their models, and what your own code builds on.

Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from launcher.api import Experiment, Run, run
    from launcher.clusters.job_script import job_script
    from launcher.clusters.protocol import Cluster, QueueCluster
    from launcher.clusters.scheduler import JobStatus, Scheduler
    from launcher.config.cluster import ClusterSettings, QueueSettings
    from launcher.errors import InputError, RunError
    from launcher.experiment.jobs import Job, JobArray
    from launcher.tasks.dropout import Dropout
    from launcher.tasks.protocol import BatchTask, Task, Workspace
    from launcher.trackers.tracker import Tracker
    from launcher.trainer.debug.trial import StepUnavailable, TensorUnavailable, create_trial
    from launcher.trainer.loading import TrainedModel, load

__all__ = [
    "BatchTask",
    "Cluster",
    "ClusterSettings",
    "Dropout",
    "Experiment",
    "InputError",
    "Job",
    "JobArray",
    "JobStatus",
    "QueueCluster",
    "QueueSettings",
    "Run",
    "RunError",
    "Scheduler",
    "StepUnavailable",
    "Task",
    "TensorUnavailable",
    "Tracker",
    "TrainedModel",
    "Workspace",
    "create_trial",
    "job_script",
    "load",
    "run",
]

# Imported on first use, so that planning never pays for JAX.
_HOMES = {
    **dict.fromkeys(["Experiment", "Run", "run"], "launcher.api"),
    **dict.fromkeys(["TrainedModel", "load"], "launcher.trainer.loading"),
    "RunError": "launcher.errors",
    "Cluster": "launcher.clusters.protocol",
    "QueueCluster": "launcher.clusters.protocol",
    "ClusterSettings": "launcher.config.cluster",
    "QueueSettings": "launcher.config.cluster",
    "Scheduler": "launcher.clusters.scheduler",
    "JobStatus": "launcher.clusters.scheduler",
    "Job": "launcher.experiment.jobs",
    "JobArray": "launcher.experiment.jobs",
    "job_script": "launcher.clusters.job_script",
    "Dropout": "launcher.tasks.dropout",
    "InputError": "launcher.errors",
    "BatchTask": "launcher.tasks.protocol",
    "Task": "launcher.tasks.protocol",
    "Tracker": "launcher.trackers.tracker",
    "Workspace": "launcher.tasks.protocol",
    **dict.fromkeys(
        ["create_trial", "StepUnavailable", "TensorUnavailable"], "launcher.trainer.debug.trial"
    ),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'launcher' has no attribute {name!r}")
    if _HOMES[name].startswith(("launcher.tasks.", "launcher.trainer.")):
        from launcher.distribution import has_trainer
        from launcher.errors import needs_extra

        if not has_trainer():
            raise ImportError(f"launcher.{name} {needs_extra('trainer')}")
    return getattr(import_module(_HOMES[name]), name)
