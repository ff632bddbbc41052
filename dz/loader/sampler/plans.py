"""What the sampler yields: the rows that fill each shuffle buffer, and the batches that are collated from them."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from dz.core.schema import Array
from dz.core.units import ceil_div
from dz.loader.sampler.order import Draws, Rearrangement, RowOrder
from dz.loader.sampler.schedule import RankShare, Schedule
from dz.store import ranges


class RankSteps(NamedTuple):
    """Some steps of one epoch, which need not be neighbours. Each joins the batches of some `ranks`."""

    epoch: int
    schedule: Schedule
    ranks: range
    steps: range
    rearrange: Rearrangement | None = None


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
    draws = _rank_draws(order, wanted, wanted.ranks[0]) if len(wanted.ranks) == 1 else _joined_draws(order, wanted)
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
        sizes = [wanted.schedule.joined_rows(wanted.ranks, step) for step in steps]
        yield BatchGroup(steps, sizes, sum(sizes))


def joined_buffer_rows(order: RowOrder, share: RankShare) -> int:
    """The draws that a process puts into one shuffle buffer."""
    if len(share.ranks) == 1:
        return order.buffer_rows
    # Ranks reach the ends of their own buffers at different steps, and one that is cut is decoded twice. A process
    # with fewer of the ranks has room for more buffers of each, and so cuts fewer.
    return max(1, order.buffer_rows * share.batching.world_size // share.batch_size) * share.batch_size


def _joined_draws(order: RowOrder, wanted: RankSteps) -> Iterator[Draws]:
    """The draws of several ranks, step by step, and within a step rank by rank."""
    share = RankShare(wanted.schedule.batching, wanted.ranks)
    queues = [_RowQueue(_rank_draws(order, wanted, rank)) for rank in wanted.ranks]
    buffer_steps = joined_buffer_rows(order, share) // share.batch_size
    for first in range(0, len(wanted.steps), buffer_steps):
        steps = wanted.steps[first : first + buffer_steps]
        full = sum(step < wanted.schedule.full_steps for step in steps)
        batch_size = share.batching.batch_size
        in_full_steps = np.hstack([queue.take(full * batch_size).reshape(full, batch_size) for queue in queues])
        in_last_steps = [
            queue.take(wanted.schedule.batch_rows(rank, step))
            for step in steps[full:]
            for rank, queue in zip(wanted.ranks, queues, strict=True)
        ]
        if len(rows := np.concatenate([in_full_steps.reshape(-1), *in_last_steps])):
            yield Draws(*ranges.distinct(rows))


class _RowQueue:
    """The rows of some draws, to be taken any number at a time."""

    def __init__(self, draws: Iterator[Draws]) -> None:
        self._draws, self._waiting = draws, np.empty(0, np.int64)

    def take(self, count: int) -> Array:
        while len(self._waiting) < count:
            rows, picks = next(self._draws)
            self._waiting = np.concatenate([self._waiting, rows[picks]])
        taken, self._waiting = self._waiting[:count], self._waiting[count:]
        return taken


def _rank_draws(order: RowOrder, wanted: RankSteps, rank: int) -> Iterator[Draws]:
    epoch, schedule, _, steps, rearrange = wanted
    if not steps:
        return
    drawn = schedule.rows_before(rank, steps[0])
    last_batch_start = schedule.rows_before(rank, schedule.steps - 1)
    for rows, picks in order.draws(epoch, schedule.rank_intervals(rank, steps[0], steps[-1] + 1), rearrange):
        if steps.step > 1:
            numbers = np.arange(drawn, drawn + len(picks))
            drawn += len(picks)
            step_of = np.where(numbers < last_batch_start, numbers // schedule.batching.batch_size, schedule.steps - 1)
            picks = picks[(step_of - steps[0]) % steps.step == 0]
        if len(picks):
            yield Draws(rows, picks)


def _group_by_group(draws: Iterator[Draws], groups: Iterable[BatchGroup]) -> Iterator[tuple[Array, Array | None]]:
    queue = _RowQueue(draws)
    for group in groups:
        if group.rows:
            yield queue.take(group.rows), None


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
