"""The tensors of a step: their names, what may be asked of them, and the answers."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from launcher.trainer.debug.reductions import combined, on_host


@dataclass(frozen=True)
class Tensor:
    name: str
    primary: str  # the built-in collection that it belongs to, such as weights
    shape: tuple[int, ...]  # of an input or output, this starts with the global batch
    dtype: np.dtype[Any]
    is_trained: bool = False

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class TensorRequest:
    """What to measure of a tensor: these reductions, and perhaps its whole value."""

    reductions: frozenset[str] = frozenset()
    value: bool = False

    def __or__(self, other: "TensorRequest") -> "TensorRequest":
        return TensorRequest(self.reductions | other.reductions, self.value or other.value)

    def __bool__(self) -> bool:
        return bool(self.reductions or self.value)


@dataclass(frozen=True)
class TensorSummary:
    """What was measured of a tensor. An input or output is reduced for each example by itself."""

    pieces: Mapping[str, np.ndarray]
    value: np.ndarray | None = None
    replicas: np.ndarray | None = None  # which one each example ran on

    @classmethod
    def of(cls, value: np.ndarray, request: TensorRequest) -> "TensorSummary":
        return cls(on_host(request.reductions, value), value if request.value else None)

    def __getitem__(self, reduction: str) -> float:
        return combined(reduction, self.pieces)

    def by_replica(self) -> dict[int, "TensorSummary"]:
        if self.replicas is None:
            return {0: self}
        return {int(n): self._rows(self.replicas == n) for n in np.unique(self.replicas)}

    def _rows(self, chosen: np.ndarray) -> "TensorSummary":
        assert self.replicas is not None
        pieces = {name: each[chosen] for name, each in self.pieces.items()}
        value = None if self.value is None else self.value[chosen]
        return TensorSummary(pieces, value, self.replicas[chosen])


TensorRequests = Mapping[str, TensorRequest]
TensorSummaries = dict[str, TensorSummary]


def parameter_name(name: str) -> str:
    """The name, with `.weight` added unless it has a word that SageMaker's patterns look for."""
    return name if "weight" in name or "bias" in name else f"{name}.weight".lstrip(".")


def gradient_name(name: str) -> str:
    return f"gradient/{parameter_name(name)}"


def output_name(block: str, number: int) -> str:
    return f"{block}_output_{number}"


def with_numbers_in_order(name: str) -> str:
    """A sort key by which layers.2 precedes layers.10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(6), name)


def host_tensors(names: Iterable[str]) -> dict[str, Tensor]:
    """The numbers that the host has anyway, by their names in metrics.jsonl."""
    scalar = np.dtype(np.float32)
    return {
        name: Tensor(output_name(name, 0), "losses", (), scalar)
        if name.endswith("loss")
        else Tensor(f"scalar/{name}", "metrics", (), scalar)
        for name in names
    }
