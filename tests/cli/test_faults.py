"""What the machine does to a run."""

import contextlib
import shlex
import subprocess
from pathlib import Path

import pytest

from launcher.cli.main import run as in_process
from launcher.experiment.run import Status
from tests.helpers import (
    LINE,
    assert_same_bits,
    column,
    command,
    frozen_run,
    only_run,
    runs_of,
    saved_arrays,
    started,
    train,
)
from tests.soak import soak

RUN = (*LINE[2:], "train.steps=40", "checkpoint.every_steps=1", "checkpoint.keep_last=99")


def on_a_small_disk(options, script):
    """With a real file system of its own as `disk`."""
    Path("disk").mkdir()
    if subprocess.run(["unshare", "-rm", "mount", "-t", "tmpfs", "none", "disk"]).returncode:
        pytest.skip("this user may not mount a file system")
    mounted = f"mount -t tmpfs -o {options} none disk\n{script}"
    done = subprocess.run(["unshare", "-rm", "sh", "-c", mounted], capture_output=True, text=True)
    return done.stdout + done.stderr


@pytest.mark.slow
def test_killed_at_random_moments_a_sweep_ends_as_an_unbroken_one():
    assert soak(kills=2, seed=0) >= 1


@pytest.mark.slow
def test_a_full_disk_fails_a_run_in_words_and_it_goes_on_once_there_is_room(reference):
    words = (*LINE[:2], *RUN, "name=full", "output_dir=disk", "log.every_steps=1", "export=false")
    launch = f"{shlex.join(command(*words))} 2>&1; echo status $?"
    printed = on_a_small_disk(
        "size=600k", f"{launch}; mount -o remount,size=50m disk; {launch}; cp -r disk outputs"
    )
    failed, resumed = printed.split("status 1")
    assert "No space left on device" in failed and "Traceback" not in failed, failed
    assert "resuming from the checkpoint" in resumed and "status 0" in resumed, resumed
    assert_same_bits(saved_arrays(only_run("full")), saved_arrays(reference(*RUN)))
    assert column(only_run("full"), "loss") == column(reference(*RUN), "loss")


def test_a_read_only_output_folder_is_refused():
    printed = on_a_small_disk("ro", f"{shlex.join(command(*LINE, 'output_dir=disk'))}; echo $?")
    assert printed.startswith("2\n") and "Read-only file system" in printed, printed


@pytest.mark.parametrize("name", ["status.json", "metrics.jsonl"])
def test_a_truncated_file_can_be_looked_at_and_resumed(name, reference):
    answers = iter([None] * 9)
    folder = train(*RUN, folder=frozen_run(*RUN), stop=lambda: next(answers, "by a test"))
    (folder.path / name).write_bytes((folder.path / name).read_bytes()[:-20])
    assert [in_process([each, str(folder.path)]) for each in ("status", "results")] == [0, 0]
    train(*RUN, folder=folder)
    assert_same_bits(saved_arrays(folder), saved_arrays(reference(*RUN)))
    whole = [step for step in range(40) if (name, step) != ("metrics.jsonl", 9)]
    assert (folder.status().state, column(folder, "step")) == ("finished", whole)


@pytest.mark.parametrize("cut", [0, 20], ids=["behind", "truncated"])
def test_a_lost_run_shows_its_newest_checkpoint_and_the_way_on(cut, capsys):
    answers = iter([None] * 9)
    folder = train(*RUN, folder=frozen_run(*RUN), stop=lambda: next(answers, "by a test"))
    text = Status(state="running", steps_done=1).to_text()
    folder.status_file.write_text(text[: len(text) - cut])
    assert (folder.status().state, folder.status().steps_done) == ("lost", 10)
    assert in_process(["status", str(folder.path)]) == 0
    assert "resume to continue the lost runs" in capsys.readouterr().out


def test_two_launchers_on_one_name_do_the_work_once():
    words = (*LINE, "name=both", "-m", "seed=0,1", "train.steps=9", "log.every_steps=1")
    with contextlib.ExitStack() as stack:
        both = [stack.enter_context(started(*words, "export=false")) for _ in range(2)]
        shown = [each.communicate(timeout=120)[0] for each in both]
    # Each may win one run, and lose the other.
    for process, printed in zip(both, shown, strict=True):
        assert process.returncode in ((0, 2) if "is being run by" in printed else (0,)), printed
    printed = "".join(shown)
    assert "Traceback" not in printed, printed
    for run in runs_of("both"):
        assert (run.status().state, run.status().attempts) == ("finished", 1), printed
        assert column(run, "step") == list(range(9))
