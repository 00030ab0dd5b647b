"""A prepared folder of four short utterances, with four mels."""

from pathlib import Path

import numpy as np


def write_prepared(**changes):
    arrays = {
        "ids/{}-ids": [4, 5, 6],
        "duration/{}-durations": [2, 1, 2],
        "norm-feats/{}-norm-feats": np.arange(20.0).reshape(5, 4),
        "raw-f0/{}-raw-f0": [0, 120, 0, 100, 140.0],
        "raw-energies/{}-raw-energy": np.full(5, 4.0),
    }
    for split, ids in {"train": ["a", "b", "c"], "valid": ["d"]}.items():
        for pattern, array in arrays.items():
            for id in ids:
                (file := Path("dump", split, pattern.format(id))).parent.mkdir(
                    parents=True, exist_ok=True
                )
                np.save(file, changes.get(pattern.partition("/")[0], array) if id == "b" else array)
        np.save(f"dump/{split}_utt_ids", ids)
    for name, rows in {"": [[1.0] * 4, [2.0] * 4], "_f0": [100, 20], "_energy": [1, 3]}.items():
        np.save(f"dump/stats{name}", rows)
