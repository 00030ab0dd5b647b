"""`hydra/launcher=accel`, `accel_slurm`, `accel_kubernetes` and `accel_tpu_vm`.

Every Hydra program in the environment imports this file, so it imports nothing of the launcher
until it is used. For the same reason the clusters' keys are listed here, which a test checks.
"""

import os
from collections.abc import Sequence
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher

# The value of a key that has not been set, and so has the launcher's default.
DEFAULT = "default"

_SHARED = (
    "name output_dir hardware hosts devices_per_host processes_per_host unchecked args "
    "lease_seconds stall_seconds"
)
_QUEUES = f"{_SHARED} wait setup python env max_retries snapshot"
KEYS = {
    "local": f"{_SHARED} workers runs_per_gpu",
    "slurm": f"{_QUEUES} cluster_name partition account qos time warning_seconds cpus memory "
    "gpu_type container sbatch inherit_env max_parallel points_per_job max_array_size after "
    "after_needs workers runs_per_gpu",
    "kubernetes": f"{_QUEUES} image volume mount_path context namespace queue secret "
    "service_account cpus memory gpu_type node_selector annotations pod grace_seconds",
    "tpu_vm": f"{_QUEUES} slice zone project ssh_flags",
}
SNAPSHOT_KEYS = "exclude include link max_megabytes"


class AccelLauncher(Launcher):
    def __init__(self, **keys: Any) -> None:
        self._keys = keys

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        from launcher.cli.hydra_plugin import PluginLaunch

        self._launch = PluginLaunch(self._keys, task_function, config)

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        return self._launch.launch(job_overrides, initial_job_idx)


for _cluster, _keys in KEYS.items():
    _node: dict[str, Any] = {"_target_": f"{__name__}.AccelLauncher", "cluster": _cluster}
    _node |= dict.fromkeys(_keys.split(), DEFAULT)
    if "snapshot" in _node:
        _node["snapshot"] = dict.fromkeys(SNAPSHOT_KEYS.split(), DEFAULT)
    _name = "accel" if _cluster == "local" else f"accel_{_cluster}"
    ConfigStore.instance().store(_name, _node, "hydra/launcher", provider="accel-launcher")

if "LAUNCHER_HYDRA_SERVE" in os.environ or "LAUNCHER_HYDRA_RUN" in os.environ:
    from launcher.apps.hydra_app.inside.hook import install

    install()
