"""PopART's session options, from the plan and the `hardware` keys."""

from __future__ import annotations

from typing import Any, Dict

import popart

Settings = Dict[str, Any]

OUTLINE_THRESHOLD = 10.0  # as in Graphcore's BERT
FILLINGS = {"random_normal": "RandomNormal", "zeros": "Zeros"}


def make_options(settings: Settings) -> Any:
    options, hardware = popart.SessionOptions(), settings["hardware"]
    options.enableStochasticRounding = hardware["stochastic_rounding"]
    options.enableFloatingPointChecks = hardware["floating_point_exceptions"]
    options.enableOutlining = hardware["outlining"]
    options.outlineThreshold = OUTLINE_THRESHOLD
    options.enableFullyConnectedPass = hardware["fully_connected_pass"]
    options.groupHostSync = hardware["group_host_syncs"]
    options.instrumentWithHardwareCycleCounter = hardware["cycle_count"]
    options.partialsTypeMatMuls = "half" if hardware["half_partials"] else "float"
    options.convolutionOptions = {"partialsType": "half" if hardware["half_partials"] else "float"}
    options.engineOptions = _engine_options(hardware, settings["reports"])
    options.constantWeights = settings["constant_weights"]
    options.enablePrefetchDatastreams = not settings["low_latency"]
    options.enableEngineCaching = settings["cache"] is not None
    if settings["cache"]:
        options.cachePath = settings["cache"]
    if settings["is_synthetic"]:
        filling = FILLINGS[hardware["synthetic_fill"]]
        options.syntheticDataMode = getattr(popart.SyntheticDataMode, filling)
    _lay_out(options, settings)
    if settings["mode"] == "phased":
        _set_phases(options, settings)
    if settings["optimizer"]:
        _set_training(options, settings)
    return options


def _engine_options(hardware: Settings, reports: str) -> dict[str, str]:
    given = {
        "opt.maxCopyMergeSize": hardware["max_copy_merge_size"],
        "opt.internalExchangeOptimisationTarget": hardware["exchange_target"],
    }
    if hardware["reports"]:
        given["autoReport.all"] = "true"
        given["autoReport.directory"] = reports
        # Otherwise the compiler gives up before it has a profile of what does not fit.
        given["debug.allowOutOfMemory"] = "true"
    return {key: str(value) for key, value in given.items() if value is not None}


def _lay_out(options: Any, settings: Settings) -> None:
    options.enableReplicatedGraphs = settings["replicas"] > 1
    options.replicatedGraphCount = settings["replicas"]
    options.enablePipelining = settings["mode"] == "pipeline"
    if settings["mode"] in ("sharded", "pipeline"):
        options.virtualGraphMode = popart.VirtualGraphMode.Manual


def _set_phases(options: Any, settings: Settings) -> None:
    hardware = settings["hardware"]
    options.virtualGraphMode = popart.VirtualGraphMode.ExecutionPhases
    options.executionPhaseSettings.phases = settings["phases"]
    options.executionPhaseSettings.stages = 2
    options.batchSerializationSettings.factor = hardware["batch_slices"]
    options.numIOTiles = hardware["io_tiles"]
    options.outlineThreshold = -float("inf")
    options.enableOutliningCopyCostPruning = False
    options.weightTensorLocationSettings = _location(settings, True, hardware["shard_weights"])
    options.activationTensorLocationSettings = _location(settings, True, False)
    options.accumulatorTensorLocationSettings = _location(settings, True, False)


def _set_training(options: Any, settings: Settings) -> None:
    options.enableGradientAccumulation = settings["accumulation"] > 1
    options.accumulationFactor = settings["accumulation"]
    # The graph's loss is divided by the counts of the whole global batch already.
    options.accumulationAndReplicationReductionType = popart.ReductionType.Sum
    options.optimizerStateTensorLocationSettings = _location(
        settings, settings["offload_optimizer"], settings["hardware"]["shard_optimizer"]
    )
    is_pipeline = settings["mode"] == "pipeline"
    if settings["recompute"]:
        kinds = popart.RecomputationType
        options.autoRecomputation = kinds.Pipeline if is_pipeline else kinds.Standard
    if is_pipeline and settings["optimizer"]["clip_norm"]:
        # PopART refuses to clip if the IPUs update one after another.
        schedule = popart.AccumulateOuterFragmentSchedule.OverlapMemoryOptimized
        options.accumulateOuterFragmentSettings.schedule = schedule


def _location(settings: Settings, is_off_chip: bool, is_sharded: bool) -> Any:
    storage = popart.TensorStorage.OffChip if is_off_chip else popart.TensorStorage.OnChip
    tiles = popart.TileSet.IO if settings["hardware"]["io_tiles"] else popart.TileSet.Compute
    sharding = popart.ReplicatedTensorSharding
    return popart.TensorLocationSettings(
        popart.TensorLocation(storage, tiles, tiles, sharding.On if is_sharded else sharding.Off)
    )
