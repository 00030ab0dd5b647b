"""`plan --compile`. Whatever loads libtpu runs in a subprocess with the offline settings."""

import functools
import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

from launcher.errors import InputError
from launcher.trainer.offline_compile import OFFLINE_TPU
from launcher.trainer.runners.xla.devices import find_mesh
from tests.helpers import OWN_CONF, SMALL_BERT, launcher, plan

WIDE = ("--config-dir", OWN_CONF, "task=stack", "task.model={num_layers:16,width:1024}")
WIDE += ("batch.micro=2", "batch.accumulation=2")


@pytest.fixture(autouse=True)
def compile_as_users_do(monkeypatch):
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")


@functools.cache
def compiled(*words):
    return json.loads(launcher("plan", "--compile", "--json", *words).stdout)


@pytest.mark.tpu_compiler
@pytest.mark.parametrize(
    "mode",
    ["sharded", "pipeline", "phased", "fsdp", "replicated execution_mode.offload_optimizer=true"],
)
def test_each_mode_compiles_for_v5e_and_lowers_the_memory(mode):
    plain = compiled(*WIDE, "hardware=tpu_v5e_8")
    found = compiled(*WIDE, "hardware=tpu_v5e_8", *f"execution_mode={mode}".split())
    assert plain["peak_memory_bytes"] > 3 * 4 * 16 * 1024**2  # the weights and Adam's two moments
    assert plain["memory_limit_bytes"] == 15.75 * 2**30
    assert found["peak_memory_bytes"] < 0.9 * plain["peak_memory_bytes"]
    assert (found["host_memory_bytes"] > 0) == mode.startswith(("phased", "replicated"))


@pytest.mark.tpu_compiler
@pytest.mark.parametrize("hardware", ["tpu_v4_8", "tpu_v5p_8", "tpu_v6e_4"])
def test_each_generation_compiles(hardware):
    assert compiled(*WIDE, f"hardware={hardware}")["peak_memory_bytes"] > 0


@pytest.mark.tpu_compiler
def test_bert_compiles_as_a_pipeline_across_hosts():
    layout = ("hardware=tpu_v5e_16", "execution_mode=pipeline", "precision=bfloat16")
    layout += ("execution_mode.layers_per_stage=[1,1,0,0]",)
    assert compiled(*SMALL_BERT, *layout)["devices_needed"] == 16


@pytest.mark.tpu_compiler
def test_the_tpu_compiler_refuses_an_oversized_model():
    huge = ("task.model={num_layers:128,width:4096}", "batch.micro=1", "hardware=tpu_v5e_8")
    shown = launcher("plan", "--compile", *WIDE, *huge, status=2).stderr
    needed = int(re.search(r"needs ([\d,]+) bytes", shown)[1].replace(",", ""))
    assert needed >= 128 * 4096**2 * 4 * 3
    assert "(15.75 GiB) are available; no smaller micro batch fits" in shown


@pytest.mark.slow
def test_a_step_that_does_not_fit_comes_with_a_batch_that_does():
    words = ("--config-dir", OWN_CONF, "task=stack", "hardware.memory_gib=0.005")
    shown = launcher("plan", "--compile", *words, "batch.micro=1024", status=2).stderr
    advice = re.search(r"(batch.micro=\d+ batch.accumulation=\d+) keeps", shown)[1]
    found = compiled(*words, *advice.split())
    assert found["global_batch"] == 1024
    assert found["batch"]["micro"] > 1
    assert found["peak_memory_bytes"] <= found["memory_limit_bytes"]
    assert not Path("outputs").exists()


SLICES = [
    ("hardware=tpu_v5e_8", 8),
    ("hardware=tpu_v5e_16", 4),
    ("hardware=tpu_v5e_16 infeed=per_core", 8),
    ("hardware=tpu_v4_8 hardware.topology=2x2x4 infeed=per_core", 16),
    ("hardware=tpu_v5p_8 hardware.topology=2x4x2", 2),
    ("hardware=tpu_v6e_4 hardware.topology=4x8", 4),
]

DESCRIBE = """
import json, sys
from launcher.trainer.runners.xla.devices import describe_tpu, make_mesh
from tests.helpers import plan
for overrides in json.loads(sys.argv[1]):
    machine = plan(*overrides).layout.machine
    mesh = make_mesh(machine, describe_tpu(machine.slice))
    chips = [[(d.coords, d.process_index, d.device_kind) for d in row] for row in mesh.devices]
    print(json.dumps([chips, mesh.devices[0, 0].device_memory_bytes_limit]))
"""


@pytest.mark.tpu_compiler
def test_hosts_stages_and_memory_match_libtpus_own_description():
    layouts = [
        [
            *words.split(),
            "execution_mode=pipeline",
            "task.model.num_layers=16",
            f"execution_mode.stages={stages}",
        ]
        for words, stages in SLICES
    ]
    environment = os.environ | OFFLINE_TPU | {"TPU_LOG_DIR": str(Path.cwd())}
    program = [sys.executable, "-c", DESCRIBE, json.dumps(layouts)]
    described = subprocess.check_output(program, env=environment, cwd=OWN_CONF.parents[2])
    for overrides, line in zip(layouts, described.splitlines(), strict=True):
        machine, (chips, limit) = plan(*overrides).layout.machine, json.loads(line)
        assert limit / 2**30 == pytest.approx(machine.memory_gib, abs=0.01)
        for replica, assigned in zip(chips, machine.assignment, strict=True):
            assert [process for _, process, _ in replica] == [host for host, _ in assigned]
            for (one, *_), (other, *_) in itertools.pairwise(replica):
                assert sum(abs(a - b) for a, b in zip(one, other, strict=True)) == 1


@pytest.mark.parametrize(
    ("hardware", "kind", "count"),
    [
        ("tpu_v5e_8", "TPU v5 lite", 4),
        ("tpu_v5e_8", "TPU v6 lite", 8),
        ("tpu_v5e_8", "cpu", 8),
        ("gpu", "cpu", 1),
    ],
)
def test_devices_that_differ_from_the_config_are_refused(hardware, kind, count, monkeypatch):
    platform = kind.split()[0].lower()
    found = [
        SimpleNamespace(platform=platform, device_kind=kind, coords=(n % 2, n // 2, 0))
        for n in range(count)
    ]
    monkeypatch.setattr(jax, "devices", lambda: found)
    with pytest.raises(InputError, match=f"JAX found: {count} x {kind}"):
        find_mesh(plan(f"hardware={hardware}").layout.machine)


def test_a_simulated_run_says_so():
    words = (
        "--config-dir",
        OWN_CONF,
        "task=line",
        "batch.micro=2",
        "train.steps=2",
        "hardware=tpu_v5e_16",
    )
    assert "simulated" in launcher(*words, "hardware.simulate=true").stdout
