"""A plan, for people to read."""

from rich.console import Console
from rich.table import Table

from launcher.cli.chart import chart
from launcher.config.schema import kind_of
from launcher.config.values import spell
from launcher.experiment.naming import run_name
from launcher.plan.run_plan import RunPlan
from launcher.plan.schedules import counts_in_epochs, sketched_length, warmup_steps


def show_plan(plan: RunPlan) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    overview = Table.grid(padding=(0, 2))
    overview.add_column(style="bold")
    overview.add_column(overflow="fold")
    for row in _overview(plan):
        overview.add_row(*row)
    console.print(overview)
    _show_curves(console, plan)
    for note in plan.notes:
        console.print(f"note: {note}", style="yellow", soft_wrap=True)


def _overview(plan: RunPlan) -> list[tuple[str, str]]:
    config, batch = plan.config, plan.program.batch
    numbers = plan.hyperparameters.coefficients
    optimizer = plan.program.update_rule.target or kind_of(config.optimizer)
    train = config.train
    rows = [
        ("run", run_name(config)),
        ("task", config.task.target),
        ("length", f"{train.steps:,} steps" if train.steps else f"{train.epochs:g} epochs"),
        (
            "batch",
            f"{batch.micro} micro x {batch.accumulation} accumulation x {batch.replicas} replicas "
            f"= {batch.global_size:,} per step; {batch.device_iterations} per host call",
        ),
        ("devices", f"{plan.program.devices_needed} {plan.program.platform}, {config.precision}"),
        ("optimizer", ", ".join([optimizer, *(f"{k} {v:g}" for k, v in numbers.items())])),
    ]
    if files := config.task.arguments.get("train_files"):
        rows.insert(
            2, ("data", spell(files[0]) + (f" and {len(files) - 1} more" if files[1:] else ""))
        )
    return rows


def _show_curves(console: Console, plan: RunPlan) -> None:
    config, length = plan.config, sketched_length(plan.config)
    curves = plan.curves(length)
    end = f"step {length.steps - 1:,}" if config.train.steps else f"epoch {config.train.epochs:g}"
    width = min(max(console.width - 12, 20), 64)

    title = f"learning rate: {getattr(config.schedule, 'target', kind_of(config.schedule))}"
    if warmup := warmup_steps(config.schedule, length):
        title += ", with warm-up" if counts_in_epochs(config) else f", {warmup:,} steps of warm-up"
    scale = "loss scale" + (": dynamic, starting at" if curves.is_scale_dynamic else "")
    for heading, curve in ((title, curves.learning_rate), (scale, curves.loss_scale)):
        console.print(f"\n{heading}", style="bold")
        console.print("\n".join(chart(curve, length.steps, end, width)), soft_wrap=True)
    if counts_in_epochs(config):
        console.print(
            f"Drawn for an epoch of {length.steps_per_epoch:,} steps; a launch counts the data."
        )
