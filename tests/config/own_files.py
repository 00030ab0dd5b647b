"""Planning with a config folder that a test has written."""

from pathlib import Path

from launcher.cli.arguments import config_parser, origin_of
from launcher.cli.planning import plan_command
from launcher.launch.points import Planner

SCRIPT = ("task=script", "task.command=echo")


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def script_recipe(name, task, more=""):
    write(
        f"conf/experiment/{name}.yaml",
        f"defaults:\n  - override /task: script\ntask:\n  command: echo\n  {task}\n{more}",
    )


def points(*words):
    arguments = config_parser("", "").parse_intermixed_args(["--config-dir", "conf", *words])
    return plan_command(Planner(origin_of(arguments)), arguments).planned.points
