"""The trainer as an `App`. Nothing here imports JAX, since a login node may lack it."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.apps.protocol import Amend, App
from launcher.config.context import PlanContext
from launcher.config.fields import Key, invalid
from launcher.config.inputs import Paths
from launcher.config.override_lines import key_of
from launcher.config.schema import OWN, Config, has_mark, kind_of
from launcher.config.task import TaskSettings
from launcher.config.values import Values, lookup
from launcher.errors import InputError, keys_of, require_trainer
from launcher.experiment.folder import Experiment
from launcher.experiment.origin import Origin
from launcher.experiment.run import RunFolder
from launcher.experiment.spec import RunSpec
from launcher.tasks.settings import built_in_tasks
from launcher.trainer.config.compose import TrainerComposer
from launcher.trainer.config.schema import TrainerConfig, trainer_config
from launcher.trainer.debug.checks import kept_debug_lines
from launcher.trainer.debug.hook_file import follow_hook_file
from launcher.trainer.plan.auto_layout import depends_on_data, with_auto_layout, workers_for
from launcher.trainer.plan.groups import is_batch_task
from launcher.trainer.plan.planning import make_plan, on_sized_hardware
from launcher.trainer.plan.run_plan import RunPlan
from launcher.trainer.plan.schedules import Length, try_own_schedule
from launcher.trainer.result_rules import TrainerResultRules

if TYPE_CHECKING:
    from rich.console import Console

    from launcher.trainer.offline_compile import MemoryChecks
    from launcher.workers.process_group import ProcessGroup
    from launcher.workers.requests import Reply
    from launcher.workers.worker import AppWorker


class TrainerApp(App):
    schema = TrainerConfig
    composer = TrainerComposer
    result_rules = TrainerResultRules()

    @classmethod
    def tasks(cls) -> Mapping[str, type[TaskSettings]]:
        return {**built_in_tasks(), OWN: TaskSettings}

    def freeze(
        self, values: Values, paths: Paths, context: PlanContext, problems: list[str], is_new: bool
    ) -> None:
        require_trainer("task")
        if is_new:  # an option that was copied from a run's config holds that run's choice
            values.pop("auto_layout", None)
        if is_new or "debug.config" in context.typed:
            follow_hook_file(values, paths, context, problems, is_new)
        super().freeze(values, paths, context, problems, is_new)
        if (is_new or context.has_waited) and isinstance(values.get("task"), dict):
            _complete_task(values, context, problems)

    def plan(self, config: Config, context: PlanContext) -> RunPlan:
        if processes := config.hardware.processes_per_host:
            reason = "the trainer drives all of a host's devices from one process; leave it out"
            raise InputError(invalid("hardware.processes_per_host", processes, reason))
        return make_plan(trainer_config(config), context)

    def refine(self, spec: RunSpec, working_dir: str, is_new: bool) -> RunPlan:
        plan = on_sized_hardware(as_plan(spec))
        try_own_schedule(plan.config)
        if not is_new:
            return plan
        cluster, context = plan.config.cluster, plan.context
        is_left_out = cluster.kind == "local" and getattr(cluster, "workers", 1) is None
        if is_left_out and not plan.config.search.trials:
            workers = workers_for(plan, context.points)
            cluster = cluster.model_copy(update={"workers": workers if workers > 1 else None})
            plan = dataclasses.replace(
                plan, config=plan.config.model_copy(update={"cluster": cluster})
            )
        return with_auto_layout(plan)

    def is_refined_by_check(self, spec: RunSpec) -> bool:
        return depends_on_data(as_plan(spec))

    def refine_checked(self, spec: RunSpec, checked: "Reply") -> RunPlan:
        measured = checked.result.measured
        return with_auto_layout(as_plan(spec), measured) if measured else as_plan(spec)

    def worker(self, process_group: "ProcessGroup") -> "AppWorker":
        require_trainer("task")
        from launcher.trainer.worker import TrainerWorker

        return TrainerWorker(process_group)

    def show(self, spec: RunSpec, console: "Console", compiled: Any) -> None:
        from launcher.trainer.plan.overview import show_plan

        show_plan(as_plan(spec), console, compiled)

    def compile(self, spec: RunSpec, origin: Origin) -> Any:
        return self._memory_checks.report(as_plan(spec), origin)

    def problems_before_submitting(self, spec: RunSpec, origin: Origin) -> list[str]:
        return self._memory_checks.problems_before_submitting(as_plan(spec), origin)

    @functools.cached_property
    def _memory_checks(self) -> "MemoryChecks":
        from launcher.trainer.offline_compile import MemoryChecks

        return MemoryChecks()

    def disk_bytes(self, spec: RunSpec, checked: "Reply") -> int:
        """Estimated bytes of checkpoints and tensors. Without an interval, one save counts."""
        config, sizes = as_plan(spec).config, checked.result
        settings = config.checkpoint
        has_cadence = settings.every_steps or settings.every_epochs
        newest = settings.keep_last if has_cadence else min(settings.keep_last, 1)
        return sizes.checkpoint * (newest + settings.keeps_best(config.eval)) + sizes.tensors

    def amend(
        self, spec: RunSpec, earlier: Sequence[str], overrides: Sequence[str], apply: Amend
    ) -> tuple[Values, Sequence[str]]:
        """The values of a resumed run. A new layout keeps the global batch."""
        plan = as_plan(spec)
        values, size = plan.config.to_values(), plan.layout.batch.global_size
        if _changes_layout(overrides):
            values["batch"] |= {"global_size": size, "accumulation": None}
            values["auto_layout"] = {}
        overrides = [*kept_debug_lines(plan.config, earlier, overrides), *overrides]
        amended = apply(values, overrides)
        if isinstance(amended["batch"], dict) and amended["batch"].get("accumulation"):
            amended["batch"]["global_size"] = amended["batch"].get("global_size") or size
        return amended, overrides

    def may_carry(self, overrides: Sequence[str]) -> bool:
        """Whether interpolated keys may follow these overrides.

        Those that follow the run's length may. Following the layout would change the answer.
        """
        return not _changes_layout(overrides)

    def resume_problems(self, before: RunSpec, after: RunSpec) -> Iterator[str]:
        before, after = as_plan(before), as_plan(after)
        if _scaling(before) != _scaling(after):
            yield (
                "execution_mode: "
                "per-stage scaling would give the layers other rates or momenta than "
                "so far; keep the stages and the scaling, or launch a new run"
            )
        size, batch = before.layout.batch.global_size, after.layout.batch
        if batch.global_size != size:
            yield (
                "batch: "
                f"{batch.micro} x {batch.accumulation} x {batch.replicas} makes a global batch "
                f"of {batch.global_size}, and this run's is {size}; keep that product"
            )

    def review_resume(self, spec: RunSpec, run: RunFolder, checked: "Reply") -> Iterator[str]:
        plan, saved = as_plan(spec), max(run.saved_steps(), default=0)
        if plan.is_inference:
            return
        if not saved and run.recorded_status().state == "finished":
            yield f"{run.path.name} has no checkpoint, and starts again from step 0"
        if checked.data is not None:
            size = plan.layout.batch.global_size
            length = Length.for_data(plan.config.train, checked.data["examples"], size)
            if length.steps < saved:
                raise InputError(
                    f"train: the run would now be {length.steps} steps long, but it has saved "
                    f"{saved}; ask for at least train.steps={saved}"
                )


def as_plan(spec: RunSpec) -> RunPlan:
    """A spec that the trainer has made, as a `RunPlan`."""
    assert isinstance(spec, RunPlan)
    return spec


def _complete_task(values: Values, context: PlanContext, problems: list[str]) -> None:
    schema = built_in_tasks().get(kind_of(values["task"]), TaskSettings)
    if schema is TaskSettings and is_batch_task(str(values["task"].get(OWN))):
        values["task"]["is_batch_task"] = True
    is_refused = any("task.init_from" in keys_of(problem) for problem in problems)
    task, source = values["task"], lookup(values, "task.init_from")
    example = _run_like(source, context) if source in context.missing_files else None
    is_there = not is_refused and (bool(example) or source not in context.missing_files)
    try:
        task |= {"init_from": example} if example else {}
        context.notes += schema.complete(task, context.chosen_keys, is_there)
    except InputError as error:
        problems += error.problems
    finally:
        task |= {"init_from": source} if example else {}


def _run_like(source: str, context: PlanContext) -> str | None:
    """For weights that are yet to be trained: a run whose config can be checked against."""
    folder = Path(context.examples.get(source, source))
    return str(folder) if RunFolder(folder).is_frozen or Experiment(folder).exists else None


def _changes_layout(overrides: Sequence[str]) -> bool:
    return any(has_mark(key_of(line), Key.LAYOUT) for line in overrides)


def _scaling(plan: RunPlan) -> object:
    stages = plan.hyperparameters.stages
    is_scaled = any(stage != stages[-1] for stage in stages)
    return (stages, plan.layout.placement) if is_scaled else None
