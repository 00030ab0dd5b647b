"""The trainer as it is installed: `tuning.golden` gives a new run the fastest known layout."""

import functools
from typing import TYPE_CHECKING

from launcher.experiment.spec import RunSpec
from launcher.trainer.app import TrainerApp
from launcher.trainer.plan.run_plan import RunPlan
from launcher.tuning.address import address_of

if TYPE_CHECKING:
    from launcher.tuning.applying import GoldenLayouts


class TunedTrainerApp(TrainerApp):
    def __init__(self) -> None:
        self._golden_layouts = functools.cache(_open_golden_layouts)

    def refine(self, spec: RunSpec, working_dir: str, is_new: bool) -> RunPlan:
        plan = super().refine(spec, working_dir, is_new)
        if (tuning := plan.config.tuning).golden is None or not is_new:
            return plan
        layouts = self._golden_layouts(tuning.db, tuning.golden, working_dir)
        return layouts.applied(plan, plan.context.typed | plan.context.named)


def _open_golden_layouts(db: str | None, version: int | str, working_dir: str) -> "GoldenLayouts":
    address = address_of(db, working_dir)  # it refuses if the extra is missing
    from launcher.tuning.applying import GoldenLayouts

    return GoldenLayouts(address, version)
