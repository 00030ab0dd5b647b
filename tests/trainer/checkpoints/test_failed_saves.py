import subprocess
import sys

# A real save by Orbax, whose writes fail for a limit on the size of a file.
FAILING_SAVE = """
import gc, logging, resource, signal, sys, time
from pathlib import Path

import numpy as np

from launcher.experiment.run import RunFolder
from launcher.trainer.checkpoints import store
from launcher.trainer.checkpoints.saver import silence_repeats_of_save_errors


class Careless:
    def __del__(self):
        raise ValueError("a task's own finalizer")


logging.basicConfig()
if sys.argv[1] == "hidden":
    silence_repeats_of_save_errors()
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
arrays = {f"a{n}": np.random.default_rng(n).random(2**n) for n in range(12, 22)}
Path("run").mkdir(exist_ok=True)
with RunFolder(Path("run").absolute()).take() as writer:
    try:
        store.write(writer, store.Checkpoint(1, arrays, {}))
    except Exception as error:
        print("File too large" in str(error))
time.sleep(0.5)
gc.collect()
logging.getLogger("absl").error("a task's own complaint")
Careless()
"""


def printed(how):
    done = subprocess.run([sys.executable, "-c", FAILING_SAVE, how], capture_output=True, text=True)
    assert done.stdout == "True\n", done.stderr
    return done.stderr


def test_a_failed_save_is_reported_once_and_other_errors_still_show():
    assert "_SignalingThread.run() raised" in printed("shown")
    hidden = printed("hidden")
    assert "File too large" not in hidden and "Event loop is closed" not in hidden, hidden
    assert "a task's own complaint" in hidden and "a task's own finalizer" in hidden
