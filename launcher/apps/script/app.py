"""The script app: it plans a run of any program, which the worker then starts."""

import shlex
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from launcher.apps.program.inputs import command_inputs
from launcher.apps.program.spec import ProgramSpec
from launcher.apps.protocol import App
from launcher.apps.script.command import script_command
from launcher.apps.script.settings import AS_TYPED, ScriptSettings
from launcher.config.context import PlanContext
from launcher.config.fields import Key
from launcher.config.schema import Config, has_mark
from launcher.config.task import TaskSettings
from launcher.config.values import Values, format_value, is_under, leaves, lookup
from launcher.errors import Problem, refuse
from launcher.experiment.naming import run_name
from launcher.experiment.spec import RunInputs, RunSpec

if TYPE_CHECKING:
    from rich.console import Console

    from launcher.workers.process_group import ProcessGroup
    from launcher.workers.worker import AppWorker


@dataclass(frozen=True)
class ScriptSpec(ProgramSpec):
    app = "script"

    task: ScriptSettings

    @property
    def check_key(self) -> Hashable:
        return self.task.command

    def inputs(self, working_dir: str) -> RunInputs:
        return command_inputs(self.task.command, working_dir, self.task.args)

    def params(self) -> Values:
        """Without the other keys' defaults, such as a learning rate that the script never had."""
        given = {key for key, _ in leaves(self.config.model_dump(exclude_defaults=True))}
        given -= {f"{x}.kind" for x in type(self.config).model_fields.keys() - Config.model_fields}
        return {
            key: value
            for key, value in super().params().items()
            if key in (*given, "seed") and not is_under(key, f"task.{AS_TYPED}")
        }


class ScriptApp(App):
    @classmethod
    def tasks(cls) -> Mapping[str, type[TaskSettings]]:
        return {"script": ScriptSettings}

    def plan(self, config: Config, context: PlanContext) -> ScriptSpec:
        assert isinstance(config.task, ScriptSettings)
        spec = ScriptSpec(config, context, config.task)
        refuse(_problems(spec))
        return spec

    def worker(self, process_group: "ProcessGroup") -> "AppWorker":
        from launcher.apps.script.worker import ScriptWorker

        return ScriptWorker()

    def show(self, spec: RunSpec, console: "Console", compiled: Any) -> None:
        assert isinstance(spec, ScriptSpec)
        console.print(f"run        {run_name(spec.identity)}")
        console.print(f"task       script\nprocesses  {spec.world_size}")
        console.print(shlex.join(script_command(spec.task)), soft_wrap=True)
        for note in spec.notes:
            console.print(f"note: {note}", style="yellow", soft_wrap=True)


def _problems(spec: ScriptSpec) -> Iterator[str]:
    yield from spec.process_problems()
    given = spec.config.model_dump(exclude_defaults=True)
    for key, value in leaves(given):
        if value is not None and has_mark(key, Key.TRAINER_ONLY):
            text = f"{key}={format_value(value)}: does nothing with task=script; leave it out"
            yield Problem(text, key)
    hardware, replicas = spec.config.hardware, lookup(given, "batch.replicas", 1)
    is_left_open = spec.resources.devices == "gpu" and hardware.devices_per_host is None
    if is_left_open and replicas > spec.resources.hosts:
        each = -(-replicas // spec.resources.hosts)
        yield Problem(
            f"batch.replicas={replicas}: gives a script no GPUs; "
            f"add hardware.devices_per_host={each}",
            "batch.replicas",
            "hardware.devices_per_host",
        )
