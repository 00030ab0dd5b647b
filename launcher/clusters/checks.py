"""Rules that tie the cluster to the other keys."""

from collections.abc import Iterator
from pathlib import Path

from launcher.config.cluster import Kubernetes, Local, Mpi, Slurm, TpuVm, time_in_seconds
from launcher.config.fields import unused
from launcher.config.schema import Config


def check_cluster(config: Config) -> Iterator[str]:
    cluster, hardware = config.cluster, config.hardware
    devices = "cpu" if hardware.simulate else hardware.kind
    if isinstance(cluster, Mpi) and cluster.mpiexec is None:
        yield from unused(cluster, "cluster", ["arguments"], "without cluster.mpiexec")
    if isinstance(cluster, Local) and cluster.workers > 1 and devices == "tpu":
        yield "cluster.workers: one process takes a whole TPU host; use cluster.workers=1"
    if isinstance(cluster, Slurm | Kubernetes):
        if hardware.kind != "gpu":
            yield from unused(cluster, "cluster", ["gpu_type"], "without hardware=gpu")
        if config.search.trials is None:
            yield from unused(cluster, "cluster", ["search_workers"], "without search.trials")
    if isinstance(cluster, Slurm):
        yield from _slurm(config, cluster)
    if isinstance(cluster, Kubernetes):
        yield from _kubernetes(config, cluster)
    if isinstance(cluster, TpuVm) and hardware.kind != "tpu":
        yield "cluster=tpu_vm: hardware must describe the slice; add hardware=tpu_v5e_16, say"


def _slurm(config: Config, cluster: Slurm) -> Iterator[str]:
    if cluster.time and cluster.seconds_of_warning >= time_in_seconds(cluster.time):
        yield (
            f"cluster.warning_seconds={cluster.warning_seconds}: leaves nothing of "
            f"cluster.time={cluster.time} to train in; lower it"
        )
    if config.search.trials is not None:
        yield from unused(cluster, "cluster", ["points_per_job"], "with search.trials")


def _kubernetes(config: Config, cluster: Kubernetes) -> Iterator[str]:
    if not cluster.env:
        yield from unused(cluster, "cluster", ["secret"], "without cluster.env")
    if not Path(config.output_dir).is_relative_to(cluster.mount_path or config.output_dir):
        yield (
            f"output_dir={config.output_dir}: is outside cluster.mount_path={cluster.mount_path}, "
            "so the pods could not write there; name a folder inside it"
        )
