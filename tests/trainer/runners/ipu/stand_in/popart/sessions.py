"""Sessions that evaluate their graph. A pipeline's micro batches simply run one after another."""

import itertools
import json
import os
from pathlib import Path

import conformance
import numpy as np
import onnx
from evaluation import Differentiator, Evaluator

from .api import API, described, require, strict
from .objects import OutOfMemoryException

__all__ = ["InferenceSession", "TrainingSession"]

FAULT = os.environ.get("POPART_FAULT", "")
calls = itertools.count(1)


class TensorInfo:
    def __init__(self, array):
        self.shape, self.data_type_lcase = lambda: list(array.shape), lambda: array.dtype.name


class Session:
    def _start(self, file, flow, device, options, loss=None, optimizer=None):
        self._model, self._device, self._options = onnx.load(file), device, options
        self._loss, self._optimizer = loss, optimizer
        self._steps, anchors = flow._arguments
        require(all(x._arguments[0].lower() == "all" for x in anchors.values()), "only All is here")
        self._anchors = list(anchors)
        self._replicas, self._accumulation = (
            options.replicatedGraphCount,
            options.accumulationFactor,
        )
        conformance.check_graph(API, self._model)
        if loss:
            conformance.check_gradients(API, self._model, loss)
        self._check_options()

        self._types = conformance.tensor_types(self._model)
        weights = {
            x.name: onnx.numpy_helper.to_array(x).copy() for x in self._model.graph.initializer
        }
        self._constants = weights if not loss and options.constantWeights else {}
        self._on_host = {} if self._constants else dict(weights)
        for name, weight in weights.items() if optimizer else ():
            self._on_host.update(optimizer._state(name, weight))
        require(not optimizer or set(optimizer._specific) <= set(weights), "no such weight")
        self._on_device = self._fetched = self._evaluator = self._rng = self._cycles = None
        if file := os.environ.get("POPART_RECORD"):
            with Path(file).open("a") as record:
                facts = {"device": device._description, "options": options, "steps": self._steps}
                print(json.dumps(facts, default=described), file=record)

    def _check_options(self):
        options, ipus = self._options, self._device._description["ipus"]
        require(
            options.enableGradientAccumulation or self._accumulation == 1, "accumulation is off"
        )
        require(self._loss or not options.enableGradientAccumulation, "accumulation in inference")
        require(options.enableReplicatedGraphs or self._replicas == 1, "replication is off")
        tiles = options.numIOTiles or 0
        require(tiles == 0 or (tiles % 2 == 0 and tiles >= 32), "numIOTiles")
        mode, is_pipeline = options.virtualGraphMode.name, options.enablePipelining
        require(is_pipeline or options.autoRecomputation.name != "Pipeline", "no pipeline")
        require(ipus % self._replicas == 0, "the replicas cannot share the device")
        if mode == "Off":
            require(ipus == self._replicas and not is_pipeline, "this needs virtual graphs")
            return
        phases = options.executionPhaseSettings.phases if mode == "ExecutionPhases" else None
        require(phases is None or phases >= 2, "too few phases")
        stages = conformance.check_placement(
            self._model, ipus // self._replicas, is_pipeline, phases
        )
        depth = self._accumulation if self._accumulation > 1 else self._steps
        require(depth >= (2 * stages - 1 if self._loss else stages), "the pipeline is not filled")
        if is_pipeline and self._loss and self._optimizer._limit:
            require(options.accumulateOuterFragmentSettings.schedule.name != "Serial", "clipping")

    def _compile(self):
        engine = self._options.engineOptions
        if engine.get("autoReport.all") == "true":
            Path(engine["autoReport.directory"], "profile.pop").write_text("a profile")
        if FAULT == "memory":
            raise OutOfMemoryException("Out of memory on tile 0")

    def compileAndExport(self, file):
        self._compile()
        Path(file).write_text("an executable")

    def prepareDevice(self, load_engine):
        require(self._device._description["kind"] != "OfflineIpu", "this device only compiles")
        self._compile()
        self._evaluator = Evaluator(self._model, is_training=bool(self._loss))
        self._gradients = self._loss and Differentiator(self._evaluator, self._loss)

    def getInfo(self, name):
        require(name in self._on_host, f"no tensor {name}")
        return TensorInfo(self._on_host[name])

    def writeWeights(self, weights):
        _copy(weights._arguments[0], self._on_host)

    def weightsFromHost(self):
        require(self._evaluator, "prepareDevice comes first")
        self._on_device = {name: array.copy() for name, array in self._on_host.items()}
        self._device._loaded = self

    def weightsToHost(self):
        self._require_loaded()
        self._fetched = {name: array.copy() for name, array in self._on_device.items()}

    def readWeights(self, weights):
        require(self._fetched, "weightsToHost comes first")
        _copy(self._fetched, weights._arguments[0])

    def setRandomSeed(self, seed):
        require(self._evaluator, "prepareDevice comes first")
        self._rng = np.random.default_rng(seed)

    def getCycleCount(self, _):
        require(self._options.instrumentWithHardwareCycleCounter and self._cycles, "no count")
        return self._cycles

    def initAnchorArrays(self):
        leading = [size for size in self._leading() if size > 1]
        return {name: np.zeros(*self._form(name, leading)) for name in self._anchors}

    def run(self, streams, _):
        self._require_loaded()
        if f"die:{next(calls)}" == FAULT:
            print("the link to IPU 3 is down")
            os.abort()
        self._fetched, self._cycles = None, len(self._model.graph.node) * self._steps
        if self._options.syntheticDataMode.name != "Off":
            return
        fetch, hand_back = self._connect(*streams._arguments)
        for step in range(self._steps):
            total = {}
            for place in np.ndindex(*self._leading()[1:]):
                weights = {**self._on_device, **self._constants}
                feeds = {name: weights[name] for name in self._evaluator.weights}
                feeds.update(
                    {x.name: fetch(x.name, (step, *place)) for x in self._model.graph.input}
                )
                known = self._evaluator.forward(feeds, self._rng)
                for name in self._anchors:
                    hand_back(name, (step, *place), known[name])
                for name, gradient in self._gradients(known).items() if self._loss else ():
                    total[name] = total.get(name, 0) + gradient
            if self._options.accumulationAndReplicationReductionType.name == "Mean":
                total = {
                    name: x / (self._accumulation * self._replicas) for name, x in total.items()
                }
            if self._loss:
                self._optimizer._update(self._on_device, total)

    def _connect(self, *streams):
        def checked(name, array, leading):
            require((list(array.shape), array.dtype) == self._form(name, leading), f"{name}'s form")
            require(array.flags.c_contiguous, f"{name} is not contiguous")
            return array

        def fetch(name, place):
            if len(streams) == 2:
                return checked(name, streams[0][name], self._leading())[place]
            array = checked(name, streams[0](name, False), []).copy()
            streams[1](name)
            return array

        def hand_back(name, place, value):
            if len(streams) == 2:
                streams[1][name].reshape(self._form(name, self._leading())[0])[place] = value
            else:
                checked(name, streams[2](name), [])[...] = value
                streams[3](name)

        return fetch, hand_back

    def _leading(self):
        return [self._steps, self._accumulation, self._replicas]

    def _form(self, name, leading):
        kind, shape = self._types[name]
        return [*leading, *shape], onnx.helper.tensor_dtype_to_np_dtype(kind)

    def _require_loaded(self):
        require(
            self._device._loaded is self, "weightsFromHost comes first, and after another session"
        )


def _copy(source, target):
    """As in PopART, an unknown name is passed over."""
    for name in source.keys() & target.keys():
        forms = [(array.shape, array.dtype) for array in (source[name], target[name])]
        require(forms[0] == forms[1], f"{name}: {forms}")
        target[name][...] = source[name]


@strict
class InferenceSession(Session):
    def __init__(self, file, flow, device, shapes, patterns, options, name):
        self._start(file, flow, device, options)


@strict
class TrainingSession(Session):
    def __init__(self, file, flow, loss, optimizer, device, shapes, patterns, options, name):
        self._start(file, flow, device, options, loss, optimizer)

    def updateOptimizerFromHost(self, optimizer):
        require(optimizer._fixed() == self._optimizer._fixed(), "this is no valid replacement")
        self._optimizer = optimizer
