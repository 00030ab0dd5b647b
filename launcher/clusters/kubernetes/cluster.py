"""`cluster=kubernetes`: a JobSet for each run, sent and watched with kubectl."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from launcher.clusters.kubernetes.jobset import (
    ARRAY_LABEL,
    INDEX_LABEL,
    PATTERNS_FIELD,
    Manifest,
    jobset,
    jobset_name,
)
from launcher.clusters.kubernetes.settings import KubernetesSettings
from launcher.clusters.protocol import QueueCluster
from launcher.clusters.scheduler import JobStatus, call
from launcher.config.schema import Config
from launcher.errors import InputError, refuse
from launcher.experiment.jobs import Job, JobArray
from launcher.wording import last_line

JOBSETS = "jobsets.jobset.x-k8s.io"
LOG_LINES = 1000
OLDEST_JOBSET = "0.6"  # the first with failure rules


class _Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        # Go's YAML takes more words for numbers and booleans than Python's does, 1e3 and y too.
        is_plain = text[:2].isalpha() and text[1:]
        style = "|" if "\n" in text else None if is_plain else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


class KubernetesCluster(QueueCluster):
    schema = KubernetesSettings
    settings: KubernetesSettings

    def scheduler(self) -> "KubernetesScheduler":
        return KubernetesScheduler(self.settings.context, self.settings.namespace)

    def search_jobs(self) -> int:
        return self.settings.search_workers

    def implied_settings(self, config: Config) -> Mapping[str, object]:
        return {"mount_path": config.output_dir}

    def storage_name(self) -> str:
        return self.settings.volume


@dataclass(frozen=True)
class KubernetesScheduler:
    context: str | None
    namespace: str | None

    def render(self, array: JobArray) -> str:
        return _as_yaml([jobset(job) for job in array.jobs])

    def pin(self) -> Mapping[str, object]:
        config = json.loads(self._kubectl("config", "view", "--minify", "--output=json"))
        # Inside a pod there is no context, and kubectl goes by the service account.
        return next(
            (
                {"context": each["name"], "namespace": each["context"].get("namespace", "default")}
                for each in config.get("contexts") or ()
            ),
            {},
        )

    def check(self, arrays: Sequence[JobArray], paths: Sequence[Path]) -> None:
        for array in {(repr(each.settings), each.resources): each for each in arrays}.values():
            assert isinstance(array.settings, KubernetesSettings)
            refuse(_outside_the_volume(array.settings, paths))
            manifest = _dry_run_jobset(array, self._takes_patterns(array))
            # JobSet's schema lets through faults in the template that a plain Job's does not.
            template = manifest["spec"]["replicatedJobs"][0]["template"]
            plain = {"apiVersion": "batch/v1", "kind": "Job", "metadata": manifest["metadata"]}
            with _unless_forbidden():
                self._create(_as_yaml([plain | template]), "--dry-run=server")
            with _unless_forbidden():
                self._kubectl("get", "persistentvolumeclaim", array.settings.volume)
            refuse(self._missing_secrets(array.settings))

    def submit(self, array: JobArray, earlier: Sequence[Job]) -> str:
        has_patterns = self._takes_patterns(array)
        manifests = _as_yaml([jobset(job, has_patterns) for job in array.jobs])
        (array.folder / "jobsets.yaml").write_text(manifests, encoding="utf-8")
        # Any of this name belong to a folder that stood here before, and was deleted.
        self._kubectl("delete", JOBSETS, f"--selector={ARRAY_LABEL}={array.name}")
        self._create(manifests)
        return array.name

    def look(self, arrays: Sequence[JobArray]) -> dict[str, JobStatus]:
        by_name = {array.name: array for array in arrays}
        selector = f"--selector={ARRAY_LABEL} in ({','.join(by_name)})"

        def listed(kind: str) -> Iterator[tuple[str, Manifest]]:
            for item in json.loads(self._kubectl("get", kind, selector, "--output=json"))["items"]:
                labels = item["metadata"]["labels"]
                yield Job(by_name[labels[ARRAY_LABEL]], int(labels[INDEX_LABEL])).ticket, item

        pods: dict[str, list[Manifest]] = {}
        for ticket, pod in listed("pods"):
            pods.setdefault(ticket, []).append(pod.get("status", {}))
        return {ticket: _job_status(item, pods.get(ticket, [])) for ticket, item in listed(JOBSETS)}

    def cancel(self, jobs: Sequence[Job]) -> None:
        names = map(jobset_name, jobs)
        self._kubectl("delete", JOBSETS, "--ignore-not-found", "--wait=false", *names)

    def output(self, job: Job, last: int | None = None) -> str:
        selector = f"--selector={ARRAY_LABEL}={job.array.name},{INDEX_LABEL}={job.index}"
        tail = f"--tail={LOG_LINES if last is None else last}"
        return self._kubectl("logs", selector, "--prefix", "--ignore-errors", tail)

    def _kubectl(self, *words: str, text: str = "") -> str:
        place = {"context": self.context, "namespace": self.namespace}
        return call(["kubectl", *(f"--{k}={v}" for k, v in place.items() if v), *words], text)

    def _create(self, manifests: str, *options: str) -> str:
        return self._kubectl(
            "create", "--validate=strict", "--filename=-", *options, text=manifests
        )

    def _takes_patterns(self, array: JobArray) -> bool:
        """Have the server check a JobSet of the newest form, and if need be of the older one."""
        try:
            self._create(_as_yaml([_dry_run_jobset(array, has_patterns=True)]), "--dry-run=server")
            return True
        except InputError as error:
            signs = ('unknown field "spec.failurePolicy.rules"', 'no matches for kind "JobSet"')
            if any(sign in str(error) for sign in signs):
                raise InputError(
                    f"cluster=kubernetes: needs JobSet {OLDEST_JOBSET} or later, and this cluster "
                    "has an older one or none; ask its administrator to install a newer release"
                ) from None
            if PATTERNS_FIELD not in str(error):
                raise
        self._create(_as_yaml([_dry_run_jobset(array, has_patterns=False)]), "--dry-run=server")
        return False

    def _missing_secrets(self, settings: KubernetesSettings) -> Iterator[str]:
        only_keys = "--output=go-template={{range $key, $_ := .data}}{{$key}} {{end}}"
        with _unless_forbidden():
            command = ("get", "secret", settings.secret, "--ignore-not-found", only_keys)
            keys = self._kubectl(*command).split() if settings.env else []
            values = " ".join(f'--from-literal={name}="${name}"' for name in settings.env)
            create = f"make it with kubectl create secret generic {settings.secret} {values}"
            for name in settings.env:
                if name not in keys:
                    yield (
                        f"cluster.env={name}: the Secret {settings.secret} holds no such key; "
                        + (f"add it with kubectl edit secret {settings.secret}" if keys else create)
                    )


def _dry_run_jobset(array: JobArray, has_patterns: bool) -> Manifest:
    return jobset(Job(dataclasses.replace(array, name="launcher-check"), 0), has_patterns)


@contextmanager
def _unless_forbidden() -> Iterator[None]:
    """Someone who may manage JobSets and list pods need not be allowed anything else."""
    try:
        yield
    except InputError as error:
        if "(Forbidden)" not in str(error) or " cannot " not in str(error):
            raise


def _as_yaml(manifests: Sequence[Manifest]) -> str:
    return yaml.dump_all(manifests, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _outside_the_volume(settings: KubernetesSettings, paths: Sequence[Path]) -> Iterator[str]:
    for path in paths:
        if not path.is_relative_to(str(settings.mount_path)):
            yield (
                f"{path}: the pods see only {settings.mount_path}; move it there or to a bucket, "
                "or set cluster.mount_path to where the whole volume is mounted"
            )


def _job_status(item: Manifest, pods: Sequence[Manifest]) -> JobStatus:
    name, status = item["metadata"]["name"], item.get("status", {})
    # Conditions that no longer hold stay in the list.
    holding = {c["type"]: c for c in status.get("conditions", ()) if c["status"] == "True"}
    troubles = "; ".join(dict.fromkeys(trouble for pod in pods for trouble in _troubles(pod)))
    if "Failed" in holding:
        reason = troubles or holding["Failed"]["message"]
        return JobStatus("failed", f"JobSet {name} failed: {reason}", name)
    if "Completed" in holding:
        return JobStatus("lost", f"JobSet {name} ended without a word", name)
    if any(pod.get("phase") == "Running" for pod in pods):
        return JobStatus("running", "", name)
    return JobStatus(
        "pending", "waiting in its queue" if "Suspended" in holding else troubles, name
    )


def _troubles(pod: Manifest) -> Iterator[str]:
    for condition in pod.get("conditions", ()):
        if (condition["type"], condition["status"]) == ("PodScheduled", "False"):
            yield condition.get("message", "no node is free")
    for container in pod.get("containerStatuses", ()):
        if waiting := container["state"].get("waiting"):
            yield waiting.get("reason", "waiting")
        elif (ended := container["state"].get("terminated")) and ended["exitCode"]:
            last = last_line(ended.get("message", ""))
            yield f"{ended.get('reason')}, status {ended['exitCode']} {last}".strip()
