"""Matching the collections with a program's tensors."""

import math
from collections.abc import Iterator, Mapping, Sequence

from launcher.trainer.debug.collections import Collection, Mode, plan_collections
from launcher.trainer.debug.settings import DebugSettings
from launcher.trainer.debug.store import Entry
from launcher.trainer.debug.tensors import Tensor, TensorRequest, TensorSummary

ENTRY_BYTES, REDUCTION_BYTES = 60, 22  # beside the name, in a step's file


class Selection:
    def __init__(self, debug: DebugSettings, mode: Mode, tensors: Sequence[Tensor]) -> None:
        self.mode, self._hook = mode, debug.hook
        self.has_tensorboard = bool(debug.hook.export_tensorboard or debug.hook.tensorboard_dir)
        self.tensors = [tensor for tensor in tensors if math.prod(tensor.shape)]
        self._collections = [each for each in plan_collections(debug) if each.saves_anything]
        self._members = [
            [tensor for tensor in self.tensors if each.holds(tensor.name, tensor.home)]
            for each in self._collections
        ]

    def collections(self) -> Iterator[tuple[Collection, list[Tensor]]]:
        return zip(self._collections, self._members, strict=True)

    def notes(self) -> Iterator[str]:
        for collection, members in self.collections():
            if collection.patterns and not members:
                yield (
                    f"debug.collections.{collection.name}: {', '.join(collection.patterns)} "
                    "matches no tensor; docs/debugging.md has their names"
                )

    def due(self, step: int) -> dict[Tensor, list[Collection]]:
        due: dict[Tensor, list[Collection]] = {}
        for collection, members in self.collections():
            for tensor in members if step in collection.steps[self.mode] else ():
                due.setdefault(tensor, []).append(collection)
        return due

    def wish(self, collections: Sequence[Collection]) -> TensorRequest:
        """Histograms are made on the host."""
        needs_value = any(
            each.saves_value or (each.saves_histogram and self.has_tensorboard)
            for each in collections
        )
        return TensorRequest(frozenset(_reductions(collections)), needs_value)

    def entries(
        self, tensor: Tensor, collections: Sequence[Collection], reading: TensorSummary
    ) -> Iterator[Entry]:
        is_apart = self._hook.include_workers == "all"
        for replica, own in (reading.by_replica() if is_apart else {0: reading}).items():
            rows = tensor.shape[:1] if own.replicas is None else own.replicas.shape
            yield Entry(
                tensor.name,
                f"worker_{replica}",
                (*rows, *tensor.shape[1:]),
                [each.name for each in collections],
                {name: own[name] for name in _reductions(collections)},
                own.value if any(each.saves_value for each in collections) else None,
            )

    def bytes_below(self, steps: int) -> int:
        """A tensor in several collections is saved once at a step, so its costliest one counts."""
        most: dict[str, int] = {}
        for each, members in self.collections():
            count = each.steps[self.mode].count_below(steps)
            for tensor in members:
                size = ENTRY_BYTES + len(tensor.name) + REDUCTION_BYTES * len(each.reductions)
                size += (tensor.bytes + ENTRY_BYTES + len(tensor.name)) * each.saves_value
                most[tensor.name] = max(most.get(tensor.name, 0), count * size)
        return sum(most.values())


def _reductions(collections: Sequence[Collection]) -> Mapping[str, None]:
    return dict.fromkeys(name for each in collections for name in each.reductions)
