"""Reading a task's `stream`, shard by shard, from positions that a checkpoint can hold.

Example n of a run comes from shard n % shards. So the order does not depend on who reads.
"""

import base64
import copy
import hashlib
import inspect
import itertools
import logging
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from typing import Any, TypedDict

import jax
import numpy as np

from launcher.errors import InputError, RunError
from launcher.tasks.protocol import BaseTask
from launcher.trainer.data.copies import copied_fields

logger = logging.getLogger(__name__)

COMPARED_EXAMPLES = 8
# The held-out examples are kept in memory.
MAX_HELD_OUT_EXAMPLES, MAX_HELD_OUT_BYTES = 100_000, 2**32


class Position(TypedDict):
    """A place in one shard, in a form that JSON can hold."""

    count: int  # of the examples before it
    state: Any  # the source's own, or None
    ahead: int  # how many of the following examples the digest covers
    digest: str


class Shard:
    """One shard of a split's stream, as an iterator."""

    def __init__(self, task: BaseTask, split: str, shard: int, shards: int, seed: int) -> None:
        seeded = {"seed": seed} if "seed" in inspect.signature(task.stream).parameters else {}
        self._open = lambda: task.stream(split, shard, shards, **seeded)
        self.name = f"shard {shard} of the stream"
        self._iterator: Any = None
        self._start()

    def _start(self, state: Any = None) -> None:
        self.close()
        source = self._open()
        self._source: Any = () if source is None else source
        self.count = 0
        if not isinstance(self._source, Iterable):
            kind = type(self._source).__name__
            raise InputError(f"task: stream() returned a {kind}; return an iterable of examples")
        self._has_state_dict = _has_exact_state_dict(self._source)
        if self._has_state_dict:  # the task may hand the same object out again
            self._source = copy.copy(self._source)
        if state is not None and self._has_state_dict:
            self._source.load_state_dict(state)
        self._iterator = iter(self._source)
        if state is not None and not self._has_state_dict:
            self._iterator.set_state(state)

    def take(self, count: int) -> list[Any]:
        """The next examples, which are fewer if the stream ends.

        They are copies, since a source may fill the same buffer again for its next example.
        """
        examples = [*map(copied_fields, itertools.islice(self._iterator, count))]
        self.count += len(examples)
        return examples

    def take_with_position(self, count: int) -> tuple[list[Any], Position]:
        """The next examples, and the position before them."""
        before, state = self.count, self._state()
        examples = self.take(count)
        return examples, Position(
            count=before, state=state, ahead=len(examples), digest=digest(examples)
        )

    def resume(self, position: Position) -> list[Any]:
        """Go to a position, and take the examples that followed it.

        This goes by the source's own state. If there is none that leads there, it skips examples.
        """
        if position["state"] is not None:
            with suppress(Exception):  # such as a state from another version of its library
                self._start(_from_json(position["state"]))
                self.count = position["count"]
                if digest(examples := self.take(position["ahead"])) == position["digest"]:
                    return examples
            self._start()
        logger.info("skipping %s examples in %s", f"{position['count']:,}", self.name)
        self.count = sum(1 for _ in itertools.islice(self._iterator, position["count"]))
        if digest(examples := self.take(position["ahead"])) != position["digest"]:
            raise RunError(
                f"{self.name} no longer gives what it gave after {position['count']:,} examples; "
                "undo the change to it, or start a new run from this one with task.init_from"
            )
        return examples

    def _state(self) -> Any:
        with suppress(TypeError):  # JSON cannot hold it
            if self._has_state_dict and self.count:
                return _as_json(self._source.state_dict())
            if hasattr(self._iterator, "get_state"):
                return _as_json(self._iterator.get_state())
        return None

    def close(self) -> None:
        getattr(self._iterator, "close", lambda: None)()


def _has_exact_state_dict(source: Any) -> bool:
    """Hugging Face's `shuffle` leaves its buffer out of the state, and would lose what is in it."""

    def has_buffer(stage: Any) -> bool:
        inner = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
        is_buffer = type(stage).__name__ == "BufferShuffledExamplesIterable"
        return is_buffer or any(map(has_buffer, filter(lambda each: each is not None, inner)))

    has_methods = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
    return has_methods and not has_buffer(getattr(source, "_ex_iterable", None))


