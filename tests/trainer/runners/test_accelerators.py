"""Every execution mode and built-in task compiles for an H100, and lowers for a TPU."""

import dataclasses
import re

import jax
import pytest
from jax._src import compilation_cache

from launcher.config.schema import built_in_targets, kinds
from launcher.trainer.data.task_data import data_for_shapes
from launcher.trainer.runners.xla.devices import described_mesh, make_mesh
from launcher.trainer.tracing import trace
from tests.helpers import SMALL_BERT, SMALL_DECODER, SMALL_SPEECH, plan

pytestmark = pytest.mark.slow

TASKS = {
    "bert_pretraining": SMALL_BERT,
    "squad": ("task=squad", *SMALL_BERT),
    "mrpc": ("task=mrpc", *SMALL_BERT),
    "fastspeech2": (*SMALL_SPEECH, "task.samples=0"),
    # At this length, attention is a fused kernel.
    "causal_lm": (*SMALL_DECODER, "task.sequence_length=128", "task.model.head_size=64"),
}
# All pairs would take many minutes, so each backend gets other ones.
FOR_AN_H100 = [
    ("bert_pretraining", "pipeline precision=bfloat16"),
    ("squad", "fsdp precision=float16"),
    ("squad", "phased"),
    ("mrpc", "sharded"),
    ("mrpc", "replicated execution_mode.offload_optimizer=true"),
    ("fastspeech2", "replicated"),
    ("causal_lm", "fsdp execution_mode.tensor=2 precision=bfloat16"),
]
FOR_A_TPU = [
    ("bert_pretraining", "phased precision=bfloat16"),
    ("bert_pretraining", "replicated execution_mode.offload_optimizer=true"),
    ("squad", "sharded"),
    ("mrpc", "fsdp precision=float16"),
    ("fastspeech2", "pipeline"),
    ("causal_lm", "fsdp execution_mode.tensor=2 precision=bfloat16"),
]
TWO_HOSTS = ("hardware=gpu_h100", "hardware.hosts=2", "hardware.devices_per_host=2")


@pytest.fixture
def as_in_an_offline_compile(monkeypatch):
    """All optimizations, and no cache, since a program for an absent device cannot be loaded."""
    monkeypatch.setattr(compilation_cache, "is_cache_used", lambda backend: False)
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


def planned(task, mode, *hardware):
    layout = f"execution_mode={mode} batch.micro=2 batch.accumulation=2".split()
    return plan(*TASKS[task], *layout, *hardware)


def traced_on(mesh, run):
    return trace(run, data_for_shapes(run), mesh)[1]


@pytest.mark.parametrize("cases", [FOR_AN_H100, FOR_A_TPU])
def test_no_mode_or_task_is_left_out(cases):
    assert {task for task, _ in cases} == set(built_in_targets().values()) - {"script", "hydra_app"}
    assert {mode.split()[0] for _, mode in cases} == set(kinds()["execution_mode"])


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(("task", "mode"), FOR_AN_H100)
def test_it_compiles_for_two_hosts_of_h100s(task, mode, as_in_an_offline_compile):
    run = planned(task, mode, *TWO_HOSTS)
    traced = traced_on(described_mesh(run.layout.machine), run)
    assert [device.process_index for device in traced.mesh.devices.flat] == [0, 0, 1, 1]
    compiled = traced.compiled("train")
    figures = compiled.memory_analysis()
    assert traced.peak_bytes(figures) >= figures.argument_size_in_bytes > 0
    assert (figures.host_argument_size_in_bytes > 0) == bool(re.search("phased|offload", mode))
    assert "all-reduce" in compiled.as_text()
    assert ("mha_backward" in compiled.as_text()) == (task == "causal_lm")


@pytest.mark.parametrize(("task", "mode"), FOR_A_TPU)
def test_it_lowers_for_a_tpu_without_libtpu(task, mode):
    run = planned(task, mode, "hardware=tpu_v5e_8")
    virtual = dataclasses.replace(run.layout.machine, is_simulated=True)
    traced = traced_on(make_mesh(virtual, jax.devices()), run)
    for step in ("train", "evaluate"):
        text = traced.traced[step].lower(lowering_platforms=("tpu",)).as_text()
        assert "mhlo.num_partitions = 8" in text
        assert "stablehlo.dot_general" in text
        assert ("splash" in text) == (task == "causal_lm")


POOLING = """
import jax, jax.numpy as jnp, numpy as np, launcher

class Pooling(launcher.Task):
    def examples(self, split):
        return [{"ids": np.arange(8) % 3}] * 32

    def init(self, key):
        return {"table": jax.random.normal(key, (3, 16))}

    def predict(self, params, example, dropout):
        rows = params["table"][example["ids"]]
        return jax.lax.reduce_window(rows, -jnp.inf, jax.lax.max, (3, 3), (2, 2), "VALID")

    def losses(self, prediction, example):
        return {"loss": jnp.sum(prediction**2)}
"""


@pytest.mark.gpu_compiler
@pytest.mark.parametrize("is_deterministic", [True, False])
def test_by_default_no_scatter_adds_in_any_order(
    is_deterministic, as_in_an_offline_compile, tmp_path, monkeypatch
):
    """The gradients of an embedding and of max pooling are scatters. Unless a scatter's indices are
    unique, a GPU adds its rows in whichever order its threads arrive.
    """
    (tmp_path / "pooling.py").write_text(POOLING)
    monkeypatch.syspath_prepend(tmp_path)
    task = ("task=fields", "task._target_=pooling.Pooling", "~task.odd", "hardware=gpu_h100")
    run = plan(*task, *([] if is_deterministic else ["hardware.deterministic=false"]))
    text = traced_on(described_mesh(run.layout.machine), run).compiled("train").as_text()
    scatters = re.findall(r" scatter\(.*", text)
    assert len(scatters) >= 2
    assert all("unique_indices=true" in each for each in scatters) == is_deterministic
