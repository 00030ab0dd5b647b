"""Batch arithmetic: global size = micro x accumulation x replicas."""

from dataclasses import dataclass

from launcher.config.schema import BatchSettings

DEFAULT_MICRO = 16


@dataclass(frozen=True)
class BatchPlan:
    micro: int
    accumulation: int
    replicas: int
    device_iterations: int

    @property
    def global_size(self) -> int:
        return self.micro * self.accumulation * self.replicas

    @property
    def rows_per_pass(self) -> int:
        """One micro batch for each replica."""
        return self.micro * self.replicas


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, int(number**0.5) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def _largest_share(total: int | None, limit: int) -> int:
    return max(each for each in divisors(total) if each <= limit) if total else limit


def plan_batch(settings: BatchSettings, default_replicas: int, problems: list[str]) -> BatchPlan:
    size = settings.global_size
    given = (settings.micro or 1) * (settings.accumulation or 1) * (settings.replicas or 1)
    # What the given factors leave of the global size goes to the open ones, replicas first.
    spare = size // given if size and size % given == 0 else None
    replicas = settings.replicas or _largest_share(spare, default_replicas)
    if spare and not settings.replicas:
        spare //= replicas
    is_forced = spare and settings.accumulation
    micro = settings.micro or (spare if is_forced else None) or _largest_share(spare, DEFAULT_MICRO)

    accumulation = settings.accumulation or 1
    if size is not None:
        accumulation, remainder = divmod(size, micro * replicas)
        if remainder:
            problems.append(_indivisible(size, micro, replicas))
        elif settings.accumulation not in (None, accumulation):
            problems.append(
                f"batch.accumulation={settings.accumulation}: batch.global_size={size} with "
                f"batch.micro={micro} and batch.replicas={replicas} makes it {accumulation}; "
                "leave one of the two out"
            )
    return BatchPlan(micro, max(accumulation, 1), replicas, settings.device_iterations)


def _indivisible(size: int, micro: int, replicas: int) -> str:
    rows = micro * replicas
    ways_out = [f"batch.global_size={max(round(size / rows), 1) * rows}"]
    if size % replicas == 0:
        fitting = _largest_share(size // replicas, micro)
        ways_out.insert(0, f"batch.micro={fitting}")
    return (
        f"batch.global_size={size}: is not a multiple of batch.micro x batch.replicas = "
        f"{micro} x {replicas}; use {' or '.join(ways_out)}"
    )
