"""Finding where a stratified split cuts each class, in two passes over its column of labels.

The first counts the classes, which says how many rows of each belong before each cut. Draws are uniform, so the draw
of that rank lies in a narrow range that is known beforehand. The second pass counts the draws below that range, and
collects those within it: a few times the square root of the class's size.
"""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dz.core.hashing import hash_text
from dz.core.rows import Rows
from dz.core.schema import Array
from dz.core.table import Table
from dz.errors import StepError, quoted
from dz.execute import tasks
from dz.execute.checkpoints import CheckpointedRunner
from dz.execute.derived import scan_sized
from dz.steps.splits import DRAW_BITS, ClassCuts, StratifyOp

_log = logging.getLogger(__name__)

MAX_CLASSES = 200_000
DEVIATIONS = 5.0  # Half the width of a range, in standard deviations. If a cut lies outside, the pass is repeated.
_WORKING_ROW_BYTES = 128
_WAITING_RESULTS = 8  # For each thread.
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_ABOVE_ALL_DRAWS = 1 << DRAW_BITS


class _ClassSizes(NamedTuple):
    classes: Array  # Their keys, sorted.
    sizes: Array


class _DrawRanges(NamedTuple):
    """For each cut and each class: the draws from `low` up to `high` are collected."""

    low: Array
    high: Array


class _NearDraws(NamedTuple):
    """What some rows hold. A *cell* is a position in the flattened arrays of `_DrawRanges`."""

    below: Array  # For each cell: how many draws lie below its range.
    cells: Array  # For each of `draws`: the cell in whose range it lies.
    draws: Array


def with_cuts(runner: CheckpointedRunner, rows: Rows, op: StratifyOp, append_salt: str) -> StratifyOp:
    """The op, ready to assign these rows."""
    work = partial(_find_cuts, runner, rows, op, append_salt)
    classes, draws = runner.remember("cuts", work, tuple[list[int], list[list[int]]])
    return replace(op, cuts=ClassCuts(np.array(classes, np.uint64), np.array(draws, np.int64)))


def _find_cuts(
    runner: CheckpointedRunner, rows: Rows, op: StratifyOp, append_salt: str
) -> tuple[list[int], list[list[int]]]:
    if not (len(rows) and op.bounds):
        return [], []
    items = tasks.slices([rows], tasks.streamed_spans([rows]))
    counted = runner.map("Counting classes", partial(_count_classes, op), items, ahead=_WAITING_RESULTS)
    classes, sizes = _merged_sizes(op, counted)
    _log.info("split: %r has %d classes, the smallest of %d rows", op.column, len(classes), sizes.min())
    ranks, deviations = _rows_before_cuts(op, sizes, append_salt), DEVIATIONS
    while True:
        task = partial(_collect_near_draws, op, classes, _likely_ranges(ranks, sizes, deviations))
        near = _joined(runner.map("Cutting classes", task, items, ahead=_WAITING_RESULTS))
        draws = _draws_of_rank(near, ranks, sizes)
        if draws is not None:
            return classes.tolist(), draws.tolist()
        deviations *= 4


def _scan(op: StratifyOp, rows: Rows) -> Iterator[Table]:
    return (table for _, table in scan_sized(rows, 0, len(rows), list(op.reads()), _WORKING_ROW_BYTES))


def _count_classes(op: StratifyOp, rows: Rows) -> _ClassSizes:
    counted = (_ClassSizes(*np.unique(op.class_keys(table), return_counts=True)) for table in _scan(op, rows))
    return _merged_sizes(op, counted)


def _merged_sizes(op: StratifyOp, parts: Iterable[_ClassSizes]) -> _ClassSizes:
    total = _ClassSizes(np.zeros(0, np.uint64), np.zeros(0, np.int64))
    for part in parts:
        classes = np.union1d(total.classes, part.classes)
        if len(classes) > MAX_CLASSES:
            raise StepError(
                f"split: column {quoted(op.column)} has more than {MAX_CLASSES:,} classes, which is the most that "
                "stratify takes. Put measurements into classes first, with bucketize and a list of edges."
            )
        sizes = np.zeros(len(classes), np.int64)
        for each in (total, part):
            sizes[classes.searchsorted(each.classes)] += each.sizes
        total = _ClassSizes(classes, sizes)
    return total


