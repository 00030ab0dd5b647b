"""The memory of the large decoders, compiled for H100s. Each is also lowered for a TPU slice."""

import json
import subprocess
import sys

from timing import LAUNCHER, sized

COMMON = ["task=causal_lm", "task.data=generated", "precision=bfloat16", "execution_mode=fsdp"]
COMMON += [f"task.sequence_length={sized(8192, short=128)}", "batch.micro=1"]
H100S = ["hardware=gpu_h100", "hardware.devices_per_host=8"]
# The size, the number of devices, and the size of a tensor group.
CASES = sized([("8b", 8, 1), ("8b", 8, 4), ("70b", 64, 1), ("70b", 64, 8)], short=[("tiny", 8, 2)])


def words_for(size, tensor):
    return [*COMMON, f"task/model=llama_{size}", f"execution_mode.tensor={tensor}"]


def lower_for_a_tpu(size, devices, tensor):
    """On virtual devices, in a process of its own, since their number is fixed."""
    import dataclasses

    import jax

    from launcher.experiment.origin import Origin
    from launcher.launch.points import Planner
    from launcher.trainer.data.task_data import data_for_shapes
    from launcher.trainer.runners.xla.devices import make_mesh
    from launcher.trainer.tracing import trace

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", int(devices))
    topology = {"8": "2x2x2", "64": "4x4x4"}[devices]
    hardware = ["hardware=tpu_v5p_8", f"hardware.topology={topology}", "infeed=single_host"]
    plan = Planner(Origin(".")).plan([*words_for(size, tensor), *hardware])
    mesh = make_mesh(dataclasses.replace(plan.layout.machine, is_simulated=True), jax.devices())
    traced = trace(plan, data_for_shapes(plan), mesh)[1].traced
    for step in ("initialize", "evaluate", "train"):
        text = traced[step].lower(lowering_platforms=("tpu",)).as_text()
    assert "splash" in text


if sys.argv[1:]:
    lower_for_a_tpu(*sys.argv[1:])
    sys.exit()
print("| Model | H100s | Tensor | GiB of state per GPU | GiB at the peak | Of the limit |")
for size, devices, tensor in CASES:
    words = [*words_for(size, tensor), *H100S, f"hardware.hosts={devices // 8}"]
    found = json.loads(subprocess.check_output([*LAUNCHER, "plan", "--compile", "--json", *words]))
    short = ["--short"] * sized(0, short=1)
    subprocess.run([sys.executable, __file__, *short, size, str(devices), str(tensor)], check=True)
    state, peak = found["state_bytes"], found["peak_memory_bytes"]
    figures = f"{state / 2**30:.1f} | {peak / 2**30:.1f} | {peak / found['memory_limit_bytes']:.2f}"
    print(f"| `llama_{size}` | {devices} | {tensor} | {figures} |", flush=True)
