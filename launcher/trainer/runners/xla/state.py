"""The training state: the plain form that checkpoints hold, and its layout on the devices."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from launcher.config.task import LAYERS
from launcher.errors import RunError
from launcher.trainer.plan.schedules import MAX_DYNAMIC_SCALE, MIN_DYNAMIC_SCALE
from launcher.trainer.runners.parameters import STATE, Parameters, Weights, merge
from launcher.trainer.runners.skeleton import Arrays, path_name
from launcher.trainer.runners.xla.modes.mode import PADDING, Mode, belongs_on_host
from launcher.trainer.runners.xla.optimizers import EMA


class DynamicScale(NamedTuple):
    """A dynamic loss scale. It lives on the device, since one host call may hold many steps."""

    scale: Any
    good_steps: Any

    def after(self, is_finite: Any, growth_interval: Any) -> "DynamicScale":
        good_steps = jnp.where(is_finite, self.good_steps + 1, 0)
        grows = good_steps >= growth_interval
        factor = jnp.where(is_finite, jnp.where(grows, 2.0, 1.0), 0.5)
        scale = jnp.clip(self.scale * factor, MIN_DYNAMIC_SCALE, MAX_DYNAMIC_SCALE)
        return DynamicScale(scale, jnp.where(grows, 0, good_steps))


class State(NamedTuple):
    """The training state. In a checkpoint, each array is named by its path in here."""

    trained: Weights
    frozen: Weights
    optimizer: dict[str, Any]
    loss_scale: DynamicScale | None
    model_state: Arrays  # a BatchTask's own
    averaged_state: Arrays  # with EMA, of its floats; the weights' averages are the optimizer's

    @property
    def weights(self) -> Weights:
        state = {STATE: self.model_state} if self.model_state else {}
        return merge(self.trained, self.frozen) | state

    def result(self) -> "State":
        """The weights that are evaluated and exported: with EMA, their averages."""
        averages = {part: x[EMA].weights for part, x in self.optimizer.items() if EMA in x}
        model_state = self.model_state | self.averaged_state
        return State(self.trained | averages, self.frozen, {}, None, model_state, {})


def result_arrays(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """`State.result` for the arrays of a checkpoint."""
    result = {}
    for name, array in arrays.items():
        kind, _, within = name.partition(".")
        if kind == "trained":
            part, _, own = within.partition(".")
            result[name] = arrays.get(f"optimizer.{part}.{EMA}.weights.{own}", array)
        elif kind == "model_state":
            result[name] = arrays.get(f"averaged_state.{within}", array)
        elif kind == "frozen":
            result[name] = array
    return result


def weights_in(arrays: Mapping[str, np.ndarray], parameters: Parameters) -> Weights:
    """The model's weights and state, from the arrays of a checkpoint."""

    def find(part: str, name: str) -> np.ndarray:
        if part == STATE:
            return arrays[f"model_state.{name}"]
        kind = "trained" if parameters.is_trained(part, name).any() else "frozen"
        return arrays[f"{kind}.{part}.{name}"]

    shapes = parameters.shapes
    return {part: {name: find(part, name) for name in shapes[part]} for part in shapes}


def named_arrays(state: Any) -> dict[str, np.ndarray]:
    return {path_name(path): np.asarray(x) for path, x in jax.tree.leaves_with_path(state)}


def with_given_weights(
    state: State, parameters: Parameters, given: Mapping[str, np.ndarray]
) -> State:
    trained, frozen = (parameters.overwritten(x, given) for x in (state.trained, state.frozen))
    model_state = parameters.overwritten({STATE: state.model_state}, given)[STATE]
    # Until the first update, which a loss scale may put off, the averages are the first weights.
    optimizer = dict(state.optimizer)
    for part, links in state.optimizer.items():
        if EMA in links:
            weights = parameters.overwritten({part: links[EMA].weights}, given)[part]
            optimizer[part] = links | {EMA: links[EMA]._replace(weights=weights)}
    averaged = parameters.overwritten({STATE: state.averaged_state}, given)[STATE]
    return State(trained, frozen, optimizer, state.loss_scale, model_state, averaged)


def refuse_other_shapes(arrays: Mapping[str, np.ndarray], shapes: State) -> list[str]:
    """Check a checkpoint's arrays against the state's shapes, and return the names it needs."""
    needed = {path_name(path): x.shape for path, x in jax.tree.leaves_with_path(shapes)}
    for name, shape in needed.items():
        if name not in arrays or arrays[name].shape != shape:
            found = f"shape {arrays[name].shape}" if name in arrays else "nothing"
            raise RunError(
                f"the checkpoint has {found} for {name}, and the task now needs {shape}; undo the "
                "change to the task, or start a new run"
            )
    return list(needed)


def map_parts(function: Callable[[str, Any], Any], by_part: dict[str, Any]) -> dict[str, Any]:
    """Call `function(part, leaf)` on every leaf."""
    return jax.tree.map_with_path(lambda path, leaf: function(path[0].key, leaf), by_part)


class Storage:
    """Converts between the plain state and the one that a mode lays out on the devices."""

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
        def stored(part: str, leaf: Any) -> jax.ShapeDtypeStruct:
            shape = (len(self._mode.slots), *leaf.shape[1:]) if part == LAYERS else leaf.shape
            one_layer = shape[1:] if part == LAYERS else shape
            memory = "pinned_host" if is_on_host and belongs_on_host(one_layer) else None
            sharding = NamedSharding(self._mesh, self._mode.spec(part, shape), memory_kind=memory)
            return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=sharding)

        return map_parts(stored, plain)

    def shape_everywhere(self, leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=self.everywhere)

    def padded(self, part: str | None, array: np.ndarray) -> np.ndarray:
        """A stack with padding layers. They repeat a real one, so their results stay finite."""
        return array[self._mode.slots] if self._is_padded(part) else array

    def unpadded(self, part: str | None, array: np.ndarray) -> np.ndarray:
        return array[self._mode.slots != PADDING] if self._is_padded(part) else array

    def _is_padded(self, part: str | None) -> bool:
        return part == LAYERS and PADDING in self._mode.slots


def put(array: np.ndarray, sharding: Any) -> jax.Array:
    """Shard an array that every process has whole. Each sends its own devices their shards."""
    # Each gets a copy: a CPU device would otherwise share the buffer, and later give it away.
    return jax.make_array_from_callback(array.shape, sharding, lambda index: np.array(array[index]))