def _rows_before_cuts(op: StratifyOp, sizes: Array, append_salt: str) -> Array:
    """For each cut and each class: how many of its rows come before the cut.

    All cuts of a class are rounded with one offset, which keeps every split within a row of its share. Classes of one
    size get offsets that are spread evenly, so that many small classes do not all round the same way.
    """
    order = sizes.argsort(kind="stable")
    number_among_equals = np.empty(len(sizes))
    number_among_equals[order] = np.arange(len(sizes)) - sizes[order].searchsorted(sizes[order])
    first_offset = hash_text(append_salt) / 2**64 if append_salt else 0.5
    offsets = (first_offset + number_among_equals * _GOLDEN_RATIO) % 1
    if not append_salt:
        # A class that is too small to be sure of a row in the fitted split gets one, so that the fit sees every class.
        fitted = op.names.index("train") if "train" in op.names else 0
        start, stop = (0.0, *op.bounds, 1.0)[fitted : fitted + 2]
        offsets = np.where(sizes * (stop - start) < 1, (-sizes * (start + stop) / 2) % 1, offsets)
    return np.minimum(np.floor(np.outer(op.bounds, sizes) + offsets).astype(np.int64), sizes)


def _likely_ranges(ranks: Array, sizes: Array, deviations: float) -> _DrawRanges:
    shares = ranks / sizes
    margins = deviations * (np.sqrt(shares * (1 - shares) / sizes) + 3 / sizes)
    low, high = (np.clip(shares + side * margins, 0, 1) * _ABOVE_ALL_DRAWS for side in (-1, 1))
    return _DrawRanges(low.astype(np.int64), high.astype(np.int64))


def _collect_near_draws(op: StratifyOp, classes: Array, ranges: _DrawRanges, rows: Rows) -> _NearDraws:
    def of_table(table: Table) -> _NearDraws:
        numbers, draws = op.class_numbers(table, classes), op.draws(table)
        below, cells, near_draws = [], [], []
        for cut, (low, high) in enumerate(zip(ranges.low, ranges.high, strict=True)):
            is_below = draws < low.take(numbers)
            near = np.flatnonzero(~is_below & (draws < high.take(numbers)))
            below.append(np.bincount(numbers, is_below, len(classes)).astype(np.int64))
            cells.append((numbers[near] + cut * len(classes)).astype(np.int32))
            near_draws.append(draws[near])
        return _NearDraws(np.concatenate(below), np.concatenate(cells), np.concatenate(near_draws))

    return _joined(map(of_table, _scan(op, rows)))


def _joined(parts: Iterable[_NearDraws]) -> _NearDraws:
    below = np.zeros((), np.int64)
    cells: list[Array] = []
    draws: list[Array] = []
    for part in parts:
        below = below + part.below
        cells.append(part.cells)
        draws.append(part.draws)
    return _NearDraws(below, np.concatenate(cells), np.concatenate(draws))


def _draws_of_rank(near: _NearDraws, ranks: Array, sizes: Array) -> Array | None:
    """For each cut and each class: the draw that has `ranks` draws below it. None if a range has missed one."""
    counts = np.bincount(near.cells, minlength=ranks.size)
    rank_in_range = ranks.ravel() - near.below
    has_later_rows = (ranks < sizes).ravel()
    if (has_later_rows & ((rank_in_range < 0) | (rank_in_range >= counts))).any():
        return None
    sorted_draws = near.draws[np.lexsort([near.draws, near.cells])]
    positions = np.cumsum(counts) - counts + rank_in_range
    cuts = np.full(ranks.size, _ABOVE_ALL_DRAWS)
    cuts[has_later_rows] = sorted_draws[positions[has_later_rows]]
    return cuts.reshape(ranks.shape)
