"""What the launch half has to know of the trainer's metrics, to rank and show its runs."""

from collections.abc import Mapping, Sequence
from typing import Any

from launcher.config.goals import HELD_OUT, Goal, ResultRules, evaluation_goal

# What the trainer measures beside the losses and the task's scores.
GOALS: Mapping[str, Goal] = {
    "input_wait_share": "min",
    "skipped_steps": "min",
    "flops_utilization": "max",
}
# The objectives of runs that have no loss: inference, and a benchmark of the input.
SPEEDS = ("examples_per_second", "input_examples_per_second")
IN_SUMMARY = ("loss", *GOALS, "input_examples_per_second")


class TrainerResultRules(ResultRules):
    training_metrics = ("loss",)

    def goal(self, metric: str, config: Mapping[str, Any]) -> Goal | None:
        return GOALS.get(metric) or evaluation_goal(metric, None)

    def other_objectives(self, names: Sequence[str]) -> list[str]:
        return [name for name in SPEEDS if name in names][:1]

    def may_be_of_one_batch(self, metric: str) -> bool:
        return not metric.startswith(HELD_OUT)

    def keeps_best(self, config: Mapping[str, Any]) -> bool:
        return config["checkpoint"]["keep_best"] or config["eval"]["patience"] is not None

    def in_report(self, names: Sequence[str]) -> list[str]:
        if "epoch" not in names:  # nothing was trained, and the timings are the result
            return list(names)
        return [x for x in names if x == "loss" or x.startswith(("eval_", "validation_"))]

    def in_summary(self, names: Sequence[str]) -> list[str]:
        if _is_inference(names):
            return [name for name in names if name != "step"]
        return [name for name in names if name in IN_SUMMARY or name.startswith(HELD_OUT)]

    def step_noun(self, names: Sequence[str]) -> str:
        return "pass" if _is_inference(names) else "step"


def _is_inference(names: Sequence[str]) -> bool:
    return "latency_mean_ms" in names
