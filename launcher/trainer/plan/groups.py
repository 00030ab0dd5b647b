"""Planning for a `BatchTask`: recognising one, and keeping its groups whole."""

import ast
import importlib.util
import math
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from launcher.config.fields import invalid
from launcher.errors import Problem
from launcher.trainer.config.schema import TrainerConfig
from launcher.trainer.plan.batch import BatchPlan, divisors

MAX_STEPS = 16  # from a class to a base class, or from a name to the module that it comes from


def is_batch_task(target: str, steps: int = MAX_STEPS) -> bool:
    """Whether a class derives from `launcher.BatchTask`, going by its source alone.

    Importing it would import JAX, which planning does without. What this misses, such as a class
    that a function makes, is planned again by the worker that checks the task.
    """
    module, _, name = target.replace(":", ".").rpartition(".")
    if module.partition(".")[0] == "launcher":
        return name == "BatchTask"
    with suppress(ImportError, OSError, SyntaxError, ValueError):
        if steps and (spec := _find_module(module)) and spec.origin:
            tree = ast.parse(Path(spec.origin).read_bytes())
            return any(is_batch_task(each, steps - 1) for each in _leads(tree, spec, module, name))
    return False


def _find_module(name: str) -> ModuleSpec | None:
    """Unlike `find_spec` of a dotted name, this imports no package on the way."""
    first, *rest = name.split(".")
    spec = importlib.util.find_spec(first) if first else None
    for part in rest:
        folders = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(part, list(folders)) if folders else None
    return spec


def _leads(tree: ast.Module, spec: ModuleSpec, module: str, name: str) -> list[str]:
    """The full names of a class's bases, or of what a module has imported under this name."""
    package = module if spec.submodule_search_locations else module.rpartition(".")[0]
    imported: dict[str, str] = {}
    bases = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported |= {each.asname: each.name for each in node.names if each.asname}
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            imported |= {each.asname or each.name: f"{source}.{each.name}" for each in node.names}
        elif isinstance(node, ast.ClassDef) and node.name == name:
            bases = [*map(ast.unparse, node.bases)]

    def full_name(written: str) -> str:
        first, dot, rest = written.partition(".")
        return imported.get(first, first if dot else f"{module}.{first}") + dot + rest

    return [*map(full_name, bases or [name] * (name in imported))]


def check_batch_task(config: TrainerConfig) -> Iterator[str]:
    if not config.task.is_batch_task:
        return
    if config.task.parts:
        yield Problem(
            "task.parts: a BatchTask runs as a whole, under execution_mode=replicated or fsdp; "
            "leave them out, or subclass launcher.Task",
            "task.parts",
        )
    if config.hardware.kind == "ipu":
        yield Problem(
            "hardware: PopART cannot run a BatchTask, whose examples see each other; "
            "subclass launcher.Task, or use other hardware",
            "hardware",
        )


def check_groups(batch: BatchPlan, group_size: int | None) -> Iterator[str]:
    """A group may span replicas, but not micro steps."""
    if batch.group is None or batch.rows_per_micro_step % batch.group == 0:
        return
    size, rows = batch.global_size, batch.rows_per_micro_step
    if size % batch.group:
        nearest = min(divisors(rows), key=lambda each: abs(each - (group_size or 0)))
        whole = math.lcm(batch.group, batch.replicas)
        yield invalid(
            "task.group_size",
            group_size,
            f"does not divide the global batch of {size}; use task.group_size={nearest}, or "
            f"batch.micro={whole // batch.replicas} with a global batch that is a multiple of "
            f"{whole}",
            "batch",
        )
        return
    micro = math.lcm(batch.group, batch.replicas) // batch.replicas
    what = f"task.group_size={group_size}" if group_size else f"all {size} examples of a step"
    yield invalid(
        "batch.micro",
        batch.micro,
        f"would split a group: the model sees {what} together, and a micro step has {rows}; use "
        f"batch.micro={micro} batch.global_size={size}, or task.group_size={rows}, which changes "
        "the answer",
        "batch",
        "task.group_size",
    )
