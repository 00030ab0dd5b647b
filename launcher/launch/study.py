"""Asking Optuna. The runs' folders are the truth, so each question gets a study built from them.

That way any process can draw the next trial, and a resumed search goes on as an unbroken one.
"""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState

from launcher.config.sections import SearchSettings

optuna.logging.set_verbosity(optuna.logging.ERROR)

MAX_DRAWS = 50


@dataclass(frozen=True)
class Outcome:
    """What Optuna is told of one trial."""

    params: Mapping[str, Any]
    state: TrialState
    value: float | None = None
    curve: Mapping[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Study:
    settings: SearchSettings
    goal: str
    space: dict[str, BaseDistribution]
    outcomes: Sequence[Outcome]

    def draws(self) -> Iterator[dict[str, Any]]:
        """The sampler's choice, and then random ones, for when that has been tried already."""
        seeds = random.Random(f"{self.settings.seed} {len(self.outcomes)}")
        study = self._build()
        for number in range(MAX_DRAWS):
            seed = seeds.getrandbits(32)
            if number == 0 and self.settings.sampler == "tpe":
                startup = self.settings.startup_trials
                study.sampler = optuna.samplers.TPESampler(n_startup_trials=startup, seed=seed)
            else:
                study.sampler = optuna.samplers.RandomSampler(seed)
            yield study.ask(self.space).params

    def should_prune(self, running: Outcome) -> bool:
        pruner = optuna.pruners.MedianPruner(
            n_startup_trials=max(self.settings.startup_trials, 1),
            n_warmup_steps=self.settings.prune_after_steps,
        )
        return pruner.prune(self._build(), self._frozen(running))

    def _build(self) -> optuna.Study:
        study = optuna.create_study(direction="minimize" if self.goal == "min" else "maximize")
        study.add_trials(map(self._frozen, self.outcomes))
        return study

    def _frozen(self, outcome: Outcome) -> FrozenTrial:
        state, value = outcome.state, outcome.value
        if state == TrialState.FAIL:
            # Optuna learns nothing from a failure, and would go back to where runs diverge.
            state, value = TrialState.PRUNED, None
        return optuna.trial.create_trial(
            state=state,
            value=value if value is not None and math.isfinite(value) else None,
            params=dict(outcome.params),
            distributions=self.space,
            intermediate_values=dict(outcome.curve),
        )