def _as_json(state: Any) -> Any:
    """Every container is tagged with its type, so that it comes back as it was."""
    if isinstance(state, Mapping):
        return {"dict": [[_as_json(key), _as_json(value)] for key, value in state.items()]}
    if type(state) in (list, tuple):
        return {type(state).__name__: [*map(_as_json, state)]}
    if isinstance(state, bytes):
        return {"bytes": base64.b64encode(state).decode()}
    if isinstance(state, np.ndarray | np.generic):
        return {"array": [_as_json(state.tolist()), state.dtype.str]}
    if isinstance(state, float):
        return {"float": repr(state)}
    if state is None or isinstance(state, int | str):
        return state
    raise TypeError(type(state))


def _from_json(stored: Any) -> Any:
    match stored:
        case {"dict": pairs}:
            return {_from_json(key): _from_json(value) for key, value in pairs}
        case {"list": items}:
            return [*map(_from_json, items)]
        case {"tuple": items}:
            return tuple(map(_from_json, items))
        case {"bytes": text}:
            return base64.b64decode(text)
        case {"array": [values, dtype]}:
            return np.array(_from_json(values), dtype)[()]
        case {"float": text}:
            return float(text)
    return stored


def digest(examples: Iterable[Any]) -> str:
    """Of the examples' text and numbers. Of a large array, only a sample counts."""
    summary = hashlib.blake2b(digest_size=8)
    for leaf in jax.tree.leaves(list(examples), is_leaf=_is_flat_list):
        if isinstance(leaf, np.ndarray | np.generic | jax.Array) and leaf.dtype != object:
            summary.update(np.asarray(leaf).flat[:: max(leaf.size // 256, 1)].tobytes())
        elif isinstance(leaf, list | str | bytes | int | float):
            summary.update(ascii(leaf).encode())
    return summary.hexdigest()


def _is_flat_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], int | float)


def first_examples(task: BaseTask, shards: int, count: int) -> list[Any]:
    """The start of the training stream, once it has shown that a resume could find its place."""

    def opened(shard: int) -> closing[Shard]:
        return closing(Shard(task, "train", shard, shards, seed=0))

    def start_of(shard: int, count: int) -> list[Any]:
        with opened(shard) as alone:
            return alone.take(count)

    def start_beside_another(count: int) -> list[Any]:
        with opened(0) as first, opened(1) as second:
            turns = [(first.take(1), second.take(1)) for _ in range(count)]
        return [example for own, _ in turns for example in own]

    examples = start_of(0, count)
    compared = examples[:COMPARED_EXAMPLES]
    if digest(start_of(0, len(compared))) != digest(compared):
        raise InputError(
            "task: stream() gives other examples at each call, so no run could be repeated or "
            "resumed; make a new iterable at each call, and shuffle with the run's seed, which "
            "stream(self, split, shard, shards, seed) is given"
        )
    is_varied = len({digest([each]) for each in compared}) > 1
    if shards > 1 and is_varied and digest(start_of(1, len(compared))) == digest(compared):
        raise InputError(
            f"task.data_shards={shards}: stream() gives the same examples for shards 0 and 1; give "
            "each its own share, as in files[shard::shards]"
        )
    if shards > 1 and digest(start_beside_another(len(compared))) != digest(compared):
        raise InputError(
            f"task.data_shards={shards}: reading shard 1 of stream() changes what shard 0 gives, "
            "so the data would depend on the hosts; give each call its own files and generator, "
            "such as np.random.default_rng([seed, shard]) in place of np.random.seed()"
        )
    return examples


def held_out_examples(task: BaseTask, limit: int | None) -> list[Any]:
    """All of the held-out stream, or its first `limit` examples. The run's seed plays no part."""
    examples: list[Any] = []
    size = 0
    with closing(Shard(task, "eval", 0, 1, seed=0)) as opened:
        while len(examples) != limit and (taken := opened.take(1)):
            examples += taken
            size += sum(x.nbytes for x in jax.tree.leaves(taken, _is_flat_list) if _is_array(x))
            if not limit and (len(examples) > MAX_HELD_OUT_EXAMPLES or size > MAX_HELD_OUT_BYTES):
                raise InputError(
                    f"task: the held-out stream goes on after {len(examples) - 1:,} examples, "
                    "which are kept in memory; say how many to score with eval.max_examples"
                )
    return examples


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray)
