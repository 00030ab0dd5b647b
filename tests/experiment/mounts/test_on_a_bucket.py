"""The launcher on a bucket. One mount is the run's host, and another the user's login node."""

import errno
import os
import sys
import time
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from launcher.experiment import mounts
from launcher.experiment.files import Tail
from launcher.experiment.lease import Lease, LeaseHeld, live_owner
from launcher.experiment.run import RunFolder, Stop
from tests.clusters.common import COUNTER
from tests.clusters.tpu_slice import recorded_slice
from tests.experiment.mounts.bucket import BUCKET, FOR_EVER, mounted, throttled
from tests.helpers import (
    LINE,
    assert_same_bits,
    column,
    launcher,
    saved_arrays,
    script,
    started,
    train,
    wait_for,
)

LONG_AGO = (1e6, 1e6)


@pytest.fixture
def hosts():
    """With the worst cache. The mount options that the manual asks for only make things easier."""
    with mounted("worker", FOR_EVER) as worker, mounted("login", FOR_EVER) as login:
        yield worker, login


def run_in(folder):
    return RunFolder(wait_for(lambda: next(folder.glob("x/runs/*"), None), pause=0.2))


def seen_from(host, stored):
    return RunFolder(host / stored.path.relative_to(BUCKET))


def test_a_live_lease_is_not_taken_whatever_the_cache_holds(hosts):
    worker, login = hosts
    with Lease(worker / "lease", 600) as lease:
        os.utime(lease.heartbeat_file, LONG_AGO)
        assert live_owner(login / "lease") is None
        os.utime(lease.heartbeat_file)
        with pytest.raises(LeaseHeld):
            Lease(login / "lease", 600)


def test_a_superseded_owner_writes_nothing_whatever_the_cache_holds(hosts):
    worker, login = hosts
    old = Lease(worker / "lease", 600)
    log, half_done = old.open_to_append(worker / "log"), old.scratch()
    half_done.write_text("old")
    os.utime(old.heartbeat_file, LONG_AGO)
    with Lease(login / "lease", 600) as new, new.open_to_append(login / "log") as new_log:
        new_log.write("new\n")
    with pytest.raises(OSError, match=os.strerror(errno.ESTALE)), log:
        log.write("old\n")
    with pytest.raises(NotADirectoryError):
        old.commit(half_done, worker / "log")
    old.release()
    assert (old.is_lost, (BUCKET / "log").read_text()) == (True, "new\n")


def test_a_withdrawn_request_to_stop_is_not_obeyed(hosts):
    on_worker, on_login = (RunFolder(host) for host in hosts)
    on_login.request_stop(stop := Stop("cancelled", "asked"))
    assert on_worker.requested_stop() == stop
    on_login.stop_file.unlink()
    assert on_worker.requested_stop() is None


def test_progress_is_not_noted_faster_than_a_bucket_takes_it(hosts):
    with RunFolder(hosts[0]).take() as writer:
        for _ in range(10):
            writer.update(state="running")
            time.sleep(0.1)
            writer.note_progress()
    assert throttled() == []


def test_a_read_that_meets_estale_is_tried_again(monkeypatch):
    """As on NFS, when another host replaces the file between the opening and the reading."""
    folder, real_open, opened = RunFolder(Path()), Path.open, []

    def open_stale_twice(file, *arguments, **options):
        opened.append(file)
        if len(opened) % 3:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return real_open(file, *arguments, **options)

    with folder.take() as writer, monkeypatch.context() as patch:
        writer.update(state="running")
        folder.request_stop(stop := Stop("cancelled", "asked"))
        folder.log_file.write_text("line\n")
        patch.setattr(Path, "open", open_stale_twice)
        assert (folder.status().state, folder.requested_stop()) == ("running", stop)
        assert Tail(folder.log_file).new_lines() == [b"line"]


def test_only_a_fuse_mount_counts_as_a_bucket(hosts):
    Path("link").symlink_to(hosts[0])
    places = (hosts[0] / "not" / "yet", Path("link"), BUCKET)
    assert [*map(mounts.is_on_bucket, places)] == [True, True, False]


