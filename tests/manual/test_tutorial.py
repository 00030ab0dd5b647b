"""The tutorial, typed as it stands. Each line that it shows must be printed, numbers aside."""

import re
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest

from tests.clusters.servers import run, slurm_cluster
from tests.helpers import ROOT
from tests.manual.pages import blocks

pytestmark = pytest.mark.slow

# Hashes, and numbers with their units of time.
VARYING = re.compile(r"\b[0-9a-f]{8,10}\b|\d[\d.,:]*(e[+-]\d+)?[sm]?\b")


def plain(line):
    return " ".join(VARYING.sub("N", line).split())


def type_in(line, is_interrupted):
    command = [sys.executable, "-m", *shlex.split(line)]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd="tutorial", **output) as process:
        printed = []
        for each in process.stdout:
            printed.append(plain(each))
            if is_interrupted and each.startswith("step 499 "):
                process.send_signal(signal.SIGINT)
    return printed


def test_it_shows_what_is_printed():
    shutil.copytree(ROOT / "examples/spirals", "tutorial")
    _, *exchanges = re.split(r"^\$ ", "".join(blocks("tutorial.md", "console")), flags=re.MULTILINE)
    assert len(exchanges) > 10
    with slurm_cluster(max_array_size=3):
        for line, *shown in map(str.splitlines, exchanges):
            printed = type_in(line, is_interrupted="^C" in shown)
            remaining = iter(printed)
            for each in (plain(each) for each in shown if each not in ("", "...", "^C")):
                pattern = ".*".join(map(re.escape, each.split("...")))
                assert any(re.fullmatch(pattern, x) for x in remaining), (line, each, printed)
            deadline = time.monotonic() + 300
            while run("squeue", "--noheader").strip() and time.monotonic() < deadline:
                time.sleep(0.5)
