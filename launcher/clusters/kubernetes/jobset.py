"""The JobSet of one job."""

import re
import shlex
from typing import Any

from launcher.clusters.job_script import (
    RUN_FAILED,
    START_AGAIN,
    TERMINATED,
    job_command,
    set_up_lines,
)
from launcher.clusters.kubernetes.settings import KubernetesSettings
from launcher.config.hardware import Resources
from launcher.experiment.jobs import Job

Manifest = dict[str, Any]

ARRAY_LABEL, INDEX_LABEL = "accel-launcher/array", "accel-launcher/index"
KEPT_SECONDS = 7 * 24 * 3600
TPU_ACCELERATORS = {
    "v4": "tpu-v4-podslice",
    "v5e": "tpu-v5-lite-podslice",
    "v5p": "tpu-v5p-slice",
    "v6e": "tpu-v6e-slice",
}

PATTERNS_FIELD = "onJobFailureMessagePatterns"  # since JobSet 0.10
# The job counts its own faults, so the restarts that it asks for are not counted again here.
RESTART_STATUSES = [START_AGAIN, TERMINATED]
RESTART_RULE = {
    "name": "interrupted",
    "action": "RestartJobSetAndIgnoreMaxRestarts",
    "onJobFailureReasons": ["PodFailurePolicy"],
}
FAILURE_RULE = {
    "name": "runFailed",
    "action": "FailJobSet",
    "onJobFailureReasons": ["PodFailurePolicy"],
    PATTERNS_FIELD: [f"exit code {RUN_FAILED} "],
}
# The lists of a pod whose items an overlay changes one by one, and the field that names an item.
MERGE_KEYS = {
    "containers": "name",
    "env": "name",
    "volumes": "name",
    "volumeMounts": "mountPath",
}


def jobset_name(job: Job) -> str:
    return f"{job.array.name}-{job.index}"


def jobset(job: Job, has_patterns: bool = True) -> Manifest:
    """Without message patterns, JobSet cannot tell a failed run from an interrupted one by a rule.

    It then restarts that job up to `maxRestarts` times, and each start finds nothing to do.
    """
    settings, resources = job.array.settings, job.array.resources
    assert isinstance(settings, KubernetesSettings)
    labels = {ARRAY_LABEL: job.array.name, INDEX_LABEL: str(job.index)}
    queue = {"kueue.x-k8s.io/queue-name": settings.queue} if settings.queue else {}
    metadata: Manifest = {"name": jobset_name(job), "labels": labels | queue}
    if resources.devices == "tpu" and resources.hosts > 1:
        # All pods have to land on the hosts of one slice.
        key = "alpha.jobset.sigs.k8s.io/exclusive-topology"
        metadata["annotations"] = {key: "cloud.google.com/gke-nodepool"}
    pod_metadata = _given(labels=labels, annotations=settings.annotations)
    pod = _overlaid({"metadata": pod_metadata, "spec": _pod(job, settings)}, settings.pod)
    statuses = [RUN_FAILED, *RESTART_STATUSES] if has_patterns else RESTART_STATUSES
    rules = [FAILURE_RULE, RESTART_RULE] if has_patterns else [RESTART_RULE]
    hosts = {
        "completionMode": "Indexed",
        "completions": resources.hosts,
        "parallelism": resources.hosts,
        "backoffLimit": 0,
        "podFailurePolicy": {"rules": _pod_failure_rules(statuses)},
        "template": pod,
    }
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": metadata,
        "spec": {
            "failurePolicy": {"maxRestarts": settings.max_retries, "rules": rules},
            "ttlSecondsAfterFinished": KEPT_SECONDS,
            "replicatedJobs": [{"name": "w", "replicas": 1, "template": {"spec": hosts}}],
        },
    }


def _pod_failure_rules(statuses: list[int]) -> list[Manifest]:
    exit_codes = {"containerName": "main", "operator": "In", "values": statuses}
    return [
        {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "FailJob", "onExitCodes": exit_codes},
    ]


