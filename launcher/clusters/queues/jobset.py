"""The JobSet of one job."""

import re
import shlex
from typing import Any

from launcher.clusters.queues.job_script import (
    RUN_FAILED,
    START_AGAIN,
    TERMINATED,
    job_command,
    set_up_lines,
)
from launcher.config.cluster import Kubernetes
from launcher.experiment.jobs import Job, Resources

Manifest = dict[str, Any]

ARRAY_LABEL, INDEX_LABEL = "accel-launcher/array", "accel-launcher/index"
KEPT_SECONDS = 7 * 24 * 3600
TPU_ACCELERATORS = {
    "v4": "tpu-v4-podslice",
    "v5e": "tpu-v5-lite-podslice",
    "v5p": "tpu-v5p-slice",
    "v6e": "tpu-v6e-slice",
}

# The job counts its own faults, so the restarts that it asks for are not counted again here.
POD_FAILURE_RULES = [
    {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
    {
        "action": "FailJob",
        "onExitCodes": {
            "containerName": "main",
            "operator": "In",
            "values": [RUN_FAILED, START_AGAIN, TERMINATED],
        },
    },
]
RESTART_RULES = [
    {
        "name": "runFailed",
        "action": "FailJobSet",
        "onJobFailureReasons": ["PodFailurePolicy"],
        "onJobFailureMessagePatterns": [f"exit code {RUN_FAILED} "],
    },
    {
        "name": "interrupted",
        "action": "RestartJobSetAndIgnoreMaxRestarts",
        "onJobFailureReasons": ["PodFailurePolicy"],
    },
]


def jobset_name(job: Job) -> str:
    return f"{job.array.name}-{job.index}"


def jobset(job: Job) -> Manifest:
    settings, resources = job.array.settings, job.array.resources
    assert isinstance(settings, Kubernetes)
    labels = {ARRAY_LABEL: job.array.name, INDEX_LABEL: str(job.index)}
    queue = {"kueue.x-k8s.io/queue-name": settings.queue} if settings.queue else {}
    metadata: Manifest = {"name": jobset_name(job), "labels": labels | queue}
    if resources.devices == "tpu" and resources.hosts > 1:
        # All pods have to land on the hosts of one slice.
        key = "alpha.jobset.sigs.k8s.io/exclusive-topology"
        metadata["annotations"] = {key: "cloud.google.com/gke-nodepool"}
    pod_metadata = _given(labels=labels, annotations=settings.annotations)
    hosts = {
        "completionMode": "Indexed",
        "completions": resources.hosts,
        "parallelism": resources.hosts,
        "backoffLimit": 0,
        "podFailurePolicy": {"rules": POD_FAILURE_RULES},
        "template": {"metadata": pod_metadata, "spec": _pod(job, settings)},
    }
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": metadata,
        "spec": {
            "failurePolicy": {"maxRestarts": settings.max_retries, "rules": RESTART_RULES},
            "ttlSecondsAfterFinished": KEPT_SECONDS,
            "replicatedJobs": [{"name": "w", "replicas": 1, "template": {"spec": hosts}}],
        },
    }


def _pod(job: Job, settings: Kubernetes) -> Manifest:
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


def _selectors(resources: Resources, settings: Kubernetes) -> dict[str, str]:
    if resources.devices != "tpu":
        return _given(**{"cloud.google.com/gke-accelerator": settings.gpu_type})
    return {
        "cloud.google.com/gke-tpu-accelerator": TPU_ACCELERATORS[str(resources.generation)],
        "cloud.google.com/gke-tpu-topology": str(resources.topology),
    }


def _container(job: Job, settings: Kubernetes) -> Manifest:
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
