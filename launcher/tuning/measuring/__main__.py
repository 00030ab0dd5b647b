"""Serves a tuning worker's socket, and dies when that closes."""

import signal
import sys

import jax

from launcher.errors import InputError
from launcher.trainer.runners.xla.devices import PLATFORMS
from launcher.tuning.environment import Environment, here
from launcher.tuning.measuring.kernels import measure_kernel
from launcher.tuning.measuring.layouts import LayoutMeasurer
from launcher.tuning.problems import Training
from launcher.tuning.trials import Outcome, Trial
from launcher.wording import first_line
from launcher.workers.allocator import keep_freed_memory
from launcher.workers.local_main import connect_to_parent, requests_from
from launcher.workers.signals import STOP_SIGNALS


def answer(request: Trial | str, layouts: LayoutMeasurer) -> Outcome | Environment:
    try:
        if isinstance(request, str):
            jax.config.update("jax_platforms", PLATFORMS[request])
            first, *_ = devices = jax.local_devices()
            return here(request, first.device_kind, len(devices), first.client.platform_version)
        if isinstance(request.problem, Training):
            return layouts.measure(request, request.problem)
        jax.config.update("jax_platforms", PLATFORMS[request.platform])
        return measure_kernel(request, request.problem)
    except InputError as error:
        return Outcome("refused", str(error))
    except Exception as error:
        words = first_line(f"{type(error).__name__}: {error}")[:500]
        is_full = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in words
        return Outcome("out_of_memory" if is_full else "failed", words)


def main() -> None:
    keep_freed_memory()
    for number in STOP_SIGNALS:  # the worker gives its job back, and then ends this process
        signal.signal(number, signal.SIG_IGN)
    connection = connect_to_parent(int(sys.argv[-1]))
    layouts = LayoutMeasurer()
    for request in requests_from(connection):
        connection.send(answer(request, layouts))


if __name__ == "__main__":
    main()
