"""Waiting for many small reads at once."""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from dz.storage import File

Item = TypeVar("Item")
Result = TypeVar("Result")


def reader_threads(files: Sequence[File]) -> int:
    """How many threads to read small files with. On local disk, more than one only wait for each other."""
    remote = next((file.location for file in files if not file.location.is_local), None)
    return min(remote.concurrency, len(files)) if remote else 1


def map_ahead(function: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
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
