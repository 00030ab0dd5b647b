"""Tokens per second in training SmolLM2-135M on a text, beside Transformers' Trainer.

decoder_speed.py PEER_PYTHON TEXT
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from timing import LAUNCHER, ONLY_TRAINING, arrivals, matrix_rate, sized, spread

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH, BATCH, STEPS, ROUNDS = sized((512, 4, 3, 2), short=(16, 1, 2, 1))
# Of its products with weights, and of attention in its 30 layers of width 576.
FLOPS_PER_TOKEN = 6 * 134.5e6 + 12 * 30 * 576 * LENGTH

python, text = sys.argv[1:]
words = ["task=causal_lm", f"task.init_from={MODEL}", f"task.train_files={text}", *ONLY_TRAINING]
words += [f"task.sequence_length={LENGTH}", f"batch.global_size={BATCH}", "log.every_steps=1"]
peer = [python, Path(__file__).parent / "peer" / "causal_lm.py", MODEL, text]
rates = []
for _ in range(ROUNDS):
    with tempfile.TemporaryDirectory() as folder:
        times, _ = arrivals([*LAUNCHER, *words, f"output_dir={folder}"], STEPS)
    printed = subprocess.check_output([*peer, *map(str, (LENGTH, BATCH, STEPS))])
    rates.append(
        (LENGTH * BATCH * (STEPS - 1) / (times[-1] - times[0]), float(printed.split()[-1]))
    )
shares = [max(side) * FLOPS_PER_TOKEN / matrix_rate() for side in zip(*rates, strict=True)]
print(
    f"{rates[-1][0]:.0f} tokens/s, {spread([own / other for own, other in rates])} times the "
    f"Trainer's; {shares[0]:.0%} of the matrix rate, against {shares[1]:.0%}"
)
