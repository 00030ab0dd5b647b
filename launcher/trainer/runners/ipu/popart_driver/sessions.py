"""The driver's requests. Its sessions share one device, and one of them is loaded at a time."""

from __future__ import annotations

import shutil
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Dict, Iterator

import numpy as np
import popart

from .optimizers import make_optimizer
from .options import Settings, make_options

Arrays = Dict[str, np.ndarray]

# The IPU model has 4 tiles unless told, on which nothing fits.
TILES = {"ipu1": 1216, "ipu2": 1472, "ipu21": 1472}


class Sessions:
    def __init__(self) -> None:
        self._device: Any = None
        self._sessions: dict[str, Any] = {}
        self._settings: dict[str, Settings] = {}

    def open(self, _: Arrays, name: str, settings: Settings) -> None:
        if self._device is None:
            self._device = _acquire(settings)
        session = _make_session(settings, self._device)
        with _reporting_memory(settings):
            session.prepareDevice()
        self._sessions[name], self._settings[name] = session, settings

    def compile(self, _: Arrays, name: str, settings: Settings) -> None:
        """This needs no hardware."""
        if settings["hardware"]["model_version"]:
            self.open({}, name, settings)
            return
        chips = {"numIPUs": settings["ipus"], "ipuVersion": "ipu2"}
        session = _make_session(settings, popart.DeviceManager().createOfflineIPUDevice(chips))
        with _reporting_memory(settings):
            session.compileAndExport(f"{name}.popef")

    def load(self, state: Arrays, name: str) -> None:
        """Put a session on the device, with these weights and this optimizer state."""
        session = self._sessions[name]
        if state:
            typed = {
                tensor: state[tensor].astype(blank.dtype).reshape(blank.shape)
                for tensor, blank in _blanks(session, list(state)).items()
            }
            session.writeWeights(popart.PyWeightsIO(typed))
        session.weightsFromHost()

    def read(self, _: Arrays, name: str, tensors: list[str]) -> Arrays:
        session = self._sessions[name]
        state = _blanks(session, tensors)
        session.weightsToHost()
        session.readWeights(popart.PyWeightsIO(state))
        return state

    def train(self, inputs: Arrays, name: str, optimizer: Settings, seed: int) -> Arrays:
        self._sessions[name].updateOptimizerFromHost(make_optimizer(optimizer))
        self._sessions[name].setRandomSeed(seed)
        return self.run(inputs, name)

    def run(self, inputs: Arrays, name: str) -> Arrays:
        """Inputs are [calls' steps, accumulation, replicas, *one micro batch]."""
        session, settings = self._sessions[name], self._settings[name]
        anchors = session.initAnchorArrays()
        make_streams = _callbacks if settings["low_latency"] else popart.PyStepIO
        session.run(make_streams(inputs, anchors))
        if settings["hardware"]["cycle_count"]:
            with Path(settings["reports"], "cycles.txt").open("a") as counts:
                print(session.getCycleCount(), file=counts)
        return anchors

    def detach(self) -> None:
        if self._device is not None:
            self._device.detach()


def _acquire(settings: Settings) -> Any:
    manager, version = popart.DeviceManager(), settings["hardware"]["model_version"]
    if version:
        return manager.createIpuModelDevice(
            {"numIPUs": settings["ipus"], "tilesPerIPU": TILES[version], "ipuVersion": version}
        )
    is_phased = settings["mode"] == "phased"
    pattern = popart.SyncPattern.ReplicaAndLadder if is_phased else popart.SyncPattern.Full
    return manager.acquireAvailableDevice(settings["ipus"], pattern=pattern)


def _make_session(settings: Settings, device: Any) -> Any:
    everything = {name: popart.AnchorReturnType("All") for name in settings["anchors"]}
    shared = {
        "fnModel": settings["file"],
        "dataFlow": popart.DataFlow(settings["batches_per_step"], everything),
        "deviceInfo": device,
        "userOptions": make_options(settings),
    }
    if settings["optimizer"] is None:
        return popart.InferenceSession(**shared)
    optimizer = make_optimizer(settings["optimizer"])
    return popart.TrainingSession(loss=settings["loss"], optimizer=optimizer, **shared)


def _blanks(session: Any, tensors: list[str]) -> Arrays:
    """getInfo raises for an unknown name, which reading and writing would pass over."""
    infos = {name: session.getInfo(name) for name in tensors}
    return {name: np.empty(info.shape(), info.data_type_lcase()) for name, info in infos.items()}


def _callbacks(inputs: Arrays, anchors: Arrays) -> Any:
    """For one micro batch per replica, which PopART fetches and hands back tensor by tensor."""
    replicas = len(next(iter(inputs.values()))[0, 0]) if inputs else 1
    waiting = {name: list(array[0, 0]) for name, array in inputs.items()}
    free = {name: list(x) if replicas > 1 else [x] for name, x in anchors.items()}

    def fetched(name: str) -> None:
        waiting[name].pop(0)

    def filled(name: str) -> None:
        free[name].pop(0)

    return popart.PyStepIOCallback(
        lambda name, prefetch: waiting[name][0], fetched, lambda name: free[name][0], filled
    )


@contextmanager
def _reporting_memory(settings: Settings) -> Iterator[None]:
    reports = Path(settings["reports"])
    reports.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except popart.OutOfMemoryException as error:
        (reports / "summary.txt").write_text(error.getSummaryReport(), encoding="utf-8")
        profile = Path(error.getProfilePath())
        if profile.is_file() and reports not in profile.parents:
            shutil.copy(profile, reports)
        raise
