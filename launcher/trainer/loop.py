"""The training loop. It does not know which runner it drives."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from launcher.config.sections import EvalSettings
from launcher.errors import Diverged
from launcher.trainer.checkpoints.saver import Saver
from launcher.trainer.debug.debugger import Debugger
from launcher.trainer.debug.profiler import Profiler
from launcher.trainer.evaluation import BestSoFar
from launcher.trainer.plan.schedules import Cadence, Schedules
from launcher.trainer.recorder import Recorder
from launcher.trainer.runners.protocol import Batch, Runner
from launcher.wording import first_line

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loop:
    runner: Runner
    schedules: Schedules
    recorder: Recorder
    debugger: Debugger
    profiler: Profiler
    evaluate: Callable[[int], dict[str, float]] | None
    evaluation_cadence: Cadence
    evaluation_settings: EvalSettings
    best: BestSoFar
    saver: Saver
    save: Callable[[int], None]
    is_asked_to_stop: Callable[[], bool]
    is_out_of_data: Callable[[int], bool]

    def run(self, done: int, batches: Iterable[tuple[range, Batch]]) -> int:
        """Train until the batches run out, or something says stop. Return the steps done."""
        if self.recorder.awaits_scores and self._wrap_up(done, must_evaluate=True):
            return done
        for steps, batch in batches:
            rates = [self.schedules.learning_rate(step) for step in steps]
            scales = [self.schedules.loss_scale(step) for step in steps]
            self.profiler.before_step(steps.start, self.recorder.catch_up)
            self.debugger.before_step(steps.start, batch, rates[0], scales[0])
            self.recorder.add(steps, self.runner.advance(batch, rates, scales))
            done = steps.stop
            if self._wrap_up(done, must_evaluate=self.evaluation_cadence.is_due(done)):
                break
        self.recorder.catch_up()
        self.recorder.write(is_last=self.is_out_of_data(done))
        return done

    def _wrap_up(self, done: int, must_evaluate: bool) -> bool:
        """Evaluate and save, if that is due. Return whether to stop."""
        is_best, is_last = False, self.is_out_of_data(done)
        if self.evaluate and (must_evaluate or is_last):
            scores = self._score(self.evaluate, done)
            self.recorder.write(scores, is_last)
            self.debugger.after_evaluation(done - 1, scores)
            is_best = self.best.update(self.evaluation_settings, scores, done)

        is_out_of_patience = self.best.is_out_of_patience(self.evaluation_settings)
        is_stopping = self.is_asked_to_stop() or is_out_of_patience or self.debugger.is_stopping
        if self.saver.is_due(done, is_best, is_stopping or is_last):
            # Catching up raises if the run has diverged, so no bad state is ever saved.
            self.recorder.catch_up()
            self.recorder.write(is_last=is_last)
            self.save(done)
        return is_stopping

    def _score(self, evaluate: Callable[[int], dict[str, float]], done: int) -> dict[str, float]:
        """Evaluate. If that fails, the training is saved, and a resume begins with it."""
        self.recorder.catch_up()
        try:
            return evaluate(done)
        except Exception as error:
            if self.saver.can_rescue and not isinstance(error, Diverged):
                self._rescue(done)
            raise

    def _rescue(self, done: int) -> None:
        try:
            self.save(done)
            self.saver.wait()
        except Exception as error:  # the evaluation's error is the one to end the run with
            logger.error("the evaluation failed, and so did saving: %s", first_line(error))
        else:
            logger.warning("the evaluation failed; the training is saved after %d steps", done)
