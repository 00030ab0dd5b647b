"""Settings, streams and devices."""

from .api import API, Record, popart_exception, require, strict

SETTINGS = (
    *("AccumulateOuterFragmentSettings", "BatchSerializationSettings", "ExecutionPhaseSettings"),
    *("SessionOptions", "TensorLocation", "TensorLocationSettings"),
    *("AnchorReturnType", "DataFlow", "PyStepIO", "PyStepIOCallback", "PyWeightsIO"),
)
globals().update({name: strict(type(name, (Record,), {})) for name in SETTINGS})

__all__ = ["ClipNormSettings", "DeviceManager", "OutOfMemoryException", *SETTINGS]


class OutOfMemoryException(popart_exception):
    def getSummaryReport(self):
        return "Tile 0 needs more memory than it has"

    def getProfilePath(self):
        return ""


@strict
class ClipNormSettings(Record):
    @staticmethod
    def clipAllWeights(limit, /):
        return ClipNormSettings([], limit)


class DeviceInfo:
    def __init__(self, kind, ipus, **options):
        require(ipus & (ipus - 1) == 0, f"no device has {ipus} IPUs")
        self._description, self._loaded = {"kind": kind, "ipus": ipus, **options}, None

    def detach(self):
        self._loaded = None


@strict
class DeviceManager(Record):
    def acquireAvailableDevice(self, ipus, tiles, pattern, connection, criterion):
        return DeviceInfo("Ipu", ipus, pattern=pattern)

    def createIpuModelDevice(self, options):
        return _device("IpuModel", options)

    def createOfflineIPUDevice(self, options):
        return _device("OfflineIpu", options)


def _device(kind, options):
    require(set(options) <= set(API["device_option_keys"][kind]), f"unknown keys in {options}")
    return DeviceInfo(kind, options["numIPUs"], **options)
