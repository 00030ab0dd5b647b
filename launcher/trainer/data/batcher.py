"""Building the blocks of rows that this process's hosts produce."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np

from launcher.errors import InputError, refuse
from launcher.tasks.protocol import Example, Task, overrides
from launcher.trainer.data.fields import Routed, conform, route, stack, unknown_fields
from launcher.trainer.data.order import DataOrder
from launcher.trainer.data.splits import Split, Stream, copied_fields
from launcher.trainer.plan.infeed import InfeedPlan
from launcher.trainer.plan.layout import Layout
from launcher.trainer.runners.protocol import Batch, Core

Blocks = dict[Core, Batch]


class Batcher:
    """Builds the blocks of rows that some hosts produce.

    A row's content and dropout key follow from its place in the global batch, and travel with it.
    So it does not matter which host builds it, or which device gets it.
    """

    def __init__(
        self,
        task: Task,
        passthrough: Collection[str],
        layout: Layout,
        hosts: Sequence[int],
        first: Example,
    ) -> None:
        self._task, self._passthrough, self._layout, self._hosts = task, passthrough, layout, hosts
        self._like: Example | None = None
        refuse(unknown_fields(first, passthrough))
        self._shows_examples = any(overrides(task, x) for x in ("lookup", "counts", "collate"))
        self._count_names = list(task.counts(self._route(first).on_host))
        rows = [self._route(first) for _ in range(layout.infeed.rows_per_producer)]
        batch = self._batch(
            layout.infeed, rows, np.zeros((len(rows), 2), np.uint32), [True] * len(rows)
        )
        self.example: Batch = jax.tree.map(lambda leaf: leaf[0], batch)
        self._like = self.example.fields

    def for_hosts(self, hosts: Sequence[int]) -> Self:
        other = copy.copy(self)
        other._hosts = hosts
        return other

    def for_training(self, split: Split, order: DataOrder, steps: range) -> Blocks:
        """The blocks of one host call. A short call is padded with steps that the device skips."""
        each_step = [self._for_step(split, order, step) for step in steps]
        each_step += each_step[-1:] * (self._layout.batch.device_iterations - len(steps))
        return _stacked(each_step)

    def for_evaluation(self, split: Split, indices: range) -> tuple[dict[int, Example], Blocks]:
        """The host's side of the examples that were built here, by index, and their blocks."""
        examples = {}

        def row(place: int) -> Routed:
            # The seed plays no part, so that all runs are scored on the same masked words.
            index = indices[min(place, len(indices) - 1)]
            routed = self._route(split.example(index, [Stream.EVALUATE, index]))
            examples[index] = copied_fields(routed.on_host)  # `score` may change it
            return routed

        places = np.arange(self._layout.batch.global_size)
        keys = np.stack([np.zeros_like(places), indices.start + places], axis=1).astype(np.uint32)
        blocks = self._blocks(self._layout.evaluation_infeed, row, keys, places < len(indices))
        return examples, _stacked([blocks])

    def unnarrowed(self, split: Split, indices: Sequence[int]) -> Iterator[Example]:
        """Batches of these examples' fields, still in the types that the task gives them."""

        def fed(index: int) -> Example:
            return self._route(split.example(index, [Stream.EVALUATE, index])).fed

        if not overrides(self._task, "collate"):
            yield stack([*map(fed, indices)])
            return
        plan = self._layout.infeed
        for start in range(0, len(indices), plan.rows_per_producer):
            rows = [fed(indices[(start + n) % len(indices)]) for n in range(plan.rows_per_producer)]
            collated = self._task.collate(rows, plan.blocks_per_producer)
            yield from collated if isinstance(collated, list | tuple) else [collated]

    def _for_step(self, split: Split, order: DataOrder, step: int) -> Blocks:
        def row(place: int) -> Routed:
            entropy = [Stream.AUGMENT, order.seed, step, place]
            return self._route(split.example(int(indices[place]), entropy))

        split, indices = split.for_epoch(step // order.steps_per_epoch), order.indices(step)
        words = np.random.SeedSequence([Stream.DROPOUT, order.seed, step])
        keys = words.generate_state(2 * len(indices)).reshape(-1, 2)
        return self._blocks(self._layout.infeed, row, keys, np.ones(len(indices), bool))

    def _route(self, example: Example) -> Routed:
        """Split an example into its fields for the device and for the host.

        The task gets a copy, since it may change what it is shown.
        """
        own = copied_fields(example) if self._shows_examples else example
        return route(self._task, own, self._passthrough)

    def _blocks(
        self, plan: InfeedPlan, row: Callable[[int], Routed], keys: np.ndarray, mask: np.ndarray
    ) -> Blocks:
        batch, blocks = self._layout.batch, {}
        for producer in set(plan.producers) & set(self._hosts):
            micro_steps = []
            for start in range(0, batch.global_size, batch.rows_per_micro_step):
                places = [start + place for place in plan.places(producer)]
                rows = [row(place) for place in places]
                micro_steps.append(self._batch(plan, rows, keys[places], mask[places]))
            built = _stacked(micro_steps)
            for enqueue in plan.enqueues:
                if enqueue.producer == producer:
                    blocks[enqueue.host, enqueue.ordinal] = _cut(
                        built, *enqueue.rows, plan.block_rows
                    )
        return blocks

    def _batch(self, plan: InfeedPlan, rows: list[Routed], keys: np.ndarray, mask: Any) -> Batch:
        counts = [self._task.counts(row.on_host) for row in rows]
        by_loss = {
            name: np.array([each[name] for each in counts], np.float32)
            for name in self._count_names
        }
        return Batch(self._fields(plan, [row.fed for row in rows]), by_loss, keys, np.array(mask))

    def _fields(self, plan: InfeedPlan, examples: list[Example]) -> Example:
        if not overrides(self._task, "collate"):
            return conform(stack(examples), len(examples), self._like)
        shards = plan.blocks_per_producer
        collated = self._task.collate(examples, shards)
        if not isinstance(collated, list | tuple):
            return conform(collated, len(examples), self._like)
        if plan.kind not in ("per_host", "per_core"):
            raise InputError(
                f"infeed={plan.kind}: cannot take the sharded batches that collate() returns; use "
                "infeed=per_host or per_core"
            )
        if len(collated) != shards:
            raise InputError(
                f"task: collate() returned {len(collated)} shards, and this host feeds {shards} "
                f"devices; return {shards}, with {plan.block_rows} rows each"
            )
        first = conform(collated[0], plan.block_rows, self._like)
        like = jax.tree.map(lambda leaf: leaf[0], first)
        rest = [conform(shard, plan.block_rows, like) for shard in collated[1:]]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), first, *rest)


def _stacked(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def _cut(batch: Batch, start: int, stop: int, rows: int) -> Batch:
    block = jax.tree.map(lambda leaf: leaf[:, start:stop], batch)
    if (missing := rows - (stop - start)) == 0:
        return block
    # Zeros also mark the padding as not real.
    return jax.tree.map(
        lambda x: np.pad(x, [(0, 0), (0, missing)] + [(0, 0)] * (x.ndim - 2)), block
    )
