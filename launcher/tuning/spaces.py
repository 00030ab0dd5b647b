"""Which solvers apply to a problem on a machine, and with which parameters."""

import math
from typing import Any

from launcher.config.values import leaves
from launcher.errors import InputError
from launcher.trainer.config.layout import Staged
from launcher.trainer.plan.batch import divisors
from launcher.tuning.environment import Environment
from launcher.tuning.problems import BatchNorm, Convolution, Problem, Training
from launcher.tuning.problems.batch_norm import INFERENCE
from launcher.tuning.problems.training import is_placement_fixed, laid_out
from launcher.tuning.solvers import AS_GIVEN, Params, Solver, Space

MICRO, REPLICAS, ITERATIONS = "batch.micro", "batch.replicas", "batch.device_iterations"
RECOMPUTE, STAGES = "execution_mode.recompute", "execution_mode.stages"
TENSOR = "execution_mode.tensor"
MAX_TAPS = 256  # each is an operation of its own
MICRO_BATCHES_PER_STAGE = 4


def space_of(problem: Problem, solver: Solver, environment: Environment) -> Space | None:
    """The parameters to search, or None if the solver does not apply."""
    if solver.kind != problem.kind:
        return None
    if isinstance(problem, BatchNorm):
        is_for_inference = solver.name == "GivenStatistics"
        return Space() if is_for_inference == (problem.forw == INFERENCE) else None
    if isinstance(problem, Convolution):
        return _for_convolution(problem.plain(), solver)
    if problem.plan.layout.machine.platform != environment.platform:
        return None
    space = _for_training(problem, solver, environment)
    start = space and fitted(problem, space.start, environment)
    return Space(start, space.axes) if space and start else None


def fitted(problem: Problem, params: Params, environment: Environment) -> Params | None:
    """The parameters with replicas and micro batch lowered to fit, or None if no plan is valid."""
    if not isinstance(problem, Training):
        return params
    cores = params.get(STAGES, 1) * params.get(TENSOR, 1)
    size, most = problem.batchsize, _devices(problem, environment) // cores
    replicas = params[REPLICAS]
    if STAGES in params or TENSOR in params:
        replicas = _largest_divisor(size, min(replicas, most))
    micro = _largest_divisor(size // replicas, params[MICRO])
    params = {**params, REPLICAS: replicas, MICRO: micro}
    try:
        laid_out(problem.plan, params)
    except InputError:
        return None
    return params


def _for_convolution(problem: Convolution, solver: Solver) -> Space | None:
    window, is_whole = problem.along("fil"), problem.precision == "int8"
    is_dense = {*problem.along("conv_stride"), *problem.along("dilation")} == {1}
    taps = problem.fil_d * problem.fil_h * problem.fil_w
    applies = {
        "Im2col": taps <= MAX_TAPS,
        "ShiftedMatmuls": taps <= MAX_TAPS,
        "Fft": is_dense and problem.precision == "float32",
        "Winograd": is_dense and window == (3, 3) and not is_whole,
    }
    if (is_whole and problem.direction != "F") or not applies.get(solver.name, True):
        return None
    if not solver.is_tunable:
        return Space()
    return Space({"images": problem.batchsize}, {"images": _spaced_divisors(problem.batchsize)})


def _for_training(problem: Training, solver: Solver, environment: Environment) -> Space | None:
    config, batch, size = problem.config, problem.plan.layout.batch, problem.batchsize
    start: dict[str, Any] = {"batch.global_size": size, MICRO: batch.micro}
    start |= {REPLICAS: batch.replicas, ITERATIONS: batch.device_iterations}
    axes: dict[str, list[Any]] = {MICRO: _spaced_divisors(size), ITERATIONS: [1, 4, 16, 64]}
    if is_placement_fixed(config):
        start[RECOMPUTE] = config.execution_mode.recompute
        spaces = {
            AS_GIVEN: Space(start),
            "InPlace": Space(start, axes | {RECOMPUTE: [True, False]}),
        }
        return spaces.get(solver.name)
    if solver.name == AS_GIVEN:
        mode = config.execution_mode.model_dump(mode="json", exclude_defaults=True)
        own = dict(leaves({"execution_mode": mode}))
        return Space({"execution_mode": own.pop("execution_mode.kind"), **own, **start})

    devices = _devices(problem, environment)
    start = {"execution_mode": solver.algorithm, **start}
    replicas = [each for each in _spaced_divisors(size) if each <= devices]
    if isinstance(config.execution_mode, Staged) or environment.platform != "cpu":
        start[REPLICAS] = _largest_divisor(size, devices)
    layers = config.task.num_layers if config.task.parts else 0
    stages = [each for each in _spaced_divisors(devices) if 1 < each <= layers]
    match solver.name:
        case "Replicated" | "ReplicatedRecompute" if layers or solver.name == "Replicated":
            start[RECOMPUTE] = solver.name == "ReplicatedRecompute"
            return Space(start, {REPLICAS: replicas, **axes})
        case "Bucketed" if (padding := config.task.skippable_padding) and padding.full_length:
            length = padding.full_length
            buckets = sorted({length * share // 12 for share in (4, 5, 6, 8)} - {0})
            # Small micro batches hold rows of like length. On a CPU they cost little.
            start |= {MICRO: 2, REPLICAS: replicas[-1]} if environment.platform == "cpu" else {}
            return Space(start | {"execution_mode.length_buckets": buckets}, {MICRO: axes[MICRO]})
        case "Fsdp" if replicas[-1] > 1:
            start |= {REPLICAS: replicas[-1], RECOMPUTE: False}
            return Space(start, {RECOMPUTE: [True, False], **axes} if layers else axes)
        case "Tensor" if groups := _tensor_sizes(problem, devices):
            start |= {TENSOR: groups[0], REPLICAS: devices, RECOMPUTE: False}
            return Space(start, {TENSOR: groups[::-1], RECOMPUTE: [True, False], **axes})
        case "Pipeline" if stages:
            micro = max(size // devices // MICRO_BATCHES_PER_STAGE, 1)
            start |= {STAGES: stages[0], REPLICAS: devices, MICRO: micro}
            return Space(start, {STAGES: stages[::-1], **axes})
        case "Phased" if layers:
            return Space(start, axes)
    return None


def _tensor_sizes(problem: Training, devices: int) -> list[int]:
    """For a user's task, whose axes planning cannot see, only if the config splits tensors."""
    config = problem.config
    given = [getattr(config.execution_mode, "tensor", 1)]
    return divisors(math.gcd(devices, *(config.task.heads.values() or given)))[1:]


def _devices(problem: Training, environment: Environment) -> int:
    """The devices that a layout may use: a CPU's cores, or else what the config asks for."""
    if environment.platform == "cpu" and problem.config.hardware.devices_per_host is None:
        return environment.num_cu
    return problem.plan.layout.machine.devices_per_host


def _largest_divisor(number: int, most: int) -> int:
    return max(each for each in divisors(number) if each <= max(most, 1))


def _spaced_divisors(number: int) -> list[int]:
    """Divisors that lie far enough apart to be worth a compile each."""
    chosen = [number]
    for each in reversed(divisors(number)):
        chosen += [each] * (3 * each <= 2 * chosen[-1])
    return chosen[::-1]
