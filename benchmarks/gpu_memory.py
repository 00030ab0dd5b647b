"""The memory of BERT-large in each execution mode, as the GPU compiler reports it for eight H100s.

It prints the table of docs/layouts.md, and needs the gpu-compiler extra and no GPU.
"""

import json
import subprocess

from timing import LAUNCHER, SMALL_TASK, sized

COMMAND = "plan --compile experiment=bert_large hardware=gpu_h100 hardware.devices_per_host=8"
ROWS = (
    "",
    "hardware.deterministic=false",
    "execution_mode.recompute=true",
    "execution_mode.offload_optimizer=true",
    "execution_mode=pipeline",
    "execution_mode=fsdp",
    "execution_mode=phased",
)


def main():
    print("| Overrides | GiB per GPU | Of the first row | GiB on the host |\n|---|---|---|---|")
    first = None
    for overrides in sized(ROWS, short=ROWS[:1]):
        words = f"{COMMAND} --json {overrides}".split()
        plan = json.loads(subprocess.check_output([*LAUNCHER, *words, *SMALL_TASK]))
        peak, host = (plan[f"{name}_memory_bytes"] / 2**30 for name in ("peak", "host"))
        first = first or peak
        name, on_host = f"`{overrides}`" if overrides else "none", f"{host:.2f}" if host else ""
        print(f"| {name} | {peak:.2f} | {peak / first:.2f} | {on_host} |", flush=True)


main()
