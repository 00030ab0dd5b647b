"""Three ways to drive the launcher: plan only, train in this process, and the real command."""

import contextlib
import functools
import importlib.util
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from launcher.cli.arguments import config_parser
from launcher.cli.planning import plan_command
from launcher.config import pretrained
from launcher.errors import InputError
from launcher.experiment.folder import Experiment
from launcher.experiment.origin import Origin, Provenance
from launcher.experiment.run import RunFolder, Stop
from launcher.launch.launch import Launch
from launcher.launch.points import Planner
from launcher.launch.versions import Versions
from launcher.trainer.config.compose import TrainerComposer
from launcher.workers.process_group import ProcessGroup
from launcher.workers.requests import Train

ROOT = Path(__file__).parents[1]
OWN_CONF = ROOT / "tests" / "own" / "conf"
CONFIG_DIRS = [OWN_CONF, ROOT / "examples" / "spirals" / "conf"]
LINE = ("--config-dir", str(OWN_CONF), "task=line", "batch.micro=8")

STACK = ("task=stack", "schedule=constant", "schedule.learning_rate=0.01", "train.steps=10")

OPTAX_SCHEDULE = (
    *("+schedule._target_=optax.linear_schedule", "+schedule.transition_steps=4", "train.steps=3"),
    *("+schedule.init_value=0.04", "+schedule.end_value=0"),
)

TINY_BERT = "google/bert_uncased_L-2_H-128_A-2"

SMALL_BERT = (
    "task.data=generated",
    "task.sequence_length=16",
    "task.model.hidden_size=16",
    "task.model.vocab_size=64",
    "task.model.max_positions=16",
    "task.model.init_std=0.2",
)

SMALL_DECODER = (
    *("task=causal_lm", "task.sequence_length=16", "task.data=generated"),
    "task.model={hidden_size:16,num_heads:4,num_kv_heads:2,vocab_size:64,init_std:0.2}",
)

SMALL_SPEECH = (
    *("task=fastspeech2", "task.sequence_length=6", "task.max_frames=20", "task.model.num_mels=4"),
    "task.model.encoder_layers=1",
    "task.model.encoder={hidden_size:8,ff_size:8}",
    "task.model.decoder={hidden_size:12,ff_size:8}",
    "task.model.duration_predictor={num_layers:1,filters:8}",
    "task.model.variance_predictor={num_layers:1,filters:8}",
    "task.model.postnet={num_layers:2,filters:8,kernel_size:4}",
)


def own(target, **arguments):
    """Overrides that choose a class in tests/own, or in the working directory."""
    given = (f"+task.{name}={value}" for name, value in arguments.items())
    return "task=own", f"task._target_={target}", "schedule=constant", *given


