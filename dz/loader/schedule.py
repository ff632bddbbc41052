"""Which draws of an epoch each rank takes at each step, and how far an epoch has come. No I/O."""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

from dz.errors import ArgumentError

LAST_BATCH = ("keep", "drop", "pad")

Intervals: TypeAlias = list[tuple[int, int]]


class Batching(NamedTuple):
    world_size: int
    batch_size: int
    last_batch: str


@dataclass(frozen=True)
class Deal:
    """Some draws, dealt out. Each rank takes one stretch of them, so that ranks hardly read the same chunks.

    After `full` steps of whole batches, the `rest` is spread evenly over the batches of the steps that remain.
    """

    intervals: Intervals
    batching: Batching
    steps: int
    full: int
    rest: int

    @staticmethod
    def of(intervals: Intervals, batching: Batching) -> "Deal":
        world, size, last = batching
        rows = sum(stop - start for start, stop in intervals)
        full, rest = divmod(rows, world * size)
        if last == "drop" or not rest:
            return Deal(intervals, batching, full, full, 0)
        if last == "pad" or rest >= world:
            return Deal(intervals, batching, full + 1, full, rest)
        if not full or size == 1:
            raise ArgumentError(
                f"{rows:,} rows cannot be shared among {world} ranks in batches of at most {size:,} so that each rank "
                'has as many batches and none is empty. Pass last_batch="pad", or "drop".'
            )
        return Deal(intervals, batching, full + 1, full - 1, rest + world * size)

    def size(self, rank: int, step: int) -> int:
        """The rows in one batch."""
        if step < self.full:
            return self.batching.batch_size
        each, more = divmod(self.rest, (self.steps - self.full) * self.batching.world_size)
        return each + ((step - self.full) * self.batching.world_size + rank < more)

    def before(self, rank: int, step: int) -> int:
        """The rows that a rank has had before a step."""
        return min(step, self.full) * self.batching.batch_size + sum(self.size(rank, s) for s in range(self.full, step))

    def share(self, rank: int, first: int, last: int) -> Intervals:
        """A rank's draws from step `first` up to `last`."""
        return self._cut(
            [(self._starts[rank] + self.before(rank, first), self._starts[rank] + self.before(rank, last))]
        )

    def left(self, steps: int) -> Intervals:
        """The draws that no rank has had after some steps."""
        starts = self._starts
        stretches = [(starts[r] + self.before(r, steps), starts[r + 1]) for r in range(self.batching.world_size)]
        return self._cut([*stretches, (starts[-1], self._offsets[-1])])

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(self.before(r, self.steps) for r in range(self.batching.world_size))]

    @cached_property
    def _offsets(self) -> list[int]:
        return [0, *itertools.accumulate(stop - start for start, stop in self.intervals)]

    def _cut(self, stretches: Iterable[tuple[int, int]]) -> Intervals:
        """The draws at these stretches of all intervals end to end."""

        def pieces(start: int, stop: int) -> Iterator[tuple[int, int]]:
            while start < stop:
                index = bisect.bisect_right(self._offsets, start) - 1
                end, shift = min(stop, self._offsets[index + 1]), self.intervals[index][0] - self._offsets[index]
                yield start + shift, end + shift
                start = end

        return [piece for stretch in stretches for piece in pieces(*stretch)]


@dataclass(frozen=True)
class Position:
    """An epoch, and the steps taken in it under each batching in turn."""

    epoch: int = 0
    legs: tuple[tuple[Batching, int], ...] = ()

    @property
    def steps(self) -> int:
        return sum(steps for _, steps in self.legs)

    def after(self, batching: Batching, steps: int) -> "Position":
        legs = self.legs
        if legs and legs[-1][0] == batching:
            legs, steps = legs[:-1], legs[-1][1] + steps
        return replace(self, legs=(*legs, (batching, steps)) if steps else legs)

    def rewound(self, steps: int) -> "Position":
        """As it was after `steps` steps."""
        position = Position(self.epoch)
        for batching, taken in self.legs:
            position = position.after(batching, min(taken, steps - position.steps))
        return position

    def resume(self, epoch_size: int, batching: Batching) -> tuple[Deal, int]:
        """The deal to go on with, and the step of it that comes next. An unchanged batching gives the same batches."""
        intervals = [(0, epoch_size)]
        for number, (earlier, steps) in enumerate(self.legs, 1):
            deal = Deal.of(intervals, earlier)
            if steps > deal.steps:
                raise ArgumentError(f"The state counts {steps:,} batches, where the epoch has only {deal.steps:,}.")
            if number == len(self.legs) and earlier == batching:
                return deal, steps
            intervals = deal.left(steps)
        return Deal.of(intervals, batching), 0