def _overlaid(base: Any, overlay: Any, field: str = "") -> Any:
    """As `kubectl patch` merges: mappings and named items merge, and null removes a field."""
    if isinstance(overlay, dict):
        base = base if isinstance(base, dict) else {}
        merged = base | {k: _overlaid(base.get(k), v, k) for k, v in overlay.items()}
        return {name: value for name, value in merged.items() if value is not None}
    if field in MERGE_KEYS and isinstance(base, list) and isinstance(overlay, list):
        key = MERGE_KEYS[field]
        items = {item[key]: item for item in base}
        for number, item in enumerate(overlay):
            # One without a name is left for the server to judge.
            name = item.get(key, number) if isinstance(item, dict) else number
            items[name] = _overlaid(items.get(name), item)
        return list(items.values())
    return overlay


def _pod(job: Job, settings: KubernetesSettings) -> Manifest:
    resources = job.array.resources
    is_tpu = resources.devices == "tpu"
    return _given(
        restartPolicy="Never",
        terminationGracePeriodSeconds=settings.grace_seconds,
        serviceAccountName=settings.service_account,
        nodeSelector=_selectors(resources, settings) | settings.node_selector,
        hostNetwork=is_tpu,
        dnsPolicy="ClusterFirstWithHostNet" if is_tpu else None,
        containers=[_container(job, settings)],
        volumes=[
            {"name": "experiments", "persistentVolumeClaim": {"claimName": settings.volume}},
            # NCCL and PyTorch's loaders need more than the 64 MB that a container has there.
            {"name": "shared-memory", "emptyDir": {"medium": "Memory"}},
        ],
    )


def _selectors(resources: Resources, settings: KubernetesSettings) -> dict[str, str]:
    if resources.devices != "tpu":
        return _given(**{"cloud.google.com/gke-accelerator": settings.gpu_type})
    return {
        "cloud.google.com/gke-tpu-accelerator": TPU_ACCELERATORS[str(resources.generation)],
        "cloud.google.com/gke-tpu-topology": str(resources.topology),
    }


def _container(job: Job, settings: KubernetesSettings) -> Manifest:
    resources = job.array.resources
    start = f'exec {job_command(settings)} {shlex.quote(str(job.folder))} "$LAUNCHER_RANK"'
    # Nothing counts the restarts that a set-up line would ask for with these statuses.
    counted = f"trap 'case $? in {START_AGAIN}|{TERMINATED}) exit 1;; esac' EXIT"
    script = "\n".join([counted, *set_up_lines(job.array), start, ""])
    device = {"gpu": "nvidia.com/gpu", "tpu": "google.com/tpu"}.get(resources.devices)
    limits = _given(memory=settings.memory)
    limits |= {device: resources.devices_per_host} if device else {}
    fields = {
        "LAUNCHER_RANK": "metadata.annotations['batch.kubernetes.io/job-completion-index']",
        "LAUNCHER_ADDRESS": "status.podIP",
    }
    sources: dict[str, Manifest] = {k: {"fieldRef": {"fieldPath": v}} for k, v in fields.items()}
    sources |= {k: {"secretKeyRef": {"name": settings.secret, "key": k}} for k in settings.env}
    return _given(
        name="main",
        image=settings.image,
        command=["bash", "-c", _unexpanded(script)],
        env=[{"name": name, "valueFrom": source} for name, source in sources.items()],
        resources=_given(requests=_given(cpu=settings.cpus), limits=limits),
        volumeMounts=[
            {"name": "experiments", "mountPath": settings.mount_path},
            {"name": "shared-memory", "mountPath": "/dev/shm"},
        ],
        terminationMessagePolicy="FallbackToLogsOnError",
    )


def _unexpanded(text: str) -> str:
    """In a command, Kubernetes replaces $(NAME) with a variable's value, and $$ with $."""
    return re.sub(r"\$(?=[$(])", "$$", text)


def _given(**fields: Any) -> Manifest:
    return {name: value for name, value in fields.items() if value}
