"""Working ahead of a consumer, in order and within a bound."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

In = TypeVar("In")
Out = TypeVar("Out")


def prefetch(
    function: Callable[[In], Out], items: Iterable[In], threads: int, ahead: int
) -> Generator[Out, None, None]:
    """`map` on threads. OpenCV, Pillow and torch release the interpreter, so no worker processes are needed."""
    if not threads:
        yield from map(function, items)
        return
    pending: deque[Future[Out]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def in_batches(items: Iterable[In], size: int) -> Iterator[list[In]]:
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        yield batch
