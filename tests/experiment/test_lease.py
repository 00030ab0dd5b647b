import json
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from launcher.errors import InputError
from launcher.experiment.lease import Lease, LeaseHeld, live_owner
from launcher.experiment.run import RunFolder

LEASE = Path("lease")


def silence(**changes):
    (file,) = LEASE.glob("*/owner.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    os.utime(file, (0, 0))


def test_only_one_of_many_rivals_wins():
    def try_to_take(_):
        try:
            return Lease(LEASE, 60)
        except LeaseHeld:
            return None

    for _ in range(20):
        with ThreadPoolExecutor(8) as pool:
            (winner,) = filter(None, pool.map(try_to_take, range(8)))
        winner.release()


def test_a_dead_owner_on_this_host_is_replaced_at_once():
    program = (
        "import os, pathlib, launcher.experiment.lease as l; l.Lease(pathlib.Path('lease'), 600)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    assert list(LEASE.glob("1/owner.json"))
    assert live_owner(LEASE) is None


def test_an_owner_on_another_host_is_trusted_until_it_falls_silent():
    Lease(LEASE, 600)
    silence(host="elsewhere", pid=2**22 + 1)
    assert live_owner(LEASE) is None
    os.utime(LEASE / "1" / "owner.json")
    assert live_owner(LEASE).host == "elsewhere"


def test_a_superseded_owner_can_commit_nothing():
    status, log = Path("status"), Path("log")
    old = Lease(LEASE, 600)
    old_log, half_done = old.open_to_append(log), old.scratch()
    old_log.write("before\n")
    half_done.write_text("old")

    silence()
    new = Lease(LEASE, 600)
    new.write(status, "new")
    new.open_to_append(log).close()

    old_log.write("after\n")
    old_log.close()
    for act in (
        lambda: old.commit(half_done, status),
        lambda: old.write(status, "old"),
        lambda: old.remove(status),
        lambda: old.scratch().mkdir(parents=True),
    ):
        with pytest.raises(NotADirectoryError):
            act()
    old.release()
    assert (status.read_text(), log.read_text()) == ("new", "before\n")
    assert old.is_lost
    assert not new.is_lost


def test_a_running_run_without_an_owner_shows_as_lost():
    folder = RunFolder(Path("run"))
    folder.path.mkdir()
    with folder.take() as writer:
        writer.update(state="running")
        assert folder.status().state == "running"
    assert folder.status().state == "lost"


def test_a_newer_format_is_refused():
    Path("status.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="upgrade"):
        RunFolder(Path()).status()


@pytest.mark.parametrize("own_proc", [["--mount-proc"], []])
def test_an_owner_in_another_pid_namespace_is_trusted_until_it_falls_silent(own_proc):
    apart = ["unshare", "--pid", "--fork", "--kill-child", *own_proc, sys.executable, "-c"]
    if subprocess.run([*apart, "pass"], capture_output=True).returncode:
        pytest.skip("this user may not make a PID namespace")
    look = (
        "from launcher.experiment.lease import *\n"
        "print(live_owner(Path('ours')).pid); Lease(Path('lease'), 600)"
    )
    with Lease(Path("ours"), 600):
        assert int(subprocess.check_output([*apart, look])) == os.getpid()
    with pytest.raises(LeaseHeld, match="process 1 on"):
        Lease(LEASE, 600)
    silence()
    Lease(LEASE, 600).release()


def test_a_lease_without_a_process_table_goes_by_its_heartbeat():
    (LEASE / "1").mkdir(parents=True)
    owner = {"host": socket.gethostname(), "pid": 2**22 + 1, "started": 5.0, "timeout_seconds": 600}
    (LEASE / "1" / "owner.json").write_text(json.dumps(owner))
    assert live_owner(LEASE).pid == owner["pid"]
    silence()
    with Lease(LEASE, 600):
        assert (LEASE / "1").is_file()


@pytest.mark.parametrize("is_saving", [False, True])
def test_a_deleted_folder_is_not_made_again(is_saving):
    folder = RunFolder(Path("experiment/runs/run"))
    folder.path.mkdir(parents=True)
    with folder.take() as writer:
        shutil.rmtree("experiment")
        if is_saving:
            writer.scratch().mkdir(parents=True)  # as Orbax does
        assert writer.is_lost
        writer.note_progress()
        with pytest.raises(OSError, match="experiment"):
            writer.update(state="finished")
    with pytest.raises(InputError, match="has been deleted"):
        folder.take()
    folder.record_unwatched_end("failed", "it died")
    with pytest.raises(FileNotFoundError):
        Lease(Path("experiment/.lease"), 600)
    assert list(Path().iterdir()) == []


def test_the_owner_of_a_deleted_folder_leaves_its_namesake_alone():
    old = Lease(LEASE, 600)
    shutil.rmtree(LEASE)
    with Lease(LEASE, 600) as new:
        new.write(Path("status"), "new")
        assert old.is_lost
        with pytest.raises(NotADirectoryError):
            old.write(Path("status"), "old")
        old.release()
        assert (new.is_lost, Path("status").read_text()) == (False, "new")


def test_an_owner_that_pauses_before_it_opens_its_log_cannot_write_to_the_successors(monkeypatch):
    old, log = Lease(LEASE, 600), Path("log")

    def commit_and_pause(scratch, target):
        Lease.commit(old, scratch, target)
        silence()
        Lease(LEASE, 600).open_to_append(log).close()

    monkeypatch.setattr(old, "commit", commit_and_pause)
    with pytest.raises(NotADirectoryError):
        old.open_to_append(log)
