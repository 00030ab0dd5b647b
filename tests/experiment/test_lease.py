import json
import os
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
