"""The state as a mode lays it out on the devices. No process touches another's shards."""

import dataclasses
import functools
import mmap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from launcher.config.task import LAYERS
from launcher.trainer.checkpoints.pieces import Index, Pieces, Shape
from launcher.trainer.runners.parameters import STATE
from launcher.trainer.runners.xla.modes.mode import CORE, PADDING, Mode, belongs_on_host
from launcher.trainer.runners.xla.optimizers import EMA
from launcher.trainer.runners.xla.state import State, map_parts

MIN_MAPPED_BYTES = 2**20


class Storage:
    """Converts between the plain state and the laid-out one, whose stack may have padding."""

    def __init__(self, mode: Mode, mesh: Mesh) -> None:
        self._mode, self._mesh = mode, mesh
        self.everywhere = NamedSharding(mesh, P())

    def shapes(self, plain: State) -> State:
        mode = self._mode
        return State(
            self._shapes_by_part(plain.trained, mode.has_weights_on_host),
            self._shapes_by_part(plain.frozen, mode.has_weights_on_host),
            self._shapes_by_part(plain.optimizer, mode.layout.offload_optimizer),
            *jax.tree.map(
                self.shape_everywhere, (plain.loss_scale, plain.model_state, plain.averaged_state)
            ),
        )

    def _shapes_by_part(self, plain: dict[str, Any], is_on_host: bool) -> dict[str, Any]:
        def stored(path: Any, leaf: Any, spec: P) -> jax.ShapeDtypeStruct:
            is_stack = path[0].key == LAYERS
            shape = (len(self._mode.slots), *leaf.shape[1:]) if is_stack else leaf.shape
            memory = "pinned_host" if is_on_host and belongs_on_host(shape[is_stack:]) else None
            sharding = NamedSharding(self._mesh, spec, memory_kind=memory)
            return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=sharding)

        return jax.tree.map_with_path(stored, plain, self._mode.specs(plain))

    def shape_everywhere(self, leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=self.everywhere)

    def padded(self, part: str | None, array: np.ndarray) -> np.ndarray:
        """A stack with padding layers. They repeat a real one, so their results stay finite."""
        return array[self._mode.slots] if self._is_padded(part) else array

    def unpadded(self, part: str | None, array: Any) -> Any:
        return array[self._mode.slots != PADDING] if self._is_padded(part) else array

    def padded_in_a_trace(self, plain: State) -> State:
        def pad(part: str, array: jax.Array) -> jax.Array:
            if not self._is_padded(part):
                return array
            return self.within_layers(self.within_layers(array)[self._mode.slots])

        trained, frozen, optimizer = (
            map_parts(pad, each) for each in (plain.trained, plain.frozen, plain.optimizer)
        )
        return plain._replace(trained=trained, frozen=frozen, optimizer=optimizer)

    def within_layers(self, stack: jax.Array) -> jax.Array:
        """In a trace: a stack of which each device has a slice of every layer.

        Picking layers from that needs no copy of the whole.
        """
        even = [n for n in range(1, stack.ndim) if stack.shape[n] % self._mesh.shape[CORE] == 0]
        spec = P(*[None] * max(even, key=stack.shape.__getitem__), CORE) if even else P()
        return jax.lax.with_sharding_constraint(stack, NamedSharding(self._mesh, spec))

    def load(self, part: str | None, plain: Any, stored: jax.ShapeDtypeStruct) -> jax.Array:
        """Lay out a plain array, which may be one that is read as it is sliced."""

        def shard(index: Index) -> np.ndarray:
            if not self._is_padded(part):
                return plain[index]
            slots = self._mode.slots[index[0]]
            slots = np.where(slots == PADDING, max(slots[0], 0), slots)
            return plain[(slice(slots.min(), slots.max() + 1), *index[1:])][slots - slots.min()]

        return _from_shards(stored, shard)

    def with_given_weights(self, state: State, given: Mapping[str, Any]) -> State:
        """The laid-out state, with these tensors in place of its weights of the same full names."""

        def overwrite(part: str, name: str, array: jax.Array) -> jax.Array:
            def shard(index: Index) -> np.ndarray:
                values = np.array(
                    next(x.data for x in array.addressable_shards if x.index == index)
                )
                if part != LAYERS:
                    values[...] = given[names[0]][index]
                for row, slot in enumerate(self._mode.slots[index[0]] if part == LAYERS else ()):
                    if names[slot] in given:
                        values[row] = given[names[slot]][index[1:]]
                return values

            names = self._mode.parameters.full_names(part, name)
            if given.keys().isdisjoint(names):
                return array
            replacement = _from_shards(array, shard)
            array.delete()
            return replacement

        def in_part(part: str, arrays: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
            return {name: overwrite(part, name, array) for name, array in arrays.items()}

        def with_averages(part: str, links: Any) -> Any:
            if EMA not in links:
                return links
            return links | {EMA: links[EMA]._replace(weights=in_part(part, links[EMA].weights))}

        return state._replace(
            optimizer={part: with_averages(part, links) for part, links in state.optimizer.items()},
            averaged_state=in_part(STATE, state.averaged_state),
            trained={part: in_part(part, arrays) for part, arrays in state.trained.items()},
            frozen={part: in_part(part, arrays) for part, arrays in state.frozen.items()},
            model_state=in_part(STATE, state.model_state),
        )

    def own_pieces(self, part: str | None, array: jax.Array, is_in_place: bool) -> Pieces:
        """The shards of which this process has the first replica: copies, unless `is_in_place`."""

        def shards() -> Iterator[tuple[Shape, np.ndarray]]:
            for shard in (each for each in array.addressable_shards if not each.replica_id):
                start = tuple(each.start or 0 for each in shard.index)
                values = (np.asarray if is_in_place else _copy_outside_the_heap)(shard.data)
                if not self._is_padded(part):
                    yield start, values
                    continue
                for row, slot in enumerate(self._mode.slots[shard.index[0]].tolist()):
                    if slot != PADDING:
                        yield (slot, *start[1:]), values[row : row + 1]

        shape, shard_shape = array.shape, array.sharding.shard_shape(array.shape)
        if self._is_padded(part):
            shape, shard_shape = (
                (self._mode.parameters.num_layers, *shape[1:]),
                (1, *shard_shape[1:]),
            )
        pieces = Pieces.of_shards(shape, array.dtype, shard_shape, shards())
        return dataclasses.replace(pieces, is_in_place=is_in_place)

    def _is_padded(self, part: str | None) -> bool:
        return part == LAYERS and PADDING in self._mode.slots


def _copy_outside_the_heap(array: Any) -> np.ndarray:
    """On the heap, a copy would break up the room that a CPU's steps reuse, and never leave it."""
    if array.nbytes < MIN_MAPPED_BYTES:
        return np.array(array)
    copy = np.frombuffer(mmap.mmap(-1, array.nbytes, mmap.MAP_PRIVATE), array.dtype)
    copy = copy.reshape(array.shape)
    copy[...] = array
    return copy


def put(array: np.ndarray, sharding: Any) -> jax.Array:
    """Shard an array that every process has whole. Each sends its own devices their shards."""
    like = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
    return _from_shards(like, array.__getitem__)


def _from_shards(like: Any, shard: Callable[[Index], np.ndarray]) -> jax.Array:
    @functools.lru_cache(maxsize=1)  # replicas follow one another
    def cached(*bounds: tuple[int | None, int | None]) -> np.ndarray:
        return shard(tuple(slice(*each) for each in bounds))

    def copied(index: Any) -> np.ndarray:
        # A CPU device would otherwise share the buffer, and later give it away.
        return np.array(cached(*((each.start, each.stop) for each in index)), like.dtype)

    return jax.make_array_from_callback(like.shape, like.sharding, copied)
