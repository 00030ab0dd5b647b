"""`launcher [overrides]`."""

import argparse
import importlib.metadata
from collections.abc import Sequence
from pathlib import Path

import yaml

from launcher.cli.arguments import add_adopt_flag, config_parser, origin_of, plan_overrides
from launcher.cli.execute import execute
from launcher.cli.main import COMMANDS
from launcher.config.compose import GROUPS, Composer
from launcher.config.values import lookup
from launcher.errors import InputError, nearest
from launcher.experiment.folder import Experiment
from launcher.experiment.naming import INCIDENTAL_KEYS, run_name
from launcher.experiment.origin import Origin
from launcher.experiment.run import RunFolder
from launcher.plan.run_plan import RunPlan, make_plan

HYDRA_FLAGS = {"--info", "-i", "--shell-completion", "-sc", "--hydra-help", "-m", "--multirun"}


def main(words: Sequence[str]) -> int:
    if _is_for_hydra(words):
        from launcher.cli.stock_hydra import main as stock_main

        return stock_main(words)

    parser = _parser()
    arguments = parser.parse_intermixed_args(words)
    origin = origin_of(arguments)
    composer = Composer(origin.config_dirs, arguments.config_name)
    if arguments.help:
        print(parser.format_help() + _overview(composer))
        return 0
    _refuse_mistyped_command(arguments.overrides)
    plan = plan_overrides(composer, arguments.overrides)
    if arguments.cfg or arguments.resolve:
        _print_config(plan, arguments.package)
        return 0
    return launch(plan, origin, ["launcher", *words], arguments.adopt)[0]


def launch(
    plan: RunPlan, origin: Origin, command: Sequence[str], adopt: bool = False
) -> tuple[int, RunFolder]:
    config, name = plan.config, run_name(plan.config)
    output_dir, earlier = Path(config.output_dir), None
    if config.name and (folder := Experiment(output_dir / config.name).run(name)).is_frozen:
        # A resume may have changed the length or the layout since, and that stands.
        incidental = {key: getattr(config, key) for key in INCIDENTAL_KEYS}
        plan, earlier = make_plan(folder.config().model_copy(update=incidental)), folder

    def open_folder(adopted: Sequence[str]) -> RunFolder:
        experiment = Experiment.create(output_dir, config.name, command)
        if experiment.runs():
            experiment.note_command(command, adopted)
        return experiment.run(name)

    return execute(plan, origin, earlier, open_folder, adopt)


def _parser() -> argparse.ArgumentParser:
    parser = config_parser("launcher", "Check a training run, then start it.")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the config in place of running")
    parser.add_argument("--resolve", action="store_true", help="the same; it is always resolved")
    parser.add_argument("-p", "--package", metavar="KEY", help="with --cfg: only this section")
    add_adopt_flag(parser)
    version = f"launcher {importlib.metadata.version('accel-launcher')}"
    parser.add_argument("--version", action="version", version=version)
    return parser


def _is_for_hydra(words: Sequence[str]) -> bool:
    shows_hydra = {"--cfg", "-c"} & set(words) and {"hydra", "all"} & set(words)
    sets_hydra = any(word.lstrip("+~").startswith(("hydra/", "hydra.")) for word in words)
    return bool(shows_hydra or sets_hydra or HYDRA_FLAGS & set(words))


def _refuse_mistyped_command(overrides: Sequence[str]) -> None:
    if overrides and overrides[0].isalpha():
        word = overrides[0]
        raise InputError(
            f"{word}: is neither key=value nor a command in first place; "
            f"did you mean launcher {nearest(word, COMMANDS)}?"
        )


def _overview(composer: Composer) -> str:
    lines = ["", "commands (each has its own --help):"]
    lines += [f"  {name:<16}{purpose}" for name, purpose in COMMANDS.items()]
    lines += ["", "config groups (choose with group=option; --cfg job shows every key):"]
    lines += [f"  {group:<16}{', '.join(composer.options(group))}" for group in GROUPS]
    lines += ["", "example:", "  launcher schedule=piecewise 'schedule.table={0:1e-4,100:1e-3}'"]
    return "\n".join(lines)


def _print_config(plan: RunPlan, package: str | None) -> None:
    values = plan.config.to_values()
    shown = lookup(values, package, ...) if package else values
    if shown is ...:
        raise InputError(
            f"--package {package}: no such key; did you mean {nearest(str(package), values)}?"
        )
    print(yaml.safe_dump(shown, sort_keys=False, allow_unicode=True).removesuffix("...\n"), end="")
