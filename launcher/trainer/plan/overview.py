"""A plan, for people to read."""

import itertools
from collections import Counter
from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table

from launcher.config.schema import kind_of
from launcher.config.values import format_bytes, format_value
from launcher.experiment.naming import run_name
from launcher.trainer.chart import chart
from launcher.trainer.debug.collections import plan_collections
from launcher.trainer.plan.auto_layout import depends_on_data, describe_choice
from launcher.trainer.plan.optimizer import coefficients
from launcher.trainer.plan.placement import Location
from launcher.trainer.plan.run_plan import RunPlan
from launcher.trainer.plan.schedules import counts_in_epochs, estimated_length, warmup_steps
from launcher.trainer.requests import MemoryReport
from launcher.wording import counted


def show_plan(plan: RunPlan, console: Console, memory: MemoryReport | None) -> None:
    overview = Table.grid(padding=(0, 2))
    overview.add_column(style="bold")
    overview.add_column(overflow="fold")
    for row in _overview(plan):
        overview.add_row(*row)
    if chosen := _chosen_layout(plan, is_measured=memory is not None):
        overview.add_row("layout", chosen)
    if memory:
        overview.add_row("parameters", f"{memory.parameters:,}")
        overview.add_row("memory", str(memory))
    if state := _state(plan, memory):
        overview.add_row("state", state)
    if plan.config.debug.saves:
        overview.add_row("tensors", _tensors(plan, memory))
    if rules := plan.config.debug.rules.active():
        overview.add_row("rules", ", ".join(f"{name} ({x.action})" for name, x in rules.items()))
    console.print(overview)
    console.print(_batch_table(plan))
    if plan.layout.placement.devices > 1:
        console.print(_placement_table(plan))
    if not plan.is_inference:
        _show_schedules(console, plan)
    for file in plan.context.missing_files:
        label, style = ("awaited", "yellow") if plan.context.waiting else ("missing", "red")
        console.print(f"{label}: {file}", style=style, soft_wrap=True)
    for note in plan.notes:
        console.print(f"note: {note}", style="yellow", soft_wrap=True)


def _state(plan: RunPlan, memory: MemoryReport | None) -> str | None:
    """The weights and the optimizer's state on one device: exact if compiled, or else estimated."""
    if memory and memory.state_bytes:
        return f"{format_bytes(memory.state_bytes)} per device"
    task, layout, rule = plan.config.task, plan.layout, plan.program.update_rule
    is_told_by_sizes = not (
        task.param_dtypes or task.frozen or task.trained or (rule and rule.target)
    )
    if not (counts := task.parameter_counts) or not is_told_by_sizes or layout.offload_optimizer:
        return "--compile tells its size" if layout.tensor > 1 or layout.mode == "fsdp" else None
    (total, stack), layers = counts, layout.placement.layers
    own = total - stack + stack * max(Counter(x.device for x in layers).values()) / len(layers)
    own /= layout.tensor * (layout.batch.replicas if layout.mode == "fsdp" else 1)
    copies = 1 + ((1 if rule.kind == "sgd" else 2) + rule.has_ema if rule else 0)
    return f"about {format_bytes(round(4 * copies * own))} per device"


def _chosen_layout(plan: RunPlan, is_measured: bool) -> str:
    auto = plan.config.auto_layout
    texts = [describe_choice(auto)] if auto.micro else []
    if depends_on_data(plan) and not is_measured:
        texts.append("the launch fits it to the data, and so does plan --compile")
    return "; ".join(texts)


def _tensors(plan: RunPlan, memory: MemoryReport | None) -> str:
    names = ", ".join(each.name for each in plan_collections(plan.config.debug))
    if memory is None:
        return f"{names}; --compile estimates their size"
    return f"{names}; about {format_bytes(memory.tensor_bytes)} on disk"


def _overview(plan: RunPlan) -> Iterator[tuple[str, str]]:
    config, machine = plan.config, plan.layout.machine
    yield "run", run_name(plan.identity)
    yield "task", config.task.target
    if files := config.task.arguments.get("eval_files" if plan.is_inference else "train_files"):
        yield "data", format_value(files[0]) + (f" and {len(files) - 1} more" if files[1:] else "")
    if config.task.init_from:
        yield "weights", config.task.init_from
    yield from _inference(plan) if plan.is_inference else _training(plan)
    chips = f" {machine.slice.generation} {machine.slice.topology}" if machine.slice else ""
    chips += f" {machine.gpu.device_kind}" if machine.gpu else ""
    yield (
        "devices",
        f"{machine.kind}{chips}, {machine.hosts} x {machine.devices_per_host}: {_devices(plan)}",
    )
    yield "execution", _execution(plan)
    if plan.layout.tensor > 1 or plan.layout.mode == "fsdp":
        copies = "shards" if plan.layout.mode == "fsdp" else "replicas"
        yield "mesh", f"{plan.layout.batch.replicas} {copies} x {plan.layout.tensor} tensor"
    if group := plan.layout.batch.group:
        yield "groups", f"the model sees {counted(group, 'example')} together"
    if validation := plan.validation:
        size = validation.layout.batch.global_size
        yield (
            "validation",
            f"{_execution(validation)}, global batch {size}; devices: {_devices(validation)}",
        )


