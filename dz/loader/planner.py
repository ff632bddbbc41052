"""From an order and a rank's steps to the loads that fill windows and the portions that are written from them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dz.core.schema import Array, Batch
from dz.loader.budget import Budget
from dz.loader.buffers import ALIGNMENT, Slab
from dz.loader.feeds import Feed, KeptFeed, Load, Tools
from dz.loader.order import Draws, Order
from dz.loader.schedule import Deal
from dz.store import ranges


@dataclass(frozen=True)
class Stretch:
    """Some steps of one rank in one epoch."""

    epoch: int
    deal: Deal
    rank: int
    steps: range


@dataclass
class Group:
    """Batches that are written as one, and cut apart when all their rows are there."""

    steps: range
    sizes: list[int]
    rows: int
    out: Batch = field(default_factory=dict)


class Portion(NamedTuple):
    """The draws from `start` to `stop` of a plan are a group's rows from `at`."""

    group: Group
    at: int
    start: int
    stop: int


@dataclass
class Plan:
    """Draw `i` is row `picks[i]` of the load `owners[i]`. Without `picks`, the one load holds the draws in order."""

    loads: list[Load]
    owners: Array | None
    picks: Array | None
    portions: list[Portion]
    slabs: dict[str, Slab] | None = None  # Set if the one load holds the draws in order, for batches to be views of.
    fills: list[Future[Any]] | None = None
    filled: bool = False


class Planner:
    def __init__(
        self, order: Order, feeds: Sequence[Feed], kept: dict[int, KeptFeed], budget: Budget, tools: Tools
    ) -> None:
        self.order, self.feeds, self.kept, self.budget, self.tools = order, feeds, kept, budget, tools

    def plans(self, stretch: Stretch) -> Iterator[Plan]:
        draws, groups = _own_draws(self.order, stretch), self._groups(stretch)
        return self._by_group(draws, groups) if self.budget.by_group else self._by_window(draws, groups)

    def _groups(self, stretch: Stretch) -> Iterator[Group]:
        for at in range(0, len(stretch.steps), self.budget.group_batches):
            steps = stretch.steps[at : at + self.budget.group_batches]
            sizes = [stretch.deal.size(stretch.rank, step) for step in steps]
            yield Group(steps, sizes, sum(sizes))

    def _by_group(self, draws: Iterator[Draws], groups: Iterable[Group]) -> Iterator[Plan]:
        rows = np.empty(0, np.int64)
        for group in groups:
            while len(rows) < group.rows:
                more = next(draws)
                rows = np.concatenate([rows, more.rows[more.picks]])
            yield self._plan(rows[: group.rows], None, [Portion(group, 0, 0, group.rows)])
            rows = rows[group.rows :]

    def _by_window(self, draws: Iterable[Draws], groups: Iterator[Group]) -> Iterator[Plan]:
        group, done = None, 0
        for rows, picks in draws:
            if not ranges.is_rising(rows):
                rows, places = ranges.distinct(rows)
                picks = places[picks]
            passes = -(-len(picks) // self.budget.load_rows)
            for first, last in itertools.pairwise(n * len(picks) // passes for n in range(passes + 1)):
                portions, at = [], 0
                while at < last - first:
                    if group is None or done == group.rows:
                        group, done = next(groups), 0
                    count = min(group.rows - done, last - first - at)
                    portions.append(Portion(group, done, at, at + count))
                    at, done = at + count, done + count
                yield self._plan(*_only_picked(rows, picks[first:last]), portions)
        for group in groups:  # A last batch that is all padding.
            yield Plan([], None, None, [Portion(group, 0, 0, 0)])

    def _plan(self, rows: Array, picks: Array | None, portions: list[Portion]) -> Plan:
        if not len(rows):
            return Plan([], None, None, portions)
        if len(self.feeds) == 1 and not self.kept:
            load = self.feeds[0].load(rows, self.tools)
            if self.budget.deals and picks is not None and len(picks) == len(rows):
                # The window is shifted so that the groups which lie whole in it are aligned.
                ordered, load.places = np.arange(len(rows)) + portions[0].at % ALIGNMENT, np.empty_like(picks)
                load.places[picks] = ordered
                return Plan([load], None, ordered, portions, {})
            if load.places is not None:
                picks = load.places if picks is None else load.places[picks]
            return Plan([load], None, picks, portions)
        sources = self.order.offsets.searchsorted(rows, "right") - 1
        loads: list[Load] = []
        owners, places = np.empty(len(rows), np.int32), np.empty(len(rows), np.int64)
        for source, feed in enumerate(self.feeds):
            where = np.flatnonzero(sources == source)
            shares: list[tuple[Feed | KeptFeed, Array]] = [(feed, where)]
            if kept := self.kept.get(source):
                rare = kept.holds(rows[where] - self.order.offsets[source])
                shares = [(feed, where[~rare]), (kept, where[rare])]
            for owner, share in shares:
                if len(share):
                    loads.append(load := owner.load(rows[share] - self.order.offsets[source], self.tools))
                    owners[share] = len(loads) - 1
                    places[share] = np.arange(len(share)) if load.places is None else load.places
        if picks is not None:
            owners, places = owners[picks], places[picks]
        return Plan(loads, owners if len(loads) > 1 else None, places, portions)


def _own_draws(order: Order, stretch: Stretch) -> Iterator[Draws]:
    """The draws of these steps, which need not be neighbours."""
    deal, rank, steps = stretch.deal, stretch.rank, stretch.steps
    if not steps:
        return
    size, at = deal.batching.batch_size, deal.before(rank, steps[0])
    for rows, picks in order.draws(stretch.epoch, deal.share(rank, steps[0], steps[-1] + 1)):
        if steps.step > 1:
            numbers, at = np.arange(at, at + len(picks)), at + len(picks)
            last_begins = deal.before(rank, deal.steps - 1)
            step = np.where(numbers < last_begins, numbers // size, deal.steps - 1)
            picks = picks[(step - steps[0]) % steps.step == 0]
        if len(picks):
            yield Draws(rows, picks)


def _only_picked(rows: Array, picks: Array) -> Draws:
    """The same draws without the rows that none of them is."""
    if 16 * len(picks) < len(rows):
        return Draws(*ranges.distinct(rows[picks]))
    used = np.zeros(len(rows), bool)
    used[picks] = True
    return Draws(rows, picks) if used.all() else Draws(rows[used], (np.cumsum(used) - 1)[picks])
