"""Building the blocks of rows that this process's hosts produce."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np

from launcher.config.values import leaves
from launcher.errors import InputError, refuse
from launcher.tasks.protocol import BaseTask, Example, overrides
from launcher.trainer.data.copies import copied_fields
from launcher.trainer.data.fields import Routed, conform, route, stack, unknown_fields
from launcher.trainer.data.order import DataOrder
from launcher.trainer.data.splits import Split, Stream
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
        task: BaseTask,
        passthrough: Collection[str],
        layout: Layout,
        hosts: Sequence[int],
        first: Example,
        has_step: bool = False,
    ) -> None:
        self._has_step = has_step
        self._task, self._passthrough, self._layout, self._hosts = task, passthrough, layout, hosts
        self._like: Example | None = None
        refuse(unknown_fields(first, passthrough))
        self._shows_examples = any(overrides(task, x) for x in ("lookup", "counts", "collate"))
        self._count_names = list(task.counts(self._route(first).on_host))
        rows = [self._route(first) for _ in range(layout.infeed.rows_per_producer)]
        keys = np.zeros((len(rows), 2), np.uint32)
        batch = self._batch(layout.infeed, rows, keys, [True] * len(rows), step=0)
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

    def for_evaluation(
        self, split: Split, indices: range, step: int = 0
    ) -> tuple[dict[int, Example], Blocks]:
        """The host's side of the examples that were built here, by index, and their blocks.

        The data's first examples fill the last batch up, so that its last group is a whole one.
        """
        examples = {}

        def row(place: int) -> Routed:
            index = (indices.start + place) % indices.stop
            # The seed plays no part, so that all runs are scored on the same masked words.
            routed = self._route(split.example(index, [Stream.EVALUATE, index]))
            if place < len(indices):
                examples[index] = copied_fields(routed.on_host)  # `score` may change it
            return routed

        places = np.arange(self._layout.batch.global_size)
        keys = np.stack([np.zeros_like(places), indices.start + places], axis=1).astype(np.uint32)
        mask = places < len(indices)
        blocks = self._blocks(self._layout.evaluation_infeed, row, keys, mask, step)
        return examples, _stacked([blocks])

    def joined(self, blocks: Blocks) -> Batch:
        """The first step of every host's blocks, as one global batch in the order of the data."""
        infeed, assignment = self._layout.infeed, self._layout.machine.assignment
        arrived = [blocks[core] for replica in assignment for core in replica if core in blocks]
        rows = jax.tree.map(lambda *parts: np.concatenate(parts, axis=2)[0], *arrived)
        columns = np.flatnonzero(rows.mask[0])[np.argsort(infeed.places_by_replica(assignment))]
        return jax.tree.map(lambda leaf: np.concatenate(leaf[:, columns]), rows)

    def alone(self, split: Split, index: int) -> Batch:
        """A batch of one example."""
        infeed = self._layout.infeed
        rows = [
            self._route(split.example(index, [Stream.EVALUATE, index]))
        ] * infeed.rows_per_producer
        keys = np.zeros((len(rows), 2), np.uint32)
        return jax.tree.map(lambda x: x[:1], self._batch(infeed, rows, keys, [True] * len(rows), 0))

    def unnarrowed(self, split: Split, indices: Sequence[int]) -> Iterator[Example]:
        """Batches of these examples' fields, still in the types that the task gives them."""
        if not overrides(self._task, "collate"):
            yield stack([self._fed(split, index) for index in indices])
            return
        rows = self._layout.infeed.rows_per_producer
        for start in range(0, len(indices), rows):
            own = [indices[(start + n) % len(indices)] for n in range(rows)]
            yield from self._collated(split, own)

    def dependent_fields(self, split: Split) -> list[str]:
        """The fields in which a row from `collate` depends on its neighbours, or on chance."""

        def by_name(indices: list[int]) -> dict[str, np.ndarray]:
            shards = [dict(leaves(each)) for each in self._collated(split, indices)]
            return {name: np.concatenate([each[name] for each in shards]) for name in shards[0]}

        def are_alike(one: np.ndarray, other: np.ndarray) -> bool:
            tolerance = 1e-5 if one.dtype.kind == "f" else 0
            return one.shape == other.shape and np.allclose(one, other, tolerance, 0, True)

        if not overrides(self._task, "collate"):
            return []
        indices = [n % len(split) for n in range(max(self._layout.infeed.rows_per_producer, 2))]
        try:
            together = by_name(indices)
            alone = {row: by_name([indices[row]] * len(indices)) for row in (0, -1)}
            return [
                name
                for name, array in together.items()
                if not all(are_alike(array[row], own[name][0]) for row, own in alone.items())
            ]
        except Exception:
            return []  # the run reports a bad batch when it gets there, with more to go by

    def _fed(self, split: Split, index: int) -> Example:
        return self._route(split.example(index, [Stream.EVALUATE, index])).fed

    def _collated(self, split: Split, indices: Sequence[int]) -> Sequence[Example]:
        rows = [self._fed(split, index) for index in indices]
        collated = self._task.collate(rows, self._layout.infeed.blocks_per_producer)
        return collated if isinstance(collated, list | tuple) else [collated]

    def _for_step(self, split: Split, order: DataOrder, step: int) -> Blocks:
        def row(place: int) -> Routed:
            entropy = [Stream.AUGMENT, order.seed, step, place]
            return self._route(split.example(int(indices[place]), entropy))

        split, indices = split.for_epoch(step // order.steps_per_epoch), order.indices(step)
        words = np.random.SeedSequence([Stream.DROPOUT, order.seed, step])
        keys = words.generate_state(2 * len(indices)).reshape(-1, 2)
        return self._blocks(self._layout.infeed, row, keys, np.ones(len(indices), bool), step)

    def _route(self, example: Example) -> Routed:
        """Split an example into its fields for the device and for the host.

        The task gets a copy, since it may change what it is shown.
        """
        own = copied_fields(example) if self._shows_examples else example
        return route(self._task, own, self._passthrough)

    def _blocks(
        self, plan: InfeedPlan, row: Callable[[int], Routed], keys: np.ndarray, mask: Any, step: int
    ) -> Blocks:
        batch, blocks = self._layout.batch, {}
        for producer in set(plan.producers) & set(self._hosts):
            micro_steps = []
            for start in range(0, batch.global_size, batch.rows_per_micro_step):
                places = [start + place for place in plan.places(producer)]
                rows = [row(place) for place in places]
                micro_steps.append(self._batch(plan, rows, keys[places], mask[places], step))
            built = _stacked(micro_steps)
            for enqueue in plan.enqueues:
                if enqueue.producer == producer:
                    blocks[enqueue.host, enqueue.ordinal] = _cut(
                        built, *enqueue.rows, plan.block_rows
                    )
        return blocks

    def _batch(
        self, plan: InfeedPlan, rows: list[Routed], keys: np.ndarray, mask: Any, step: int
    ) -> Batch:
        counts = [self._task.counts(row.on_host) for row in rows]
        by_loss = {
            name: np.array([each[name] for each in counts], np.float32)
            for name in self._count_names
        }
        fields = self._fields(plan, [row.fed for row in rows])
        steps = np.full(len(rows), step, np.int32) if self._has_step else None
        return Batch(fields, by_loss, keys, np.array(mask), steps)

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
