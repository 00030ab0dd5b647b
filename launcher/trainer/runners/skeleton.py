"""A task's pytree of parameters or state, apart from its arrays, and the names of those.

Flax is recognised by its classes' names, so that it need not be installed.
"""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp

Arrays = dict[str, Any]

# What Linen, Equinox and ports of PyTorch or Keras models call a batch norm's statistics.
STATISTICS = re.compile(r"(^|\.)(batch_stats\.|(running|moving)_(mean|var|variance)$)")
BIAS_OR_SCALE = re.compile(r"(bias|(^|[._])(scale|gamma))$")
OF_A_NORM = re.compile(r"(norm|(^|[._])ln)(_?[0-9f]+)?\.(weight|w|g|b|beta|offset)$", re.IGNORECASE)
NORM_CLASS = re.compile(r"(?<!Weight)(?<!Spectral)Norm(\dd)?$")


def path_name(path: Iterable[Any]) -> str:
    return jax.tree_util.keystr(tuple(path), simple=True, separator=".")


def is_float(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.floating))


def is_key(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


@dataclass(frozen=True)
class Slot:
    """The place of one array in the tree."""

    name: str
    path: str  # as JAX spells it, with the `.value` of a Flax variable
    array: jax.ShapeDtypeStruct
    # A buffer is what its library would not train. Statistics are buffers that training changes.
    role: Literal["parameter", "buffer", "statistics", "stream_key", "stream_count"]
    is_bias_or_norm: bool
    key_impl: Any  # of a typed random key, which is stored as its plain words

    @property
    def is_stored(self) -> bool:
        """NNX's random streams are not: they are given new keys at every call of the model."""
        return not self.role.startswith("stream")


class Skeleton:
    """Converts between one pytree and a flat dict of named arrays. It holds no arrays itself."""

    def __init__(self, tree: Any) -> None:
        self._structure: Any = jax.tree.structure(tree)
        self._leaves = _with_slots(tree)
        self.slots: dict[str, Slot] = {}
        for leaf in self._leaves:
            if isinstance(leaf, Slot) and leaf.is_stored:
                self.slots.setdefault(leaf.name, leaf)

    def arrays(self, tree: Any) -> Arrays:
        """The arrays to store, of a tree like the first. Floats come as float32."""
        arrays: Arrays = {}
        for slot, leaf in zip(self._leaves, jax.tree.leaves(tree), strict=True):
            if isinstance(slot, Slot) and slot.is_stored and slot.name not in arrays:
                leaf = jax.random.key_data(leaf) if slot.key_impl else leaf
                arrays[slot.name] = jnp.asarray(leaf, jnp.float32 if is_float(leaf) else None)
        return arrays

    def rebuild(self, arrays: Arrays, new_key: Callable[[], jax.Array], is_layer: bool) -> Any:
        """The tree around these arrays. If `is_layer`, they lack the first axis of a stack."""

        def fill(slot: Slot) -> Any:
            shape = slot.array.shape[is_layer:]
            if slot.role == "stream_count":
                return jnp.zeros(shape, slot.array.dtype)
            if slot.role == "stream_key":
                key = jax.random.fold_in(new_key(), zlib.crc32(slot.name.encode()))
                keys = jax.random.split(key, shape if slot.key_impl else shape[:-1])
                return keys if slot.key_impl else jax.random.key_data(keys)
            array = arrays[slot.name]
            return jax.random.wrap_key_data(array, impl=slot.key_impl) if slot.key_impl else array

        return self._structure.unflatten(
            fill(leaf) if isinstance(leaf, Slot) else leaf for leaf in self._leaves
        )


def _with_slots(tree: Any) -> list[Any]:
    """The tree's leaves, with a `Slot` for each array."""
    leaves = []
    first_names: dict[int, tuple[str, object]] = {}
    for steps, leaf in _walk(tree, ()):
        if not eqx.is_array(leaf):
            leaves.append(leaf)
            continue
        holders = [node for node, _ in steps]
        name = ".".join(filter(None, (_segment(*step) for step in steps)))
        if holders and "Variable" in _flax_classes(holders[-1]):
            # NNX ties weights by using one variable twice.
            name = first_names.setdefault(id(holders[-1]), (name, holders[-1]))[0]
        modules = [node for node in holders if not _is_box(node)]
        is_in_norm = bool(modules and NORM_CLASS.search(type(modules[-1]).__name__))
        slot = Slot(
            name=name,
            path=path_name(key for _, key in steps),
            array=jax.ShapeDtypeStruct(leaf.shape, leaf.dtype),
            role=_role(name, holders),
            is_bias_or_norm=is_in_norm or any(x.search(name) for x in (BIAS_OR_SCALE, OF_A_NORM)),
            key_impl=jax.random.key_impl(leaf) if is_key(leaf) else None,
        )
        leaves.append(slot)
    return leaves


Steps = tuple[tuple[Any, Any], ...]  # from the root to a leaf: each node, and the key within it


def _walk(node: Any, steps: Steps) -> Iterator[tuple[Steps, Any]]:
    for path, child in jax.tree.leaves_with_path(node, is_leaf=lambda each: each is not node):
        if path:
            yield from _walk(child, (*steps, (node, path[0])))
        else:
            yield steps, node


def _segment(node: Any, key: Any) -> str:
    if _is_box(node):
        return ""
    if isinstance(node, eqx.nn.State) and isinstance(
        marker := node.tree_flatten()[1][key.key], str
    ):
        return ".".join(re.findall(r"\w+", marker)[1:])  # as in Net.layers[0].norm
    return path_name([key])


def _flax_classes(node: Any) -> set[str]:
    return {each.__name__ for each in type(node).__mro__ if each.__module__.startswith("flax.")}


def _is_box(node: Any) -> bool:
    """Whether it only adds metadata to an array, as nnx.Param and Linen's Partitioned do."""
    return not _flax_classes(node).isdisjoint(("Variable", "AxisMetadata"))


def _role(name: str, holders: list[Any]) -> Any:
    classes = set().union(*map(_flax_classes, holders))
    if "RngState" in classes:
        return "stream_key" if "RngKey" in classes else "stream_count"
    is_of_equinox = any(isinstance(each, eqx.nn.State | eqx.nn.StateIndex) for each in holders)
    if "BatchStat" in classes or is_of_equinox or STATISTICS.search(name):
        return "statistics"
    return "buffer" if "Variable" in classes and "Param" not in classes else "parameter"
