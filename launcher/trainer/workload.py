"""Everything a run needs before it has a folder: its task, its data and its traced program."""

import dataclasses
import functools
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass

import jax
from jax.sharding import Mesh

from launcher.config.fields import invalid, unused
from launcher.config.targets import as_problem
from launcher.config.values import lookup
from launcher.errors import InputError, RunError, refuse
from launcher.experiment.run import RunFolder
from launcher.tasks.protocol import overrides
from launcher.trainer.checkpoints.pretrained_weights import PretrainedWeights
from launcher.trainer.config.schedule import OwnSchedule
from launcher.trainer.config.schema import TrainerConfig
from launcher.trainer.data.batcher import Batcher, Blocks
from launcher.trainer.data.blocks import BlockCache
from launcher.trainer.data.feeder import Feeder
from launcher.trainer.data.order import DataOrder
from launcher.trainer.data.splits import Split, StreamSplit
from launcher.trainer.data.stream_feed import ENDLESS, StreamFeed
from launcher.trainer.data.task_data import TaskData, data_key, if_resumed, load_data
from launcher.trainer.evaluation import Evaluator, dry_run_evaluation, evaluate_weights
from launcher.trainer.onnx.exporter import Exporter
from launcher.trainer.plan.run_plan import RunPlan
from launcher.trainer.plan.schedules import Length, Schedules
from launcher.trainer.runners.batch_model import make_model
from launcher.trainer.runners.protocol import Batch, Runner, TracedModel
from launcher.trainer.runners.runtimes import runtime_of
from launcher.trainer.tracing import Traced, fit_to_task, mesh_of, own_hosts, scored_examples, trace
from launcher.workers.process_group import ProcessGroup

EPOCH_KEYS = (
    *("train.epochs", "train.shuffle", "train.shuffle_blocks", "train.drop_remainder"),
    *("eval.every_epochs", "checkpoint.every_epochs", "schedule.start_epoch"),
    *("schedule.warmup_epochs", "schedule.unit", "schedule.loss_scale.unit"),
)


@dataclass(frozen=True)
class Workload:
    """A run's task, data, program and runner: all that inference needs."""

    plan: RunPlan
    data: TaskData
    batcher: Batcher
    traced: TracedModel
    exporter: Exporter
    runner: Runner
    feeder: Feeder
    evaluator: Evaluator | None
    pretrained_weights: PretrainedWeights | None

    def initialize(self) -> None:
        if self.plan.config.task.init_from and self.pretrained_weights is None:
            raise RunError("its checkpoints were removed while it was starting; resume it again")
        self.runner.initialize(self.pretrained_weights.loaded if self.pretrained_weights else {})


@dataclass(frozen=True)
class TrainingWorkload(Workload):
    order: DataOrder
    schedules: Schedules
    validation: Workload | None
    source: Split  # the training examples, by the indices that `order` gives
    stream: StreamFeed | None

    @property
    def first_step(self) -> int:
        return self.plan.config.schedule.start_epoch * self.order.steps_per_epoch

    def build(self, steps: range) -> Blocks:
        return self.batcher.for_training(self.source, self.order, steps)

    def global_batch(self, step: int, process_group: ProcessGroup) -> Batch:
        """All rows of a recent step, on the host. All processes must call it."""
        built = process_group.all_gather(self.build(self.fed_at(step)))
        return self.batcher.joined({core: x for blocks in built for core, x in blocks.items()})

    def is_out_of_data(self, done: int) -> bool:
        return self.stream is not None and self.stream.end == done

    def batches(self, calls: Iterable[range]) -> Generator[tuple[range, Batch], None, None]:
        if self.plan.config.task.data == "synthetic":
            resident = self.feeder.deliver(self.build(range(1)))
            return ((steps, resident) for steps in calls)
        return self.feeder.batches(self.build, self.read(calls))

    def read(self, calls: Iterable[range]) -> Generator[range, None, None]:
        """The calls, each once it can be built. A stream may end them early."""
        if self.stream is None:
            yield from calls
            return
        infeed, size = self.plan.config.infeed, self.plan.layout.batch.device_iterations
        # The debugger may build a step again, until the call after it has begun.
        kept = (infeed.parallelism * infeed.prefetch + 3) * size
        with closing(self.stream.calls(calls, infeed.prefetch)) as available:
            for steps in available:
                self.stream.forget_before(steps.start - kept)
                yield steps

    def fed_at(self, step: int) -> range:
        """The step whose batch a step is fed. Synthetic data repeats the first."""
        return range(1) if self.plan.config.task.data == "synthetic" else range(step, step + 1)

    def efficiency(self, examples_per_second: float) -> dict[str, float]:
        flops = self.traced.flops_per_example * examples_per_second
        peak = self.traced.peak_flops
        metrics = {"input_wait_share": self.feeder.wait_share(), "tflops_per_second": flops / 1e12}
        return metrics | ({"flops_utilization": flops / peak} if peak else {})


