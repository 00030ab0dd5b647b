"""Schemas of the `cluster` group."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue

from launcher.config.fields import Count, Index, Positive, Settings, Text, Texts, Words, listed
from launcher.config.secrets import is_secret_name

SEARCH_WORKERS = 4

# What the batch script sets itself, and relies on.
OWN_SBATCH_OPTIONS = (
    *("array", "chdir", "dependency", "error", "job-name", "no-requeue", "nodes", "ntasks"),
    *("ntasks-per-node", "open-mode", "output", "signal", "wait", "wrap", "clusters", "export"),
)
# These have keys, which the warning, srun and the checks go by.
KEYS_OF_SBATCH_OPTIONS = {"time": "cluster.time", "cpus-per-task": "cluster.cpus"}


def _matching(pattern: str, advice: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(advice)
        return text

    return AfterValidator(check)


def time_in_seconds(time: str) -> int:
    if found := re.fullmatch(r"(\d+)([mhd]?)", time):
        return int(found[1]) * {"h": 3600, "d": 86400}.get(found[2], 60)
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", time):
        raise ValueError("should be minutes, a time such as 90m, 4h or 2d, or Slurm's D-HH:MM:SS")
    days, _, clock = time.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    # As Slurm reads it: 1:30 is minutes and seconds, but after a day, hours and minutes.
    hours, minutes, seconds = [*parts, 0, 0][:3] if days else [0, *parts][-3:]
    return ((int(days or 0) * 24 + hours) * 60 + minutes) * 60 + seconds


def _time_limit(time: str) -> str:
    if time_in_seconds(time) == 0:
        raise ValueError("should be more than 0; null takes the partition's limit")
    return time


def _sbatch_option(line: str) -> str:
    option = line.removeprefix("#SBATCH").strip()
    if not (option.startswith("--") and option.isprintable()):
        raise ValueError("should be one long option on one line, such as --constraint=a100")
    for name in re.findall(r"(?:^|\s)--([\w-]+)", option):
        if name in OWN_SBATCH_OPTIONS:
            raise ValueError(f"--{name} is the launcher's to set; leave it out")
        if name in KEYS_OF_SBATCH_OPTIONS:
            raise ValueError(f"set {KEYS_OF_SBATCH_OPTIONS[name]} in place of --{name}")
    return option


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
    for name, value in pod_variables(pod).items():
        # A path, a switch or another variable's name gives nothing away.
        if is_secret_name(name) and not re.match(r"/|\$\(|(true|false|\d?)$", value, re.I):
            raise ValueError(
                f"the value of {name} would be stored with the run and in its manifest; give it "
                "valueFrom a Secret, or name it in cluster.env"
            )
    return pod


def pod_variables(pod: dict[str, Any]) -> dict[str, str]:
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


VariableName = Annotated[
    Text, _matching(r"[A-Za-z_]\w*", "should be only a variable's name; its value is never written")
]
SlurmName = Annotated[
    Text, _matching(r"[\w.,:@+/-]+", "should be a name, without spaces, quotes or the like")
]
CloudName = Annotated[
    Text, _matching(r"[a-z0-9][a-z0-9.:-]*", "should be lower-case letters, digits and hyphens")
]
Labels = dict[Text, Annotated[Text, BeforeValidator(_as_text)]]


class ClusterSettings(Settings):
    kind: str
    lease_seconds: Annotated[Positive, Field(ge=1)] = 30.0
    stall_seconds: Annotated[Positive, Field(ge=1)] | None = 3600.0


class Local(ClusterSettings):
    kind: Literal["local"]
    workers: Annotated[Count, Field(le=1024)] = 1


class Mpi(ClusterSettings):
    kind: Literal["mpi"]
    mpiexec: Text | None = None
    arguments: Texts = ()


class SnapshotSettings(Settings):
    exclude: Texts = ()
    include: Texts = ()
    link: Texts = ()
    max_megabytes: Positive = 100.0


class Queue(ClusterSettings):
    """A cluster whose jobs go on after the launcher has returned."""

    wait: bool = False
    setup: Texts = ()
    python: Text | None = None
    env: Annotated[tuple[VariableName, ...], BeforeValidator(listed)] = ()
    max_retries: Index = 3
    demo_data: bool = False
    prepare_data: bool = True
    check_memory: bool = True
    snapshot: SnapshotSettings = SnapshotSettings.model_construct()


class Slurm(Queue):
    kind: Literal["slurm"]
    name: SlurmName | None = None
    partition: SlurmName | None = None
    account: SlurmName | None = None
    qos: SlurmName | None = None
    time: Annotated[Text, AfterValidator(_time_limit)] | None = None
    warning_seconds: Annotated[Count, Field(le=65535)] | None = None
    cpus: Count | None = None
    memory: (
        Annotated[Text, _matching(r"0|\d+[MGTmgt][Bb]?", "should have a unit, as in 32G")] | None
    ) = None
    gpu_type: SlurmName | None = None
    container: Words = ()
    sbatch: Annotated[
        tuple[Annotated[Text, AfterValidator(_sbatch_option)], ...], BeforeValidator(listed)
    ] = ()
    inherit_env: bool = True
    max_parallel: Count | None = None
    points_per_job: Count = 1
    search_workers: Count = SEARCH_WORKERS
    max_array_size: Count | None = None
    after: Text | None = None

    @property
    def seconds_of_warning(self) -> int:
        return self.warning_seconds or max(min(time_in_seconds(self.time or "8") // 4, 120), 1)


class Kubernetes(Queue):
    kind: Literal["kubernetes"]
    image: Annotated[Text, _matching(r"[\w.:@/-]+", "should be an image, such as team/train:v1")]
    volume: CloudName
    mount_path: Text | None = None
    context: Text | None = None
    namespace: CloudName | None = None
    queue: CloudName | None = None
    secret: CloudName = "launcher"
    service_account: CloudName | None = None
    cpus: Count | None = None
    memory: Annotated[Text, _matching(r"\d+[MGT]i?", "should have a unit, as in 32Gi")] | None = (
        None
    )
    gpu_type: Text | None = None
    node_selector: Labels = {}
    annotations: Labels = {}
    pod: Annotated[dict[str, JsonValue], AfterValidator(_pod_overlay)] = {}
    grace_seconds: Count = 120
    search_workers: Count = SEARCH_WORKERS


class TpuVm(Queue):
    kind: Literal["tpu_vm"]
    slice: CloudName
    zone: CloudName
    project: CloudName | None = None
    ssh_flags: Texts = ()
