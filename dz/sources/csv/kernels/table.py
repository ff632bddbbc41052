"""Parsing a segment of a CSV file in which every row is regular.

First the ends of some thousand cells are found, 64 bytes at a time. Then each column of those rows is converted in a
loop of its own, while they are still in the cache. Places are addresses, and the data ends with a line feed.

Quotes are taken to open and close in turn, which is right only if each stands at the edge of a cell. So all quotes and
line ends are counted, and the segment is regular if the edges of its cells explain every one of them.
"""

import numpy as np

from dz.core.intrinsics import (
    BoolRows,
    Bytes,
    Data,
    FloatRows,
    IntRows,
    LongRows,
    Longs,
    address_of,
    apart,
    byte_at,
    inlined,
    kernel,
    low_zeros,
    matches_at,
    ones,
    shifted,
    word_at,
)
from dz.core.schema import Array
from dz.sources.csv.kernels import digits

WHOLE, FRACTION, TEXT, UNUSED = range(4)
IRREGULAR, CROWDED = -1, -2
_LF, _CR = b"\n\r"
_SHORT = 7  # The most bytes that a key holds whole.
_MIXER = 0x2545F4914F6CDD1D


def short_key(text: bytes) -> int:
    return int.from_bytes(text, "little") | len(text) << 56


@inlined
def _key(start: int, stop: int, limit: int) -> int:
    """A short text's `short_key`, or a longer one's hash, which is negative."""
    key = 0
    if stop - start <= _SHORT:
        return word_at(start, limit) & ((1 << 8 * (stop - start)) - 1) | (stop - start) << 56
    for at in range(start, stop - 8, 8):
        key = (key ^ word_at(at, limit)) * _MIXER
        key ^= shifted(key, 29)
    return (key + word_at(stop - 8, limit)) * _MIXER + stop - start | -(2**63)


@inlined
def _same(a: int, b: int, size: int, limit: int) -> bool:
    """Of two texts of at least eight bytes."""
    differ = word_at(a + size - 8, limit) ^ word_at(b + size - 8, limit)
    for at in range(0, size - 8, 8):
        differ |= word_at(a + at, limit) ^ word_at(b + at, limit)
    return differ == 0


@inlined
def _is_null(start: int, size: int, limit: int, nulls: Array) -> bool:
    key, found = _key(start, start + size, limit), False
    for index in range(len(nulls)):
        found |= nulls[index] == key
    return found


@apart
def _find_ends(
    at: int, limit: int, delimiter: int, quote: int, inside: int, ends: Array, held: int
) -> tuple[int, int, int, int]:
    """Add ends while they fit. Returns the new `at`, `inside` and `held`, and the quotes and line ends passed."""
    special_bytes = 0
    while at < limit and held + 65 < len(ends):
        quoted = quotes = matches_at(at, limit, quote) if quote >= 0 else 0
        if quotes:
            for step in range(6):
                quoted ^= quoted << (1 << step)
        quoted ^= inside
        inside = quoted >> 63
        feeds = matches_at(at, limit, _LF) & ~quoted
        special_bytes += ones(quotes | feeds | matches_at(at, limit, _CR) & ~quoted)
        found = feeds | matches_at(at, limit, delimiter) & ~quoted
        count = ones(found)
        # A fixed number at a time, since a loop of varying length is mispredicted at its end.
        for first in range(held + 1, held + 1 + count, 8):
            for index in range(8):
                ends[np.uint64(first + index)] = at + low_zeros(found)
                found &= found - 1
        at, held = at + 64, held + count
    return at, inside, held, special_bytes


@apart
def _cut(ends: Array, width: int, column: int, quote: int, starts: Array, sizes: Array) -> int:
    """Where one column's cells lie. Returns the line ends and quotes that it took off, or -1 if a row has no end."""
    special_bytes = 0
    for row in range(len(starts)):
        starts[row] = ends[np.uint64(row * width + column)] + 1
        sizes[row] = ends[np.uint64(row * width + column + 1)] - starts[row]
    for row in range(len(starts) if column == width - 1 else 0):
        stop = starts[row] + sizes[row]
        if byte_at(stop) != _LF:
            return -1
        returned = sizes[row] > 0 and byte_at(stop - 1) == _CR
        sizes[row] -= returned
        special_bytes += 1 + returned
    for row in range(len(starts) if quote >= 0 else 0):
        if sizes[row] > 1 and byte_at(starts[row]) == quote and byte_at(starts[row] + sizes[row] - 1) == quote:
            starts[row], sizes[row], special_bytes = starts[row] + 1, sizes[row] - 2, special_bytes + 2
    return special_bytes


@apart
def _wholes(starts: Array, sizes: Array, limit: int, nulls: Array, out: Array, missing: Array) -> int:
    """The number of missing values, or `IRREGULAR`."""
    count = 0
    for row in range(len(starts)):
        start, size = starts[row], sizes[row]
        plain, value = False, 0
        if 0 < size <= 8:
            plain, value, _ = digits.short(word_at(start, limit), size, -1)
        elif size:
            plain, value = digits.whole(start, start + size, limit)
        if not plain:
            if not _is_null(start, size, limit, nulls):
                return IRREGULAR
            value, missing[row], count = 0, True, count + 1
        out[row] = value
    return count


