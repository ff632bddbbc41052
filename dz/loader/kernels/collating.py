"""Kernels that write batches from a shuffle buffer. `picks` is the address of `count` row numbers."""

from dz.core.kernels.intrinsics import apart, inlined
from dz.loader.kernels.codecs import decode_lz4
from dz.loader.kernels.instructions import (
    clear_32_bytes,
    copy,
    fill,
    load_32,
    load_64,
    load_signed_8,
    load_signed_16,
    load_signed_32,
    padding_at,
    prefetch,
    sparse_entry_at,
    store_32,
    transfer_at,
)
from dz.loader.kernels.records import DECLINED, DONE

_FLOAT32_ONE, _FLOAT32_MAGNITUDE = 0x3F800000, 0x7FFFFFFF
_LINE_BYTES = 64
_CLEAR_AHEAD_BYTES = 4096
_ROWS_AHEAD = 4
_MOST_PREFETCHED_BYTES = 512  # The processor follows a longer row by itself.


@inlined
def _clear(target: int, count: int) -> None:
    """Write zeros. Prefetching makes this twice as fast as `memset` where a batch has left the cache."""
    if count < _LINE_BYTES:
        fill(target, 0, count)
        return
    end = target + count
    clear_32_bytes(target)
    for at in range((target + 32) & ~31, end - _LINE_BYTES, _LINE_BYTES):
        prefetch(at + _CLEAR_AHEAD_BYTES)
        clear_32_bytes(at)
        clear_32_bytes(at + 32)
    clear_32_bytes(end - _LINE_BYTES)
    clear_32_bytes(end - 32)


@inlined
def _prefetch_row(source: int, row_bytes: int, picks: int, count: int, row: int) -> None:
    """Ask for the row that is needed a little after this one."""
    start = source + load_64(picks + 8 * min(row + _ROWS_AHEAD, count - 1)) * row_bytes
    for at in range(start & ~(_LINE_BYTES - 1), start + min(row_bytes, _MOST_PREFETCHED_BYTES), _LINE_BYTES):
        prefetch(at)


@inlined
def _take_items(source: int, picks: int, count: int, target: int, row_bytes: int) -> None:
    for row in range(count):
        copy(target + row * row_bytes, source + load_64(picks + 8 * row) * row_bytes, row_bytes)


@apart
def take_rows(source: int, picks: int, count: int, target: int, row_bytes: int) -> None:
    # With a constant size, a copy is one instruction.
    if row_bytes == 1:
        _take_items(source, picks, count, target, 1)
    elif row_bytes == 2:
        _take_items(source, picks, count, target, 2)
    elif row_bytes == 4:
        _take_items(source, picks, count, target, 4)
    elif row_bytes == 8:
        _take_items(source, picks, count, target, 8)
    else:
        for row in range(count):
            _prefetch_row(source, row_bytes, picks, count, row)
            copy(target + row * row_bytes, source + load_64(picks + 8 * row) * row_bytes, row_bytes)


@apart
def are_below(picks: int, count: int, rows: int) -> bool:
    outside = 0
    for row in range(count):
        pick = load_64(picks + 8 * row)
        outside |= pick | (rows - 1 - pick)
    return outside >= 0


def gather(table: int, arrays: int, rows: int, picks: int, count: int) -> int:
    """Take the same picks from each of some arrays of `rows` rows, which a table of `Transfer` lists."""
    if not are_below(picks, count, rows):
        return DECLINED
    for number in range(arrays):
        target, source, row_bytes = transfer_at(table, number)
        if row_bytes < _LINE_BYTES and rows * row_bytes <= count * _LINE_BYTES:
            # The picks touch most lines of the array, and those come sooner in order than at random.
            for at in range(source, source + rows * row_bytes, _LINE_BYTES):
                prefetch(at)
        take_rows(source, picks, count, target, row_bytes)
    return DONE


def inflate(records: int, record_bytes: int, rows: int, picks: int, count: int, target: int, row_bytes: int) -> int:
    """Decode the picked records of `row-lz4`."""
    if not are_below(picks, count, rows):
        return DECLINED
    for row in range(count):
        _prefetch_row(records, record_bytes, picks, count, row)
        record = records + load_64(picks + 8 * row) * record_bytes
        stored_bytes = load_32(record)
        if 4 + stored_bytes > record_bytes:
            return DECLINED
        _clear(target, row_bytes)
        if decode_lz4(record + 4, stored_bytes, target, row_bytes, True) != DONE:
            return DECLINED
        target += row_bytes
    return DONE


