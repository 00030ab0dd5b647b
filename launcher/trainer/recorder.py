"""Turns the device's results into lines of metrics, and notices a run that has diverged."""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from launcher.config.sections import LogSettings
from launcher.errors import Diverged
from launcher.experiment.metrics import Line
from launcher.trainer.debug.debugger import Debugger
from launcher.trainer.evaluation import mean_losses
from launcher.trainer.plan.schedules import MIN_DYNAMIC_SCALE, Schedules
from launcher.trainer.runners.protocol import StepResults


class Recorder:
    """Logs the steps' results. It reads a call's while the next runs, so no device waits."""

    def __init__(
        self,
        settings: LogSettings,
        schedules: Schedules,
        global_batch: int,
        efficiency: Callable[[float], Line],
        sinks: Sequence[Callable[[Line], None]],
        debugger: Debugger,
        saved: Mapping[str, Any],
    ) -> None:
        self._settings, self._schedules, self._global_batch = settings, schedules, global_batch
        self._efficiency, self._sinks, self._debugger = efficiency, sinks, debugger
        self._window: deque[Any] = deque(saved.get("window", ()), maxlen=settings.window)
        self._skipped_steps: int = saved.get("skipped_steps", 0)
        self.latest: Line = saved.get("latest", {})
        self._unread: tuple[range, StepResults] | None = None
        self._unwritten: tuple[int, StepResults] | None = None
        self._speedometer = Speedometer()
        # The last line of a run that was saved because its evaluation had failed.
        self._unscored: Line | None = saved.get("unscored")

    @property
    def awaits_scores(self) -> bool:
        return self._unscored is not None

    def state(self) -> dict[str, Any]:
        window, latest = list(self._window), dict(self.latest)
        state = {"window": window, "skipped_steps": self._skipped_steps, "latest": latest}
        # A line is still held back only if the evaluation that was to join it has failed.
        return state | ({"unscored": self._line(*self._unwritten)} if self._unwritten else {})

    def add(self, steps: range, results: StepResults) -> None:
        self.catch_up()
        self.write()
        self._unread = steps, results
        self._speedometer.start()

    def catch_up(self) -> None:
        """Wait for the last call. Its last line is held back, for an evaluation to join."""
        if self._unread is None:
            return
        (steps, results), self._unread = self._unread, None
        results = jax.device_get(results)
        self._speedometer.stop(len(steps))
        for index, step in enumerate(steps):
            self.write()
            result = jax.tree.map(lambda values, index=index: float(values[index]), results)
            rate = self._schedules.learning_rate(step - int(result.schedule_lag or 0))
            try:
                self._absorb(step, result)
            except Diverged as error:
                self._debugger.explain(step, result, rate, error)
            self._debugger.after_step(step, result, rate)
            self._unwritten = step, result

    def write(self, scores: Mapping[str, float] | None = None, is_last: bool = False) -> None:
        """Write the held line, if its step is one to log."""
        if self._unscored is not None:
            line, self._unscored = self._unscored, None
            self._send({name: _or_nan(x) for name, x in line.items()}, scores)
        elif self._unwritten is not None:
            (step, result), self._unwritten = self._unwritten, None
            is_last = is_last or step == self._schedules.length.steps - 1
            if scores or is_last or step % self._settings.every_steps == 0:
                self._send(self._line(step, result), scores)

    def _send(self, line: Line, scores: Mapping[str, float] | None) -> None:
        line = line | {f"eval_{name}": score for name, score in (scores or {}).items()}
        self.latest |= line
        for sink in self._sinks:
            sink(line)

    def _absorb(self, step: int, result: StepResults) -> None:
        has_finite_loss = result.has_finite_loss
        if has_finite_loss:
            self._window.append([result.loss_sums, result.loss_counts])
        if has_finite_loss and math.isfinite(result.gradient_norm or 0):
            return
        culprit = "gradient" if has_finite_loss else "loss"
        if not self._schedules.is_scale_dynamic:
            raise Diverged(
                f"the {culprit} is not finite at step {step}; lower the learning rate, or in "
                "float16 set schedule.loss_scale.dynamic=true"
            )
        if result.loss_scale <= MIN_DYNAMIC_SCALE:
            raise Diverged(
                f"the {culprit} is not finite at step {step}, even at the smallest loss scale; "
                "lower the learning rate, or use a wider precision"
            )
        self._skipped_steps += 1

    def _line(self, step: int, result: StepResults) -> Line:
        # A restored window has null for a metric that was not finite, and lacks a new one.
        sums, counts = (
            {
                name: sum(_or_nan(entry[side].get(name, 0)) for entry in self._window)
                for name in result.loss_sums
            }
            for side in (0, 1)
        )
        if not result.has_finite_loss:
            sums, counts = result.loss_sums, result.loss_counts  # no average should hide that
        schedules, speed = self._schedules, self._speedometer.read() * self._global_batch
        scheduled = step - int(result.schedule_lag or 0)
        scale = result.loss_scale if schedules.is_scale_dynamic else schedules.loss_scale(scheduled)
        norm = {} if result.gradient_norm is None else {"gradient_norm": result.gradient_norm}
        line = {
            "step": step,
            "epoch": step // schedules.length.steps_per_epoch,
            **mean_losses(sums, counts),
            "learning_rate": schedules.learning_rate(scheduled),
            "loss_scale": scale,
            **norm,
            "examples_per_second": speed,
            **self._efficiency(speed),
        }
        return line | ({"skipped_steps": self._skipped_steps} if schedules.is_scale_dynamic else {})


def _or_nan(stored: float | None) -> float:
    return math.nan if stored is None else stored


def first_step_to_log(done: int, saved: Mapping[str, Any]) -> int:
    """The first step whose line a resumed run writes, which may be one that awaits its scores."""
    return done - 1 if "unscored" in saved else done


class Speedometer:
    """Steps per second since the last reading. Compiling and evaluating do not count."""

    def __init__(self) -> None:
        self._started = self._seconds = self._rate = 0.0
        self._steps = 0

    def start(self) -> None:
        self._started = time.perf_counter()

    def stop(self, steps: int) -> None:
        self._seconds += time.perf_counter() - self._started
        self._steps += steps

    def read(self) -> float:
        if self._steps:
            self._rate, self._seconds, self._steps = self._steps / self._seconds, 0.0, 0
        return self._rate
