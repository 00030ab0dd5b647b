"""The start of an empty Hydra program with our launcher plugin, against the same without it."""

import sys
import tempfile
from pathlib import Path

from timing import measure, sized

PROGRAM = """
import sys
if sys.argv.pop() == "without":
    sys.modules["hydra_plugins"] = None  # Hydra then finds no plugins
import hydra
hydra.main(version_base="1.3")(lambda config: None)()
"""

with tempfile.TemporaryDirectory() as folder:
    Path(folder, "empty.py").write_text(PROGRAM)
    rounds = [
        [measure([sys.executable, "empty.py", side], cwd=folder)[0] for side in ("with", "without")]
        for _ in range(sized(61, short=1))
    ]
# Noise is larger than the difference, and only ever adds time.
ours, theirs = map(min, zip(*rounds, strict=True))
print(f"with the plugin: {ours / theirs:.3f} (fastest starts) times as long")
