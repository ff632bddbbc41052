"""What the sampler yields: the rows that fill each shuffle buffer, and the batches that are collated from them."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from dz.core.schema import Array
from dz.core.units import ceil_div
from dz.loader.sampler.order import Draws, RowOrder
from dz.loader.sampler.schedule import Schedule
from dz.store import ranges


class RankSteps(NamedTuple):
    """Some steps of one rank in one epoch. They need not be neighbours."""

    epoch: int
    schedule: Schedule
    rank: int
    steps: range


class BatchGroup(NamedTuple):
    """Batches that are collated as one and then cut apart, so that small ones share the calls around the work."""

    steps: range
    sizes: list[int]
    rows: int


class Portion(NamedTuple):
    """The draws from `start` to `stop` of a plan are a group's rows from `offset` on."""

    group: BatchGroup
    offset: int
    start: int
    stop: int

    @property
    def ends_group(self) -> bool:
        return self.offset + self.stop - self.start == self.group.rows


class ReaderDraws(NamedTuple):
    """One reader's share of a plan.

    Attributes
    ----------
    rows, picks
        Its draws are `rows[picks]`, and `rows` rise. With no `picks` they are `rows`, in any order.
    positions
        Where its draws stand among the plan's; None if it has them all.
    """

    reader: int
    rows: Array
    picks: Array | None
    positions: Array | None


class BufferPlan(NamedTuple):
    """One filling of the shuffle buffer, and what is collated from it."""

    draws: list[ReaderDraws]
    portions: list[Portion]


def buffer_plans(order: RowOrder, wanted: RankSteps, group_batches: int, most_rows: int | None) -> Iterator[BufferPlan]:
    """The plans that give these steps. No argument but the first two changes the batches.

    A shuffle buffer that has over `most_rows` draws is filled several times, each for a share of them. With None,
    each group of batches is read by itself and in its own order, which suits rows that share no chunk with another's.
    """
    draws = _rank_draws(order, wanted)
    if most_rows is None:
        fillings = _group_by_group(draws, _groups(wanted, group_batches))
    else:
        fillings = _buffer_by_buffer(draws, most_rows)
    groups = _groups(wanted, group_batches)
    group, filled = None, 0
    for rows, picks in fillings:
        portions, start, count = [], 0, len(rows if picks is None else picks)
        while start < count:
            if group is None or filled == group.rows:
                group, filled = next(groups), 0
            stop = min(start + group.rows - filled, count)
            portions.append(Portion(group, filled, start, stop))
            start, filled = stop, filled + stop - start
        yield BufferPlan(list(_by_reader(order.offsets, rows, picks)), portions)
    for group in groups:  # A last batch that is all padding.
        yield BufferPlan([], [Portion(group, 0, 0, 0)])


def _groups(wanted: RankSteps, group_batches: int) -> Iterator[BatchGroup]:
    for first in range(0, len(wanted.steps), group_batches):
        steps = wanted.steps[first : first + group_batches]
        sizes = [wanted.schedule.batch_rows(wanted.rank, step) for step in steps]
        yield BatchGroup(steps, sizes, sum(sizes))


def _rank_draws(order: RowOrder, wanted: RankSteps) -> Iterator[Draws]:
    epoch, schedule, rank, steps = wanted
    if not steps:
        return
    drawn = schedule.rows_before(rank, steps[0])
    last_batch_start = schedule.rows_before(rank, schedule.steps - 1)
    for rows, picks in order.draws(epoch, schedule.rank_intervals(rank, steps[0], steps[-1] + 1)):
        if steps.step > 1:
            numbers = np.arange(drawn, drawn + len(picks))
            drawn += len(picks)
            step_of = np.where(numbers < last_batch_start, numbers // schedule.batching.batch_size, schedule.steps - 1)
            picks = picks[(step_of - steps[0]) % steps.step == 0]
        if len(picks):
            yield Draws(rows, picks)


def _group_by_group(draws: Iterator[Draws], groups: Iterable[BatchGroup]) -> Iterator[tuple[Array, Array | None]]:
    waiting = np.empty(0, np.int64)
    for group in groups:
        while len(waiting) < group.rows:
            rows, picks = next(draws)
            waiting = np.concatenate([waiting, rows[picks]])
        if group.rows:
            yield waiting[: group.rows], None
        waiting = waiting[group.rows :]


def _buffer_by_buffer(draws: Iterable[Draws], most_rows: int) -> Iterator[tuple[Array, Array | None]]:
    for rows, picks in draws:
        if not ranges.is_rising(rows):
            rows, places = ranges.distinct(rows)
            picks = places[picks]
        fillings = ceil_div(len(picks), most_rows)
        for start, stop in itertools.pairwise(number * len(picks) // fillings for number in range(fillings + 1)):
            yield _only_picked(rows, picks[start:stop])


def _only_picked(rows: Array, picks: Array) -> Draws:
    """The same draws, without the rows that none of them is."""
    if 16 * len(picks) < len(rows):
        return Draws(*ranges.distinct(rows[picks]))  # Sorting a few is quicker than marking all.
    picked = np.zeros(len(rows), bool)
    picked[picks] = True
    return Draws(rows, picks) if picked.all() else Draws(rows[picked], (np.cumsum(picked) - 1)[picks])


def _by_reader(offsets: Array, rows: Array, picks: Array | None) -> Iterator[ReaderDraws]:
    if len(offsets) == 2:
        yield ReaderDraws(0, rows, picks, None)
        return
    for reader, (start, stop) in enumerate(itertools.pairwise(offsets)):
        own = (start <= rows) & (rows < stop)
        if own.any():
            positions = np.flatnonzero(own if picks is None else own[picks])
            own_picks = None if picks is None else picks[positions] - own.argmax()
            yield ReaderDraws(reader, rows[own] - start, own_picks, positions)
