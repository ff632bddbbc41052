"""Cutting rows into the tasks of a round."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from dz.core.rows import Rows
from dz.core.schema import row_bytes
from dz.execute.receipts import Lazy

Item = TypeVar("Item")

_STREAM_BYTES = 96 << 20
_LEAST_BYTES = 4 << 20


class Span(NamedTuple):
    """A task's share: a range of rows in one of a round's inputs."""

    input: int
    start: int
    stop: int


def share(rows: int, weight: float, most: int) -> int:
    """The rows for one task: `most` bytes of them, or fewer so that a small input still gets several tasks."""
    return max(1, int(min(most, max(_LEAST_BYTES, rows * weight / 8)) / max(1.0, weight)))


def stream_share(rows: Rows, multiple: int = 1) -> int:
    """For a task that holds only a piece at a time. It depends on no option, so that neither do rounded sums."""
    return max(1, share(len(rows), row_bytes(rows.schema), _STREAM_BYTES) // multiple) * multiple


def spans(lengths: Sequence[int], shares: Sequence[int]) -> Sequence[Span]:
    """Each input in ranges of its share."""
    firsts = list(itertools.accumulate((-(-n // each) for n, each in zip(lengths, shares, strict=True)), initial=0))

    def span(task: int) -> Span:
        index = bisect.bisect_right(firsts, task) - 1
        start = (task - firsts[index]) * shares[index]
        return Span(index, start, min(start + shares[index], lengths[index]))

    return Lazy(firsts[-1], span)


def jobs(cuts: Sequence[Span], make: Callable[[Span], Item]) -> Sequence[Item]:
    return Lazy(len(cuts), lambda task: make(cuts[task]))


def slices(inputs: Sequence[Rows], cuts: Sequence[Span]) -> Sequence[Rows]:
    return jobs(cuts, lambda span: inputs[span.input].slice(span.start, span.stop))
