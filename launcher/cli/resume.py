"""`launcher resume FOLDER [overrides]`."""

import argparse
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from launcher.cli.arguments import add_adopt_flag, plan_values
from launcher.cli.execute import execute
from launcher.config.compose import Composer
from launcher.config.targets import allow_imports_from
from launcher.config.values import is_under, leaves, spell
from launcher.errors import refuse
from launcher.experiment.folder import Experiment
from launcher.experiment.run import RunFolder
from launcher.plan.run_plan import RunPlan, make_plan

LAYOUT = ("batch", "hardware", "execution_mode", "infeed")
CHANGEABLE = (
    "cluster",
    "hardware",
    "execution_mode",
    "infeed.kind",
    "infeed.parallelism",
    "infeed.prefetch",
    "batch",
    "log",
    "checkpoint",
    "cache_dir",
    "rebuild_cache",
    "train.steps",
    "train.epochs",
)


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="launcher resume",
        description="Continue what is unfinished, from its newest checkpoint.",
        allow_abbrev=False,
    )
    parser.add_argument("folder", type=Path, help="an experiment's folder, or one run's")
    parser.add_argument("overrides", nargs="*", help=f"changes to {', '.join(CHANGEABLE)}")
    add_adopt_flag(parser)
    arguments = parser.parse_intermixed_args(words)

    experiment, runs = Experiment.find(arguments.folder)
    plans = {run: amended_plan(run, arguments.overrides) for run in runs}

    def reopen(run: RunFolder, adopted: Sequence[str]) -> RunFolder:
        experiment.note_command(["launcher", "resume", *words], adopted)
        return run

    worst = 0
    for run, plan in plans.items():
        origin, open_folder = run.provenance().origin, functools.partial(reopen, run)
        worst = max(worst, execute(plan, origin, run, open_folder, arguments.adopt)[0])
        if worst > 128:
            break
    return worst


def amended_plan(run: RunFolder, overrides: Sequence[str]) -> RunPlan:
    origin = run.provenance().origin
    allow_imports_from(origin.import_dirs)
    composer = Composer([folder for folder in origin.config_dirs if Path(folder).is_dir()])
    before = make_plan(run.config())
    values, size = before.config.to_values(), before.layout.batch.global_size
    if any(line.lstrip("+~").startswith(LAYOUT) for line in overrides):
        # A new layout keeps the global batch, and the accumulation follows.
        values["batch"] |= {"global_size": size, "accumulation": None}
    problems: list[str] = []
    amended = composer.amend(values, overrides, problems)
    if isinstance(amended["batch"], dict) and amended["batch"].get("accumulation"):
        amended["batch"]["global_size"] = amended["batch"].get("global_size") or size
    after = plan_values(amended, problems)
    refuse(_forbidden_changes(before, after))
    return after


def _scaling(plan: RunPlan) -> object:
    stages = plan.hyperparameters.stages
    is_scaled = any(stage != stages[-1] for stage in stages)
    return (stages, plan.layout.placement) if is_scaled else None


def _forbidden_changes(before: RunPlan, after: RunPlan) -> Iterator[str]:
    old, new = (dict(leaves(plan.config.to_values())) for plan in (before, after))
    for key, value in new.items():
        if value != old.get(key) and not is_under(key, *CHANGEABLE):
            yield (
                f"{key}={spell(value)}: was {spell(old.get(key))}, and a resume may change only "
                "the cluster, hardware, layout, logging, checkpoints or length; launch a new run"
            )
    if _scaling(before) != _scaling(after):
        yield (
            "execution_mode: per-stage scaling would give the layers other rates or momenta than "
            "so far; keep the stages and the scaling, or launch a new run"
        )
    size, batch = before.layout.batch.global_size, after.layout.batch
    if batch.global_size != size:
        yield (
            f"batch: {batch.micro} x {batch.accumulation} x {batch.replicas} makes a global batch "
            f"of {batch.global_size}, and this run's is {size}; keep that product"
        )