class Workloads:
    """Loads workloads. Consecutive runs share their data, and their program if they can."""

    def __init__(self, process_group: ProcessGroup, recalled: Mapping[str, bytes] = {}) -> None:
        self._process_group, self._recalled = process_group, recalled
        self._data: dict[object, TaskData] = {}
        self._traced: dict[str, Traced] = {}
        self._of_validations: Workloads | None = None

    def load(
        self, plan: RunPlan, rebuild_cache: bool = False, run: RunFolder | None = None
    ) -> Workload:
        """A run's workload, not yet compiled. A mistake in its data or code is an `InputError`."""
        mesh, resumed = mesh_of(plan), if_resumed(plan, run)
        if (key := data_key(plan, resumed)) not in self._data or rebuild_cache:
            self._data, self._traced, self._of_validations = {}, {}, None
            self._data[key] = load_data(plan, rebuild_cache, self._recalled, resumed)
        data = self._data[key]
        plan = fit_to_task(plan, data)
        if (program := plan.program.key) not in self._traced:
            self._traced = {program: trace(plan, data, mesh)}
        if plan.is_inference:
            return _assemble(plan, data, *self._traced[program], 1.0, self._process_group)

        order, schedules = _order_and_schedules(plan, data)
        source, stream = _source(plan, data, mesh, self._process_group)
        workload = _assemble(
            plan, data, *self._traced[program], schedules.loss_scale(0), self._process_group
        )
        validation = self._validation(workload, plan.validation, rebuild_cache, resumed)
        training = TrainingWorkload(
            **vars(workload),
            order=order,
            schedules=schedules,
            validation=validation,
            source=source,
            stream=stream,
        )
        with as_problem(f"task._target_={plan.config.task.target}"):
            first = dataclasses.replace(order, examples=len(data.main)) if stream else order
            workload.batcher.for_training(data.main if stream else source, first, range(1))
        return training

    def _validation(
        self, training: Workload, plan: RunPlan | None, rebuild_cache: bool, run: RunFolder | None
    ) -> Workload | None:
        if plan is None:
            return None
        self._of_validations = self._of_validations or Workloads(
            self._process_group, training.data.cache.kept
        )
        try:
            validation = self._of_validations.load(plan, rebuild_cache, run)
            shapes = [each.traced.parameters.named_shapes() for each in (training, validation)]
            if other := sorted(shapes[0].items() ^ shapes[1].items()):
                raise InputError(
                    f"task: changes the parameter {other[0][0]}; keep the model's sizes"
                )
        except InputError as error:
            raise InputError(*(f"validation: {each}" for each in error.problems)) from None
        return validation


