"""Turning a host's shards of a stream into steps, and ending them together with other hosts."""

from collections.abc import Generator, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from launcher.errors import RunError
from launcher.trainer.data.feeder import prefetched
from launcher.trainer.data.splits import StreamSplit
from launcher.trainer.data.streams import Position, Shard
from launcher.workers.process_group import ProcessGroup

# Stands for a stream's number of examples, which nobody knows.
ENDLESS = 2**62


@dataclass(frozen=True)
class StepRows:
    """What this host reads for one step."""

    examples: dict[int, Any]  # by their number in the whole run
    positions: dict[int, Position]  # by shard, before these examples
    is_whole: bool


class StreamFeed:
    """Reads one step further than it is asked to, so that the last step is known as the last."""

    def __init__(
        self,
        split: StreamSplit,
        own_shards: Iterable[int],
        global_batch: int,
        seed: int,
        process_group: ProcessGroup,
    ) -> None:
        self._split, self._own_shards, self._global_batch = split, list(own_shards), global_batch
        self._seed, self._process_group = seed, process_group
        self._steps: dict[int, StepRows] = {}
        self._saved: Mapping[str, Position] = {}
        self.end: int | None = None  # the number of whole steps in the stream, once that is known

    def __getitem__(self, number: int) -> Any:
        return self._steps[number // self._global_batch].examples[number]

    def __len__(self) -> int:
        return ENDLESS

    def restore(self, positions: Mapping[str, Position] | None) -> None:
        if positions is None:
            raise RunError(
                "the checkpoint was made before the task had a stream(); undo the change, or "
                "start a new run from this one with task.init_from"
            )
        self._saved = positions

    def positions(self, done: int) -> dict[str, Position]:
        """Every shard's position after so many steps. All processes must call it."""
        own = self._steps[done].positions if done in self._steps else None
        if None in (gathered := self._process_group.all_gather(own)):
            return dict(self._saved)  # nothing has been read in this attempt
        return {str(shard): x for positions in gathered for shard, x in (positions or {}).items()}

    def calls(self, calls: Iterable[range], ahead: int) -> Generator[range, None, None]:
        """The host calls, each once its examples have been read, and up to the stream's end."""
        self._steps, self.end = {}, None
        with ExitStack() as stack:
            task, count = self._split.task, self._split.shards
            shards = {
                shard: stack.enter_context(closing(Shard(task, "train", shard, count, self._seed)))
                for shard in self._own_shards
            }

            def read(steps: range) -> int:
                """Returns the first step that this host cannot fill, or has not read."""
                for step in range(steps.start, steps.stop + 1):
                    if step not in self._steps:
                        self._steps[step] = self._read(shards, step)
                    if not self._steps[step].is_whole:
                        return step
                return steps.stop + 1

            for steps, own in stack.enter_context(closing(prefetched(read, calls, 1, ahead))):
                if (end := min(self._process_group.all_gather(own))) <= steps.stop:
                    self.end = end
                    yield from filter(None, [range(steps.start, end)])
                    return
                yield steps

    def forget_before(self, step: int) -> None:
        for old in [each for each in list(self._steps) if each < step]:
            del self._steps[old]

    def _read(self, shards: Mapping[int, Shard], step: int) -> StepRows:
        first, count = step * self._global_batch, self._split.shards
        examples: dict[int, Any] = {}
        positions, is_whole = {}, True
        for number, shard in shards.items():
            own = range(first + (number - first) % count, first + self._global_batch, count)
            if not self._steps and (position := self._saved.get(str(number))):
                taken = shard.resume(position)
                taken += shard.take(len(own) - len(taken))  # if it had ended there, and has grown
            else:
                taken, position = shard.take_with_position(len(own))
            examples.update(zip(own, taken, strict=False))
            positions[number], is_whole = position, is_whole and len(taken) == len(own)
        return StepRows(examples, positions, is_whole)
