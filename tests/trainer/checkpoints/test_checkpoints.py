"""A checkpoint is whole whichever process writes it, and says what its bits depend on."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest

from launcher.experiment.run import RunFolder
from launcher.trainer.checkpoints import array_store
from launcher.trainer.checkpoints import store as checkpoints
from launcher.trainer.checkpoints.pieces import Pieces
from tests.helpers import (
    LINE,
    assert_same_bits,
    assert_same_losses,
    launcher,
    needs,
    only_run,
    saved_arrays,
    train,
)

RUN = (*LINE[2:], "schedule=constant", "checkpoint.every_steps=2")
ARRAYS = {
    "a.b": np.arange(6.0).reshape(2, 3),
    "n": np.array(3),
    "h": np.ones(2, ml_dtypes.bfloat16),
}


def written():
    run = RunFolder(Path.cwd())
    with run.take() as writer:
        checkpoints.write(writer, checkpoints.Checkpoint(1, ARRAYS, {}))
    return run.checkpoint(1)


def test_a_process_that_is_not_the_first_writes_what_plain_orbax_reads(monkeypatch):
    import orbax.checkpoint as ocp

    with monkeypatch.context() as patch:
        patch.setattr(jax, "process_index", lambda *_: 3)
        folder = written()
    assert_same_bits(ocp.PyTreeCheckpointer().restore(folder / "state"), ARRAYS)


def test_every_file_is_synced_before_the_checkpoint_appears(monkeypatch):
    synced, fsync = {}, os.fsync

    def noting(descriptor):
        synced[os.fstat(descriptor).st_ino] = any(Path().glob("checkpoints/*"))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", noting)
    folder = written()
    assert {synced[path.stat().st_ino] for path in (folder, *folder.rglob("*"))} == {False}
    assert synced[folder.parent.stat().st_ino]


@pytest.mark.parametrize("fault", ["no arrays", "other values"])
def test_a_save_that_does_not_read_back_fails_the_run_and_drops_nothing(fault, monkeypatch):
    run, save = train(*RUN, "train.steps=4"), array_store.save

    def faulty(folder, arrays, rank):
        if fault == "other values":
            zeros = {name: np.zeros(x.shape, x.dtype) for name, x in arrays.items()}
            save(folder, {name: Pieces.of_whole(x) for name, x in zeros.items()}, rank)

    monkeypatch.setattr(array_store, "save", faulty)
    train(*RUN, "train.steps=10", folder=run)
    assert "after 6 steps does not read back" in run.status().reason
    assert run.saved_steps() == [2, 4]


def test_a_checkpoint_without_arrays_counts_as_damaged(reference):
    run = train(*RUN, "train.steps=4")
    for part in run.checkpoint(4).glob("state/[dmo]*"):  # what Orbax leaves out off process 0
        shutil.rmtree(part) if part.is_dir() else part.unlink()
    train(*RUN, "train.steps=6", folder=run)
    assert "step-00000004 is damaged (it holds no arrays)" in run.log_file.read_text()
    assert_same_bits(saved_arrays(run), saved_arrays(reference(*RUN, "train.steps=6")))


def test_a_worker_lets_other_libraries_warn():
    program = (
        "from absl import logging; from launcher.workers.process_group import ProcessGroup;"
        "from launcher.trainer.worker import TrainerWorker; TrainerWorker(ProcessGroup());"
        "logging.warning('heed me')"
    )
    assert (
        "heed me"
        in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    )


def test_a_resume_says_why_it_is_not_bit_identical_and_keeps_saying_it(monkeypatch):
    def reasons():
        return [note for note in run.status().notes if "bit-identical" in note]

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    run = train(*RUN, "train.steps=4", folder=train(*RUN, "train.steps=2"))
    assert reasons() == []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    for steps in 6, 8:
        train(*RUN, "batch.micro=4", "batch.accumulation=2", f"train.steps={steps}", folder=run)
        assert reasons() == [
            "not bit-identical to an unbroken run: at the resume after 4 steps, micro batch x "
            "accumulation x replicas changed from 8 x 1 x 1 to 4 x 2 x 1; the number of cores "
            "changed from 2 to 1"
        ]


def test_a_resume_names_a_library_whose_version_has_changed():
    run = train(*RUN, "train.steps=2")
    manifest = run.checkpoint(2) / "checkpoint.json"
    manifest.write_text(manifest.read_text().replace(f'jax": "{jax.__version__}', 'jax": "0.4.1'))
    (note,) = train(*RUN, "train.steps=4", folder=run).status().notes[-1:]
    assert note.endswith(f"the version of jax changed from 0.4.1 to {jax.__version__}")


# A TPU slice numbers JAX's processes itself, whatever their ranks.
REVERSED_IDS = """
import os
if "PMI_RANK" in os.environ:
    import jax
    initialize = jax.distributed.initialize
    def reversed_ids(*, num_processes, process_id, **others):
        initialize(num_processes=num_processes, process_id=num_processes - 1 - process_id, **others)
        open(f"{os.environ['NOTE_IDS_IN']}/id-of-{process_id}", "w").write(
            str(jax._src.distributed.global_state.process_id)
        )
    jax.distributed.initialize = reversed_ids
"""


@pytest.mark.slow
def test_a_run_saves_and_resumes_when_its_leader_is_not_jaxs_first_process(monkeypatch, reference):
    needs("mpi4py")
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(REVERSED_IDS)
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()), prepend=os.pathsep)
    monkeypatch.setenv("NOTE_IDS_IN", str(Path.cwd()))
    run = (*RUN, "batch.global_size=16", "checkpoint.keep_best=true", "eval.every_steps=2")
    ranks = ("cluster=mpi", "hardware.hosts=2", "log.every_steps=1", "name=x")
    launcher(*LINE[:2], *run, *ranks, "train.steps=4")
    assert Path("id-of-0").read_text() == "1"
    done = launcher("resume", "outputs/x", "train.steps=6")
    assert "resuming from the checkpoint after 4 steps" in done.stdout
    assert "WARNING" not in done.stderr
    expected = reference(*run, "train.steps=6")
    assert_same_losses(only_run("x"), expected)
    for name, array in saved_arrays(only_run("x")).items():
        np.testing.assert_allclose(array, saved_arrays(expected)[name], atol=1e-5)
