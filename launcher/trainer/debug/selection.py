"""Which of a program's tensors the collections save at each step, and how many bytes that is."""

import math
from collections.abc import Iterator, Mapping, Sequence

from launcher.config.targets import as_problem
from launcher.trainer.debug.collections import ONLY_IN_TRAINING, Collection, Mode, plan_collections
from launcher.trainer.debug.settings import DebugSettings
from launcher.trainer.debug.store import Entry
from launcher.trainer.debug.tensors import Tensor, TensorRequest, TensorSummary, host_tensors
from launcher.trainer.evaluation import mean_losses
from launcher.trainer.plan.run_plan import RunPlan
from launcher.trainer.plan.schedules import Cadence, estimated_length
from launcher.trainer.runners.protocol import TracedModel
from launcher.trainer.workload import TrainingWorkload, Workload

ENTRY_BYTES, REDUCTION_BYTES = 60, 22  # beside the name, in a step's file


class Selection:
    """The collections of one mode, each with the tensors that it matches."""

    def __init__(self, debug: DebugSettings, mode: Mode, tensors: Sequence[Tensor]) -> None:
        self.mode, self._hook = mode, debug.hook
        self.has_tensorboard = bool(debug.hook.export_tensorboard or debug.hook.tensorboard_dir)
        self.tensors = [tensor for tensor in tensors if math.prod(tensor.shape)]
        self._collections = [each for each in plan_collections(debug) if each.saves_anything]
        self._members = [
            [tensor for tensor in self.tensors if each.holds(tensor.name, tensor.primary)]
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

    def request(self, collections: Sequence[Collection]) -> TensorRequest:
        """What to measure for these collections. A histogram needs the value, on the host."""
        needs_value = any(
            each.saves_value or (each.saves_histogram and self.has_tensorboard)
            for each in collections
        )
        return TensorRequest(frozenset(_reductions(collections)), needs_value)

    def entries(
        self, tensor: Tensor, collections: Sequence[Collection], summary: TensorSummary
    ) -> Iterator[Entry]:
        is_apart = self._hook.include_workers == "all"
        for replica, own in (summary.by_replica() if is_apart else {0: summary}).items():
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
        """Bytes saved in so many steps. Of a tensor's collections only the costliest counts."""
        largest: dict[str, int] = {}
        for each, members in self.collections():
            count = each.steps[self.mode].count_below(steps)
            for tensor in members:
                size = ENTRY_BYTES + len(tensor.name) + REDUCTION_BYTES * len(each.reductions)
                size += (tensor.bytes + ENTRY_BYTES + len(tensor.name)) * each.saves_value
                largest[tensor.name] = max(largest.get(tensor.name, 0), count * size)
        return sum(largest.values())


def _reductions(collections: Sequence[Collection]) -> Mapping[str, None]:
    return dict.fromkeys(name for each in collections for name in each.reductions)


def tensors_of(plan: RunPlan, traced: TracedModel, mode: Mode) -> list[Tensor]:
    """All tensors that the debugger can see, in the order in which a step uses them."""
    names = [*mean_losses(*[dict.fromkeys(traced.loss_names, 0.0)] * 2)]
    names += ["learning_rate", "loss_scale"] * (mode == "TRAIN")
    on_host = list(host_tensors(names).values())
    with as_problem(f"task._target_={plan.config.task.target}"):
        on_device = traced.tensors(mode == "TRAIN")
    backward = [each for each in on_device if each.primary in ONLY_IN_TRAINING]
    return [*on_device[: len(on_device) - len(backward)], *on_host, *backward]


def tensor_bytes(plan: RunPlan, traced: TracedModel, workload: Workload | None = None) -> int:
    """Estimated bytes that the debugger saves in a run.

    Without a workload the data's size is unknown: an epoch is guessed, and an evaluation is taken
    to be one batch.
    """
    config, batches = plan.config, int(plan.config.eval.max_examples != 0)
    if not config.debug.saves:
        return 0
    if workload:
        held_out = workload.evaluator.size if workload.evaluator else 0
        batches = math.ceil(held_out / workload.plan.layout.batch.global_size)
    steps: dict[Mode, int] = {"PREDICT": batches * config.inference.passes}
    if not plan.is_inference:
        length = estimated_length(config)
        if isinstance(workload, TrainingWorkload):
            length = workload.schedules.length
        periods = Cadence.of(config.eval, length).periods
        evaluations = math.ceil(length.steps / min(periods, default=length.steps))
        steps = {"TRAIN": length.steps, "EVAL": batches * evaluations}
    return sum(
        Selection(config.debug, mode, tensors_of(plan, traced, mode)).bytes_below(count)
        for mode, count in steps.items()
    )
