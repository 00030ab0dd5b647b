"""The keys of `cluster=kubernetes`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, JsonValue

from launcher.config.cluster import SEARCH_WORKERS, CloudName, QueueSettings, matching
from launcher.config.fields import Count, Key, Text, unused, unused_without
from launcher.config.schema import Config
from launcher.config.secrets import is_secret_name
from launcher.errors import Problem


def _pod_overlay(pod: dict[str, Any]) -> dict[str, Any]:
    """The API server judges the fields. Here are refused only those that a job relies on."""
    for name, part in pod.items():
        if name not in ("metadata", "spec"):
            raise ValueError(f"holds only metadata and spec, as a Pod does; try spec.{name}")
        if not isinstance(part, dict):
            raise ValueError(f"its {name} should be a mapping")
    labels, spec = pod.get("metadata", {}).get("labels", {}), pod.get("spec", {})
    if not isinstance(labels, dict) or any(name.startswith("accel-launcher/") for name in labels):
        raise ValueError("metadata.labels should be a mapping, with no accel-launcher/ label")
    if "restartPolicy" in spec:
        raise ValueError("spec.restartPolicy is the launcher's to set; leave it out")
    containers = spec.get("containers", [])
    if not isinstance(containers, list) or not all(
        isinstance(each, dict) and each.get("name") == "main" for each in containers
    ):
        raise ValueError(
            "spec.containers should list only the one with name: main, or the job would never end; "
            "a sidecar goes in initContainers, with restartPolicy: Always"
        )
    if any({"command", "args"} & each.keys() for each in containers):
        raise ValueError("the command of main is the launcher's to set; use cluster.setup")
    for name, value in _pod_variables(pod).items():
        # A path, a switch or another variable's name gives nothing away.
        if is_secret_name(name) and not re.match(r"/|\$\(|(true|false|\d?)$", value, re.I):
            raise ValueError(
                f"the value of {name} would be stored with the run and in its manifest; give it "
                "valueFrom a Secret, or name it in cluster.env"
            )
    return pod


def _pod_variables(pod: dict[str, Any]) -> dict[str, str]:
    """The variables to which a `cluster.pod` gives a value in the job's container."""
    lists = (main.get("env") for main in pod.get("spec", {}).get("containers", []))
    entries = (each for env in lists if isinstance(env, list) for each in env)
    return {
        str(each.get("name")): str(each["value"])
        for each in entries
        if isinstance(each, dict) and each.get("value") is not None
    }


def _as_text(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool) else value


Labels = dict[Text, Annotated[Text, BeforeValidator(_as_text)]]


class KubernetesSettings(QueueSettings):
    takes_secrets_from_shell: ClassVar[bool] = False  # its pods read a Secret

    kind: Literal["kubernetes"]
    image: Annotated[Text, matching(r"[\w.:@/-]+", "should be an image, such as team/train:v1")]
    """It needs Bash, Python and this launcher, unless cluster.setup installs it."""
    volume: CloudName
    """The PersistentVolumeClaim that holds output_dir."""
    mount_path: Annotated[Text | None, Key.PATH] = None
    """Where that volume is mounted, here and in the pods; null is output_dir."""
    context: Annotated[Text | None, Key.WHOLE_SWEEP] = None
    """null is kubectl's current one."""
    namespace: Annotated[CloudName | None, Key.WHOLE_SWEEP] = None
    """null is the context's."""
    queue: Annotated[CloudName | None, Key.TEXT] = None
    """A Kueue LocalQueue."""
    secret: CloudName = "launcher"
    """The Secret that holds the values for cluster.env."""
    service_account: CloudName | None = None
    """The pods run as this."""
    cpus: Count | None = None
    """Requested per pod."""
    memory: Annotated[Text, matching(r"\d+[MGT]i?", "should have a unit, as in 32Gi")] | None = None
    """Per pod, such as 32Gi."""
    gpu_type: Text | None = None
    """GKE's name for it, such as nvidia-h100-80gb; elsewhere use node_selector."""
    node_selector: Labels = {}
    """More labels that a node must have."""
    annotations: Labels = {}
    """For the pods, such as gke-gcsfuse/volumes: true."""
    pod: Annotated[dict[str, JsonValue], AfterValidator(_pod_overlay), Key.UNQUOTED] = {}
    """Metadata and spec to merge into each pod, such as tolerations; null removes a field."""
    grace_seconds: Count = 120
    """The time to save in when a pod is evicted."""
    search_workers: Count = SEARCH_WORKERS
    """JobSets that work on a search side by side."""

    def problems(self, config: Config) -> Iterator[str]:
        if config.hardware.kind != "gpu":
            yield from unused(self, "cluster", ["gpu_type"], "without hardware=gpu")
        if config.search.trials is None:
            yield from unused_without(self, "cluster", ["search_workers"], "search.trials")
        if not self.env:
            yield from unused_without(self, "cluster", ["secret"], "cluster.env")
        if not Path(config.output_dir).is_relative_to(self.mount_path or config.output_dir):
            yield Problem(
                f"output_dir={config.output_dir}: is outside cluster.mount_path={self.mount_path}, "
                "so the pods could not write there; name a folder inside it",
                "output_dir",
                "cluster.mount_path",
            )

    def variable_before_setup(self, name: str) -> str:
        return _pod_variables(self.pod).get(name, super().variable_before_setup(name))
