import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from launcher.trainer.data.cache import DataCache


@pytest.fixture
def fetch():
    def build(folder):
        fetch.builds += 1
        time.sleep(0.1)
        (folder / "made").write_text("made")

    def fetch(file="a.txt", settings=1, rebuild=False):
        return DataCache(Path("cache"), rebuild).cached("test", [file], settings, build)

    Path("a.txt").write_text("one")
    fetch.builds = 0
    return fetch


def test_workers_wait_for_the_one_that_builds(fetch):
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: (fetch() / "made").read_text(), range(4)))
    assert (found, fetch.builds) == (["made"] * 4, 1)


def test_content_and_settings_count_and_names_do_not(fetch):
    first = fetch()
    Path("b.txt").write_text("one")
    assert fetch("b.txt") == first
    assert fetch(settings=2) != first
    Path("a.txt").write_text("two")
    assert fetch() != first


def test_it_rebuilds_on_request_and_after_a_purge(fetch):
    fetch()
    (fetch(rebuild=True) / "made").unlink()
    assert (fetch() / "made").exists()
    assert fetch.builds == 3
