"""PopART's update rules, in NumPy."""

import numpy as np

from .api import API, require, strict

__all__ = ["SGD", "Adam"]


class Optimizer:
    def _start(self, values, clipping, *compiled):
        self._keys = API["optimizers"][type(self).__name__]
        self._defaults = {**self._keys["constructor_keys"], **self._checked(values, "constructor")}
        self._limit = clipping[0]._arguments[1] if clipping else None
        self._specific, self._compiled = {}, compiled

    def insertSpecific(self, weight, values):
        self._specific[weight] = self._checked(values, "insertSpecific")

    def _checked(self, values, kind):
        for key, pair in values.items():
            require(key in self._keys[f"{kind}_keys"], f"invalid key {key}")
            require(isinstance(pair, tuple) and isinstance(pair[1], bool), f"{key} is no tuple")
            require(0 <= pair[0] <= np.finfo(np.float32).max, f"{key} is {pair[0]}")
            require(not (key.endswith("earningRate") and pair == (0, True)), "constant zero rate")
        return values

    def _value(self, weight, key):
        default = self._defaults[f"default{key[0].upper()}{key[1:]}"]
        return self._specific.get(weight, {}).get(key, default)[0]

    def _fixed(self):
        """What a replacement may not change."""
        tables = {None: self._defaults, **self._specific}
        constants = {
            weight: {key: value if is_const else None for key, (value, is_const) in table.items()}
            for weight, table in tables.items()
        }
        return type(self), self._compiled, self._limit, constants

    def _update(self, tensors, gradients):
        norm = np.sqrt(sum(np.square(each).sum() for each in gradients.values()))
        factor = self._limit / norm if self._limit and norm > self._limit else 1
        for name, gradient in gradients.items():
            step = self._step(name, tensors[name].astype(np.float32), factor * gradient, tensors)
            tensors[name][...] = tensors[name] - self._value(name, "learningRate") * step


def _dtype(kind, otherwise):
    return {"FLOAT": np.float32, "FLOAT16": np.float16, "UNDEFINED": otherwise}[kind.name]


@strict
class SGD(Optimizer):
    def __init__(self, values, clipping, layout, accumulator_type, velocity_type, _):
        require(layout.name == "Separate", "the stand-in has only the separate velocity")
        self._start(values, clipping, accumulator_type, velocity_type)

    def _state(self, name, weight):
        velocity = np.zeros(weight.shape, _dtype(self._compiled[1], weight.dtype))
        return {f"Accl1___{name}": velocity} if self._value(name, "momentum") else {}

    def _step(self, name, weight, gradient, tensors):
        keys = "momentum", "dampening", "weightDecay", "velocityScaling"
        momentum, dampening, decay, scaling = (self._value(name, key) for key in keys)
        velocity = tensors.get(f"Accl1___{name}", np.zeros_like(weight))
        velocity[...] = momentum * velocity + (1 - dampening) * scaling * (
            gradient + decay * weight
        )
        return velocity / scaling


@strict
class Adam(Optimizer):
    def __init__(self, values, mode, decay_mode, accumulator, first, second, clipping, scaled, _):
        self._mode, self._is_coupled = mode.name, decay_mode.name == "L2Regularization"
        self._start(values, clipping, first, second, mode, decay_mode, accumulator, scaled)

    def _state(self, name, weight):
        state = {
            f"{prefix}___{name}": np.zeros(weight.shape, _dtype(kind, weight.dtype))
            for prefix, kind in zip(("Accl1", "Accl2"), self._compiled)
        }
        steps = {} if "NoBias" in self._mode else {f"Step___{name}": np.zeros((), np.float32)}
        return {**state, **steps}

    def _step(self, name, weight, gradient, tensors):
        keys = "beta1", "beta2", "eps", "weightDecay", "maxWeightNorm"
        beta1, beta2, eps, decay, most = (self._value(name, key) for key in keys)
        gradient = gradient + self._is_coupled * decay * weight
        mean, square = tensors[f"Accl1___{name}"], tensors[f"Accl2___{name}"]
        mean[...] = beta1 * mean + (1 - beta1) * gradient
        square[...] = beta2 * square + (1 - beta2) * gradient**2
        if "NoBias" not in self._mode:
            tensors[f"Step___{name}"] += 1
            count = float(tensors[f"Step___{name}"])
            mean, square = mean / (1 - beta1**count), square / (1 - beta2**count)
        step = mean / (np.sqrt(square) + eps) + (not self._is_coupled) * decay * weight
        norms = min(np.linalg.norm(weight), most), np.linalg.norm(step)
        return step * norms[0] / norms[1] if "Lamb" in self._mode and all(norms) else step
