"""Which backend plans the runs on each kind of hardware."""

from launcher.config.hardware import HardwareSettings
from launcher.trainer.plan.backend import Backend
from launcher.trainer.runners.ipu.backend import IpuBackend
from launcher.trainer.runners.ipu.settings import Ipu


def backend_of(hardware: HardwareSettings) -> Backend:
    return IpuBackend(hardware) if isinstance(hardware, Ipu) else Backend()