def _order_and_schedules(plan: RunPlan, data: TaskData) -> tuple[DataOrder, Schedules]:
    config, size, train = plan.config, plan.layout.batch.global_size, plan.config.train
    length = Length.for_data(train, data.examples, size)
    refuse(_data_problems(plan, data, length))
    if data.examples is None:
        order = DataOrder(ENDLESS, size, config.seed, False, ENDLESS // size)
    else:
        blocks = data.main.block_sizes, train.shuffle_blocks
        order = DataOrder(
            data.examples, size, config.seed, train.shuffle, length.steps_per_epoch, *blocks
        )
    schedules = plan.schedules(length)
    if not isinstance(config.schedule, OwnSchedule):
        return order, schedules

    def on_the_host(step: int) -> float:
        # On an accelerator, an Optax schedule would have to wait for the running step.
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            return schedules.learning_rate(step)

    return order, dataclasses.replace(schedules, learning_rate=on_the_host)


def _source(
    plan: RunPlan, data: TaskData, mesh: Mesh | None, process_group: ProcessGroup
) -> tuple[Split, StreamFeed | None]:
    split, config, layout = data.main, plan.config, plan.layout
    if isinstance(split, StreamSplit):
        producers, hosts = layout.infeed.producers, own_hosts(plan, mesh)
        own = [n for n in range(split.shards) if producers[n % len(producers)] in hosts]
        stream = StreamFeed(split, own, layout.batch.global_size, config.seed, process_group)
        return Split(split.task, stream), stream
    if config.train.shuffle and (sizes := split.block_sizes):
        return Split(
            split.task, BlockCache(split.examples, sizes, config.train.shuffle_blocks)
        ), None
    return split, None


def _assemble(
    plan: RunPlan,
    data: TaskData,
    batcher: Batcher,
    traced: TracedModel,
    exporter: Exporter,
    initial_scale: float,
    process_group: ProcessGroup,
) -> Workload:
    config, pretrained_weights, evaluator = plan.config, None, None
    runner = runtime_of(plan).runner(traced, plan, initial_scale, process_group)
    feeder = Feeder(config.infeed, runner, process_group)
    if data.imported:
        pretrained_weights = PretrainedWeights.match(*data.imported, traced.parameters, config.task)
    if data.held_out or (overrides(data.task, "evaluate") and config.eval.max_examples != 0):
        held_out = data.held_out or Split(data.task, ())
        size = scored_examples(plan, data)
        model = make_model(data.task, traced.parameters, plan.program, training=False)
        evaluator = Evaluator(
            held_out,
            size,
            batcher,
            plan.layout,
            process_group,
            feeder.build_ahead,
            lambda blocks: runner.evaluate(feeder.deliver(blocks)),
            functools.partial(evaluate_weights, model, runner),
        )
        if process_group.is_leader and size:
            with as_problem(f"task._target_={config.task.target}"):
                dry_run_evaluation(config, evaluator, traced.report_shapes)
    return Workload(
        plan, data, batcher, traced, exporter, runner, feeder, evaluator, pretrained_weights
    )


def _data_problems(plan: RunPlan, data: TaskData, length: Length) -> Iterator[str]:
    config, size = plan.config, plan.layout.batch.global_size
    if data.examples is None:
        yield from _epoch_keys(config)
    elif not data.main.block_sizes:
        yield from unused(config.train, "train", ["shuffle_blocks"], "without block_sizes")
    if length.steps_per_epoch == 0:
        yield (
            f"batch: the data gives {len(data.main)} training examples, fewer than one global "
            f"batch of {size}; give more data, or lower batch.micro or batch.global_size"
        )
    if (start := config.schedule.start_epoch) * length.steps_per_epoch >= length.steps:
        yield (
            f"schedule.start_epoch={start}: with {length.steps_per_epoch} steps per epoch, that is "
            f"past the run's {length.steps} steps; lower it, or lengthen the run"
        )
    needs = {
        "eval.patience": config.eval.patience,
        "checkpoint.keep_best": config.checkpoint.keep_best,
    }
    for key, value in needs.items():
        if value and data.held_out is None and not overrides(data.task, "evaluate"):
            yield f"{key}: needs held-out examples, and the task has none; give it some"
        elif value and data.held_out is None and config.eval.metric == "loss":
            yield f"{key}: there is no held-out loss; name a score of evaluate() in eval.metric"


def _epoch_keys(config: TrainerConfig) -> Iterator[str]:
    """A stream has no epochs, and comes in its own order."""
    values = config.model_dump(exclude_defaults=True)
    for key in EPOCH_KEYS:
        if (value := lookup(values, key)) not in (None, "step"):
            yield invalid(
                key,
                value,
                "a stream has no epochs, and its own order; count in steps, and repeat or shuffle "
                "it in stream()",
            )
