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
    """The options that decide how an epoch's draws are divided."""

    world_size: int
    batch_size: int
    last_batch: str


class RankShare(NamedTuple):
    """What one process reads: at each step, the batches of some `ranks` as one. Only virtual ranks are joined."""

    batching: Batching
    ranks: range

    @property
    def batch_size(self) -> int:
        return self.batching.batch_size * len(self.ranks)

    @property
    def processes(self) -> int:
        return self.batching.world_size // len(self.ranks)


@dataclass(frozen=True)
class Schedule:
    """Some draws, divided among ranks and steps.

    Each rank takes one stretch of them, so that ranks hardly read the same chunks. After `full_steps` of whole
    batches, the `rest_rows` are spread evenly over the batches of the steps that remain.
    """

    intervals: Intervals
    batching: Batching
    steps: int
    full_steps: int
    rest_rows: int

    @staticmethod
    def of(intervals: Intervals, batching: Batching) -> "Schedule":
        world_size, batch_size, last_batch = batching
        rows = sum(stop - start for start, stop in intervals)
        full_steps, rest_rows = divmod(rows, world_size * batch_size)
        if last_batch == "drop" or not rest_rows:
            return Schedule(intervals, batching, full_steps, full_steps, 0)
        if last_batch == "pad" or rest_rows >= world_size:
            return Schedule(intervals, batching, full_steps + 1, full_steps, rest_rows)
        if not full_steps or batch_size == 1:
            raise ArgumentError(
                f"{rows:,} rows cannot be shared among {world_size} ranks in batches of at most {batch_size:,} so "
                'that each rank has as many batches and none is empty. Pass last_batch="pad", or "drop".'
            )
        return Schedule(intervals, batching, full_steps + 1, full_steps - 1, rest_rows + world_size * batch_size)

    def batch_rows(self, rank: int, step: int) -> int:
        """The rows in one batch."""
        if step < self.full_steps:
            return self.batching.batch_size
        each, more = divmod(self.rest_rows, (self.steps - self.full_steps) * self.batching.world_size)
        batch_number = (step - self.full_steps) * self.batching.world_size + rank
        return each + 1 if batch_number < more else each

    def joined_rows(self, ranks: range, step: int) -> int:
        """The rows in the batches of these ranks together."""
        if step < self.full_steps:
            return self.batching.batch_size * len(ranks)
        return sum(self.batch_rows(rank, step) for rank in ranks)

    def rows_before(self, rank: int, step: int) -> int:
        """The rows that a rank has had before a step."""
        in_full_batches = min(step, self.full_steps) * self.batching.batch_size
        return in_full_batches + sum(self.batch_rows(rank, later) for later in range(self.full_steps, step))

    def rank_intervals(self, rank: int, first: int, last: int) -> Intervals:
        """A rank's draws from step `first` up to `last`."""
        start = self._starts[rank]
        return self._cut([(start + self.rows_before(rank, first), start + self.rows_before(rank, last))])

    def remaining(self, steps: int) -> Intervals:
        """The draws that no rank has had after some steps."""
        starts = self._starts
        stretches = [(starts[r] + self.rows_before(r, steps), starts[r + 1]) for r in range(self.batching.world_size)]
        return self._cut([*stretches, (starts[-1], self._offsets[-1])])

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(self.rows_before(r, self.steps) for r in range(self.batching.world_size))]

    @cached_property
    def _offsets(self) -> list[int]:
        return [0, *itertools.accumulate(stop - start for start, stop in self.intervals)]

    def _cut(self, stretches: Iterable[tuple[int, int]]) -> Intervals:
        """The draws at these stretches of all intervals end to end."""
        found = []
        for start, stop in stretches:
            while start < stop:
                index = bisect.bisect_right(self._offsets, start) - 1
                end = min(stop, self._offsets[index + 1])
                shift = self.intervals[index][0] - self._offsets[index]
                found.append((start + shift, end + shift))
                start = end
        return found


@dataclass(frozen=True)
class Position:
    """An epoch, and its `legs`: the steps taken in it under each batching in turn."""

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

    def resume(self, epoch_size: int, batching: Batching) -> tuple[Schedule, int]:
        """The schedule to go on with, and its next step. An unchanged batching gives the same batches."""
        *_, schedule = self.schedules(epoch_size, batching)
        last_batching, steps = self.legs[-1] if self.legs else (batching, 0)
        return schedule, steps if last_batching == batching else 0

    def schedules(self, epoch_size: int, batching: Batching) -> Iterator[Schedule]:
        """That of each leg, and then one for what they leave if the batching is another."""
        intervals = [(0, epoch_size)]
        for number, (earlier, steps) in enumerate(self.legs, 1):
            schedule = Schedule.of(intervals, earlier)
            if steps > schedule.steps:
                raise ArgumentError(f"The state counts {steps:,} batches, where the epoch has only {schedule.steps:,}.")
            yield schedule
            if number == len(self.legs) and earlier == batching:
                return
            intervals = schedule.remaining(steps)
        yield Schedule.of(intervals, batching)
