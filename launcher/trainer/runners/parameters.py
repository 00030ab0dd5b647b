"""A task's parameters, which may be any pytree, as flat dicts of named arrays and their groups."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from launcher.config.task import LAYERS, TaskSettings
from launcher.errors import InputError, nearest, refuse
from launcher.tasks.protocol import Task
from launcher.trainer.plan.optimizer import weight_stages
from launcher.trainer.plan.run_plan import Hyperparameters, Program

# The one part of a task that declares none.
WHOLE = "model"

Arrays = dict[str, Any]
Weights = dict[str, Arrays]  # by part, then by name within the part


def path_name(path: Iterable[Any]) -> str:
    return jax.tree_util.keystr(tuple(path), simple=True, separator=".")


def is_float(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.floating))


class Parameters:
    """The form of a task's parameters, and which are trained. It holds no values."""

    def __init__(self, task: Task, settings: TaskSettings) -> None:
        self._task, self._parts = task, settings.parts
        self.num_layers: int = settings.num_layers if settings.parts else 0
        self._skeletons = self._by_part(eqx.filter_eval_shape(self._init_tree, jax.random.key(0)))
        self.shapes = {part: _arrays(tree) for part, tree in self._skeletons.items()}
        refuse(self._stack_problems())
        refuse(self.unmatched("task.frozen", settings.frozen))
        self._frozen = settings.frozen
        if not jax.tree.leaves(self.split(self.shapes)[0]):
            raise InputError("task: no parameter is left to train; see init() and task.frozen")

    @property
    def count(self) -> int:
        return sum(shape.size for shape in jax.tree.leaves(self.shapes))

    def init(self, key: jax.Array) -> Weights:
        return {part: _arrays(tree) for part, tree in self._by_part(self._init_tree(key)).items()}

    def rebuild(self, part: str, arrays: Arrays) -> Any:
        """The task's own pytree for a part, or for one layer, around these arrays."""
        return jax.tree.map_with_path(
            lambda path, leaf: arrays.get(path_name(path), leaf), self._skeletons[part]
        )

    def split(self, weights: Weights) -> tuple[Weights, Weights]:
        """The trained arrays and the frozen ones. A stack is trained if any of its layers is."""
        trained: Weights = {part: {} for part in weights}
        frozen: Weights = {part: {} for part in weights}
        for part, arrays in weights.items():
            for name, array in arrays.items():
                is_trained = is_float(array) and self.is_trained(part, name).any()
                (trained if is_trained else frozen)[part][name] = array
        return trained, frozen

    def is_trained(self, part: str, name: str) -> np.ndarray:
        return ~self.matches(self._frozen, part, name)

    def matches(self, patterns: Iterable[str], part: str, name: str) -> np.ndarray:
        """Whether any pattern fits: one answer, or one per layer for an array of the stack."""
        names = self.full_names(part, name)
        fits = [any(fnmatchcase(each, pattern) for pattern in patterns) for each in names]
        return np.array(fits if part == LAYERS else fits[0])

    def named_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes under the names that users see, in which each layer has its own."""
        return {
            full_name: array.shape[part == LAYERS :]
            for part, arrays in self.shapes.items()
            for name, array in arrays.items()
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
                    array[index if part == LAYERS else ...] = given[full_name]
            return array

        return {
            part: {name: overwrite(part, name, array) for name, array in arrays.items()}
            for part, arrays in weights.items()
        }

    def unmatched(self, key: str, patterns: Iterable[str]) -> Iterator[str]:
        names = list(self.named_shapes())
        for pattern in patterns:
            if not any(fnmatchcase(name, pattern) for name in names):
                yield (
                    f"{key}: {pattern} matches no parameter; the nearest is "
                    f"{nearest(pattern, names)}, and * stands for any text"
                )

    def full_names(self, part: str, name: str) -> list[str]:
        if part == LAYERS:
            return [f"{LAYERS}.{index}.{name}".rstrip(".") for index in range(self.num_layers)]
        return [f"{part}.{name}".rstrip(".") if self._parts else name]

    def _init_tree(self, key: jax.Array) -> Any:
        def as_master(leaf: Any) -> Any:
            if not eqx.is_array(leaf):
                return leaf
            return jnp.asarray(leaf, jnp.float32 if is_float(leaf) else None)

        return jax.tree.map(as_master, self._task.init(key))

    def _by_part(self, tree: Any) -> dict[str, Any]:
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


def _arrays(tree: Any) -> Arrays:
    return {
        path_name(path): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
        if eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)
    }


def merge(trained: Weights, frozen: Weights) -> Weights:
    return {part: trained[part] | frozen[part] for part in trained}


class ParameterGroup(NamedTuple):
    """The hyperparameters of one part or layer."""

    coefficients: dict[str, Any]
    rate_factors: Arrays  # by parameter, like the next two
    is_decayed: Arrays
    is_trained: Arrays


ParameterGroups = dict[str, ParameterGroup]


def make_parameter_groups(
    program: Program, hyper: Hyperparameters, parameters: Parameters
) -> ParameterGroups:
    """Each part's group. In that of the stack, every number has one entry per layer."""
    refuse(
        [
            *parameters.unmatched("optimizer.rate_factors", hyper.rate_factors),
            *parameters.unmatched("optimizer.no_decay", hyper.no_decay or ()),
        ]
    )
    placement = program.layout.placement
    stages = weight_stages(program.task.parts, placement)
    layer_stages = [location.stage for location in placement.layers]
    return {
        part: _group(
            hyper,
            parameters,
            part,
            list(arrays),
            layer_stages if part == LAYERS else stages.get(part, 0),
        )
        for part, arrays in parameters.split(parameters.shapes)[0].items()
    }


def _group(
    hyper: Hyperparameters,
    parameters: Parameters,
    part: str,
    names: list[str],
    stage: int | Sequence[int],
) -> ParameterGroup:
    def at_stage(values: list[float]) -> np.ndarray:
        return np.array(values, np.float32)[stage]

    def rate_factor(name: str) -> np.ndarray:
        factor = at_stage([each.rate_factor for each in hyper.stages])
        for pattern, value in hyper.rate_factors.items():
            factor = np.where(parameters.matches([pattern], part, name), factor * value, factor)
        return factor

    def is_decayed(name: str) -> np.ndarray:
        if hyper.no_decay is not None:
            return ~parameters.matches(hyper.no_decay, part, name)
        # A norm's parameters are vectors. So are biases, except a convolution's.
        is_matrix = parameters.shapes[part][name].ndim - np.ndim(stage) >= 2
        return np.full(np.shape(stage), is_matrix and not name.endswith("bias"))

    return ParameterGroup(
        coefficients={
            name: at_stage([each.coefficients[name] for each in hyper.stages])
            for name in hyper.stages[0].coefficients
        },
        rate_factors={name: rate_factor(name) for name in names},
        is_decayed={name: is_decayed(name) for name in names},
        is_trained={name: parameters.is_trained(part, name) for name in names},
    )
