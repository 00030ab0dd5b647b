"""A program's own logs, as tensorboardX, TensorFlow and Lightning's CSV logger write them."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from tensorboardX import SummaryWriter

from launcher.apps.program.log_files import LogFiles
from launcher.experiment.checkpoint_files import last_checkpoint
from launcher.experiment.run import RunFolder
from tests.helpers import column, frozen_run, needs, run_script, write_files

CSV = "step,loss\n0,3\n1,2.5\n"


@pytest.fixture
def notes():
    return []


@pytest.fixture
def logs(notes):
    return LogFiles(RunFolder(Path.cwd()), {}, notes.append)


def read(logs):
    return [row for row in logs.new_rows(is_complete=True) if row[1]]


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n"),
        "My run\n\nStep, loss\n\n0, 3\n,\n1, 2.5\n",
        'step,loss,note\n0,3,"a, b"\n1.0,2.5,\n',
        "epoch,loss\n0,3\n1,2.5",
    ],
)
def test_a_csv_file_as_it_is_saved(logs, text):
    Path("metrics.csv").write_bytes(text.encode())
    assert read(logs) == [(0, {"loss": 3}), (1, {"loss": 2.5})]


@pytest.mark.parametrize("text", ["loss,accuracy\n3,0.5\n", "step;loss\n0;3\n"])
def test_a_csv_file_without_steps_gets_a_note(logs, notes, text):
    Path("metrics.csv").write_text(text)
    assert read(logs) == []
    assert "metrics.csv was not read: it has no heading with one of the columns step" in notes[0]


def test_a_line_that_is_no_csv_is_passed_over(logs):
    write_files({"metrics.csv": f"step,loss,sample\n0,3,{'x' * 2**18}\n1,2,y\n"})
    assert read(logs) == [(1, {"loss": 2})]


def test_a_csv_file_that_is_written_anew_for_another_column_gives_each_row_once(logs):
    file = Path("metrics.csv")
    file.write_text("")
    assert read(logs) == []
    file.write_text(CSV + "2,1")
    assert len(logs.new_rows(is_complete=False)) == 2  # the third may be half written
    file.write_text("accuracy,loss,step\n,3,0\n")
    assert read(logs) == []
    file.write_text("accuracy,loss,step\n,3,0\n,2.5,1\n,1.5,2\n0.5,,2\n")
    assert read(logs) == [(2, {"loss": 1.5}), (2, {"accuracy": 0.5})]


def test_event_files_are_read_as_they_grow_and_folders_keep_curves_apart(logs):
    with SummaryWriter("a") as first, SummaryWriter("b") as second:
        first.add_scalar("hp_metric", -1, 0)
        first.add_scalar("loss", 2, 0)
        first.add_text("note", "no number", 0)
        second.add_scalar("loss", 3, 0)
    (file,) = Path("a").iterdir()
    whole = file.read_bytes()
    with SummaryWriter("more") as later:
        later.add_scalar("loss", 1, 1)
    (more,) = Path("more").iterdir()
    whole += more.read_bytes()
    more.unlink()
    file.write_bytes(whole[:-3])
    assert read(logs) == [(0, {"loss": 2}), (0, {"b/loss": 3})]
    file.write_bytes(whole)
    assert read(logs) == [(1, {"loss": 1})]


@pytest.mark.slow
def test_tensorflow_s_scalars_are_tensors(logs):
    needs("tensorflow")
    code = (
        "import tensorflow as tf\n"
        "for split in ('train', 'validation'):\n"
        "    with tf.summary.create_file_writer(split).as_default():\n"
        "        tf.summary.scalar('loss', len(split), step=4)\n"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    assert read(logs) == [(4, {"train/loss": 5}), (4, {"validation/loss": 10})]


def test_a_resume_reads_only_what_the_last_attempt_left_unrecorded():
    write_files(
        {"old/metrics.csv": "step,loss\n7,9\n", "metrics.jsonl": "", "new/metrics.csv": CSV}
    )
    for age, name in enumerate(["new/metrics.csv", "metrics.jsonl", "old/metrics.csv"]):
        os.utime(name, (time.time() - age,) * 2)
    assert read(LogFiles(RunFolder(Path.cwd()), {"loss": 0}, print)) == [(1, {"loss": 2.5})]


@pytest.mark.parametrize(("more", "losses"), [("", [3, 2.5]), ("LAUNCHER_METRICS_FILE", None)])
def test_a_script_is_followed_by_its_logs_unless_it_reports_itself(more, losses):
    code = f"import os; open(os.environ['LAUNCHER_RUN_DIR'] + '/metrics.csv', 'w').write({CSV!r})"
    write_files({"logging_script.py": f"{code}; os.environ.get({more!r})"})
    run = frozen_run("task=script", f"task.command=[{sys.executable},logging_script.py]")
    assert run_script(run).state == "finished"
    assert (column(run, "loss") if run.metrics_file.exists() else None) == losses


@pytest.mark.parametrize(
    ("files", "last"),
    [
        ("hydra/train.log hydra/cache.pkl hydra/.hydra/config.yaml", None),
        (
            "hydra/epoch=1.ckpt hydra/last.ckpt hydra/best.ckpt hydra/last.ckpt.tmp",
            "hydra/last.ckpt",
        ),
        ("out/checkpoint-5/a.bin out/checkpoint-10/a.bin", "out/checkpoint-10"),
        ("checkpoints/3/state/data checkpoints/notes.txt", "checkpoints/3"),
        ("hydra/epoch=1-val/acc=0.5.ckpt", "hydra/epoch=1-val/acc=0.5.ckpt"),
        ("hydra/model.pkl", "hydra/model.pkl"),
    ],
)
def test_the_last_checkpoint(files, last):
    for age, name in enumerate(files.split()):
        write_files({name: ""})
        os.utime(name, (1000 + age,) * 2)
    assert last_checkpoint(Path.cwd()) == (last and Path(last).absolute())
    assert bool(RunFolder(Path.cwd()).last_save()) == bool(last)
