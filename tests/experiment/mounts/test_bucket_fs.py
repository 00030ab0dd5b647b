"""The test bucket keeps each of gcsfuse's rules, so that passing on it means something."""

import errno
import os

import pytest

from tests.experiment.mounts.bucket import FOR_EVER, mounted, throttled

STALE = os.strerror(errno.ESTALE)


@pytest.fixture
def hosts():
    with mounted("here") as here, mounted("there") as there:
        yield here, there


def test_an_open_file_is_seen_elsewhere_only_when_it_is_closed(hosts):
    here, there = hosts
    with (here / "log").open("wb", buffering=0) as log:
        log.write(b"line")
        os.fsync(log.fileno())
        assert ((here / "log").stat().st_size, list(there.iterdir())) == (4, [])
    assert (there / "log").read_text() == "line"


def test_a_file_that_was_renamed_or_replaced_cannot_be_written(hosts):
    here, there = hosts
    renamed, replaced = (here / "a").open("w"), (here / "b").open("w")
    (here / "a").rename(here / "c")
    (there / "b").write_text("first")
    for file in (renamed, replaced):
        with pytest.raises(OSError, match=STALE), file:
            file.write("late")
    assert [(there / name).read_text() for name in "bc"] == ["first", ""]


def test_a_file_that_is_replaced_cannot_be_read(hosts):
    here, there = hosts
    (there / "a").write_text("old")
    with (here / "a").open() as file:
        (there / "a").write_text("new")
        with pytest.raises(OSError, match=STALE):
            file.read()


def test_a_second_update_waits_and_there_are_no_links_or_modes(hosts):
    file = hosts[0] / "a"
    file.write_text("x")
    assert not throttled()
    for _ in range(2):
        os.utime(file)
    assert "/a" in throttled()
    with pytest.raises(OSError, match=r"not permitted|not implemented"):
        os.link(file, hosts[0] / "b")
    file.chmod(0o600)
    assert file.stat().st_mode & 0o777 == 0o755


def test_the_cache_hides_changes_until_the_folder_is_listed():
    with mounted("here", FOR_EVER) as here, mounted("there") as there:
        (there / "a").write_text("old")
        assert ((here / "a").read_text(), (here / "b").exists()) == ("old", False)
        for name in "ab":
            (there / name).write_text("newer")
        assert ((here / "a").read_text(), (here / "b").exists()) == ("old", False)
        list(here.iterdir())
        assert ((here / "a").read_text(), (here / "b").exists()) == ("newer", True)
