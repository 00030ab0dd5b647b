"""The tensors of a step: their names, what may be asked of them, and the answers."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from launcher.trainer.debug import reductions as figures


@dataclass(frozen=True)
class Tensor:
    name: str
    home: str  # the built-in collection that holds it
    shape: tuple[int, ...]  # of an input or output, this starts with the global batch
    dtype: np.dtype[Any]
    is_trained: bool = False

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class TensorRequest:
    figures: frozenset[str] = frozenset()
    value: bool = False

    def __or__(self, other: "TensorRequest") -> "TensorRequest":
        return TensorRequest(self.figures | other.figures, self.value or other.value)

    def __bool__(self) -> bool:
        return bool(self.figures or self.value)


@dataclass(frozen=True)
class TensorSummary:
    """An input or output has a figure for each example, and any other tensor has one."""

    pieces: Mapping[str, np.ndarray]
    value: np.ndarray | None = None
    replicas: np.ndarray | None = None  # which one each example ran on

    @classmethod
    def of(cls, value: np.ndarray, wish: TensorRequest) -> "TensorSummary":
        return cls(figures.on_host(wish.figures, value), value if wish.value else None)

    def __getitem__(self, figure: str) -> float:
        return figures.combined(figure, self.pieces)

    def by_replica(self) -> dict[int, "TensorSummary"]:
        if self.replicas is None:
            return {0: self}
        return {int(n): self._rows(self.replicas == n) for n in np.unique(self.replicas)}

    def _rows(self, chosen: np.ndarray) -> "TensorSummary":
        assert self.replicas is not None
        pieces = {name: each[chosen] for name, each in self.pieces.items()}
        value = None if self.value is None else self.value[chosen]
        return TensorSummary(pieces, value, self.replicas[chosen])


Wishes = Mapping[str, TensorRequest]
Readings = dict[str, TensorSummary]


def parameter_name(name: str) -> str:
    """SageMaker's patterns look for the word weight or bias, which `kernel` or `scale` lack."""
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
