"""Named GPUs: their figures, `plan --compile` without one, and the check before submitting."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

from launcher.errors import InputError, RunError
from launcher.experiment.naming import config_hash
from launcher.experiment.origin import Origin
from launcher.launch.launch import Launch
from launcher.launch.versions import Versions
from launcher.trainer import offline_compile
from launcher.trainer.plan.gpu import ALLOCATOR_VARIABLE, FRACTION_VARIABLES, MODELS, peak_tflops
from launcher.trainer.requests import Checked, MemoryReport
from launcher.trainer.runners.xla.devices import described_mesh, find_mesh, peak_flops
from launcher.trainer.runners.xla.gpus import compiler_options
from launcher.workers.requests import Reply
from tests.clusters.common import put_on_path
from tests.helpers import LINE, OWN_CONF, asked, launcher, plan, problems, runs_of, script, workload

NEW, OLD = FRACTION_VARIABLES
H100_BYTES = 84_942_979_072
QUEUED = ("task=stack", "hardware=gpu_h100", "cluster=slurm")
KUBERNETES = ("cluster=kubernetes", "cluster.image=i", "cluster.volume=v")
POD_ENV = "cluster.pod.spec.containers=[{name:main,env:"


@pytest.fixture(autouse=True)
def default_allocator(monkeypatch):
    for name in (*FRACTION_VARIABLES, ALLOCATOR_VARIABLE):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(
    ("model", "smi_mib", "tflops", "capability"),
    [
        ("a100_40", 40_960, 312, "8.0"),
        ("a100_80", 81_920, 312, "8.0"),
        ("h100", 81_559, 989, "9.0"),
        ("h200", 143_771, 989, "9.0"),
        ("b200", 183_359, 2250, "10.0"),
    ],
)
def test_each_model_has_the_figures_of_its_card(model, smi_mib, tflops, capability):
    """nvidia-smi's total includes what the driver keeps for itself."""
    words = (f"hardware=gpu_{model}", "hardware.hosts=3", "hardware.devices_per_host=8")
    machine = plan(*words).layout.machine
    mesh = described_mesh(machine)
    assert machine.gpu.usable_bytes() == pytest.approx(0.75 * smi_mib * 2**20, rel=0.02)
    assert peak_flops(machine, mesh) == 24 * tflops * 1e12
    assert mesh.devices[-1, 0].process_index == 2
    assert mesh.devices[0, 0].compute_capability == capability


def test_other_forms_of_a_card_have_their_own_peaks():
    names = ("NVIDIA H100 PCIe", "NVIDIA A100 80GB PCIe", "NVIDIA L4", "cpu")
    assert [*map(peak_tflops, names)] == [756, 312, None, None]


