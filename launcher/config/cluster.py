"""Schemas of the `cluster` group."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue

from launcher.config.fields import Count, Index, Key, Positive, Settings, Text, Texts, Words, listed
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
    kind: Annotated[str, Key.WHOLE_SWEEP]
    lease_seconds: Annotated[Positive, Field(ge=1)] = 30.0
    """A run whose owner is silent for this long may be taken over."""
    stall_seconds: Annotated[Positive, Field(ge=1)] | None = 3600.0
    """A run that makes no progress for this long is ended as hung; null waits for ever."""


class Local(ClusterSettings):
    kind: Literal["local"]
    workers: Annotated[Count, Field(le=1024), Key.WHOLE_SWEEP] = 1
    """Points of a sweep that run side by side, each on its own cores or GPUs."""


class Mpi(ClusterSettings):
    kind: Literal["mpi"]
    mpiexec: Text | None = None
    """The program that starts them; null stays on this machine and opens no port."""
    arguments: Texts = ()
    """More arguments for that program, such as [-hosts, "a,b"]."""


class SnapshotSettings(Settings):
    exclude: Texts = ()
    """More to link in place of copying, as patterns like those of .gitignore."""
    include: Texts = ()
    """Files or folders to copy although they would be linked."""
    link: Texts = ()
    """Files or folders to link; the launch checks that the jobs can reach them."""
    max_megabytes: Positive = 100.0
    """A larger snapshot is refused."""


class Queue(ClusterSettings):
    """A cluster whose jobs go on after the launcher has returned."""

    wait: Annotated[bool, Key.WHOLE_SWEEP | Key.OF_THE_COMMAND] = False
    """Stay until the runs have ended, and exit with their status."""
    setup: Annotated[Texts, Key.WHOLE_SWEEP] = ()
    """Bash lines that each job runs first, such as "module load cuda"."""
    python: Text | None = None
    """The job's Python; null is this one on Slurm without a container, and else python3."""
    env: Annotated[tuple[VariableName, ...], BeforeValidator(listed), Key.WHOLE_SWEEP] = ()
    """Names of variables that the job needs; their values are never written down."""
    max_retries: Index = 3
    """Starts that a run may lose to faults of the machine, with no new checkpoint between them."""
    demo_data: bool = False
    """Allow a job to train on the built-in demo data."""
    prepare_data: Annotated[bool, Key.WHOLE_SWEEP | Key.TRAINER_ONLY] = True
    """Prepare and check the data before submitting; false leaves that to the jobs."""
    check_memory: bool = True
    """Before submitting, compile for the GPUs or TPUs, where their compiler is installed, and
    refuse what will not fit."""
    snapshot: Annotated[SnapshotSettings, Key.WHOLE_SWEEP] = SnapshotSettings.model_construct()


class Slurm(Queue):
    kind: Literal["slurm"]
    name: Annotated[SlurmName | None, Key.TEXT] = None
    """Slurm's ClusterName; null is this machine's, and any other is refused."""
    partition: Annotated[SlurmName | None, Key.TEXT] = None
    """null is the cluster's default."""
    account: Annotated[SlurmName | None, Key.TEXT] = None
    """The account to charge."""
    qos: Annotated[SlurmName | None, Key.TEXT] = None
    """The quality of service."""
    time: Annotated[Text, AfterValidator(_time_limit)] | None = None
    """Per job: minutes, 90m, 4h, 2d or D-HH:MM:SS; a longer run is requeued."""
    warning_seconds: Annotated[Count, Field(le=65535)] | None = None
    """The time to save in before the limit; null is 120, or a quarter of a short job."""
    cpus: Count | None = None
    """Per node; null is Slurm's default, often 1."""
    memory: (
        Annotated[Text, _matching(r"0|\d+[MGTmgt][Bb]?", "should have a unit, as in 32G")] | None
    ) = None
    """Per node, such as 32G."""
    gpu_type: SlurmName | None = None
    """As in Slurm's GRES, such as a100."""
    container: Words = ()
    """A command that runs the rest inside one, such as apptainer exec --nv image.sif."""
    sbatch: Annotated[
        tuple[Annotated[Text, AfterValidator(_sbatch_option)], ...], BeforeValidator(listed)
    ] = ()
    """More #SBATCH lines, such as --constraint=ib."""
    inherit_env: bool = True
    """Jobs get all of this shell's variables; false gives only the basics and cluster.env."""
    max_parallel: Annotated[Count | None, Key.WHOLE_SWEEP] = None
    """The most jobs that may run at once."""
    points_per_job: Count = 1
    """Points that run one after another in a job, and share its compile."""
    search_workers: Count = SEARCH_WORKERS
    """Jobs that work on a search side by side."""
    max_array_size: Count | None = None
    """Longer arrays are split; null asks Slurm, and plan assumes 1001."""
    after: Annotated[Text | None, Key.WHOLE_SWEEP | Key.PATH] = None
    """An experiment's folder; start only when all its runs have finished."""

    @property
    def seconds_of_warning(self) -> int:
        return self.warning_seconds or max(min(time_in_seconds(self.time or "8") // 4, 120), 1)


class Kubernetes(Queue):
    kind: Literal["kubernetes"]
    image: Annotated[Text, _matching(r"[\w.:@/-]+", "should be an image, such as team/train:v1")]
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
    memory: Annotated[Text, _matching(r"\d+[MGT]i?", "should have a unit, as in 32Gi")] | None = (
        None
    )
    """Per pod, such as 32Gi."""
    gpu_type: Text | None = None
    """GKE's name for it, such as nvidia-h100-80gb; elsewhere use node_selector."""
    node_selector: Labels = {}
    """More labels that a node must have."""
    annotations: Labels = {}
    """For the pods, such as gke-gcsfuse/volumes: true."""
    pod: Annotated[dict[str, JsonValue], AfterValidator(_pod_overlay)] = {}
    """Metadata and spec to merge into each pod, such as tolerations; null removes a field."""
    grace_seconds: Count = 120
    """The time to save in when a pod is evicted."""
    search_workers: Count = SEARCH_WORKERS
    """JobSets that work on a search side by side."""


class TpuVm(Queue):
    kind: Literal["tpu_vm"]
    slice: Annotated[CloudName, Key.WHOLE_SWEEP]
    """Its name."""
    zone: Annotated[CloudName, Key.WHOLE_SWEEP]
    """Such as us-west4-a."""
    project: Annotated[CloudName | None, Key.WHOLE_SWEEP] = None
    """null is gcloud's current one."""
    ssh_flags: Texts = ()
    """More for gcloud's ssh, such as --internal-ip."""
