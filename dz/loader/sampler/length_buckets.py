"""For `bucket_by`: moves draws within their shuffle buffer, so that rows of like length share a batch.

Each step of an epoch stands for a quantile of the lengths, the same on every rank. The draws of a stretch of steps
are sorted by length, and go to those steps in the order of their quantiles. Saved states rest on all of this.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dz.core.hashing import hash_text
from dz.core.schema import Array
from dz.core.units import ceil_div
from dz.loader.sampler.order import Draws, RowOrder
from dz.loader.sampler.schedule import Schedule

SORTED_STEPS = 128  # The most steps whose rows are sorted together. More would pad less, and mix less.
# Multiples of the golden ratio, as fractions of 2**64: those of any stretch of steps are spread evenly.
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def length_keys(lengths: Array) -> Array:
    """Two bytes for each length, which sort as the lengths do: exactly up to 2,048, and to three digits beyond."""
    return (np.minimum(lengths, 65504 * 1024) / 1024).astype(np.float16).view(np.uint16)


class _RankDraws(NamedTuple):
    """Draws of an epoch that follow one another on one rank, which has had `rows_before` by then."""

    start: int
    stop: int
    rows_before: int


class LengthBuckets:
    """The draws of one epoch, in place of those of its `order`.

    Parameters
    ----------
    keys
        The `length_keys` of all readers' rows, end to end.
    schedules
        Each that the epoch has been under, in turn. A later one divides the draws as the earlier ones left them, so
        resuming with another batch size or world size still gives each row once.
    """

    def __init__(self, order: RowOrder, keys: Array, epoch: int, schedules: Sequence[Schedule]) -> None:
        self._order, self._keys, self._epoch = order, keys, epoch
        self._legs = [(schedule.batching.batch_size, list(_stretches(schedule))) for schedule in schedules]
        self._first_quantile = np.uint64(hash_text(f"{order.seed} lengths {epoch}") if order.shuffle else 0)

    def rearrange(self, first: int, draws: Draws) -> Draws:
        """One whole shuffle buffer, which starts at draw `first` of the order."""
        picks, cycles = draws.picks.copy(), self._order.cycles(first, first + len(draws.picks))
        first -= self._epoch * self._order.epoch_size
        keys = self._keys[draws.rows]
        for batch_size, stretches in self._legs:
            for stretch in stretches:
                start, stop = max(stretch.start, first), min(stretch.stop, first + len(picks))
                for begin, end in _sorted_together(stretch, start, stop, batch_size):
                    steps = (np.arange(begin, end) - stretch.start + stretch.rows_before) // batch_size
                    here = slice(begin - first, end - first)
                    self._sort(picks[here], keys[picks[here]], cycles[here], steps)
        return Draws(draws.rows, picks)

    def _sort(self, picks: Array, keys: Array, cycles: Array, steps: Array) -> None:
        quantiles = np.arange(steps[0], steps[-1] + 1, dtype=np.uint64) * _GOLDEN_RATIO + self._first_quantile
        places = quantiles.argsort().argsort().astype(np.uint16)[steps - steps[0]]
        # A draw changes place only with one of its own cycle, so batches keep their weights and no row comes early.
        picks[np.lexsort((places, cycles))] = picks[np.lexsort((keys, cycles))]


def _stretches(schedule: Schedule) -> Iterator[_RankDraws]:
    for rank in range(schedule.batching.world_size):
        rows_before = 0
        for start, stop in schedule.rank_intervals(rank, 0, schedule.steps):
            yield _RankDraws(start, stop, rows_before)
            rows_before += stop - start


def _sorted_together(stretch: _RankDraws, start: int, stop: int, batch_size: int) -> Iterator[tuple[int, int]]:
    """Some draws of a stretch, cut between batches into about equal parts of at most `SORTED_STEPS`."""
    if start >= stop:
        return iter(())
    origin = start - (start - stretch.start + stretch.rows_before) % batch_size
    steps = ceil_div(stop - origin, batch_size)
    parts = ceil_div(steps, SORTED_STEPS)
    return itertools.pairwise([start, *(origin + part * steps // parts * batch_size for part in range(1, parts)), stop])
