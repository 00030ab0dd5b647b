"""Stands in for gcloud. It notes each call, and its workers are folders that serve as their disks.

The slice is what .slice/description.json says, and is gone without that file.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

folder, words = Path(os.environ["RECORDED_SLICE"]), sys.argv[1:]
with (folder / "calls.jsonl").open("a") as calls:
    print(json.dumps(words), file=calls)
if not (folder / "description.json").exists():
    sys.exit("ERROR: (gcloud.compute.tpus.tpu-vm.describe) NOT_FOUND: Resource was not found")
description = json.loads((folder / "description.json").read_text())
flags = dict(word.partition("=")[::2] for word in words)

if words[3] == "describe":
    print(json.dumps(description))
else:
    everyone = range(len(description["networkEndpoints"]))
    for worker in everyone if flags["--worker"] == "all" else [flags["--worker"]]:
        (home := folder / f"home-{worker}").mkdir(exist_ok=True)
        variables = {
            "HOME": str(home / os.environ.get("USER", "")),
            "TMPDIR": str(home),
            "PATH": os.defpath,
        }
        subprocess.run(["bash", "-c", flags["--command"]], env=variables, cwd=home, check=True)
