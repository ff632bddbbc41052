"""Waiting for many small reads at once."""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from dz.storage import File

Item = TypeVar("Item")
Result = TypeVar("Result")

# Requests to a bucket that are in flight at a time.
REMOTE_READS = 32


def readers(files: Sequence[File]) -> int:
    """How many threads to read small files with. On local disk, more than one only wait for each other."""
    return 1 if all(file.location.is_local for file in files) else min(REMOTE_READS, len(files))


def ahead(function: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """`map`, with up to `threads` calls made ahead of their turn. The first item to fail raises."""
    if threads <= 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads, "dz-read") as pool:
        waiting: collections.deque[Future[Result]] = collections.deque()
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) >= threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
