"""Parallel work on long sequences, in order and in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from itertools import repeat

from owinca_train.progress import progress


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


IO_THREADS = min(cores(), 8)  # each may hold a full-size photo


def map_ahead[Item, Result](
    pool: Executor, function: Callable[[Item], Result], items: Iterable[Item], ahead: int
) -> Iterator[Result]:
    """Like pool.map, which would take in every item at once, but at most `ahead` items ahead."""
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def prefetch[Item](thread: Executor, items: Iterator[Item], ahead: int) -> Iterator[Item]:
    """Advances `items`, none of which is None, on a pool of one thread."""
    for item in map_ahead(thread, lambda _: next(items, None), repeat(None), ahead):
        if item is None:
            return
        yield item


def track[Item](items: Iterable[Item], total: int, label: str) -> Iterator[Item]:
    with progress(max(total, 1), label) as advance:
        for item in items:
            yield item
            advance()
