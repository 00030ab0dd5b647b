"""Mounting a test bucket, once for each host."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.clusters.servers import require
from tests.helpers import needs, wait_for

BUCKET = Path(".bucket")
FOR_EVER = 1e9  # how long gcsfuse caches on large machines, unless it is told otherwise


@contextlib.contextmanager
def mounted(name, cache_seconds=0):
    needs("mfusepy")
    require("fusermount3")
    if not os.access("/dev/fuse", os.W_OK):
        pytest.skip("this user may not mount a FUSE file system")
    point, program = Path(name).absolute(), Path(__file__).with_name("bucket_fs.py")
    for folder in (BUCKET, point):
        folder.mkdir(exist_ok=True)
    words = [sys.executable, "-P", program, BUCKET.absolute(), point, str(cache_seconds)]
    with subprocess.Popen(words) as server:
        try:
            wait_for(lambda: point.is_mount() or server.poll() is not None)
            assert server.poll() is None
            yield point
        finally:
            subprocess.run(["fusermount3", "-uz", point], check=False)
            server.kill()


def throttled():
    """The path of each update that had to wait."""
    notes = Path(f"{BUCKET}.throttled")
    return notes.read_text().splitlines() if notes.exists() else []