@inlined
def _index_at(address: int, index_bytes: int) -> int:
    if index_bytes == 1:
        return load_signed_8(address)
    if index_bytes == 2:
        return load_signed_16(address)
    return load_signed_32(address) if index_bytes == 4 else load_64(address)


@inlined
def _set_ones(indices: int, count: int, index_bytes: int, one: int, item_bytes: int, target: int, width: int) -> int:
    for column in range(count):
        index = _index_at(indices + column * index_bytes, index_bytes)
        if index >= width:
            return DECLINED
        if index >= 0:
            copy(target + index * item_bytes, one, item_bytes)
    return DONE


def expand(
    dense: int,
    dense_bytes: int,
    run_table: int,
    run_count: int,
    hot: int,
    hot_count: int,
    index_bytes: int,
    one: int,
    item_bytes: int,
    rows: int,
    picks: int,
    count: int,
    target: int,
    depth: int,
    width: int,
) -> int:
    """Write the picked packed rows, as `Expansion.fill` does. `one` is the address of a 1 in the target's dtype.

    A row is `depth` lines of `width` items. Each line is packed as `dense_bytes` of plain values and `hot_count`
    indices.
    """
    if not are_below(picks, count, rows):
        return DECLINED
    line_bytes, hot_bytes = width * item_bytes, hot_count * index_bytes
    for row in range(count):
        _prefetch_row(dense, depth * dense_bytes, picks, count, row)
        _prefetch_row(hot, depth * hot_bytes, picks, count, row)
        first_line = load_64(picks + 8 * row) * depth
        for line in range(first_line, first_line + depth):
            _clear(target, line_bytes)
            for number in range(run_count):
                run = transfer_at(run_table, number)
                copy(target + run.target, dense + line * dense_bytes + run.source, run.nbytes)
            indices = hot + line * hot_bytes
            if index_bytes == 2 and item_bytes == 4:  # The usual sizes, as constants.
                status = _set_ones(indices, hot_count, 2, one, 4, target, width)
            else:
                status = _set_ones(indices, hot_count, index_bytes, one, item_bytes, target, width)
            if status != DONE:
                return DECLINED
            target += line_bytes
    return DONE


def pad_rows(table: int, batches: int, filler: int, item_bytes: int) -> int:
    """Do each `Padding` of the table. `filler` is the address of as much padding as the widest row has items."""
    for batch in range(batches):
        items, offsets, rows, width, target, mask = padding_at(table, batch)
        for row in range(rows):
            start = load_64(offsets + 8 * row)
            length = load_64(offsets + 8 * row + 8) - start
            if not 0 <= length <= width:
                return DECLINED
            copy(target, items + start * item_bytes, length * item_bytes)
            copy(target + length * item_bytes, filler, (width - length) * item_bytes)
            fill(mask, 1, length)
            fill(mask + length, 0, width - length)
            target, mask = target + width * item_bytes, mask + width
    return DONE


def compress_rows(
    plain: int,
    plain_count: int,
    hot: int,
    hot_count: int,
    index_bytes: int,
    entry_table: int,
    entry_count: int,
    rows: int,
    values: int,
    indices: int,
    offsets: int,
) -> int:
    """Write packed rows of float32 as CSR with int32 indices, and return the number of values.

    Every entry is written, and one that is zero is then written over, since a branch would often be mispredicted.
    """
    count = 0
    store_32(offsets, 0)
    for row in range(rows):
        for number in range(entry_count):
            source, column = sparse_entry_at(entry_table, number)
            if column < 0:
                column, bits = _index_at(hot + (row * hot_count + source) * index_bytes, index_bytes), _FLOAT32_ONE
            else:
                bits = load_32(plain + 4 * (row * plain_count + source))
            store_32(values + 4 * count, bits)
            store_32(indices + 4 * count, column)
            count += (column >= 0) & ((bits & _FLOAT32_MAGNITUDE) != 0)
        store_32(offsets + 4 * (row + 1), count)
    return count


KERNELS = (gather, inflate, expand, pad_rows, compress_rows)
