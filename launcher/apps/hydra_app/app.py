"""A user's Hydra app as an `App`."""

import shlex
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from launcher.apps.hydra_app.settings import HydraAppSettings
from launcher.apps.program.inputs import command_inputs
from launcher.apps.program.spec import ProgramSpec
from launcher.apps.protocol import Amend, App
from launcher.config.app_command import CONFIG_FLAGS
from launcher.config.app_lines import is_app_line
from launcher.config.compose import Composer
from launcher.config.context import PlanContext
from launcher.config.fields import Key, invalid
from launcher.config.goals import OBJECTIVE, Goal, ResultRules
from launcher.config.inputs import Paths
from launcher.config.schema import Config, has_mark
from launcher.config.task import TaskSettings
from launcher.config.values import Values, is_under, leaves, lookup
from launcher.errors import InputError, refuse
from launcher.experiment.naming import run_name
from launcher.experiment.origin import Origin
from launcher.experiment.run_inputs import data_among
from launcher.experiment.spec import RunInputs, RunSpec

if TYPE_CHECKING:
    from rich.console import Console

    from launcher.workers.process_group import ProcessGroup
    from launcher.workers.worker import AppWorker

LIGHTNING = ("lightning.", "pytorch_lightning.", "lightning_fabric.")


@dataclass(frozen=True)
class HydraAppSpec(ProgramSpec):
    app = "hydra_app"

    task: HydraAppSettings

    @property
    def check_key(self) -> Hashable:
        return self.task.command

    def inputs(self, working_dir: str) -> RunInputs:
        task, texts = self.task, list(_texts(self.task.app_config))
        named = zip(["", *task.command], task.command, strict=False)
        command = [x for before, x in named if before not in CONFIG_FLAGS]
        inputs = command_inputs(command, working_dir)
        inputs.config_dirs = task.launch.config_dirs
        inputs.data += data_among(texts, working_dir)
        inputs.words += [text for key, text in texts if key.endswith("_target_")]
        return inputs

    def params(self) -> Values:
        own = {k: x for k, x in super().params().items() if k.startswith("hardware.")}
        return own | dict(leaves(self.task.app_config))


class HydraAppResultRules(ResultRules):
    returned_metric = OBJECTIVE

    def goal(self, metric: str, config: Mapping[str, Any]) -> Goal | None:
        if metric != OBJECTIVE:
            return super().goal(metric, config)
        search, evaluation = config["search"], config["eval"]
        goals = [
            search["goal"] if search["objective"] is None else None,
            evaluation["goal"] if evaluation["metric"] == "loss" else None,
            config["task"]["app_launch"]["direction"],
        ]
        return next(filter(None, goals), None)

    def in_summary(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name != "step"]


class HydraApp(App):
    result_rules = HydraAppResultRules()

    @classmethod
    def tasks(cls) -> Mapping[str, type[TaskSettings]]:
        return {HydraAppSettings.TARGET: HydraAppSettings}

    def command_composer(self, config_dirs: Sequence[str], origin: Origin) -> Composer:
        from launcher.apps.hydra_app.composer import HydraAppComposer

        return HydraAppComposer(config_dirs, origin)

    def freeze(
        self, values: Values, paths: Paths, context: PlanContext, problems: list[str], is_new: bool
    ) -> None:
        if not lookup(values, "task.app_launch"):
            raise InputError("task=hydra_app: leave this out, and write the app's command after --")
        super().freeze(values, paths, context, problems, is_new)
        search: Any = values.get("search")
        is_search = lookup(values, "search.trials") is not None
        if is_search and not search.get("objective") and lookup(values, "eval.metric") == "loss":
            search["objective"] = OBJECTIVE
            search["goal"] = search.get("goal") or lookup(values, "eval.goal")

    def plan(self, config: Config, context: PlanContext) -> HydraAppSpec:
        assert isinstance(config.task, HydraAppSettings)
        spec = HydraAppSpec(config, context, config.task)
        refuse([*spec.process_problems(), *_unused_keys(config), *_lightning_problems(spec)])
        return spec

    def amend(
        self, spec: RunSpec, earlier: Sequence[str], overrides: Sequence[str], apply: Amend
    ) -> tuple[Values, Sequence[str]]:
        """An override replaces the earlier one, so it has to add the key if that one did."""
        typed = (x.partition("=")[0] for x in earlier if is_app_line(x))
        with_signs = {key.lstrip("+"): key for key in typed}
        parts = (x.partition("=") for x in overrides)
        lines = [with_signs.get(key, key) + equals + value for key, equals, value in parts]
        return super().amend(spec, earlier, lines, apply)

    def worker(self, process_group: "ProcessGroup") -> "AppWorker":
        from launcher.apps.hydra_app.worker import HydraAppWorker

        return HydraAppWorker()

    def show(self, spec: RunSpec, console: "Console", compiled: Any) -> None:
        import yaml

        assert isinstance(spec, HydraAppSpec)
        command = shlex.join([*spec.task.command, *spec.task.launch.overrides])
        console.print(f"run        {run_name(spec.identity)}\nprocesses  {spec.world_size}")
        console.print(f"command    {command}\n", soft_wrap=True)
        config = yaml.safe_dump(spec.task.app_config, sort_keys=False, allow_unicode=True)
        console.print(config, end="", soft_wrap=True)
        for note in spec.notes:
            console.print(f"note: {note}", style="yellow", soft_wrap=True)


def _texts(config: Values) -> Iterator[tuple[str, str]]:
    return ((key, x) for key, x in leaves(config, into_lists=True) if isinstance(x, str))


def _unused_keys(config: Config) -> Iterator[str]:
    """Those that were typed are refused sooner. These come from a file of the user's."""
    given = config.model_dump(exclude_defaults=True, exclude={"task", "cluster"})
    for key, value in leaves(given):
        is_shared = key.partition(".")[0] in Config.model_fields and key != "seed"
        is_trainers = not is_shared or has_mark(key, Key.TRAINER_ONLY | Key.TRAINING_ONLY)
        if is_trainers and value not in (None, {}) and not key.endswith(".kind"):
            yield invalid(key, value, "does nothing for a Hydra app; leave it out")
    if config.search.prune and config.search.objective == OBJECTIVE:
        reason = "needs a curve, and the app returns only at its end; set search.objective to a "
        yield invalid("search.prune", True, reason + "metric that it logs")


def _lightning_problems(spec: HydraAppSpec) -> Iterator[str]:
    """Lightning would wait for ever for a rank that is never started, or train each one alone."""
    resources, config = spec.resources, spec.task.app_config
    for key, target in _texts(config) if "lightning" in repr(config) else ():
        is_trainer = target.startswith(LIGHTNING) and target.endswith((".Trainer", ".Fabric"))
        section = key.removesuffix("._target_")
        if not is_trainer or section == key or is_under(section, *spec.task.unchecked):
            continue
        nodes, devices = (lookup(config, f"{section}.{x}") for x in ("num_nodes", "devices"))
        if isinstance(nodes or 1, int) and (nodes or 1) != resources.hosts:
            yield (
                f"{section}.num_nodes={nodes or 1}: the run has hardware.hosts={resources.hosts}; "
                "give both the same number"
            )
        count = len(devices) if isinstance(devices, list) else devices
        processes = resources.processes_per_host
        if processes and isinstance(count, int) and count not in (-1, processes):
            yield (
                f"{section}.devices={count}: the run has hardware.processes_per_host={processes}; "
                "give both the same number, or leave the second out"
            )
