"""What the tests of all queues share."""

import json
import os
from pathlib import Path

from tests.helpers import launcher

TOKEN = "planted-7f3a9c1e"
# If any part of this is run or expanded, it does not arrive as it is.
NASTY = "$(touch hacked) `touch hacked` $HOME $$ \"q\" 'q' %j\n#SBATCH --hold\n- a: b"

# Counts to args["steps"], and at SIGTERM saves where it is.
COUNTER = """
import signal
saved = os.path.join(os.environ["LAUNCHER_CHECKPOINT_DIR"], "step")
step = int(open(saved).read()) if os.path.exists(saved) else 0
stops = []
signal.signal(signal.SIGTERM, lambda *_: stops.append(1))
while not stops and not os.path.exists(args["until"]):
    report(step=step, loss=1.0)
    step += 1
    time.sleep(0.1)
if os.environ["RANK"] == "0":
    time.sleep(1 if stops else 0)
    open(saved + ".new", "w").write(str(step))
    os.replace(saved + ".new", saved)  # another rank may only now be reading it
"""


def quoted(text):
    """For Hydra's grammar."""
    return "'" + text.replace("'", "\\'") + "'"


def status_of(name):
    shown = launcher("status", f"outputs/{name}", "--json").stdout
    return [json.loads(line) for line in shown.splitlines()]


def files_holding(text, folder="."):
    """A link is no copy: a snapshot links the project's secret files."""
    files = (file for file in Path(folder).rglob("*") if file.is_file() and not file.is_symlink())
    return [file for file in files if text.encode() in file.read_bytes()]


def put_on_path(monkeypatch, name, source):
    """A program that is found first. It is hidden, and so no part of a snapshot."""
    program = Path(".bin", name).absolute()
    program.parent.mkdir(exist_ok=True)
    program.write_text(source)
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