@pytest.mark.parametrize(
    ("variables", "share"),
    [
        ({}, 0.75),
        ({OLD: ".9"}, 0.9),
        ({NEW: "0.5", OLD: ""}, 0.5),
        ({NEW: "4"}, 1),
        ({ALLOCATOR_VARIABLE: "platform"}, 1),
    ],
)
def test_the_limit_is_what_jax_may_use(variables, share, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert MODELS["h100"].usable_bytes() == int(H100_BYTES * share)


@pytest.mark.parametrize(
    "variables", [{OLD: "90%"}, {NEW: "0"}, {NEW: "nan"}, {NEW: "1", OLD: "1"}]
)
def test_a_fraction_that_jax_cannot_use_is_named(variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=next(iter(variables))):
        MODELS["h100"].usable_bytes()


@pytest.mark.parametrize(
    ("words", "fraction"),
    [
        ((), "0.9"),
        (("cluster.inherit_env=false",), ""),
        (("cluster.inherit_env=false", f"cluster.env={OLD}"), "0.9"),
        ((f"""cluster.setup='module load cuda; export A=1 {OLD}=".6"'""",), ".6"),
        ((f"cluster.setup='# export {OLD}=.6'",), "0.9"),
        (KUBERNETES, ""),
        ((*KUBERNETES, f"{POD_ENV}[{{name:{OLD},value:'0.95'}}]}}]"), "0.95"),
    ],
)
def test_a_job_is_compiled_under_the_fraction_that_it_will_have(words, fraction, monkeypatch):
    def worker(allocation):
        seen.update(allocation.environment)
        reply = Reply(result=MemoryReport(1, 2, 0, 1))
        return SimpleNamespace(ask=lambda request: reply, close=lambda: None)

    seen = {}
    monkeypatch.setenv(OLD, "0.9")
    monkeypatch.setattr(offline_compile, "WorkerProcess", worker)
    monkeypatch.setitem(offline_compile.COMPILER_MODULES, "gpu", ["jax"])
    offline_compile.compile_plan(plan(*QUEUED, *words), Origin("."))
    assert seen[OLD] == fraction


def test_without_the_compiler_its_extra_is_named(monkeypatch):
    monkeypatch.setitem(offline_compile.COMPILER_MODULES, "gpu", ["not_installed"])
    with pytest.raises(InputError, match=r'pip install "\.\[gpu-compiler\]"'):
        offline_compile.compile_plan(plan("hardware=gpu_h100"), Origin("."))


@pytest.mark.parametrize(
    ("model", "kind"), [("h100", "NVIDIA H200"), ("a100_80", "NVIDIA A100-SXM4-40GB")]
)
def test_a_run_refuses_another_model(model, kind, monkeypatch):
    monkeypatch.setattr(jax, "devices", lambda: [SimpleNamespace(platform="gpu", device_kind=kind)])
    with pytest.raises(InputError, match=f"JAX found: 1 x {kind}"):
        find_mesh(plan(f"hardware=gpu_{model}").layout.machine)


def test_determinism_is_the_default_and_plan_says_when_it_is_given_up():
    exact, fast = plan("hardware=gpu"), plan("hardware=gpu", "hardware.deterministic=false")
    options = [compiler_options(each.layout.machine) for each in (exact, fast)]
    assert [each.get("xla_gpu_exclude_nondeterministic_ops") for each in options] == [True, None]
    assert [each["xla_gpu_shard_autotuning"] for each in options] == [False, False]
    assert exact.program.key != fast.program.key
    assert ["bit-identical" in " ".join(each.notes) for each in (exact, fast)] == [False, True]


def test_a_script_is_not_offered_a_determinism_that_it_would_not_get():
    (problem,) = problems(*script("pass", "hardware=gpu", "hardware.deterministic=false"))
    assert problem.startswith("hardware.deterministic=false: does nothing with task=script")


def test_the_new_keys_leave_a_released_hash_as_it_was():
    assert config_hash(plan("task=line", "hardware=gpu").config) == "2c1764e2a5"


def test_an_operation_without_a_deterministic_form_names_the_key(monkeypatch):
    def refuse(*arguments):
        raise jax.errors.JaxRuntimeError("UNIMPLEMENTED: Deterministic algorithm is not supported")

    traced = workload("task=line").traced
    traced.program = plan("task=line", "hardware=gpu").program
    monkeypatch.setattr(jax.stages.Lowered, "compile", refuse)
    with pytest.raises(InputError, match=r"not supported.*set hardware\.deterministic=false"):
        traced.compiled("train")


@pytest.mark.slow
@pytest.mark.gpu_compiler
def test_a_step_that_does_not_fit_comes_with_a_batch_that_does(monkeypatch):
    monkeypatch.setenv(OLD, "0.002")
    words = ("plan", "--compile", "--config-dir", OWN_CONF, "task=stack")
    words += ("hardware=gpu_a100_40", "hardware.hosts=2")
    shown = launcher(*words, "batch.micro=32768", status=2).stderr
    advice = re.search(r"(batch.micro=\d+ batch.accumulation=\d+) keeps", shown)[1]
    done = launcher(*words, "--json", *advice.split())
    found = json.loads(done.stdout)
    assert (found["global_batch"], done.stderr) == (2 * 32768, "")
    assert found["peak_memory_bytes"] <= found["memory_limit_bytes"] == 84_597_669
    assert found["batch"]["micro"] > 1


@pytest.mark.slow
@pytest.mark.gpu_compiler
def test_the_compiler_is_not_heard_in_a_cpu_run(monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS")
    done = launcher(*LINE, "train.steps=2")
    assert not re.search("cuda|plugin|Traceback", done.stdout + done.stderr, re.IGNORECASE)


@pytest.mark.slow
@pytest.mark.gpu_compiler
def test_with_no_gpu_a_named_one_is_suggested_without_a_traceback(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    shown = launcher("plan", "--compile", *LINE, "hardware=gpu", status=2).stderr
    assert "needs no GPU for a named one, such as hardware=gpu_h100" in shown


@pytest.fixture
def compiled(monkeypatch):
    """The micro batches that are compiled, by a compiler in which up to 8 examples fit."""

    def compile_plan(plan, origin):
        sizes.append(micro := plan.layout.batch.micro)
        if micro > 8:
            raise InputError(f"batch.micro={micro}: too large")
        return MemoryReport(micro, 8, 0, 1)

    sizes = []
    monkeypatch.setattr(offline_compile, "compile_plan", compile_plan)
    monkeypatch.setattr(offline_compile, "COMPILER_MODULES", {"gpu": ["jax"], "tpu": ["jax"]})
    return sizes


def fitting(*words, skip_invalid=False):
    """The micro batches of the points that a launch accepts, if no worker finds a fault."""
    points = asked(*words).planned.points
    versions = Versions(None, points[0], adopt=False, is_resume=False)
    pool = SimpleNamespace(check=lambda requests: [Reply(result=Checked(0, 0)) for _ in requests])
    points = Launch([], Path("outputs"), None, versions, skip_invalid).check(pool, points)
    return [point.config.batch.micro for point in points]


@pytest.mark.parametrize("hardware", ["gpu_h100", "tpu_v5e_8"])
def test_each_program_is_compiled_once_and_skip_invalid_keeps_those_that_fit(hardware, compiled):
    words = ("task=stack", "cluster=slurm", f"hardware={hardware}", "batch.micro=4,16", "seed=0,1")
    assert (fitting(*words, skip_invalid=True), compiled) == ([4, 4], [4, 16])
    with pytest.raises(InputError, match=r"(?s)check_memory=false.*2 points with batch.micro=16"):
        fitting(*words)


def test_skip_invalid_is_refused_if_nothing_fits(compiled):
    with pytest.raises(InputError, match="too large"):
        fitting(*QUEUED, "batch.micro=16,32", skip_invalid=True)


def test_the_validation_after_training_has_to_fit_too(compiled):
    with pytest.raises(InputError, match=r"validation: batch\.micro=64: too large"):
        fitting(*QUEUED, "batch.micro=4", "validation.batch.micro=64")


@pytest.mark.parametrize(
    "words",
    [
        "hardware=gpu_h100",
        "hardware=gpu cluster=slurm",
        "hardware=gpu_h100 cluster=slurm cluster.check_memory=false",
        "hardware=gpu_h100 cluster=slurm hardware.simulate=true",
    ],
)
def test_some_launches_compile_nothing(words, compiled):
    assert (fitting("task=stack", "batch.micro=16", *words.split()), compiled) == ([16], [])


def test_without_a_compiler_or_a_step_nothing_is_compiled(compiled, monkeypatch):
    assert len(fitting(*script("pass", "hardware=gpu_h100", "cluster=slurm"))) == 1
    monkeypatch.setitem(offline_compile.COMPILER_MODULES, "gpu", ["not_installed"])
    assert (fitting(*QUEUED, "batch.micro=16"), compiled) == ([16], [])


def test_a_compiler_that_dies_leaves_a_way_to_submit(compiled, monkeypatch):
    def die(plan, origin):
        raise RunError("the worker was killed by SIGKILL while compiling")

    monkeypatch.setattr(offline_compile, "compile_plan", die)
    with pytest.raises(RunError, match=r"cluster\.check_memory=false"):
        fitting(*QUEUED)


@pytest.mark.slow
@pytest.mark.gpu_compiler
def test_a_queued_launch_submits_only_what_fits(monkeypatch):
    for program in ("sbatch", "scontrol", "scancel", "squeue"):
        answer = {"sbatch": "echo 7", "scontrol": "echo MaxArraySize = 100"}.get(program, "")
        put_on_path(monkeypatch, program, f"#!/bin/sh\n{answer}\n")
    words = ("-m", "--config-dir", OWN_CONF, "task=line", "hardware=gpu_h100", "cluster=slurm")
    words += ("name=x", "cluster.prepare_data=false", "hardware.memory_gib=0.001")
    done = launcher(*words, "batch.micro=8,131071", "--skip-invalid")
    assert "batch.micro=131071: the step needs" in done.stderr
    assert [list(run.provenance().swept) for run in runs_of("x")] == [["batch.micro=8"]]