def _inference(plan: RunPlan) -> Iterator[tuple[str, str]]:
    passes = plan.config.inference.passes
    yield "length", f"inference, {counted(passes, 'pass')}"


def _training(plan: RunPlan) -> Iterator[tuple[str, str]]:
    train, optimizer = plan.config.train, plan.config.optimizer
    yield "length", counted(train.steps, "step") if train.steps else f"{train.epochs:g} epochs"
    name = getattr(optimizer, "target", kind_of(optimizer))
    numbers = (f"{name} {value:g}" for name, value in coefficients(optimizer).items())
    yield "optimizer", ", ".join([name, *numbers, f"clip_norm {format_value(optimizer.clip_norm)}"])
    if (decay := plan.config.ema.decay) is not None:
        yield "ema", f"decay {decay:g}; the average is evaluated and exported"


def _devices(plan: RunPlan) -> str:
    machine = plan.layout.machine
    return f"{machine.devices_needed} needed, {machine.devices_requested} requested"


def _execution(plan: RunPlan) -> str:
    layout = plan.layout
    mode = f"pipeline ({layout.schedule})" if layout.mode == "pipeline" else layout.mode
    return f"{mode}, {plan.config.precision}, {layout.infeed.kind} infeed"


def _table(*headings: str) -> Table:
    return Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False)


def _batch_table(plan: RunPlan) -> Table:
    batch = plan.layout.batch
    table = _table("micro", "x accumulation", "x replicas", "= global", "steps per call", "idle")
    sizes = (batch.micro, batch.accumulation, batch.replicas, batch.global_size)
    table.add_row(*map(str, (*sizes, batch.device_iterations)), f"{plan.layout.idle_share:.0%}")
    return table


def _placement_table(plan: RunPlan) -> Table:
    placement, stages = plan.layout.placement, plan.hyperparameters.stages
    held = [(location, name) for name, location in placement.parts.items()]
    for location, group in itertools.groupby(enumerate(placement.layers), key=lambda each: each[1]):
        first, *rest = (index for index, _ in group)
        held.append((location, f"layers {first}-{rest[-1]}" if rest else f"layer {first}"))
    is_pipeline, used = plan.layout.mode == "pipeline", {location.device for location, _ in held}
    idle = (device for device in range(placement.devices) if device not in used)
    held += [(Location(device, device if is_pipeline else 0), "nothing") for device in idle]
    before = plan.config.task.parts.before if plan.config.task.parts else ()
    held.sort(key=lambda each: (each[1] not in before, not each[1].startswith("layer")))
    held.sort(
        key=lambda each: (each[0].phase or 0, each[0].stage, each[0].device * (not is_pipeline))
    )

    is_phased = plan.layout.mode == "phased"
    scaled = [
        n for n in ("momentum", "dampening") if len({s.coefficients.get(n) for s in stages}) > 1
    ]
    table = _table("phase" if is_phased else "stage", "device", "holds", "rate factor", *scaled)
    for location, names in itertools.groupby(held, key=lambda each: each[0]):
        values = stages[location.stage]
        table.add_row(
            str(location.phase if is_phased else location.stage),
            str(location.device),
            ", ".join(name for _, name in names),
            *(f"{x:.4g}" for x in (values.rate_factor, *(values.coefficients[n] for n in scaled))),
        )
    return table


def _show_schedules(console: Console, plan: RunPlan) -> None:
    config, length = plan.config, estimated_length(plan.config)
    schedules = plan.schedules(length)
    end = f"step {length.steps - 1:,}" if config.train.steps else f"epoch {config.train.epochs:g}"
    width = min(max(console.width - 12, 20), 64)

    title = f"learning rate: {getattr(config.schedule, 'target', kind_of(config.schedule))}"
    if warmup := warmup_steps(config.schedule, length):
        title += ", with warm-up" if counts_in_epochs(config) else f", {warmup:,} steps of warm-up"
    scale = "loss scale" + (": dynamic, starting at" if schedules.is_scale_dynamic else "")
    for heading, curve in ((title, schedules.learning_rate), (scale, schedules.loss_scale)):
        console.print(heading, style="bold")
        console.print("\n".join([*chart(curve, length.steps, end, width), ""]), soft_wrap=True)
    if counts_in_epochs(config):
        console.print(
            f"Drawn for an epoch of {length.steps_per_epoch:,} steps; a launch counts the data."
        )
