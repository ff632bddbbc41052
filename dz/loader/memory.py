"""How the loader divides its `memory`. None of it changes the order."""

import os
from dataclasses import dataclass

from dz.core.units import ceil_div, format_bytes
from dz.errors import ArgumentError
from dz.store.array import INDEX_CACHE_BYTES

_SAMPLER_ROW_BYTES = 64  # For each row of a shuffle buffer, while the sampler works on it.
_PLAN_ROW_BYTES = 24  # For each row of a plan that waits for its turn.
_TASK_BYTES = 4 << 20
_GROUP_BYTES = 1 << 20
_GROUP_BATCHES = 64
_GROUP_ARRAY_BYTES = 64 << 10  # Each array of a group costs some calls, so a group of many is larger.
_EXPANDING_GROUP_BYTES = 32 << 20
_EXPANDING_GROUP_BATCHES = 8
_SCAN_BYTES = 8 << 20
_MOST_GROUPS_AHEAD = 16
_MOST_BUFFERS = 8
_MOST_PLANS_AHEAD = 256
_MOST_FETCH_THREADS = 64
_MOST_FILLINGS = 8  # With too little room for a shuffle buffer, it is filled several times, each for some batches.
# The order takes text to shrink fourfold. Where it shrinks far more, its buffers are huge, and get more fillings.
_ENOUGH_BUFFER_BYTES = 64 << 20


