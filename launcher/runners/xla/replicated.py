"""Data parallelism: every replica holds the whole model and takes its own rows."""

from typing import Any

import jax
import optax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from launcher.runners.model import Model
from launcher.runners.parameters import Weights, merge
from launcher.runners.protocol import Batch
from launcher.runners.xla.devices import REPLICA

ROWS = P(None, REPLICA)


def gradients(
    mesh: Mesh, model: Model, trained: Weights, frozen: Weights, batch: Batch, factors: Any
) -> tuple[Weights, dict[str, jax.Array]]:
    """Gradients and loss sums over [passes, rows]. Replicas exchange them once, at the end."""

    def on_replica(trained: Weights, frozen: Weights, batch: Batch, factors: Any) -> Any:
        def objective(trained: Weights, micro: Batch) -> Any:
            return model.objective(model.predict(merge(trained, frozen), micro), micro, factors)

        def add_pass(total: Any, micro: Batch) -> tuple[Any, None]:
            return optax.tree.add(total, jax.grad(objective, has_aux=True)(trained, micro)), None

        if len(batch.is_real) == 1:
            total = jax.grad(objective, has_aux=True)(trained, jax.tree.map(lambda x: x[0], batch))
        else:
            total, _ = jax.lax.scan(add_pass, optax.tree.zeros_like((trained, factors)), batch)
        return jax.lax.psum(total, REPLICA)

    specs = (P(), P(), ROWS, P())
    mapped = jax.shard_map(on_replica, mesh=mesh, in_specs=specs, out_specs=P(), check_vma=False)
    return mapped(trained, frozen, batch, factors)


def reports(mesh: Mesh, model: Model, weights: Weights, batch: Batch) -> Any:
    def on_replica(weights: Weights, batch: Batch) -> Any:
        return jax.lax.map(lambda micro: model.report(model.predict(weights, micro), micro), batch)

    mapped = jax.shard_map(
        on_replica, mesh=mesh, in_specs=(P(), ROWS), out_specs=ROWS, check_vma=False
    )
    return mapped(weights, batch)
