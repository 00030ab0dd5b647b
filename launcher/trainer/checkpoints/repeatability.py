"""What decides a run's last bits beside its config, and the note for a resume where it differs."""

import importlib.metadata
import os
import platform
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from launcher.trainer.plan.layout import Layout

LIBRARIES = ("jax", "jaxlib", "libtpu", "optax", "equinox", "flax", "numpy")


def conditions(layout: Layout) -> dict[str, str]:
    """The present conditions, each under the name that the note gives it."""
    machine, batch, placement = layout.machine, layout.batch, layout.placement
    mode = [layout.mode, layout.schedule, "recompute" if layout.recompute else None]
    kind = jax.local_devices()[0].device_kind if machine.backend.uses_xla else machine.kind
    found = {
        "the execution mode": " ".join(filter(None, mode)),
        "the number of stages": str(placement.stages),
        "the size of a tensor group": str(layout.tensor),
        "the length buckets": str(list(layout.length_buckets)),
        "micro batch x accumulation x replicas": (
            f"{batch.micro} x {batch.accumulation} x {batch.replicas}"
        ),
        "hosts x devices": f"{machine.hosts} x {machine.devices_per_host} {kind}",
        "XLA_FLAGS": " ".join(sorted(os.environ.get("XLA_FLAGS", "").split())) or "none",
    }
    if machine.platform == "cpu":
        # XLA splits sums over as many threads as there are cores, and picks instructions by model.
        found["the number of cores"] = str(len(os.sched_getaffinity(0)))
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        found["the processor"] = model[1] if model else platform.machine()
    for name in LIBRARIES:
        for library in importlib.metadata.distributions(name=name):
            found.setdefault(f"the version of {name}", library.version)
    return found


def after_resume(saved: Mapping[str, Any], now: Mapping[str, str], done: int) -> dict[str, Any]:
    """The record for the next checkpoints. Its notes cover every resume so far."""
    before, notes = saved.get("conditions", {}), list(saved.get("notes", ()))
    changes = [
        f"{name} changed from {before[name]} to {value}"
        for name, value in now.items()
        if before.get(name, value) != value
    ]
    if changes:
        notes.append(
            f"not bit-identical to an unbroken run: at the resume after {done:,} steps, "
            + "; ".join(changes)
        )
    return {"conditions": dict(now), "notes": notes}