@apart
def _fractions(starts: Array, sizes: Array, limit: int, nulls: Array, decimal: int, out: Array, missing: Array) -> int:
    count = 0
    for row in range(len(starts)):
        start, size = starts[row], sizes[row]
        if 0 < size <= 8:
            plain, value, decimals = digits.short(word_at(start, limit), size, decimal)
            if plain:
                out[row] = digits.divided(value, decimals)
                continue
        plain, out[row] = digits.fraction(start, start + size, limit, decimal)
        if not plain:
            if not _is_null(start, size, limit, nulls):
                return IRREGULAR
            out[row], missing[row], count = np.nan, True, count + 1
    return count


@apart
def _texts(
    starts: Array, sizes: Array, limit: int, slots: Array, tag: int, spans: Array, known: int, room: int, out: Array
) -> int:
    """The number of values beyond the `known`, or `CROWDED` if that exceeds `room`.

    All columns share one hash table. An entry is two slots: a key, and the column's `tag` plus the code.
    """
    count, shift = known, 64 - low_zeros(len(slots) // 2)
    for row in range(len(starts)):
        start, size = starts[row], sizes[row]
        key = _key(start, start + size, limit)
        slot = 2 * shifted((key ^ tag << 8) * _MIXER, shift)
        while True:
            entry = slots[np.uint64(slot + 1)]
            code = entry & 0xFFFFFFFF
            if slots[np.uint64(slot)] == key and entry - code == tag:
                if key >= 0 or (spans[2 * code + 1] == size and _same(spans[2 * code], start, size, limit)):
                    break
            elif entry == 0:
                if count - known == room:
                    return CROWDED
                code, count = count, count + 1
                slots[slot], slots[slot + 1] = key, tag + code
                spans[2 * code], spans[2 * code + 1] = start, size
                break
            slot = (slot + 2) & (len(slots) - 1)
        out[row] = code
    return count - known


@kernel
def parse(
    data: Data,
    delimiter: int,
    quote: int,
    decimal: int,
    kinds: Longs,
    nulls: Longs,
    wholes: LongRows,
    fractions: FloatRows,
    missing: BoolRows,
    codes: IntRows,
    spans: LongRows,
    counts: Longs,
    slots: Longs,
    ends: Longs,
    cells: LongRows,
) -> int:
    """Returns the number of rows; or `IRREGULAR`; or `CROWDED`, if it needs more `slots`.

    Parameters
    ----------
    delimiter, quote, decimal
        The delimiter, the quote or -1, and the decimal sign.
    kinds, nulls
        How to read each column, and the `short_key` of each cell that is a missing value among numbers.
    wholes, fractions, missing
        Get a line for each column of numbers, of either kind. `missing` holds false.
    codes, spans
        Get a line for each column of text: each row's code, and each code's address and size in turn.
    counts
        Holds zeros, and gets each column's number of missing values or codes.
    slots, ends, cells
        Room to work in: zeros, a power of two of them; a row's ends and 66 more, at least; two lines as long.
    """
    at = address_of(data)
    limit, width, room = at + len(data), len(kinds), len(slots) // 4
    inside = held = done = unexplained = 0
    ends[0] = at - 1
    while at < limit:
        at, inside, held, special_bytes = _find_ends(at, limit, delimiter, quote, inside, ends, held)
        rows, unexplained, number, text = held // width, unexplained + special_bytes, 0, 0
        if done + rows > codes.shape[1]:
            return IRREGULAR
        starts, sizes = cells[0, :rows], cells[1, :rows]
        for column in range(width):
            special_bytes = _cut(ends, width, column, quote, starts, sizes)
            if special_bytes < 0:
                return IRREGULAR
            kind, count, unexplained = kinds[column], 0, unexplained - special_bytes
            if kind == WHOLE:
                count = _wholes(starts, sizes, limit, nulls, wholes[number, done:], missing[number, done:])
            elif kind == FRACTION:
                count = _fractions(
                    starts, sizes, limit, nulls, decimal, fractions[number, done:], missing[number, done:]
                )
            elif kind == TEXT:
                count = _texts(
                    starts,
                    sizes,
                    limit,
                    slots,
                    (column + 1) << 32,
                    spans[text],
                    counts[column],
                    room,
                    codes[text, done:],
                )
                room -= count
            if count < 0:
                return count
            counts[column] += count
            number, text = number + (kind < TEXT), text + (kind == TEXT)
        done, held = done + rows, held - rows * width
        for index in range(held + 1):
            ends[index] = ends[rows * width + index]
    return IRREGULAR if held or inside or unexplained else done


@kernel
def count(data: Data, byte: int) -> int:
    first, total = address_of(data), 0
    for at in range(first, first + len(data), 64):
        total += ones(matches_at(at, first + len(data), byte))
    return total


@kernel
def gather(spans: Longs, out: Bytes) -> int:
    """Put the texts of one line of `parse`'s spans end to end."""
    at = 0
    for index in range(0, len(spans), 2):
        start, size = spans[index], spans[index + 1]
        for byte in range(size):
            out[np.uint64(at + byte)] = byte_at(start + byte)
        at += size
    return at
