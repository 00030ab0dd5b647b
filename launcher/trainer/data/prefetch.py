"""Working ahead on threads, in order."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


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
