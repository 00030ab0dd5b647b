"""Each process starts, saves and restores its own shards, in a form that no layout owns."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from launcher.experiment.fingerprints import WEIGHTS, Fingerprints
from launcher.trainer.checkpoints import array_store, pieces, pretrained_weights, saver, store
from launcher.trainer.checkpoints.pretrained_weights import named_weights
from launcher.trainer.checkpoints.weight_exports import _is_replaceable
from launcher.trainer.onnx import model_file
from launcher.trainer.runners.xla import runner, storage
from tests.helpers import (
    OWN_CONF,
    SMALL_BERT,
    STACK,
    assert_same_bits,
    assert_same_losses,
    column,
    data_problems,
    launcher,
    needs,
    only_run,
    problems,
    saved_arrays,
    train,
    workload,
)

RUN = (*STACK, "batch.global_size=16")
LAYOUTS = {
    "tensor": "execution_mode.tensor=2 batch.replicas=2 batch.micro=4",
    "fsdp": "execution_mode=fsdp batch.replicas=4",
    "both": "execution_mode=fsdp execution_mode.tensor=2 batch.replicas=2",
    "pipeline": "execution_mode=pipeline execution_mode.layers_per_stage=[2,0,3] batch.micro=4",
}


def first_state(*words):
    loaded = workload(*words)
    loaded.initialize()
    return loaded.runner.export()


@pytest.mark.parametrize("layout", LAYOUTS.values())
def test_the_first_weights_do_not_depend_on_the_layout(layout):
    assert_same_bits(first_state(*RUN, *layout.split()), first_state(*RUN))


def test_each_layout_goes_on_from_the_one_before(reference, monkeypatch):
    import orbax.checkpoint as ocp

    monkeypatch.setattr(pieces, "MAX_PIECE_BYTES", 1000)
    folder = None
    for number, layout in enumerate([*LAYOUTS.values(), LAYOUTS["tensor"]], 1):
        folder = train(*RUN, *layout.split(), f"train.steps={2 * number}", folder=folder)
        state = folder.checkpoint(2 * number) / "state"
        assert_same_bits(ocp.PyTreeCheckpointer().restore(state), saved_arrays(folder))
    assert column(folder, "loss") == pytest.approx(column(reference(*RUN), "loss"), abs=1e-4)
    assert column(folder, "eval_loss")[-1:] == pytest.approx(column(reference(*RUN), "eval_loss"))


def test_a_slice_reads_only_its_pieces():
    whole, read = np.arange(48.0).reshape(6, 8), []
    cut = pieces.Pieces.of_shards((6, 8), float, (2, 4), ())
    starts = list(pieces.grid(cut.shape, cut.piece_shape))
    sums = [pieces.checksum(whole[pieces.index_of(each, (2, 4))]) for each in starts]
    entry = {"shape": [6, 8], "dtype": "float64", "piece_shape": [2, 4], "crc32": sums}
    stored = pieces.StoredArray("x", entry, lambda index: read.append(index) or whole[index])
    assert (stored[1:4, 5:7] == whole[1:4, 5:7]).all() and len(read) == 2
    whole[5, 0] += 1
    with pytest.raises(pieces.Damaged, match="the checksum of x is wrong"):
        np.asarray(stored)


@pytest.mark.parametrize("layout", ["fsdp", "pipeline"])
def test_a_large_state_on_a_cpu_is_saved_without_a_copy(monkeypatch, layout):
    words = *RUN, *LAYOUTS[layout].split(), "checkpoint.every_steps=4"
    expected = train(*words)
    monkeypatch.setattr(runner, "MAX_COPIED_CPU_BYTES", 0)
    monkeypatch.delattr(storage, "_copy_outside_the_heap")
    run = train(*words)
    for steps in expected.saved_steps():
        assert_same_bits(saved_arrays(run, steps), saved_arrays(expected, steps))


@pytest.mark.parametrize("task", ["bert_pretraining", "squad"])
def test_bert_follows_one_device_when_its_tensors_are_split(reference, task):
    words = f"task={task}", *SMALL_BERT, "train.steps=3", "batch.global_size=8"
    split = train(*words, "execution_mode=fsdp", "execution_mode.tensor=2", "batch.replicas=2")
    assert_same_losses(split, reference(*words))


def test_frozen_weights_are_stored_once(reference, monkeypatch):
    words = *RUN, "task.frozen=[embed]", "checkpoint.every_steps=2"
    expected = saved_arrays(reference(*words))
    monkeypatch.setattr(saver, "MIN_SHARED_BYTES", 100)
    run = train(*words, "train.steps=4")
    written = (run.path / "checkpoints/frozen").stat().st_ino
    train(*words, folder=run)
    assert (run.path / "checkpoints/frozen").stat().st_ino == written
    manifest = json.loads((run.checkpoint(10) / "checkpoint.json").read_bytes())
    assert not any(name.startswith("frozen.") for name in manifest["arrays"])
    assert_same_bits(saved_arrays(run), expected)

    recorded = {(source := f"{WEIGHTS}{run.path}"): Fingerprints().of(source)}
    (run.path / "checkpoints/frozen/checkpoint.json").write_text('{"arrays": {}}')
    assert Fingerprints().changes(recorded) == [source]
    (run.path / "checkpoints/frozen").rename("elsewhere")
    with pytest.raises(pieces.Damaged, match="copy frozen/ along"):
        store.open_checkpoint(run.checkpoint(10))


@pytest.mark.parametrize("layout", ["both", "pipeline"])
@pytest.mark.parametrize("source", ["run", "file"])
def test_given_weights_go_into_their_shards(reference, monkeypatch, layout, source):
    monkeypatch.setattr(pretrained_weights, "LARGE_BYTES", 0)
    weights = dict(named_weights(saved_arrays(reference(*RUN))))
    safetensors.numpy.save_file(weights, "w.safetensors")
    path = reference(*RUN).path if source == "run" else "w.safetensors"
    words = *RUN, f"task.init_from={path}", "task.init_except=[layers.3.kernel]"
    found = dict(named_weights(first_state(*words, *LAYOUTS[layout].split())))
    fresh = dict(named_weights(first_state(*RUN)))["layers.3.kernel"]
    assert_same_bits(found, weights | {"layers.3.kernel": fresh})


@pytest.mark.parametrize("layout", ["", LAYOUTS["fsdp"]])
def test_an_optimizer_that_copies_the_weights_copies_the_given_ones(reference, layout):
    words = *RUN, f"task.init_from={reference(*RUN).path}", *layout.split()
    state = first_state(*words, "+optimizer._target_=optax.contrib.schedule_free_sgd")
    (copy,) = (x for name, x in state.items() if name.endswith(".z.kernel"))
    assert (copy == saved_arrays(reference(*RUN))["trained.layers.kernel"]).all()


def test_an_export_that_transformers_has_saved_again_is_not_replaced():
    (folder := Path("hf")).mkdir()
    (folder / "config.json").write_text('{"launcher_version": "1"}')
    assert _is_replaceable(folder)
    (folder / "config.json").write_text('{"launcher_version": "1", "transformers_version": "5"}')
    assert not _is_replaceable(folder)


def test_the_default_export_gathers_no_model_that_would_not_fit(monkeypatch):
    monkeypatch.setattr(model_file, "COPIES_IN_AN_EXPORT", 10**12)
    run = train(*RUN, "export=true")
    assert "may not fit this host" in run.status().notes[-1] and not run.model_file.exists()


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("execution_mode.tensor=4", "does not divide task.model.num_heads=2; use 1 or 2"),
        ("task=fastspeech2 execution_mode.tensor=2", "cannot be split"),
        ("hardware=ipu_pod4 execution_mode.tensor=2", "PopART has no such mode"),
        (
            "hardware=gpu hardware.hosts=2 hardware.devices_per_host=1 execution_mode.tensor=2",
            "a replica has 2 devices",
        ),
        (
            "hardware=gpu hardware.hosts=2 hardware.devices_per_host=1 execution_mode.tensor=2 "
            "infeed=single_host",
            "must lie within one node",
        ),
    ],
)
def test_a_tensor_size_that_cannot_work_is_refused(words, expected):
    assert expected in "".join(problems(*words.split()))


def test_a_task_has_to_name_its_axes():
    assert "let the task's axes() name some" in data_problems(
        "task=line", "execution_mode.tensor=2"
    )


def test_a_rank_that_cannot_write_fails_the_save_on_the_leader(monkeypatch, tmp_path):
    def full(*_):
        raise OSError("No space left on device")

    checkpoint = store.Checkpoint(1, {"a": pieces.Pieces.of_whole(np.ones(2))}, {})
    store.write_part(tmp_path / "s", checkpoint, 0)
    with pytest.raises(Exception, match="a rank did not write its part"):
        store.join_parts(tmp_path / "s", checkpoint, 2, gives_up=lambda: True)
    monkeypatch.setattr(array_store, "save", full)
    with pytest.raises(OSError):
        store.write_part(tmp_path / "s", checkpoint, 1)
    with pytest.raises(Exception, match="rank 1: No space left"):
        store.join_parts(tmp_path / "s", checkpoint, 2)


@pytest.mark.slow
def test_two_processes_survive_a_death_in_a_save_and_a_damaged_shard(reference):
    needs("mpi4py")
    Path(".doomed").touch()
    words = "--config-dir", OWN_CONF, *RUN, "name=x", "log.every_steps=1", "export=false"
    words = *words, "cluster=mpi", "hardware.hosts=2", "task.fault=kill_in_a_save"
    launcher(*words, *LAYOUTS["both"].split(), "checkpoint.every_steps=3", status=1)
    run = only_run("x")
    assert run.saved_steps() == [3]
    Path(".doomed").unlink()

    across = "batch.replicas=1", "batch.micro=16", "infeed=single_host"
    launcher("resume", run.path, *across, "train.steps=6")
    for file in run.checkpoint(6).glob("state/ocdbt.process_1/d/*"):
        file.write_bytes(bytes(file.stat().st_size))
    validation = "+validation.execution_mode.kind=pipeline"
    launcher("resume", run.path, "train.steps=10", validation, "+validation.batch.micro=4")
    assert "step-00000006 is damaged" in run.log_file.read_text()
    assert_same_losses(run, reference(*RUN))
    assert run.status().metrics["validation_loss"] == pytest.approx(column(run, "eval_loss")[-1])
