"""Working through a session's jobs."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

import sqlalchemy as sa

from launcher.errors import InputError
from launcher.tuning.database import Database
from launcher.tuning.exports import KernelDatabase
from launcher.tuning.jobs import MAX_ATTEMPTS, Claim, JobQueue
from launcher.tuning.problems import Problem, Training, stored_problem
from launcher.tuning.sessions import Session
from launcher.tuning.solvers import AS_GIVEN, SOLVERS, Params, as_overrides, climb
from launcher.tuning.spaces import MICRO, fitted, space_of
from launcher.tuning.tables import config, result
from launcher.tuning.trials import Measurer, Outcome, Trial

# A layout that starts so much slower than the best one known is not searched.
MAX_SLOWDOWN = 1.25
POLL_SECONDS = 0.5
LOW_MEMORY_SOLVERS = (AS_GIVEN, "Phased", "Fsdp", "Pipeline")


class Stopped(Exception):
    """A trial has ended its job without a result."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


@dataclass
class TuningWorker:
    database: Database
    session: Session
    queue: JobQueue
    measurer: Measurer
    report: Callable[[Claim, Params, Outcome], None]  # is told of every trial
    job_seconds: float
    kernels: KernelDatabase | None = None
    _references: dict[int, Outcome] = field(default_factory=dict)

    def work(self) -> None:
        while claim := self.queue.claim() or self._wait_for_lost_jobs():
            try:
                with self._renewing(claim) as is_overdue:
                    self.queue.finish(claim, *self._solve(claim))
            except Stopped as stopped:
                self._give_up(claim, stopped.outcome, is_overdue.is_set())
            except BaseException:
                with suppress(InputError):
                    self.queue.release(claim)
                raise

    def _wait_for_lost_jobs(self) -> Claim | None:
        """Wait out the other workers' leases, and claim a job if one of them has died."""
        deadline = time.monotonic() + (self.queue.seconds_of_others_leases() or 0) + 2
        while time.monotonic() < deadline and self.queue.seconds_of_others_leases() is not None:
            time.sleep(POLL_SECONDS)
            if claim := self.queue.claim():
                return claim
        return self.queue.claim()

    def _give_up(self, claim: Claim, outcome: Outcome, is_overdue: bool) -> None:
        message = str(outcome.message)
        if is_overdue:
            self.queue.fail(claim, f"it took over --job_seconds {self.job_seconds:g}", False)
        elif "SIGKILL" in message and claim.attempts == MAX_ATTEMPTS:
            self.queue.finish(claim, {}, Outcome("out_of_memory", message))
        else:
            self.queue.fail(claim, message, may_retry=outcome.kind != "refused")

    @contextmanager
    def _renewing(self, claim: Claim) -> Iterator[threading.Event]:
        def renew() -> None:
            while not is_over.wait(min(self.queue.lease_seconds, self.job_seconds) / 4):
                if time.monotonic() > deadline:
                    is_overdue.set()
                with suppress(InputError):  # the database may be back before the lease is over
                    if is_overdue.is_set() or not (self.queue.renew(claim) or is_over.is_set()):
                        self.measurer.kill()

        is_over, is_overdue = threading.Event(), threading.Event()
        deadline, thread = time.monotonic() + self.job_seconds, threading.Thread(target=renew)
        thread.start()
        try:
            yield is_overdue
        finally:
            is_over.set()
            thread.join()

    def _solve(self, claim: Claim) -> tuple[Params, Outcome]:
        environment = self.session.environment
        tried: dict[str, tuple[Params, Outcome]] = {}
        problem, best_known = self._look_up(claim)
        if (space := space_of(problem, SOLVERS[claim.solver], environment)) is None:
            raise Stopped(Outcome("refused", "the solver does not apply any more"))

        def outcome_of(params: Params) -> Outcome:
            if (name := as_overrides(params)) not in tried:
                tried[name] = params, self._measure(claim, problem, params)
                self.report(claim, *tried[name])
            if (outcome := tried[name][1]).kind not in ("done", "out_of_memory"):
                raise Stopped(outcome)
            return outcome

        def time_of(params: Params) -> float:
            valid = fitted(problem, params, environment)
            return (valid is not None and outcome_of(valid).milliseconds) or math.inf

        best = space.start
        is_hopeless = MAX_SLOWDOWN * best_known < time_of(best) < math.inf
        if claim.goal == "perf" and not (is_hopeless and isinstance(problem, Training)):
            try:
                best = fitted(problem, climb(space, time_of), environment) or best
            except Stopped as stopped:
                timed = [each for each in tried.values() if each[1].milliseconds]
                if stopped.outcome.kind == "refused" or not timed:
                    raise
                best, outcome = min(timed, key=lambda each: each[1].milliseconds or 0)
                return best, replace(outcome, message=f"cut short: {stopped.outcome.message}")
        return best, outcome_of(best)

    def _look_up(self, claim: Claim) -> tuple[Problem, float]:
        own = result.c.session == self.session.id, result.c.config == claim.config
        with self.database.reading() as connection:
            row = connection.execute(config.select().where(config.c.id == claim.config)).one()
            best = connection.scalar(sa.select(sa.func.min(result.c.time)).where(*own))
        return stored_problem(row.kind, row.fields), best or math.inf

    def _measure(self, claim: Claim, problem: Problem, params: Params) -> Outcome:
        trial = self.session.environment.platform, problem, claim.solver, params
        if claim.goal == "compile":
            return self.measurer.measure(Trial(*trial, until="compiled"))
        if not isinstance(problem, Training):
            program = self.kernels.program(problem, claim.solver, params) if self.kernels else None
            return self.measurer.measure(Trial(*trial, program=program))
        if claim.config not in self._references and claim.solver == AS_GIVEN:
            outcome = self.measurer.measure(Trial(*trial))
            self._references |= {claim.config: outcome} if outcome.kind == "done" else {}
            return outcome
        if (reference := self._reference(claim.config, problem)).kind != "done":
            return reference
        return self.measurer.measure(Trial(*trial, reference=reference.first_metrics))

    def _reference(self, number: int, problem: Training) -> Outcome:
        """The outcome that layouts are checked against: the given layout's, or a smaller one's."""
        environment, outcome = self.session.environment, self._references.get(number)
        frugal = {MICRO: 1, "batch.device_iterations": 1}
        for name, changes in [(AS_GIVEN, {}), *((each, frugal) for each in LOW_MEMORY_SOLVERS)]:
            space = space_of(problem, SOLVERS[name], environment)
            if space and (outcome is None or outcome.kind == "out_of_memory"):
                trial = Trial(
                    environment.platform, problem, name, {**space.start, **changes}, "checked"
                )
                outcome = self.measurer.measure(trial)
        assert outcome is not None
        if outcome.kind == "out_of_memory":
            return Outcome("out_of_memory", "no layout fits, even at a micro batch of 1")
        self._references |= {number: outcome} if outcome.kind == "done" else {}
        return outcome
