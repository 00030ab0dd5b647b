"""Phased execution: the device holds one layer at a time, and runs it on the whole step's rows.

Weights, gradients and each layer's input live in host memory. The backward pass is written out,
since that is the only way to say where each of them goes.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from launcher.config.task import LAYERS
from launcher.trainer.runners.model import Model
from launcher.trainer.runners.parameters import Weights, merge
from launcher.trainer.runners.protocol import Batch
from launcher.trainer.runners.skeleton import Arrays
from launcher.trainer.runners.xla.modes.mode import REPLICA, ByLoss, Mode, to_device, to_host
from launcher.trainer.runners.xla.modes.segments import Ends, vjp_of_floats, without_layers


class Phased(Mode):
    has_weights_on_host = True

    def gradients(
        self, model: Model, trained: Weights, frozen: Weights, batch: Batch, factors: ByLoss
    ) -> tuple[Weights, ByLoss]:
        ends = Ends(model, *to_device((without_layers(trained), without_layers(frozen))))
        outputs, layer_inputs = self._forward(
            model, ends.weights, merge(trained, frozen)[LAYERS], batch
        )

        def leave(total: Any, inputs: Any) -> tuple[Any, Any]:
            output, micro = inputs
            gradients, cotangent, sums = ends.leave_backward(output, micro, factors)
            return optax.tree.add(total, (gradients, sums)), cotangent

        def back_through_layer(cotangents: Any, on_host: Any) -> tuple[Any, Arrays]:
            layer, frozen_layer, carries, index = to_device(on_host)

            def accumulate(total: Arrays, inputs: Any) -> tuple[Arrays, Any]:
                carry, micro, cotangent = inputs
                _, pull = vjp_of_floats(
                    lambda arrays, x: model.layer(arrays | frozen_layer, index, x, micro),
                    layer,
                    carry,
                )
                gradients, cotangent = pull(cotangent)
                return optax.tree.add(total, gradients), cotangent

            micro_batches = carries, batch, cotangents
            total, cotangents = jax.lax.scan(
                accumulate, optax.tree.zeros_like(layer), micro_batches
            )
            return cotangents, to_host(jax.lax.psum(total, REPLICA))

        def enter(total: Weights, inputs: Any) -> tuple[Weights, None]:
            return optax.tree.add(total, ends.enter_backward(*inputs)), None

        zeros = optax.tree.zeros_like((ends.trained, factors))
        (total, sums), cotangents = jax.lax.scan(leave, zeros, (outputs, batch))
        layers = trained[LAYERS], frozen[LAYERS], layer_inputs, jnp.asarray(self.slots)
        cotangents, of_layers = jax.lax.scan(back_through_layer, cotangents, layers, reverse=True)
        total, _ = jax.lax.scan(enter, total, (cotangents, batch))
        total, sums = jax.lax.psum((total, sums), REPLICA)
        return total | {LAYERS: of_layers}, sums

    def reports(self, model: Model, weights: Weights, batch: Batch) -> Any:
        def report(inputs: Any) -> Any:
            carry, micro = inputs
            return model.report(model.after(ends, carry, micro), micro)

        ends = to_device(without_layers(weights))
        outputs, _ = self._forward(model, ends, weights[LAYERS], batch)
        return jax.lax.map(report, (outputs, batch))

    def fetch(self, part: str, arrays: Arrays) -> Arrays:
        return to_device(arrays)

    def _forward(self, model: Model, ends: Weights, layers: Arrays, batch: Batch) -> Any:
        """The stack's output for every micro batch, and on the host each layer's input."""

        def run_layer(carries: Any, on_host: Any) -> tuple[Any, Any]:
            layer, index = to_device(on_host)
            outputs = jax.lax.map(lambda each: model.layer(layer, index, *each), (carries, batch))
            return outputs, to_host(carries)

        entered = jax.lax.map(lambda micro: model.before(ends, micro), batch)
        return jax.lax.scan(run_layer, entered, (layers, jnp.asarray(self.slots)))
