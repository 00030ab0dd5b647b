"""A slice that exists only for the recorder that stands in for gcloud."""

import contextlib
import json
import os
import shutil
import signal
import sys
from pathlib import Path

from tests.clusters.common import put_on_path

SLICE = Path(".slice")


@contextlib.contextmanager
def recorded_slice(monkeypatch, **size):
    recorder = Path(__file__).with_name("gcloud_recorder.py").read_text()
    put_on_path(monkeypatch, "gcloud", f"#!{sys.executable} -S\n{recorder}")
    monkeypatch.setenv("RECORDED_SLICE", str(SLICE.absolute()))
    describe(**size)
    try:
        yield
    finally:
        preempt()


def describe(state="READY", workers=2, chips=8):
    SLICE.mkdir(exist_ok=True)
    name, endpoints = "projects/mine/locations/us-west4-a/nodes/pod", [{}] * workers
    facts = {"name": name, "acceleratorType": f"v5litepod-{chips}", "networkEndpoints": endpoints}
    (SLICE / "description.json").write_text(json.dumps(facts | {"state": state}))


def preempt():
    for home in SLICE.glob("home-*"):
        with contextlib.suppress(OSError):
            pid = int((home / f"launcher-{os.getuid()}.pid").read_text())
            if str(Path.cwd()).encode() in Path(f"/proc/{pid}/cmdline").read_bytes():
                os.killpg(pid, signal.SIGKILL)
        shutil.rmtree(home)
    describe("PREEMPTED")
