"""The clusters that queue jobs. Each is reached through its own command-line program."""

from launcher.clusters.kubernetes.scheduler import KubernetesScheduler
from launcher.clusters.scheduler import Scheduler
from launcher.clusters.slurm.scheduler import SlurmScheduler
from launcher.clusters.tpu_vm.scheduler import TpuVmScheduler
from launcher.config.cluster import Kubernetes, Queue, Slurm, TpuVm


def scheduler_for(settings: Queue) -> Scheduler:
    """Two that lead to the same place are equal."""
    if isinstance(settings, Kubernetes):
        return KubernetesScheduler(settings.context, settings.namespace)
    if isinstance(settings, TpuVm):
        return TpuVmScheduler(settings.slice, settings.zone, settings.project, settings.ssh_flags)
    assert isinstance(settings, Slurm)
    return SlurmScheduler(settings.name)
