"""Asking a process of its own for measurements. JAX may crash it, or use up its memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from launcher.errors import InputError
from launcher.tuning.environment import Environment, here
from launcher.tuning.problems import Problem, Training
from launcher.tuning.problems.training import laid_out
from launcher.tuning.solvers import Params
from launcher.workers.allocation import Allocation
from launcher.workers.requests import Reply
from launcher.workers.worker_process import WorkerProcess

MAIN = "launcher.tuning.measuring"


@dataclass(frozen=True)
class Trial:
    platform: str
    problem: Problem
    solver: str
    params: Params
    until: Literal["compiled", "checked", "timed"] = "timed"
    reference: Sequence[float] | None = None  # a training's first losses and gradient norms
    program: bytes | None = None  # a kernel's, to be used in place of compiling it


@dataclass(frozen=True)
class Outcome:
    """A trial's result. One that `failed` or `died` may be retried, and a `refused` one not."""

    kind: Literal["done", "out_of_memory", "refused", "failed", "died"]
    message: str | None = None
    milliseconds: float | None = None
    workspace: int | None = None
    first_metrics: Sequence[float] | None = None  # in the form of `Trial.reference`
    program: bytes | None = None


class Measurer:
    """Runs trials in a process, which it keeps while that has the devices that they need."""

    def __init__(self) -> None:
        self._process: WorkerProcess | None = None
        self._setup: object = None

    def environment(self, platform: str) -> Environment:
        if platform == "cpu":
            return here()
        if isinstance(answer := self._ask(platform, platform), Outcome):
            raise InputError(f"hardware: {answer.message}; run this where the devices are")
        return answer

    def measure(self, trial: Trial) -> Outcome:
        setup: object = trial.platform
        if isinstance(problem := trial.problem, Training):
            machine = laid_out(problem.plan, trial.params).layout.machine
            setup = machine.devices_per_host, problem.origin, problem.config.cache_dir
        outcome = self._ask(setup, trial)
        assert isinstance(outcome, Outcome)
        if outcome.kind in ("failed", "died"):
            self.close()
        return outcome

    def kill(self) -> None:
        """Kill the process, from another thread than the one that waits for it."""
        if process := self._process:
            process.kill()

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.close()

    def _ask(self, setup: object, request: Trial | str) -> Outcome | Environment:
        if self._process is None or setup != self._setup:
            self.close()
            self._process, self._setup = WorkerProcess(Allocation(), main=MAIN), setup
        answer = self._process.exchange(request)
        return Outcome("died", answer.death) if isinstance(answer, Reply) else answer
