"""The start of an empty Hydra program with our launcher plugin, against the same without it."""

import sys
import tempfile
from pathlib import Path

from timing import measure, sized, spread

PROGRAM = """
import sys
if sys.argv.pop() == "without":
    sys.modules["hydra_plugins"] = None  # Hydra then finds no plugins
import hydra
hydra.main(version_base="1.3")(lambda config: None)()
"""

with tempfile.TemporaryDirectory() as folder:
    Path(folder, "empty.py").write_text(PROGRAM)
    ratios = [
        measure([sys.executable, "empty.py", "with"], cwd=folder)[0]
        / measure([sys.executable, "empty.py", "without"], cwd=folder)[0]
        for _ in range(sized(41, short=1))
    ]
print(f"with the plugin: {spread(ratios)} times as long")
