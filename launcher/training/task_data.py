"""A task with its prepared data and the tensors that it starts from."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from launcher.config import pretrained
from launcher.config.targets import blaming, instantiate
from launcher.config.task import TaskSettings
from launcher.errors import InputError
from launcher.interchange.weights import Tensors
from launcher.plan.run_plan import RunPlan
from launcher.tasks.protocol import Task, overrides
from launcher.training import first_weights
from launcher.training.cache import DataCache
from launcher.training.downloads import with_local_copies
from launcher.training.infeed.splits import Split, held_out_split, training_split

# Of generated data, when it is scored beside a training.
HELD_OUT_SHARE = 8


@dataclass(frozen=True)
class TaskData:
    task: Task
    cache: DataCache
    main: Split  # what is trained on, or in inference what is scored
    held_out: Split | None
    imported: tuple[Path, Tensors] | None


def data_key(plan: RunPlan) -> object:
    """Equal for runs that can share their `TaskData`."""
    return repr(plan.config.task), plan.is_inference, plan.config.eval.max_examples == 0


def load_data(
    plan: RunPlan, rebuild_cache: bool = False, recalled: Mapping[str, bytes] = {}
) -> TaskData:
    settings = plan.config.task
    cache = DataCache(Path(str(plan.config.cache_dir)), rebuild_cache, recalled)
    path = first_weights.local_copy(settings.init_from, cache) if settings.init_from else None
    task, imported = _make_task(settings, cache, path), None
    with blaming(f"task._target_={settings.target}"):
        if path:
            source, tensors = first_weights.read_tensors(path)
            imported = source, task.import_weights(tensors)
        return TaskData(task, cache, *_splits(task, plan, cache, settings.is_generated), imported)


def data_for_shapes(plan: RunPlan) -> TaskData:
    """No weights are read, and a task that can generate an example is spared its preparation."""
    settings, cache = plan.config.task, DataCache(Path(str(plan.config.cache_dir)))
    path = Path(settings.init_from or "")
    task = _make_task(
        settings, cache, path if path.is_absolute() and pretrained.is_here(path) else None
    )
    is_generated = settings.is_generated or overrides(task, "generate")
    with blaming(f"task._target_={settings.target}"):
        return TaskData(task, cache, *_splits(task, plan, cache, is_generated), None)


def _make_task(settings: TaskSettings, cache: DataCache, weights: Path | None) -> Task:
    arguments = with_local_copies(settings.arguments, cache)
    for key, file in first_weights.companions(weights).items() if weights else ():
        if arguments.get(key, ...) is None:
            arguments[key] = file
    task = instantiate("task", settings.target, arguments)
    if not isinstance(task, Task):
        raise InputError(f"task._target_={settings.target}: should subclass launcher.Task")
    return task


def _splits(
    task: Task, plan: RunPlan, cache: DataCache, is_generated: bool
) -> tuple[Split, Split | None]:
    settings = plan.config.task
    (task.prepare_generated if is_generated else task.prepare)(cache)
    if plan.is_inference:
        held_out = held_out_split(task, settings.generated_examples if is_generated else None)
        if held_out is None:
            raise InputError("task: inference needs held-out examples, and has none; give it some")
        return held_out, held_out
    training = training_split(task, settings, is_generated)
    if plan.config.eval.max_examples == 0:
        return training, None
    size = settings.generated_examples // HELD_OUT_SHARE if is_generated else None
    return training, held_out_split(task, size)
