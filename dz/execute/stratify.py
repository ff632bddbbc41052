"""Finding where a stratified split cuts each class, in two passes over its column of labels.

The first counts the classes, which says how many rows of each belong before each cut. Draws are uniform, so the draw
of that rank lies in a narrow range that is known beforehand. The second pass counts the draws below that range, and
collects those within it: a few times the square root of the class's size.

The store keeps each class's rows in each split as a history, so that an append can make up for earlier rounding.
"""

import itertools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dz.core import table as tables
from dz.core.rows import InMemory, Rows
from dz.core.schema import Array, Field
from dz.core.table import Table
from dz.errors import StepError, quoted
from dz.execute import tasks
from dz.execute.checkpoints import CheckpointedRunner
from dz.execute.derived import scan_sized
from dz.execute.flow import Flow
from dz.execute.series_stage import ReadHistory, StageOutcome
from dz.steps.random_splits import DRAW_BITS, ClassCuts, StratifyOp
from dz.storage import Location
from dz.storage.scratch import Frame, stage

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


class _Division(NamedTuple):
    """What the two passes find, as a checkpoint keeps it."""

    classes: list[int]
    counts: list[list[int]]  # For each split and each class: its rows.
    draws: list[list[int]]  # As in `ClassCuts`.


def stratify(
    runner: CheckpointedRunner, flow: Flow, op: StratifyOp, read_history: ReadHistory | None
) -> tuple[StratifyOp, StageOutcome]:
    """The op, which is the flow's last, ready to assign its rows; and the counts that the next append goes on from."""
    (name,) = flow.splits
    schema = {"class": Field(np.dtype(np.uint64)), "rows": Field(np.dtype(np.int64), (len(op.names),))}
    history = read_history(len(flow.ops) - 1, name, schema) if read_history else InMemory(tables.empty(schema))
    stored = tables.to_batch(history.read(0, len(history), list(schema)))
    work = partial(_divide, runner, flow.rows(name), op, stored["class"], stored["rows"].T)
    division = runner.remember("cuts", work, _Division)
    classes = np.array(division.classes, np.uint64)
    totals: Table = {"class": classes, "rows": np.array(division.counts, np.int64).T}
    kept = runner.run("", _stage_table, [totals], returns=list[Frame], output="stays")
    cuts = ClassCuts(classes, np.array(division.draws, np.int64))
    return replace(op, cuts=cuts), StageOutcome({name: kept}, schema, 0, 0, [])


def _stage_table(table: Table, out: Location) -> list[Frame]:
    return stage(out, [table])


def _divide(
    runner: CheckpointedRunner, rows: Rows, op: StratifyOp, stored_classes: Array, stored_counts: Array
) -> _Division:
    """The result has the classes of the store that is appended to as well, and counts their rows too."""
    items = tasks.slices([rows], tasks.streamed_spans([rows]))
    counted = runner.map("Counting classes", partial(_count_classes, op), items, ahead=_WAITING_RESULTS)
    no_new_rows = _ClassSizes(stored_classes, np.zeros(len(stored_classes), np.int64))
    classes, sizes = _merged_sizes(op, itertools.chain([no_new_rows], counted))
    _log.info("split: %r has %d classes", op.column, len(classes))
    earlier = np.zeros((len(op.names), len(classes)), np.int64)
    earlier[:, classes.searchsorted(stored_classes)] = stored_counts
    ranks = _rows_before_cuts(op, sizes, earlier)
    counts = earlier + np.diff(ranks, axis=0, prepend=0, append=sizes[None])
    draws, deviations = None if ranks.size and len(rows) else np.zeros_like(ranks), DEVIATIONS
    while draws is None:
        task = partial(_collect_near_draws, op, classes, _likely_ranges(ranks, np.maximum(sizes, 1), deviations))
        near = _joined(runner.map("Cutting classes", task, items, ahead=_WAITING_RESULTS))
        draws = _draws_of_rank(near, ranks, sizes)
        deviations *= 4
    return _Division(classes.tolist(), counts.tolist(), draws.tolist())


def _scan(op: StratifyOp, rows: Rows) -> Iterator[Table]:
    return (table for _, table in scan_sized(rows, 0, len(rows), list(op.reads()), _WORKING_ROW_BYTES))


def _count_classes(op: StratifyOp, rows: Rows) -> _ClassSizes:
    counted = (_ClassSizes(*np.unique(op.class_keys(table), return_counts=True)) for table in _scan(op, rows))
    return _merged_sizes(op, counted)


def _merged_sizes(op: StratifyOp, parts: Iterable[_ClassSizes]) -> _ClassSizes:
    total = _ClassSizes(np.zeros(0, np.uint64), np.zeros(0, np.int64))
    for part in parts:
        classes, positions = np.unique(np.concatenate([total.classes, part.classes]), return_inverse=True)
        if len(classes) > MAX_CLASSES:
            raise StepError(
                f"split: column {quoted(op.column)} has more than {MAX_CLASSES:,} classes, which is the most that "
                "stratify takes. Put measurements into classes first, with bucketize and a list of edges."
            )
        sizes = np.zeros(len(classes), np.int64)
        np.add.at(sizes, positions, np.concatenate([total.sizes, part.sizes]))
        total = _ClassSizes(classes, sizes)
    return total


def _rows_before_cuts(op: StratifyOp, sizes: Array, earlier: Array) -> Array:
    """For each cut and each class: how many of its `sizes` new rows come before the cut.

    All cuts of a class are rounded with one offset, which keeps every split within a row of its share. Classes of one
    size get offsets that are spread evenly, so that many small classes do not all round the same way.
    """
    quotas = _quotas(np.diff([0, *op.bounds, 1]), sizes, earlier)
    ends = np.cumsum(quotas, axis=0)
    order = sizes.argsort(kind="stable")
    number_among_equals = np.empty(len(sizes))
    number_among_equals[order] = np.arange(len(sizes)) - sizes[order].searchsorted(sizes[order])
    offsets = (0.5 + number_among_equals * _GOLDEN_RATIO) % 1
    if not earlier.any():
        # A class that is too small to be sure of a row in the fitted split gets one, so that the fit sees every class.
        fitted = op.names.index("train") if "train" in op.names else 0
        offsets = np.where(quotas[fitted] < 1, (quotas[fitted] / 2 - ends[fitted]) % 1, offsets)
    ranks: Array = np.minimum(np.floor(ends[:-1] + offsets).astype(np.int64), sizes)
    return ranks


def _quotas(shares: Array, sizes: Array, earlier: Array) -> Array:
    """For each split and each class: the new rows, not yet rounded, that bring the `earlier` ones up to its share."""
    wanted = np.maximum(np.outer(shares, sizes + earlier.sum(0)) - earlier, 0)
    # A split that is ahead of its share gives nothing back, so the others get less: if possible, only less than a row.
    whole = np.floor(wanted)
    whole[:, whole.sum(0) > sizes] = 0
    rest = wanted - whole
    quotas: Array = whole + rest * (sizes - whole.sum(0)) / np.maximum(rest.sum(0), np.finfo(float).tiny)
    return quotas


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
