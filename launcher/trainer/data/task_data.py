"""A task with its prepared data and the tensors that it starts from."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from launcher.config import pretrained
from launcher.config.fields import invalid
from launcher.config.targets import as_problem, instantiate, locate
from launcher.config.task import TaskSettings
from launcher.errors import InputError, refuse
from launcher.experiment.run import RunFolder
from launcher.tasks.protocol import BaseTask, BatchTask, Task, Tensors, overrides
from launcher.trainer.checkpoints import pretrained_weights
from launcher.trainer.data.cache import DataCache, with_local_copies
from launcher.trainer.data.splits import Split, StreamSplit, held_out_split, training_split
from launcher.trainer.plan.run_plan import RunPlan

# Generated data has one held-out example for so many training examples.
GENERATED_PER_HELD_OUT = 8
# The launcher's keys that a class is given too, if it names them. Each with what it is for.
SHARED_KEYS = {"group_size": "a launcher.BatchTask", "data_shards": "a stream()"}


@dataclass(frozen=True)
class TaskData:
    task: BaseTask
    cache: DataCache
    main: Split  # what is trained on, or in inference what is scored
    held_out: Split | None
    imported: tuple[Path, Tensors] | None

    @property
    def examples(self) -> int | None:
        """How many there are in `main`, unless that is a stream."""
        return None if isinstance(self.main, StreamSplit) else len(self.main)


def data_key(plan: RunPlan, resumed: RunFolder | None) -> object:
    """A key that is equal for runs that can share their `TaskData`."""
    return repr(plan.config.task), plan.is_inference, plan.config.eval.max_examples, resumed


def if_resumed(plan: RunPlan, run: RunFolder | None) -> RunFolder | None:
    """The run, if a checkpoint of its own takes the place of its task.init_from."""
    return run if run and plan.config.task.init_from and run.saved_steps() else None


def load_data(
    plan: RunPlan,
    rebuild_cache: bool = False,
    recalled: Mapping[str, bytes] = {},
    resumed: RunFolder | None = None,
) -> TaskData:
    settings = plan.config.task
    cache = DataCache(Path(str(plan.config.cache_dir)), rebuild_cache, recalled)
    source, path, sidecars, imported = settings.init_from, None, {}, None
    if source and resumed:
        pretrained_weights.recall_download(resumed, source, cache)
        sidecars = pretrained_weights.kept_sidecars(resumed, source)
    elif source:
        path = pretrained_weights.local_copy(source, cache)
        sidecars = pretrained_weights.sidecars_in(pretrained.home_of(path))
        pretrained_weights.keep_sidecars(_wanted(sidecars, settings), cache)
    task = _make_task(settings, cache, sidecars)
    with as_problem(f"task._target_={settings.target}"):
        if source and resumed:
            pretrained_weights.import_again(task, resumed, source, cache)
        elif path:
            read, tensors = pretrained_weights.read_tensors(path, task.imports_by_name)
            imported = read, pretrained_weights.import_and_keep(task, tensors, cache)
        return TaskData(task, cache, *_splits(task, plan, cache, settings.is_generated), imported)


def data_for_shapes(
    plan: RunPlan, run: RunFolder | None = None, recalled: Mapping[str, bytes] = {}
) -> TaskData:
    """Data that is only good for tracing.

    No weights are read, and a task that can generate an example is spared its preparation. `run` is
    given if it has started, and so has its own copy of the sidecar files of task.init_from.
    """
    settings, cache = plan.config.task, DataCache(Path(str(plan.config.cache_dir)), False, recalled)
    path, sidecars = Path(settings.init_from or ""), {}
    if settings.init_from and run:
        sidecars = pretrained_weights.kept_sidecars(run, settings.init_from)
    elif path.is_absolute() and pretrained.is_here(path):
        sidecars = pretrained_weights.sidecars_in(pretrained.home_of(path))
    task = _make_task(settings, cache, sidecars)
    is_generated = settings.is_generated or overrides(task, "generate")
    with as_problem(f"task._target_={settings.target}"):
        return TaskData(task, cache, *_splits(task, plan, cache, is_generated), None)


def _wanted(sidecars: Mapping[str, str], settings: TaskSettings) -> dict[str, str]:
    """The sidecar files whose key the task has, and leaves null."""
    return {key: x for key, x in sidecars.items() if settings.arguments.get(key, ...) is None}


def _make_task(settings: TaskSettings, cache: DataCache, sidecars: Mapping[str, str]) -> BaseTask:
    arguments = with_local_copies(settings.arguments, cache) | _wanted(sidecars, settings)
    shared = {x: value for x in SHARED_KEYS if (value := getattr(settings, x)) is not None}
    named = inspect.signature(locate("task", settings.target)).parameters if shared else {}
    task = instantiate(
        "task", settings.target, arguments | {x: shared[x] for x in shared if x in named}
    )
    if not isinstance(task, Task | BatchTask):
        raise InputError(
            f"task._target_={settings.target}: should subclass launcher.Task or launcher.BatchTask"
        )
    is_read = {"group_size": isinstance(task, BatchTask), "data_shards": overrides(task, "stream")}
    refuse(
        invalid(f"task.{key}", value, f"does nothing without {SHARED_KEYS[key]}; leave it out")
        for key, value in shared.items()
        if not (is_read[key] or key in named)
    )
    return task


def _splits(
    task: BaseTask, plan: RunPlan, cache: DataCache, is_generated: bool
) -> tuple[Split, Split | None]:
    settings, limit = plan.config.task, plan.config.eval.max_examples
    (task.prepare_generated if is_generated else task.prepare)(cache)
    if plan.is_inference:
        held_out = held_out_split(
            task, settings.generated_examples if is_generated else None, limit
        )
        if held_out is None:
            raise InputError("task: inference needs held-out examples, and has none; give it some")
        return held_out, held_out
    training = training_split(task, settings, is_generated)
    if limit == 0:
        return training, None
    size = settings.generated_examples // GENERATED_PER_HELD_OUT if is_generated else None
    return training, held_out_split(task, size, limit)
