"""An ordinary training script that knows nothing of JAX: it fits a line, and can be resumed."""

import argparse
import json
import os
import random
import signal
import threading
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, required=True)
parser.add_argument("--pause", type=float, default=0.0, help="seconds per step")
arguments = parser.parse_args()

config = json.loads(Path(os.environ["LAUNCHER_PLAN_FILE"]).read_text())["config"]
checkpoint = Path(os.environ["LAUNCHER_CHECKPOINT_DIR"], "state.json")
state = json.loads(checkpoint.read_text()) if checkpoint.exists() else {"step": 0, "slope": 0.0}

stop = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: stop.set())

with Path(os.environ["LAUNCHER_METRICS_FILE"]).open("a", buffering=1) as metrics:
    while state["step"] < config["train"]["steps"] and not stop.is_set():
        x = random.Random(f"{config['seed']} {state['step']}").gauss()
        error = state["slope"] - 3.0
        print(json.dumps({"step": state["step"], "loss": error * error}), file=metrics)
        state = {"step": state["step"] + 1, "slope": state["slope"] - arguments.lr * error * x * x}
        time.sleep(arguments.pause)

if os.environ["RANK"] == "0":
    checkpoint.write_text(json.dumps(state))
print(f"rank {os.environ['RANK']} of {os.environ['WORLD_SIZE']}: slope {state['slope']:.3f}")
