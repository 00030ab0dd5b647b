"""`launcher cache`."""

import os
import subprocess
import sys
import time
from pathlib import Path

from launcher.trainer.data.cache import DataCache
from tests.helpers import LINE, launcher

USER = """
import sys
from pathlib import Path
from launcher.trainer.data.cache import DataCache
print(DataCache(Path("cache").absolute()).cached("held", [], 0, lambda x: None), flush=True)
sys.stdin.read()
"""


def test_pruning_spares_what_is_recent_in_use_or_not_ours():
    launcher(*LINE, "train.steps=1", "cache_dir=cache", "export=false")
    programs = sorted(Path("cache/xla").glob("*-cache"))
    old = Path("cache/data", "old-" + "0" * 20)
    for folder in old, Path("cache/data/mine"):
        folder.mkdir(parents=True)
        (folder / "file").write_bytes(bytes(2048))
        os.utime(folder, (0, time.time() - 31 * 86400))
    assert "Nothing was deleted" in launcher("cache", "cache", "--prune").stdout
    assert "Freed 2.00 KiB" in launcher("cache", "cache", "--prune", "--yes").stdout
    assert programs and all(map(Path.exists, programs)) and not old.exists()

    everything = "cache", "cache", "--prune", "--yes", "--older-than=0s"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", USER], **pipes) as user:
        held = Path(user.stdout.readline().strip())
        assert "a live run may be using them" in launcher(*everything).stdout
        assert held.exists() and not any(map(Path.exists, programs))
    launcher(*everything)
    assert [each.name for each in Path("cache").glob("*/*")] == ["mine"]


def test_using_an_entry_makes_it_recent():
    cache = DataCache(Path("cache").absolute())
    cache.cached("x", [], 0, lambda folder: None)
    os.utime(entry := Path("cache/data", cache.entries[0]), (0, 0))
    cache.cached("x", [], 0, lambda folder: None)
    assert entry.stat().st_mtime > time.time() - 60


def test_pruning_leaves_a_folder_named_users_to_its_owner():
    for folder in Path("cache/data", "old-" + "0" * 20), Path("cache/users/ada/2020 notes"):
        folder.mkdir(parents=True)
    Path("cache/users/bob").mkdir()
    for folder in Path("cache").glob("*/*"):
        os.utime(folder, (0, 0))
    launcher("cache", "cache", "--prune", "--yes")
    assert sorted(each.name for each in Path("cache").glob("*/*")) == ["ada", "bob"]
