"""`profile`: a JAX trace of some steps, and the compiled step's memory."""

import logging
from collections.abc import Callable
from contextlib import ExitStack

import jax

from launcher.experiment.files import to_json
from launcher.experiment.run import RunWriter
from launcher.trainer.debug.collections import NO_END
from launcher.trainer.debug.settings import ProfileSettings
from launcher.trainer.outputs import add_notes, replacing
from launcher.trainer.runners.xla.traced import TracedProgram
from launcher.trainer.workload import Workload

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


class Profiler:
    """Starts and stops the trace at its steps. Only the first process records."""

    def __init__(self, settings: ProfileSettings, writer: RunWriter | None) -> None:
        self._steps = range(settings.start_step, settings.start_step + settings.steps)
        self._writer, self._tracing = writer, ExitStack()
        self._is_tracing = False

    def next_after(self, done: int) -> int:
        ends = (self._steps.start, self._steps.stop) if self._steps else ()
        return min((end for end in ends if end > done), default=NO_END)

    def before_step(self, step: int, wait_for_device: Callable[[], None] = lambda: None) -> None:
        if (step in self._steps) == self._is_tracing:
            return
        wait_for_device()
        self._is_tracing = not self._is_tracing
        self._tracing.close()
        if self._is_tracing and self._writer:
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # it would slow what it measures
            (self._writer.folder.path / "profile").mkdir(exist_ok=True)
            folder = self._tracing.enter_context(replacing(self._writer, "profile/trace"))
            self._tracing.enter_context(jax.profiler.trace(folder, profiler_options=options))
            logger.info("recording a trace of steps %d to %d", step, self._steps[-1])

    def close(self) -> None:
        self._tracing.close()

    def note_if_never_reached(self) -> None:
        if (
            self._steps
            and self._writer
            and not (self._writer.folder.path / "profile/trace").exists()
        ):
            note = f"profile.start_step={self._steps.start}: was not reached, so there is no trace"
            add_notes(self._writer, [note])


def write_memory_report(workload: Workload, writer: RunWriter | None) -> None:
    traced = workload.traced
    if not (workload.plan.config.profile.memory and writer and isinstance(traced, TracedProgram)):
        return
    analysis = traced.compiled(traced.main_step).memory_analysis()
    kinds = ("argument", "output", "alias", "temp", "generated_code")
    report = {
        "format_version": FORMAT_VERSION,
        "program": traced.main_step,
        "peak_bytes": traced.peak_bytes(analysis),
        "device_bytes": {kind: getattr(analysis, f"{kind}_size_in_bytes") for kind in kinds},
        "host_bytes": {kind: getattr(analysis, f"host_{kind}_size_in_bytes") for kind in kinds},
    }
    (writer.folder.path / "profile").mkdir(exist_ok=True)
    writer.write(writer.folder.path / "profile" / "memory.json", to_json(report, indent=2))
