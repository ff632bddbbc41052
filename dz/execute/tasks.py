"""Cutting rows into the tasks of a stage."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar, overload

from dz.core.rows import Rows
from dz.core.schema import row_bytes
from dz.core.units import ceil_div

Item = TypeVar("Item")

_STREAMED_BYTES, _MOST_STREAMED_BYTES = 96 << 20, 1 << 30
ENOUGH_TASKS = 20_000  # Several for each thread of a thousand workers. Beyond that, tasks grow with the input.
_LEAST_TASK_BYTES = 4 << 20
_LEAST_TASKS = 8


class LazyItems(Sequence[Item]):
    """The items of a stage's tasks, each made when it is about to be sent."""

    def __init__(self, count: int, make: Callable[[int], Item]) -> None:
        self._count, self._make = count, make

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Item]: ...
    def __getitem__(self, index: int | slice) -> Item | Sequence[Item]:
        chosen = range(self._count)[index]
        return self._make(chosen) if isinstance(chosen, int) else [self._make(each) for each in chosen]


class Span(NamedTuple):
    """One task's range of rows in one of a stage's inputs."""

    input: int
    start: int
    stop: int


def rows_per_task(rows: int, row_bytes: float, task_bytes: int) -> int:
    """As many as make `task_bytes`, or fewer so that a small input still gets several tasks."""
    wanted_bytes = min(task_bytes, max(_LEAST_TASK_BYTES, rows * row_bytes / _LEAST_TASKS))
    return max(1, int(wanted_bytes / max(1.0, row_bytes)))


def streamed_rows(rows: Rows, multiple: int = 1) -> int:
    """The rows for a task that holds one table at a time. They depend on no option, so neither do rounded sums."""
    bytes_of_a_row = row_bytes(rows.schema)
    task_bytes = min(max(_STREAMED_BYTES, len(rows) * bytes_of_a_row // ENOUGH_TASKS), _MOST_STREAMED_BYTES)
    return max(1, rows_per_task(len(rows), bytes_of_a_row, task_bytes) // multiple) * multiple


def spans(lengths: Sequence[int], task_rows: Sequence[int]) -> Sequence[Span]:
    """Each input in ranges of its own number of rows."""
    first_tasks = list(itertools.accumulate(map(ceil_div, lengths, task_rows), initial=0))

    def span(task: int) -> Span:
        index = bisect.bisect_right(first_tasks, task) - 1
        start = (task - first_tasks[index]) * task_rows[index]
        return Span(index, start, min(start + task_rows[index], lengths[index]))

    return LazyItems(first_tasks[-1], span)


def streamed_spans(inputs: Sequence[Rows], multiple: int = 1) -> Sequence[Span]:
    return spans([len(rows) for rows in inputs], [streamed_rows(rows, multiple) for rows in inputs])


def items(task_spans: Sequence[Span], make: Callable[[Span], Item]) -> Sequence[Item]:
    return LazyItems(len(task_spans), lambda task: make(task_spans[task]))


def slices(inputs: Sequence[Rows], task_spans: Sequence[Span]) -> Sequence[Rows]:
    return items(task_spans, lambda span: inputs[span.input].slice(span.start, span.stop))
