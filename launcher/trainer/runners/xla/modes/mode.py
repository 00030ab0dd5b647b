"""What an execution mode provides, and how it moves arrays to and from host memory."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from launcher.config.task import LAYERS
from launcher.trainer.plan.layout import Layout
from launcher.trainer.runners.model import Model
from launcher.trainer.runners.parameters import Parameters, Weights
from launcher.trainer.runners.protocol import Batch
from launcher.trainer.runners.skeleton import Arrays

# The mesh's axes: replicas, and the devices within one.
REPLICA, CORE = "replica", "core"

PADDING = -1

ByLoss = dict[str, jax.Array]

TPU_LANES = 128


class Mode(ABC):
    """An execution mode: where the state lives, and what one device does in a step.

    `gradients` and `reports` run on every device, on its own shards and its replica's rows.
    """

    has_weights_on_host = False
    has_stack_across_cores = False

    def __init__(self, layout: Layout, parameters: Parameters) -> None:
        self.layout, self.parameters = layout, parameters
        # Which layer each row of the stored stack holds.
        self.slots = np.arange(parameters.num_layers)

    def spec(self, part: str, name: str | None, shape: tuple[int, ...]) -> P:
        """How an array of a part is spread over the mesh.

        `name` is that of the weight, if the array is one or is optimizer state of its shape.
        """
        return P()

    def specs(self, by_part: dict[str, Any]) -> Any:
        """The `spec` of each leaf of weights, or of optimizer state."""

        def of_leaf(path: Any, leaf: Any) -> P:
            part, name = path[0].key, getattr(path[-1], "key", "(none)")
            weight = self.parameters.shapes[part].get(name)
            return self.spec(
                part,
                name if weight is not None and weight.shape == leaf.shape else None,
                leaf.shape,
            )

        return jax.tree.map_with_path(of_leaf, by_part)

    @abstractmethod
    def gradients(
        self, model: Model, trained: Weights, frozen: Weights, batch: Batch, factors: ByLoss
    ) -> tuple[Weights, ByLoss]:
        """Gradients and loss sums of the whole global batch. `batch` is [micro batches, rows]."""

    @abstractmethod
    def reports(self, model: Model, weights: Weights, batch: Batch) -> Any:
        """`model.report` of every micro batch, stacked."""

    def fetch(self, part: str, arrays: Arrays) -> Arrays:
        """A part's or one layer's arrays, from how this device stores them to whole ones."""
        return arrays

    def over_layers(self, function: Callable[..., Any], carry: Any, layers: Arrays) -> Any:
        """Scan `function(carry, arrays, index)` over the whole stack, on every device alike."""

        def one_layer(carry: Any, each: tuple[Arrays, Any]) -> Any:
            return function(carry, self.fetch(LAYERS, each[0]), each[1])

        return jax.lax.scan(one_layer, carry, (layers, np.arange(self.parameters.num_layers)))


def belongs_on_host(shape: tuple[int, ...]) -> bool:
    """Whether an array of this shape may be offloaded to host memory.

    Vectors and scalars stay on the device. They are small, and the TPU compiler cannot write less
    than a tile to host memory.
    """
    return len(shape) >= 2 and math.prod(shape) >= TPU_LANES


def to_device(tree: Any) -> Any:
    return jax.device_put(tree, jax.memory.Space.Device)


def to_host(tree: Any) -> Any:
    return jax.tree.map(
        lambda x: jax.device_put(x, jax.memory.Space.Host) if belongs_on_host(x.shape) else x, tree
    )