def cancel_from_elsewhere_and_resume(hosts, words, prepare_the_resume):
    worker, login = hosts
    with started(*words, "name=x", f"output_dir={worker}") as process:
        wait_for(lambda: process.poll() is not None or any(BUCKET.glob("x/runs/*/metrics.jsonl")))
        assert process.poll() is None, process.stdout.read()
        stored = run_in(BUCKET)
        run = seen_from(login, stored)
        # The metrics and the log show elsewhere while the run still has them open.
        wait_for(lambda: stored.metrics_file.stat().st_size and stored.log_file.stat().st_size)
        assert run.status().state == "running"
        assert "1 cancelled" in launcher("cancel", login / "x").stdout
        assert "Traceback" not in process.communicate(timeout=120)[0]
    assert (run.status().state, run.status().attempts) == ("cancelled", 1)
    launcher("resume", worker / "x", *prepare_the_resume(run))
    assert (run.status().state, run.status().attempts) == ("finished", 2)
    # Neither the heartbeat nor a script's reports are held up. Orbax's own updates are.
    assert [path for path in throttled() if "/.lease/" in path and "ocdbt" not in path] == []
    return stored


def steps_in_tensorboard(run):
    return [event.step for event in EventAccumulator(str(run.tensorboard)).Reload().Scalars("loss")]


@pytest.mark.slow
def test_a_training_is_cancelled_and_resumed(hosts):
    words = ("schedule=constant", "log.every_steps=1")
    endless = ("train.steps=100000", "task.pause_seconds=0.01", f"cache_dir={hosts[0]}/cache")
    run = cancel_from_elsewhere_and_resume(
        hosts, (*LINE, *words, *endless), lambda run: [f"train.steps={run.status().steps_done + 3}"]
    )
    steps = run.config().train.steps
    assert "resuming from the checkpoint" in run.log_file.read_text()
    assert column(run, "step") == steps_in_tensorboard(run) == list(range(steps))
    unbroken = train(*LINE[2:], *words, f"train.steps={steps}")
    assert_same_bits(saved_arrays(RunFolder(run.path.absolute())), saved_arrays(unbroken))
    assert run.model_file.stat().st_size


@pytest.mark.slow
def test_a_sweep_of_a_script_is_cancelled_and_resumed(hosts):
    code = "print('begun')" + COUNTER + "report(step=step, loss=0.5)"
    words = script(code, "-m", "seed=0", f"task.args.until={Path('.end').absolute()}")
    words = [word for word in words if word != "log.tensorboard=false"]

    def let_it_end(run):
        Path(".end").touch()
        return []

    run = cancel_from_elsewhere_and_resume(hosts, words, let_it_end)
    saved = int((run.path / "checkpoints" / "step").read_text())
    assert column(run, "step") == steps_in_tensorboard(run) == list(range(saved + 1))
    assert run.log_file.read_text().count("begun") == 2


@pytest.mark.slow
def test_a_tpu_vms_logs_show_while_its_job_runs(monkeypatch):
    cluster = ("cluster=tpu_vm", "cluster.slice=pod", "cluster.zone=z", "hardware=tpu_v5e_8")
    cluster += ("hardware.hosts=2", "hardware.simulate=true", f"cluster.python={sys.executable}")
    # The set-up lines wait at this pipe, and start no process whose end would store the log.
    os.mkfifo(gate := Path(".gate").absolute())
    set_up = f"cluster.setup='echo preparing; read -r _ < {gate}'"
    code = "print('rank', os.environ['RANK'])" + COUNTER
    with mounted("worker") as worker, recorded_slice(monkeypatch), gate.open("r+b", 0) as opener:
        place = ("name=x", f"output_dir={worker}", "task.args.until=never")
        launcher(*script(code, *cluster, *place, set_up))
        for name in ("log-0.txt", "log-worker1.txt"):
            wait_until_stored(BUCKET / "x/jobs/1" / name, "preparing")
        opener.write(b"\n\n")
        wait_until_stored(run_in(BUCKET).rank_log_file(1), "rank 1")
        assert "1 cancelled" in launcher("cancel", worker / "x").stdout


def wait_until_stored(file, text):
    wait_for(lambda: file.exists() and text in file.read_text())