def default_threads() -> int:
    """One for each core. Beyond eight they would queue for the interpreter's lock."""
    return min(8, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


@dataclass(frozen=True)
class MemoryNeeds:
    """What an epoch's sizes are worked out from.

    Attributes
    ----------
    buffer_rows, buffer_row_bytes
        Of a whole shuffle buffer of the order.
    batch_row_bytes
        Of a row in a batch, with whatever is made beside it.
    chunk_rows, chunk_bytes
        The rows that are decoded together, and what that takes.
    index_bytes, rare_bytes
        What all shard indexes take, and all rows of rare classes.
    is_scan
        Whether the rows come in their stored order.
    buffer_is_batch
        Whether rows are decoded in the form that batches have.
    has_transform
        A transform, or decoding files, may be slow, so each batch is then a task of its own.
    batch_arrays
        The arrays in a batch.
    """

    batch_size: int
    batch_row_bytes: int
    buffer_rows: int
    buffer_row_bytes: int
    chunk_rows: int
    chunk_bytes: int
    index_bytes: int
    rare_bytes: int
    is_scan: bool
    buffer_is_batch: bool
    has_transform: bool
    batch_arrays: int = 1


@dataclass(frozen=True)
class MemoryBudget:
    """How the loader divides its memory among prefetching, shuffle buffers and finished batches.

    Attributes
    ----------
    group_batches, group_bytes, groups_ahead
        The batches that are collated as one group, what that takes, and the groups that may wait for the caller.
    buffer_rows, shuffle_buffers
        The most rows that a buffer is filled with, or None if each group is read by itself; and the buffers in use.
    task_bytes
        What one task decodes.
    idle_bytes
        The most that buffers and batches take while they wait to be used again.
    index_cache_bytes, fetch_bytes
        For each reader: the shard indexes that are kept, and the chunks that are fetched early or kept for later.
    """

    decode_threads: int
    fetch_threads: int
    group_batches: int
    group_bytes: int
    groups_ahead: int
    buffer_rows: int | None
    shuffle_buffers: int
    plans_ahead: int
    keeps_rare_rows: bool
    task_bytes: int
    idle_bytes: int
    index_cache_bytes: int
    fetch_bytes: int


def divide_memory(memory: int, threads: int, readers: int, needs: MemoryNeeds) -> MemoryBudget:
    """The budget, or an error that names the least memory that has one."""
    if budget := _divide(memory, threads, readers, needs):
        return budget
    low, high = memory, 2 * memory
    while not _divide(high, threads, readers, needs):
        high *= 2
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if _divide(middle, threads, readers, needs) else (middle, high)
    third_digit = 10 ** max(0, len(str(high)) - 3)
    least = format_bytes(ceil_div(high, third_digit) * third_digit).replace(" ", "").replace(",", "")
    raise ArgumentError(
        f"memory={format_bytes(memory)} is too small for batches of {needs.batch_size:,} rows in this order. The "
        f'least that works is memory="{least}". Pass that or more, or a smaller batch_size, or fewer fields.',
        hint={"memory": least},
    )


def _group_batches(memory: int, needs: MemoryNeeds) -> int:
    if needs.has_transform:
        return 1
    batch_bytes = needs.batch_size * needs.batch_row_bytes
    group_bytes = min(_GROUP_BYTES, memory // 64)
    if needs.batch_arrays * _GROUP_ARRAY_BYTES > _GROUP_BYTES:
        group_bytes = min(needs.batch_arrays * _GROUP_ARRAY_BYTES, memory // 30)
    batches = min(_GROUP_BATCHES, group_bytes // batch_bytes)
    if not needs.buffer_is_batch:
        # Writing wide rows from small ones is so quick that the calls around it count, unless they are shared.
        batches = max(batches, min(_EXPANDING_GROUP_BATCHES, min(_EXPANDING_GROUP_BYTES, memory // 15) // batch_bytes))
    return max(1, batches)


def _divide(memory: int, threads: int, readers: int, needs: MemoryNeeds) -> MemoryBudget | None:
    """Set aside the least that works. Then each use in turn, the most valuable first, gets up to half of the rest."""
    group_batches = _group_batches(memory, needs)
    group_rows = group_batches * needs.batch_size
    group_bytes = group_rows * needs.batch_row_bytes
    task_bytes = max(needs.chunk_bytes, min(_TASK_BYTES, memory // 64))
    # Groups that hardly share a chunk are each read by themselves.
    by_group = needs.chunk_rows == 1 or (needs.is_scan and group_rows >= 4 * needs.chunk_rows)
    wanted_rows = needs.buffer_rows
    if by_group:
        wanted_rows = 0
        group_bytes += 0 if needs.buffer_is_batch else group_rows * needs.buffer_row_bytes
    elif needs.is_scan:
        wanted_rows = min(wanted_rows, max(8 * needs.chunk_rows, _SCAN_BYTES // needs.buffer_row_bytes))
    buffer_rows = min(ceil_div(wanted_rows, _MOST_FILLINGS), ceil_div(_ENOUGH_BUFFER_BYTES, needs.buffer_row_bytes))
    # One group is with the caller while the next is made.
    room = memory - needs.buffer_rows * _SAMPLER_ROW_BYTES - buffer_rows * needs.buffer_row_bytes
    room -= 2 * group_bytes + 2 * task_bytes
    if room < 0:
        return None

    def grant(wanted: int, bytes_each: int) -> int:
        nonlocal room
        count = min(wanted, room // 2 // max(1, bytes_each))
        room -= count * bytes_each
        return count

    index_bytes = grant(min(needs.index_bytes, INDEX_CACHE_BYTES, memory // 8), 1)
    buffer_rows += grant(wanted_rows - buffer_rows, needs.buffer_row_bytes)
    threads = 1 + grant(threads - 1, 2 * task_bytes + group_bytes)
    buffer_rows += grant(wanted_rows - buffer_rows, needs.buffer_row_bytes)
    buffer_bytes = buffer_rows * needs.buffer_row_bytes
    keeps_rare_rows = bool(needs.rare_bytes and grant(1, needs.rare_bytes))
    groups_ahead = threads + grant(1, group_bytes)
    # Buffers that hold only a few groups each keep all threads busy only if there are more of them.
    shuffle_buffers = 1 + grant(min(_MOST_BUFFERS, 1 + 2 * threads * group_rows // max(1, buffer_rows)), buffer_bytes)
    # Chunks that are fetched early hide latency in less room than finished batches do, so they get half now.
    fetch_bytes = grant(room, 1)
    most_groups = _MOST_GROUPS_AHEAD // (group_batches if group_bytes > 2 * _GROUP_BYTES else 1)
    groups_ahead += grant(max(0, most_groups - groups_ahead), group_bytes)
    fetch_threads = 1 + grant(_MOST_FETCH_THREADS - 1, needs.chunk_bytes // 2)
    plans_ahead = 1 + grant(_MOST_PLANS_AHEAD - 1, max(group_rows, buffer_rows) * _PLAN_ROW_BYTES)
    fetch_bytes += room
    return MemoryBudget(
        decode_threads=threads,
        fetch_threads=fetch_threads,
        group_batches=group_batches,
        group_bytes=group_bytes,
        groups_ahead=groups_ahead,
        buffer_rows=None if by_group else buffer_rows,
        shuffle_buffers=groups_ahead + 1 if by_group else shuffle_buffers,
        plans_ahead=plans_ahead,
        keeps_rare_rows=keeps_rare_rows,
        task_bytes=task_bytes,
        idle_bytes=shuffle_buffers * buffer_bytes + groups_ahead * group_bytes,
        index_cache_bytes=index_bytes // readers,
        fetch_bytes=fetch_bytes // readers,
    )
