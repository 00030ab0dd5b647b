"""The requests that only the trainer's worker answers, and what its replies hold."""

from dataclasses import dataclass
from pathlib import Path

from launcher.config.values import format_bytes
from launcher.trainer.plan.auto_layout import Measured
from launcher.workers.requests import Request


@dataclass(frozen=True)
class Compile(Request):
    """Compile the train step and report its memory."""


@dataclass(frozen=True)
class Export(Request):
    """Write saved weights as a model. One in ONNX takes so many rows."""

    weights: Path
    target: Path
    rows: int
    format: str = "onnx"


@dataclass(frozen=True)
class MemoryReport:
    """The memory that the main step needs on each device."""

    peak_memory_bytes: int
    memory_limit_bytes: int
    host_memory_bytes: int
    parameters: int  # of the whole model
    is_lower_bound: bool = False
    is_compiled: bool = True
    tensor_bytes: int = 0  # on the disk, of what the debugger saves
    state_bytes: int = 0  # of the weights and the optimizer's state; 0 if that is not known

    def __str__(self) -> str:
        peak, limit, host = map(
            format_bytes,
            (self.peak_memory_bytes, self.memory_limit_bytes, self.host_memory_bytes),
        )
        text = f"{'at least ' * self.is_lower_bound}{peak} of {limit} per device"
        text += "" if self.is_compiled else "; lowered and checked, and with no SDK not compiled"
        return text + (f", and {host} on its host" if self.host_memory_bytes else "")

    @property
    def fits(self) -> bool:
        return self.peak_memory_bytes <= self.memory_limit_bytes


@dataclass(frozen=True)
class Checked:
    """Estimated bytes on disk of one checkpoint and of all saved tensors, and the model's size."""

    checkpoint: int
    tensors: int  # all that the debugger saves
    measured: Measured | None = None  # where the layout is the launcher's to choose
