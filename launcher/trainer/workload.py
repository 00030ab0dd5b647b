"""Everything a run needs before it has a folder: its task, its data and its traced program."""

import dataclasses
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass

import jax

from launcher.config.targets import as_problem
from launcher.errors import InputError, RunError, refuse
from launcher.experiment.run import RunFolder
from launcher.trainer.checkpoints.pretrained_weights import PretrainedWeights
from launcher.trainer.config.schedule import OwnSchedule
from launcher.trainer.data.batcher import Batcher, Blocks
from launcher.trainer.data.feeder import Feeder
from launcher.trainer.data.order import DataOrder
from launcher.trainer.data.task_data import TaskData, data_key, if_resumed, load_data
from launcher.trainer.evaluation import Evaluator, dry_run_evaluation
from launcher.trainer.onnx.exporter import Exporter
from launcher.trainer.plan.run_plan import RunPlan
from launcher.trainer.plan.schedules import Length, Schedules
from launcher.trainer.runners.protocol import Batch, Runner, TracedModel
from launcher.trainer.runners.runtimes import runtime_of
from launcher.trainer.tracing import Traced, fit_inference_batch, mesh_of, trace
from launcher.workers.process_group import ProcessGroup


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

    @property
    def first_step(self) -> int:
        return self.plan.config.schedule.start_epoch * self.order.steps_per_epoch

    def build(self, steps: range) -> Blocks:
        return self.batcher.for_training(self.data.main, self.order, steps)

    def batches(self, calls: Iterable[range]) -> Generator[tuple[range, Batch], None, None]:
        if self.plan.config.task.data == "synthetic":
            resident = self.feeder.deliver(self.build(range(1)))
            return ((steps, resident) for steps in calls)
        return self.feeder.batches(self.build, calls)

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
        plan = fit_inference_batch(plan, data)
        if (program := plan.program.key) not in self._traced:
            self._traced = {program: trace(plan, data, mesh)}
        if plan.is_inference:
            return _assemble(plan, data, *self._traced[program], 1.0, self._process_group)

        order, schedules = _order_and_schedules(plan, data)
        workload = _assemble(
            plan, data, *self._traced[program], schedules.loss_scale(0), self._process_group
        )
        validation = self._validation(workload, plan.validation, rebuild_cache, resumed)
        training = TrainingWorkload(
            **vars(workload), order=order, schedules=schedules, validation=validation
        )
        with as_problem(f"task._target_={plan.config.task.target}"):
            training.build(range(1))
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
    config, examples, size = plan.config, len(data.main), plan.layout.batch.global_size
    length = Length.for_data(config.train, examples, size)
    refuse(_data_problems(plan, data, length))
    order = DataOrder(examples, size, config.seed, config.train.shuffle, length.steps_per_epoch)
    schedules = plan.schedules(length)
    if not isinstance(config.schedule, OwnSchedule):
        return order, schedules

    def on_the_host(step: int) -> float:
        # On an accelerator, an Optax schedule would have to wait for the running step.
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            return schedules.learning_rate(step)

    return order, dataclasses.replace(schedules, learning_rate=on_the_host)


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
    if (held_out := data.held_out) is not None:
        size = min(len(held_out), config.eval.max_examples or len(held_out))
        evaluator = Evaluator(
            held_out,
            size,
            batcher,
            plan.layout,
            process_group,
            feeder.build_ahead,
            lambda blocks: runner.evaluate(feeder.deliver(blocks)),
        )
        if process_group.is_leader:
            with as_problem(f"task._target_={config.task.target}"):
                dry_run_evaluation(config, evaluator, traced.report_shapes)
    return Workload(
        plan, data, batcher, traced, exporter, runner, feeder, evaluator, pretrained_weights
    )


def _data_problems(plan: RunPlan, data: TaskData, length: Length) -> Iterator[str]:
    config, size = plan.config, plan.layout.batch.global_size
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
        if value and data.held_out is None:
            yield f"{key}: needs held-out examples, and the task has none; give it some"
