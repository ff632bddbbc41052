"""Parsing a segment of a CSV file in which every row is regular.

First the ends of some thousand cells are found, 64 bytes at a time. Then each column of those rows is converted in a
loop of its own, while they are still in the cache. Cells of up to eight bytes take a loop with no branch, which the
compiler makes vector code of, and another loop takes what is left. Places are addresses, and the data ends with a line
feed.

Quotes are taken to open and close in turn, which is right only if each stands at the edge of a cell. So all quotes and
line ends are counted, and the segment is regular if the edges of its cells explain every one of them.
"""

import numpy as np

from dz.core.kernels.intrinsics import (
    Data,
    FloatRows,
    LongRows,
    Longs,
    address_of,
    apart,
    byte_at,
    inlined,
    low_zeros,
    matches_at,
    ones,
    word_at,
)
from dz.core.schema import Array
from dz.sources.csv.kernels import FRACTION, IRREGULAR, TEXT, UNUSED, WHOLE, digits, texts

_MISSING_WHOLE = -(2**63)
_LF, _CR = b"\n\r"


@inlined
def _is_null(word: int, size: int, nulls: Array) -> bool:
    key, found = texts.key_of(word, size, 0), False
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
def _load(starts: Array, limit: int, words: Array) -> None:
    for row in range(len(starts)):
        words[row] = word_at(starts[row], limit)


@apart
def _wholes(starts: Array, sizes: Array, words: Array, limit: int, nulls: Array, out: Array) -> int:
    """The number of missing values, or `IRREGULAR`. The size of a cell that is done becomes 0."""
    count = undone = 0
    for row in range(len(starts)):
        size = sizes[row]
        plain, value = digits.short_whole(words[row], size)
        out[row] = value if size else _MISSING_WHOLE
        count += size == 0
        sizes[row] = size = 0 if plain & (size <= 8) else size
        undone |= size
    for row in range(len(starts) if undone else 0):
        if sizes[row]:
            plain, out[row] = digits.whole(starts[row], starts[row] + sizes[row], limit)
            if not plain:
                if not _is_null(words[row], sizes[row], nulls):
                    return IRREGULAR
                out[row], count = _MISSING_WHOLE, count + 1
    return count


@apart
def _fractions(starts: Array, sizes: Array, words: Array, limit: int, nulls: Array, decimal: int, out: Array) -> int:
    count = undone = 0
    for row in range(len(starts)):
        size = sizes[row]
        plain, number = digits.short_fraction(words[row], size, decimal)
        out[row] = number if size else np.nan
        count += size == 0
        sizes[row] = size = 0 if plain & (size <= 8) else size
        undone |= size
    for row in range(len(starts) if undone else 0):
        if sizes[row]:
            plain, out[row] = digits.fraction(starts[row], starts[row] + sizes[row], limit, decimal)
            if not plain:
                if not _is_null(words[row], sizes[row], nulls):
                    return IRREGULAR
                out[row], count = np.nan, count + 1
    return count


@apart
def _keys(starts: Array, sizes: Array, words: Array, first: int, out: Array) -> None:
    for row in range(len(starts)):
        out[row] = texts.key_of(words[row], sizes[row], starts[row] - first)


def parse(
    data: Data,
    delimiter: int,
    quote: int,
    decimal: int,
    kinds: Longs,
    lines: Longs,
    nulls: Longs,
    wholes: LongRows,
    fractions: FloatRows,
    counts: Longs,
    ends: Longs,
    cells: LongRows,
) -> int:
    """Returns the number of rows, or `IRREGULAR`.

    Parameters
    ----------
    delimiter, quote, decimal
        The delimiter, the quote or -1, and the decimal sign.
    kinds, lines
        How to read each column, and which line of the output is its. A column of numbers that has another cell
        becomes `UNUSED`.
    nulls
        The `short_key` of each cell that is a missing value among numbers.
    wholes, fractions
        The output: one array, as both types. Text is given as keys (see `texts`), and a missing number as the least
        int64 or NaN.
    counts
        Holds zeros, and gets each column's number of missing values.
    ends, cells
        Room to work in: a row's ends and 66 more, at least; three lines as long.
    """
    at = first = address_of(data)
    limit, width = at + len(data), len(kinds)
    inside = held = done = unexplained = 0
    ends[0] = at - 1
    while at < limit:
        at, inside, held, special_bytes = _find_ends(at, limit, delimiter, quote, inside, ends, held)
        rows, unexplained = held // width, unexplained + special_bytes
        if done + rows > wholes.shape[1]:
            return IRREGULAR
        starts, sizes, words = cells[0, :rows], cells[1, :rows], cells[2, :rows]
        for column in range(width):
            special_bytes = _cut(ends, width, column, quote, starts, sizes)
            if special_bytes < 0:
                return IRREGULAR
            kind, line, count, unexplained = kinds[column], lines[column], 0, unexplained - special_bytes
            if kind != UNUSED:
                _load(starts, limit, words)
            if kind == WHOLE:
                count = _wholes(starts, sizes, words, limit, nulls, wholes[line, done:])
            elif kind == FRACTION:
                count = _fractions(starts, sizes, words, limit, nulls, decimal, fractions[line, done:])
            elif kind == TEXT:
                _keys(starts, sizes, words, first, wholes[line, done:])
            if count == IRREGULAR:
                kinds[column] = UNUSED
            counts[column] += count
        done, held = done + rows, held - rows * width
        for index in range(held + 1):
            ends[index] = ends[rows * width + index]
    return IRREGULAR if held or inside or unexplained else done


def count(data: Data, byte: int) -> int:
    first, total = address_of(data), 0
    for at in range(first, first + len(data), 64):
        total += ones(matches_at(at, first + len(data), byte))
    return total


KERNELS = (parse, count)
