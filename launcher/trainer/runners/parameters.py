"""A task's parameters and state as flat dicts of named arrays: their types, and which train."""

import copy
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from launcher.config.task import LAYERS, TaskSettings
from launcher.errors import InputError, nearest, refuse
from launcher.tasks.protocol import BaseTask, BatchTask
from launcher.trainer.runners.skeleton import Arrays, Skeleton, Slot, is_float

# The one part of a task that declares none.
WHOLE = "model"
# A BatchTask's state, which goes along with the weights as a part that is never trained.
STATE = "(state)"
STATE_PREFIX = "state"

# The axes that `execution_mode.tensor` splits, by the names that a task gives them.
SPLIT_AXES = ("heads", "mlp", "vocab", "experts")

Weights = dict[str, Arrays]  # by part, then by name within the part


class Parameters:
    """The form of a task's parameters and state. It holds no values."""

    def __init__(self, task: BaseTask, settings: TaskSettings) -> None:
        self._task, self._settings, self._parts = task, settings, settings.parts
        self.num_layers: int = settings.num_layers if settings.parts else 0
        self._skeletons: dict[str, Skeleton] = {}

        def first_look(key: jax.Array) -> Weights:
            trees = self._init_trees(key)
            self._skeletons = {part: Skeleton(tree) for part, tree in trees.items()}
            return {part: self._skeletons[part].arrays(tree) for part, tree in trees.items()}

        found = jax.eval_shape(first_look, jax.random.key(0))
        # In the task's own order, since JAX sorts a dict's keys.
        self.shapes = {
            part: {name: found[part][name] for name in skeleton.slots}
            for part, skeleton in self._skeletons.items()
        }
        refuse(self._stack_problems())
        refuse(
            problem
            for key in ("frozen", "trained", "param_dtypes", "compute_dtypes")
            for problem in self.unmatched(f"task.{key}", getattr(settings, key))
        )
        self._frozen, self._trained = map(self.respelled, (settings.frozen, settings.trained))
        if not jax.tree.leaves(self.split(self.shapes)[0]):
            raise InputError(
                "task: no parameter is left to train; see init(), task.frozen and task.trained"
            )
        self.tables: Collection[tuple[str, str]] = ()

    @property
    def count(self) -> int:
        return sum(x.size for part, _, x in self.entries() if part != STATE)

    def entries(self) -> Iterator[tuple[str, str, Any]]:
        """Each array's part, name within the part, and shape."""
        for part, arrays in self.shapes.items():
            yield from ((part, name, array) for name, array in arrays.items())

    def slot(self, part: str, name: str) -> Slot:
        return self._skeletons[part].slots[name]

    def init(self, key: jax.Array) -> Weights:
        return {
            part: {
                name: array.astype(self.shapes[part][name].dtype)
                for name, array in self._skeletons[part].arrays(tree).items()
            }
            for part, tree in self._init_trees(key).items()
        }

    def rebuild(self, part: str, arrays: Arrays, new_key: Callable[[], jax.Array]) -> Any:
        """The task's own pytree for a part, or for one layer, around these arrays."""
        return self._skeletons[part].rebuild(arrays, new_key, is_layer=part == LAYERS)

    def split(self, weights: Weights) -> tuple[Weights, Weights]:
        """The trained arrays and the frozen ones. A stack is trained if any of its layers is."""
        trained: Weights = {part: {} for part in weights if part != STATE}
        frozen: Weights = {part: {} for part in trained}
        for part in trained:
            for name, array in weights[part].items():
                (trained if self.is_trained(part, name).any() else frozen)[part][name] = array
        return trained, frozen

    def is_trained(self, part: str, name: str) -> np.ndarray:
        """One answer, or one per layer for an array of the stack."""
        is_buffer = part == STATE or self.slot(part, name).role == "buffer"
        can_train = not is_buffer and is_float(self.shapes[part][name])
        is_chosen = self.matches(self._trained or ["*"], part, name)
        return is_chosen & ~self.matches(self._frozen, part, name) & can_train

    def settle_types(self, tables: Collection[tuple[str, str]]) -> None:
        """Apply `task.param_dtypes`, once it is known which arrays have to stay float32."""
        self.tables = tables
        for part, name, array in list(self.entries()):
            if (dtype := self._type_by_pattern("param_dtypes", part, name)) in (None, jnp.float32):
                continue
            if self.is_trained(part, name).any():
                raise InputError(
                    f"task.param_dtypes: {self.full_names(part, name)[0]} is trained, and {dtype} "
                    "would round its small updates away; match only frozen parameters"
                )
            self.shapes[part][name] = jax.ShapeDtypeStruct(array.shape, dtype)

    def compute_type(self, part: str, name: str, precision: Any) -> Any:
        """The type in which the model sees an array."""
        if not is_float(array := self.shapes[part][name]):
            return array.dtype
        usual = jnp.float32 if part == STATE or (part, name) in self.tables else precision
        return self._type_by_pattern("compute_dtypes", part, name) or jnp.dtype(usual)

    def in_float32(self) -> Self:
        """The same parameters, of which the model sees none in a narrower type."""
        other = copy.copy(self)
        other._settings = self._settings.model_copy(update={"compute_dtypes": {}})
        return other

    def _type_by_pattern(self, key: str, part: str, name: str) -> Any:
        """The last match counts. A wildcard reaches neither the state nor a table."""
        types = getattr(self._settings, key)
        if not (types and is_float(self.shapes[part][name])):
            return None
        is_spared = part == STATE or (part, name) in self.tables
        own_name, chosen = name or self.full_names(part, name)[0], None  # a bare array has none
        for pattern, dtype in zip(self.respelled(types), types.values(), strict=True):
            fits = self.matches([pattern], part, name)
            if not fits.any() or (is_spared and not pattern.endswith(own_name)):
                continue
            if not fits.all():
                raise InputError(
                    f"task.{key}: {pattern} matches {name} in only some layers, and a stack has "
                    f"one type; begin the pattern with {LAYERS}.*"
                )
            chosen = jnp.dtype(dtype)
        return chosen

    def tensor_axes(self, devices: int) -> dict[tuple[str, str], int]:
        """The axis, counted from the end, along which each array is split over so many devices."""
        key, named = f"execution_mode.tensor={devices}", self._task.axes()
        refuse(self.unmatched("task: axes()", [] if self._is_built_in else named))
        split: dict[tuple[str, str], int] = {}
        for part, name, array in self.entries():
            fitting = [
                x for pattern, x in named.items() if self.matches([pattern], part, name).any()
            ]
            if part == STATE or not fitting:
                continue
            shape, axes, full_name = (
                array.shape[part == LAYERS :],
                fitting[-1],
                self.full_names(part, name)[0],
            )
            if len(axes) != len(shape):
                raise InputError(
                    f"task: axes() gives {full_name} the axes {axes}, and its shape is {shape}; "
                    "name each axis, or write None for it"
                )
            for axis in (n for n in range(-len(shape), 0) if axes[n] in SPLIT_AXES):
                if shape[axis] % devices == 0:
                    split.setdefault((part, name), axis)
                elif axes[axis] == "heads":
                    raise InputError(
                        f"{key}: does not divide the heads of {full_name}, whose axis has the size "
                        f"{shape[axis]}; use a divisor of that"
                    )
        if not split:
            raise InputError(
                f"{key}: no parameter has an axis that it divides; let the task's axes() name some "
                f"as {', '.join(SPLIT_AXES)}"
            )
        return split

    @property
    def _is_built_in(self) -> bool:
        return self._settings.TARGET is not None

    def matches(self, patterns: Iterable[str], part: str, name: str) -> np.ndarray:
        """Whether any pattern fits: one answer, or one per layer for an array of the stack."""
        names = self.full_names(part, name)
        fits = [any(fnmatchcase(each, pattern) for pattern in patterns) for each in names]
        return np.array(fits if part == LAYERS else fits[0])

    def named_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes under the names that users see, in which each layer has its own."""
        return {
            full_name: array.shape[part == LAYERS :]
            for part, name, array in self.entries()
            for full_name in self.full_names(part, name)
        }

    def overwritten(self, weights: Weights, given: Mapping[str, np.ndarray]) -> Weights:
        def overwrite(part: str, name: str, array: Any) -> np.ndarray:
            names = self.full_names(part, name)
            if given.keys().isdisjoint(names):
                return array
            array = np.array(array)
            for index, full_name in enumerate(names):
                if full_name in given:
                    array[index if part == LAYERS else ...] = np.asarray(given[full_name])
            return array

        return {
            part: {name: overwrite(part, name, array) for name, array in arrays.items()}
            for part, arrays in weights.items()
        }

    def unmatched(self, key: str, patterns: Iterable[str]) -> Iterator[str]:
        names = list(self.named_shapes())
        for pattern in self.respelled(patterns):
            if not any(fnmatchcase(name, pattern) for name in names):
                yield (
                    f"{key}: {pattern} matches no parameter; the nearest is "
                    f"{nearest(pattern, names)}, and * stands for any text"
                )

    def respelled(self, patterns: Iterable[str]) -> list[str]:
        """The patterns without the `.value` of Flax's paths, which stored configs may have."""
        is_boxed = any(self.slot(part, name).path != name for part, name, _ in self.entries())
        return [each.removesuffix(".value") if is_boxed else each for each in patterns]

    def renamed(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Arrays under our names, if a checkpoint or an export has them under JAX's paths."""
        slots = (self.slot(part, name) for part, name, _ in self.entries())
        names = {slot.path: slot.name for slot in slots if slot.path.endswith(".value")}
        if not (names and any(name.endswith(".value") for name in stored)):
            return dict(stored)
        paths = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        pattern = re.compile(rf"(?<![^.])({paths})(?![^.])")
        return {pattern.sub(lambda found: names[found[1]], name): x for name, x in stored.items()}

    def checked(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Saved weights under our names. They have to hold every array, in its shape."""
        weights = self.renamed(stored)
        for name, shape in self.named_shapes().items():
            if name not in weights or weights[name].shape != shape:
                raise InputError(
                    f"task: the saved weights have no {name} of shape {list(shape)}; undo the "
                    "change to the task"
                )
        return weights

    def full_names(self, part: str, name: str) -> list[str]:
        if part == LAYERS:
            return [f"{LAYERS}.{index}.{name}".rstrip(".") for index in range(self.num_layers)]
        if part == STATE:
            return [f"{STATE_PREFIX}.{name}".rstrip(".")]
        return [f"{part}.{name}".rstrip(".") if self._parts else name]

    def _init_trees(self, key: jax.Array) -> dict[str, Any]:
        tree = self._task.init(key)
        if isinstance(self._task, BatchTask):
            return {WHOLE: tree, STATE: self._task.init_state(key)}
        if self._parts is None:
            return {WHOLE: tree}
        names = [*self._parts.before, LAYERS, *self._parts.after]
        if not isinstance(tree, dict) or LAYERS not in tree or not set(tree) <= set(names):
            raise InputError(
                f"task.parts: init() should return a dict with {LAYERS} and no keys but "
                f"{', '.join(names)}"
            )
        return {name: tree.get(name) for name in names}

    def _stack_problems(self) -> Iterator[str]:
        for name, array in self.shapes.get(LAYERS, {}).items():
            if array.shape[:1] != (self.num_layers,):
                yield (
                    f"task.model.num_layers={self.num_layers}: {LAYERS}.{name} has shape "
                    f"{array.shape}; stack the layers along a first axis, as jax.vmap does"
                )


def merge(trained: Weights, frozen: Weights) -> Weights:
    return {part: trained[part] | frozen[part] for part in trained}
