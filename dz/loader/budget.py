"""How a loader's `memory` is shared out. None of it changes the order."""

import os
from dataclasses import dataclass

from dz.core.units import format_bytes
from dz.errors import ArgumentError
from dz.loader.feeds import JOB_BYTES

_INDEX_BYTES = 64  # For each row of a window, while it is planned.
_PLAN_BYTES = 24  # For each row of a plan that waits for its turn.
_GROUP_BYTES = 1 << 20
_GROUP_BATCHES = 64
_WIDE_BYTES = 16 << 20
_WIDE_BATCHES = 4
_AHEAD = 16
_PASSES = 8
_READERS = 64
_DEALT_ROW_BYTES = 512  # Narrower rows are gathered as fast as they are scattered.


def default_threads() -> int:
    """One for each core. Beyond eight they would queue for the interpreter's lock."""
    return min(8, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


@dataclass(frozen=True)
class Needs:
    """What an epoch's sizes are worked out from.

    Attributes
    ----------
    held_row, batch_row
        The bytes of a row in a window, and in a batch with whatever is made beside it.
    piece
        The bytes that it takes to decode one piece.
    span
        The rows whose chunks are decoded together: a window, or in the stored order a few pieces.
    exact
        The least rows in a group of batches for it to be read by itself, with no window; None if it never is.
    kept
        The bytes of the rows of rare classes.
    """

    batch_size: int
    window_rows: int
    held_row: int
    batch_row: int
    piece: int
    span: int
    exact: int | None
    final: bool
    deals: bool  # Whether rows can be decoded straight to their places in batches.
    kept: int
    single: bool  # Whether every batch is a job of its own, as a slow transform needs.


@dataclass(frozen=True)
class Budget:
    """Small batches are made in groups. `ahead` groups may wait for the caller, and `loads` windows be held."""

    threads: int
    readers: int
    group_batches: int
    ahead: int
    by_group: bool
    deals: bool
    load_rows: int
    loads: int
    plans: int
    job_bytes: int
    keep: bool
    fetch_bytes: int
    buffer_bytes: int

    @staticmethod
    def of(memory: int, threads: int, needs: Needs) -> "Budget":
        if budget := _share(memory, threads, needs):
            return budget
        low, high = memory, 2 * memory
        while not _share(high, threads, needs):
            high *= 2
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if _share(middle, threads, needs) else (middle, high)
        step = 10 ** max(0, len(str(high)) - 3)
        least = format_bytes(-(-high // step) * step).replace(" ", "").replace(",", "")
        raise ArgumentError(
            f"memory={format_bytes(memory)} is too small for batches of {needs.batch_size:,} rows in this order. The "
            f'least that works is memory="{least}". Pass that or more, or a smaller batch_size, or fewer fields.'
        )


def _share(memory: int, threads: int, needs: Needs) -> Budget | None:
    batch = needs.batch_size * needs.batch_row
    batches = min(_GROUP_BATCHES, min(_GROUP_BYTES, memory // 64) // batch)
    # Writing wide rows from small ones takes so little that the calls around it count, unless they are shared.
    shared = 0 if needs.final else min(_WIDE_BATCHES, min(_WIDE_BYTES, memory // 30) // batch)
    batches = 1 if needs.single else max(1, batches, shared)
    rows = batches * needs.batch_size
    by_group = needs.exact is not None and needs.batch_size * (1 if needs.single else batches) >= needs.exact
    group = batches * batch + (rows * needs.held_row if by_group and not needs.final else 0)
    span = 0 if by_group else min(needs.span, needs.window_rows)
    # With too little room for a window, it is decoded several times, each for a share of its batches.
    least_rows = -(-span // _PASSES)
    job = max(needs.piece, min(JOB_BYTES, memory // 64))
    # One group is with the caller while the next is made.
    room = memory - needs.window_rows * _INDEX_BYTES - 2 * group - 2 * job - least_rows * needs.held_row
    if room < 0:
        return None

    def take(wanted: int, each: int, share: float) -> int:
        nonlocal room
        count = min(wanted, int(room * share) // max(1, each))
        room -= count * each
        return count

    threads = 1 + take(threads - 1, 2 * job, 0.25)
    load_rows = least_rows + take(span - least_rows, needs.held_row, 0.75)
    load = load_rows * needs.held_row
    keep = bool(needs.kept and take(1, needs.kept + load, 0.5))
    ahead = 1 + take(threads, group, 0.5)
    loads = 1 + take(1, load, 0.5)
    worth_it = needs.deals and needs.held_row >= _DEALT_ROW_BYTES and loads == 2 and load_rows >= 4 * rows
    if deals := bool(worth_it and take(1, load * 3 // 2, 0.4)):
        # Batches are then views of three windows: one with the caller, one ready, and one being filled.
        ahead = load_rows * 3 // 2 // rows
    else:
        ahead += take(
            max(0, _AHEAD // (batches if group > 2 * _GROUP_BYTES else 1) - ahead), group, 0.5 if by_group else 0.25
        )
    readers = 1 + take(_READERS - 1, needs.piece // 2, 0.2)
    plans = 1 + take(255, max(rows, load_rows) * _PLAN_BYTES, 0.1)
    buffers = loads * load + ahead * group
    return Budget(threads, readers, batches, ahead, by_group, deals, load_rows, loads, plans, job, keep, room, buffers)