def shared(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the reference data ../shared/data/{name} is not here")
    return path


def needs(module):
    if importlib.util.find_spec(module) is None:
        pytest.skip(f"{module} is not installed")


def from_hub(name):
    try:
        return pretrained.from_hub(name, True)
    except InputError as error:
        pytest.skip(str(error))


def oracle(name):
    return json.loads(shared(name).read_text())


@functools.cache
def composer():
    return TrainerComposer(CONFIG_DIRS)


def planner():
    fresh = Planner(Origin(str(Path.cwd()), tuple(map(str, CONFIG_DIRS))))
    fresh.composer = composer()
    return fresh


def plan(*overrides):
    return planner().plan(overrides)


def problems(*overrides):
    with pytest.raises(InputError) as caught:
        plan(*overrides)
    return caught.value.problems


def prepared_task(*overrides):
    """The task with its data, and nothing traced."""
    from launcher.trainer.data.task_data import load_data

    return load_data(plan(*overrides))


def data_problems(*overrides):
    with pytest.raises(InputError) as caught:
        workload(*overrides)
    return str(caught.value)


def workload(*overrides):
    from launcher.trainer.workload import Workloads

    return Workloads(ProcessGroup()).load(plan(*overrides))


def train(*overrides, folder=None, stop=lambda: None):
    """One attempt, in this process. Giving the same folder again resumes."""
    from launcher.trainer.worker import run_workload
    from launcher.workers.attempt import Attempt

    quiet = (
        () if any("log.tensorboard" in each for each in overrides) else ["log.tensorboard=false"]
    )
    often = () if "inference.enabled=true" in overrides else ["log.every_steps=1"]
    loaded = workload(*often, *quiet, "export=false", *overrides)
    folder = folder or RunFolder(Path(f"run-{time.monotonic_ns()}").absolute())
    origin = Origin(str(Path.cwd()))
    folder.path.mkdir(exist_ok=True)
    with folder.take() as writer:
        writer.freeze(loaded.plan, Provenance(origin))

    def signalled():
        return Stop("cancelled", reason) if (reason := stop()) else None

    attempt = Attempt(Train(loaded.plan, origin, folder), ProcessGroup(), signalled)
    attempt.run(functools.partial(run_workload, loaded))
    return folder


def lines(folder):
    return [json.loads(line) for line in folder.metrics_file.read_text().splitlines()]


def column(folder, name):
    return [line[name] for line in lines(folder) if name in line]


def saved_arrays(folder, steps_done=None):
    from launcher.trainer.checkpoints.store import read

    return read(folder.checkpoint(steps_done or folder.saved_steps()[-1])).arrays


def assert_same_bits(first, second):
    assert {name: array.tobytes() for name, array in first.items()} == {
        name: array.tobytes() for name, array in second.items()
    }


def assert_same_losses(folder, expected):
    assert folder.status().state == "finished", folder.status().reason
    for name in ("loss", "gradient_norm", "eval_loss"):
        assert column(folder, name) == pytest.approx(column(expected, name), abs=1e-4, rel=1e-5), (
            name
        )


def command(*words):
    return [sys.executable, "-m", "launcher", *map(str, words)]


def launcher(*words, status=0, **options):
    done = subprocess.run(command(*words), capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == status, done.stdout + done.stderr
    if status == 2:
        assert "Traceback" not in done.stderr
    return done


@contextlib.contextmanager
def started(*words):
    """The command, in a process group of its own that does not outlive the test."""
    process = subprocess.Popen(
        command(*words),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        process.stdout.close()


def wait_for(condition, seconds=120, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return result


def runs_of(name):
    return [RunFolder(path.absolute()) for path in sorted(Path("outputs", name).glob("runs/*"))]


def only_run(name):
    (run,) = wait_for(lambda: runs_of(name))
    return run


def snapshot(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def asked(*words):
    """What `launcher -m` would plan."""
    arguments = config_parser("launcher", "").parse_intermixed_args(["-m", *words])
    return plan_command(planner(), arguments)


def frozen_run(*overrides):
    """The folder of a run that was launched, and has not started."""
    points = asked(*overrides).planned.points
    versions = Versions(None, points[0], adopt=False, is_resume=False)
    return Launch(["launcher"], Path("outputs").absolute(), None, versions).freeze(points).runs()[0]


def states(name):
    """By the swept values, joined with spaces."""
    return {
        " ".join(line.partition("=")[2] for line in run.provenance().swept): run.status()
        for run in runs_of(name)
    }


def script(code, *words):
    """Overrides that run some Python as the task. It may call report(step=..., loss=...)."""
    Path("script.py").write_text(
        "import json, os, sys, time\n"
        "args = dict(word.lstrip('-').partition('=')[::2] for word in sys.argv[1:])\n"
        "def report(**line):\n"
        "    with open(os.environ['LAUNCHER_METRICS_FILE'], 'a') as file:\n"
        "        print(json.dumps(line), file=file)\n" + textwrap.dedent(code)
    )
    return (
        "task=script",
        f"task.command=[{sys.executable},script.py]",
        "log.tensorboard=false",
        *words,
    )


def run_script(run):
    """One attempt at a frozen script, with this process as the worker."""
    from launcher.apps.protocol import plan_stored
    from launcher.apps.script.worker import ScriptWorker
    from launcher.workers.attempt import Attempt

    request = Train(plan_stored(run.config()), run.provenance().origin, run)
    work = ScriptWorker()
    work.prepare(request)
    Attempt(request, ProcessGroup(), lambda: None).run(work.run)
    return run.status()


def are_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(is_gone, processes))


def write_files(texts):
    for name, text in texts.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def ended_runs(name, *overrides, **metrics):
    """An experiment whose script was never started. Each metric is a function of a run's args."""
    from launcher.config.values import lookup

    planned = asked(f"name={name}", *overrides)
    folder = Experiment(Path("outputs", name).absolute())
    points = planned.planned.points
    versions = Versions(folder, points[0], adopt=True, is_resume=False)
    for point in points:
        versions.note_checked(point, ())
    Launch(["launcher", *overrides], folder.path.parent, folder, versions).freeze(points)
    for run in folder.runs():
        args = lookup(run.config_values(), "task.args") | {"seed": run.config_values()["seed"]}
        last = {metric: function(**args) for metric, function in metrics.items()}
        run.metrics_file.write_text(json.dumps({"step": 0, **last}) + "\n")
        with run.take() as writer:
            writer.update(state="finished", steps_done=1, metrics=last)
    return folder.runs()
