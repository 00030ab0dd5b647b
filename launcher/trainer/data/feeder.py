"""Getting each call's blocks to their devices in time."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

from launcher.trainer.config.layout import InfeedSettings
from launcher.trainer.data.batcher import Blocks
from launcher.trainer.runners.protocol import Batch, Runner
from launcher.workers.process_group import ProcessGroup

Item = TypeVar("Item")
Result = TypeVar("Result")


class Feeder:
    """Builds batches ahead on threads, and delivers them to the runner's devices."""

    def __init__(
        self, settings: InfeedSettings, runner: Runner, process_group: ProcessGroup
    ) -> None:
        self._settings, self._runner, self._process_group = settings, runner, process_group
        self._started: float | None = None
        self._waited = 0.0

    def deliver(self, blocks: Blocks) -> Batch:
        if self._settings.kind in ("single_host", "partitioned"):
            # Only one process has built anything, so the others get their blocks from it.
            blocks = {
                core: x
                for built in self._process_group.all_gather(blocks)
                for core, x in built.items()
            }
        return self._runner.place(blocks)

    def build_ahead(
        self, build: Callable[[range], Result], calls: Iterable[range]
    ) -> Generator[tuple[range, Result], None, None]:
        threads = self._settings.parallelism
        return prefetched(build, calls, threads, ahead=threads * self._settings.prefetch)

    def batches(
        self, build: Callable[[range], Blocks], calls: Iterable[range]
    ) -> Generator[tuple[range, Batch], None, None]:
        """Each call's batch. The caller's thread delivers, since processes must talk in order."""
        asked = None
        with closing(self.build_ahead(build, calls)) as built:
            for steps, blocks in built:
                batch = self.deliver(blocks)
                if asked is not None and not self._runner.is_busy():
                    self._waited += time.perf_counter() - asked
                yield steps, batch
                asked = time.perf_counter()
                self._started = self._started or asked  # the first call's time is the compiler's

    def wait_share(self) -> float:
        """The share of the time since the first step in which the device waited for input."""
        return self._waited / (time.perf_counter() - self._started) if self._started else 0.0


def prefetched(
    make: Callable[[Item], Result], items: Iterable[Item], threads: int, ahead: int
) -> Generator[tuple[Item, Result], None, None]:
    """Each item with its result, in order, with at most `ahead` results waiting."""
    if ahead == 0:
        yield from ((item, make(item)) for item in items)
        return
    items = iter(items)
    pool = ThreadPoolExecutor(threads, thread_name_prefix="infeed")
    try:
        queue = deque((item, pool.submit(make, item)) for item in itertools.islice(items, ahead))
        while queue:
            item, future = queue.popleft()
            queue.extend((later, pool.submit(make, later)) for later in itertools.islice(items, 1))
            yield item, future.result()
    finally:
        pool.shutdown(cancel_futures=True)
