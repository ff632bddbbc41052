"""Where records begin and end, found with NumPy by the quoting rules that pyarrow and the `csv` module share.

A quote opens a cell only at the cell's start. So a run of quotes of even length never changes whether we are inside
a quoted cell; an odd run at the start of a cell flips that; and any other odd run leaves us outside, whatever came
before. That last fact lets a reader that starts in the middle of a file tell where it is.
"""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dz.core.schema import Array
from dz.sources.csv.options import MAX_COLUMNS, SPACES
from dz.sources.text_files.limits import MAX_ROW_BYTES
from dz.sources.text_files.problems import LineError

LF, CR, SPACE, BACKSLASH = b"\n\r \\"
SCAN_STEP = 1 << 18  # Passes over bytes go in steps that stay in the cache.

_NONE = np.empty(0, np.int64)


@dataclass(frozen=True)
class Dialect:
    """How a file divides and encloses its cells."""

    delimiter: str  # Empty for a file of one column.
    quote: str = '"'
    padded: bool = False  # Spaces around a delimiter are no part of a cell.
    escaped: bool = False  # A quote within quotes is written \".

    @property
    def separator(self) -> str:
        """The delimiter as one character. For none or several, this is a control character that text does not use."""
        return self.delimiter if len(self.delimiter) == 1 else "\x1f"

    def masked(self, data: bytes) -> bytes:
        """The same offsets, with the `separator` in place of each byte of a longer delimiter."""
        if len(self.delimiter) < 2:
            return data
        return data.replace(self.delimiter.encode(), self.separator.encode() * len(self.delimiter))

    def has_quotes(self, data: bytes) -> bool:
        return bool(self.quote) and self.quote.encode() in data


class Quotes(NamedTuple):
    edges: Array  # The quotes that open and close cells, in turn.
    stray: Array  # Closing quotes that more text follows.

    def encloses(self, positions: Array) -> Array:
        return np.asarray(self.edges.searchsorted(positions) % 2 == 1)

    def outside(self, positions: Array) -> Array:
        """Those of the positions that lie in no quoted cell."""
        return positions[~self.encloses(positions)] if len(self.edges) else positions


def view(data: bytes) -> Array:
    return np.frombuffer(data, np.uint8)


@functools.lru_cache(256)
def byte_table(signs: str) -> Array:
    """A table that tells for each byte whether it is one of these ASCII signs."""
    table = np.zeros(256, bool)
    table[list(signs.encode())] = True
    return table


def _runs(positions: Array) -> tuple[Array, Array]:
    """The first and last of each run of neighbours."""
    if not len(positions):
        return _NONE, _NONE
    breaks = np.diff(positions) != 1
    return positions[np.append(True, breaks)], positions[np.append(breaks, True)]


def _before(data: Array, positions: Array, byte: int) -> Array:
    """For each position, the nearest one to its left that does not hold `byte`; -1 if there is none."""
    before = positions - 1
    behind = (before >= 0) & (data[before] == byte)
    if behind.any():
        firsts, _ = _runs(np.flatnonzero(data == byte))
        before[behind] = firsts[firsts.searchsorted(before[behind], "right") - 1] - 1
    return before


def find_quotes(data: bytes, dialect: Dialect) -> Quotes:
    """The quoted cells of bytes that begin with a record."""
    if not dialect.has_quotes(data):
        return Quotes(_NONE, _NONE)
    array = view(dialect.masked(data))
    quotes = np.flatnonzero(array == ord(dialect.quote))
    if dialect.escaped:
        backslashes = quotes - _before(array, quotes, BACKSLASH) - 1
        quotes = quotes[backslashes % 2 == 0]
    signs = "\r\n \t" if dialect.delimiter == SPACES else f"\r\n{dialect.separator}"
    ends_cell, may_touch = byte_table(signs), byte_table(signs + dialect.quote)
    # In most files each quote opens or closes a cell in turn, if a doubled one is taken to close and open it again.
    beside = array.take(quotes[::2] - 1, mode="clip"), array.take(quotes[1::2] + 1, mode="clip")
    if not dialect.escaped and all(may_touch.take(side).all() for side in beside):
        return Quotes(quotes, _NONE)
    firsts, lasts = _runs(quotes)
    before = _before(array, firsts, SPACE) if dialect.padded else firsts - 1
    leading = (before < 0) | ends_cell[array[before]]
    odd = (lasts - firsts) % 2 == 0
    flips = np.cumsum(odd & leading, dtype=np.int32)
    flips_at_last_reset = np.maximum.accumulate(flips * (odd & ~leading))
    inside = (flips - flips_at_last_reset) % 2 == 1
    was_inside = np.append(False, inside)[:-1]
    closing = lasts[~inside & (was_inside | leading) & (lasts < len(array) - 1)]
    return Quotes(np.where(inside, firsts, lasts)[inside != was_inside], closing[~ends_cell[array[closing + 1]]])


def line_ends(data: bytes) -> Array:
    """The position of the last byte of each LF, CRLF and lone CR."""
    array = view(data)
    ends = array == LF
    if b"\r" in data:
        lone = array == CR
        lone[:-1] &= ~ends[1:]
        ends |= lone
    return np.flatnonzero(ends)


def count_lines(data: bytes) -> int:
    """The number of line ends."""
    array, count, returns = view(data), 0, b"\r" in data
    for at in range(0, len(array), SCAN_STEP):
        step = array[at : at + SCAN_STEP + 1]
        count += int(np.count_nonzero(step[:SCAN_STEP] == LF))
        if returns:
            count += int(np.count_nonzero((step[:-1] == CR) & (step[1:] != LF)))
    return count + data.endswith(b"\r")


class Records:
    """The records of some bytes, blank ones included."""

    def __init__(self, data: bytes, dialect: Dialect, quotes: Quotes | None = None) -> None:
        self.data, self.dialect = data, dialect
        self.quotes = find_quotes(data, dialect) if quotes is None else quotes
        every = line_ends(data)
        self.ends = self.quotes.outside(every) + 1  # After the line end.
        if len(data) > (self.ends[-1] if len(self.ends) else 0):
            self.ends = np.append(self.ends, len(data))
        self.starts = np.append(0, self.ends)[:-1]
        self.lines = every.searchsorted(self.starts)

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, index: int) -> bytes:
        return self.data[self.starts[index] : self.ends[index]].rstrip(b"\r\n")

    def holding(self, positions: Array) -> Array:
        return np.unique(self.ends.searchsorted(positions, "right"))

    @functools.cached_property
    def misquoted(self) -> set[int]:
        """Those in which text follows a closing quote."""
        return set(self.holding(self.quotes.stray).tolist())

    @functools.cached_property
    def empty(self) -> Array:
        return np.asarray(byte_table("\r\n")[view(self.data)[self.starts]])

    @functools.cached_property
    def widths(self) -> Array:
        """The number of cells in each, for bytes that have been through `normalized`."""
        delimiters = self.quotes.outside(np.flatnonzero(view(self.data) == ord(self.dialect.separator)))
        return np.diff(delimiters.searchsorted(self.ends), prepend=0) + 1

    @functools.cached_property
    def bare(self) -> Array:
        """Whether each has room for nothing but its delimiters."""
        after = np.minimum(self.starts + self.widths - 1, self.ends)
        at_line_end = byte_table("\r\n")[view(self.data).take(after, mode="clip")] & (self.ends - after <= 2)
        return np.asarray((after == self.ends) | at_line_end)


def whole_length(data: bytes, dialect: Dialect, *, final: bool = False) -> int:
    """The length of the complete records at the start. Unless the bytes are `final`, an LF may follow a last CR."""
    stop = len(data) - (data.endswith(b"\r") and not final)
    edges = find_quotes(data, dialect).edges
    if final and len(edges) % 2 == 0:
        return len(data)
    if len(edges):
        ends = Quotes(edges, _NONE).outside(line_ends(data))
        return int(ends[ends < stop].max(initial=-1)) + 1
    feed = data.rfind(b"\n", 0, stop)
    return max(feed, data.rfind(b"\r", feed + 1, stop)) + 1


def segments(chunks: Iterable[bytes], dialect: Dialect, beyond: Iterable[bytes] = ()) -> Iterator[bytes]:
    """The same bytes, cut between records. A last record that is still open is completed from `beyond`.

    A `LineError` from here is at the line that follows the last segment.
    """
    held = b""
    for chunk in chunks:
        held += chunk
        if cut := whole_length(held, dialect):
            yield from _within_limit(held[:cut], dialect)
            held = held[cut:]
        if len(held) > MAX_ROW_BYTES:
            raise too_long(held, dialect)
    if held.endswith(b"\r") and whole_length(held, dialect, final=True) == len(held):
        beyond = ()
    for chunk in beyond if held else ():
        held += chunk
        if whole_length(held, dialect):
            held = held[: Records(held, dialect).ends[0]]
            break
        if len(held) > MAX_ROW_BYTES:
            raise too_long(held, dialect)
    if whole_length(held, dialect, final=True) < len(held):
        what = "a quote opens a cell here, and the file ends before it is closed."
        advice = 'Mend the row, or pass quote="" if quotes are ordinary text in this file.'
        raise LineError.of(0, what, advice, quote="")
    if held:
        yield from _within_limit(held, dialect)


def _within_limit(data: bytes, dialect: Dialect) -> Iterator[bytes]:
    if len(data) > MAX_ROW_BYTES:
        records = Records(data, dialect)
        is_too_long = records.ends - records.starts > MAX_ROW_BYTES
        if is_too_long.any():
            first = int(is_too_long.argmax())
            if first:
                yield data[: records.starts[first]]
            raise too_long(records[first], dialect)
    yield data


def too_long(record: bytes, dialect: Dialect) -> LineError:
    what = f"the row is longer than {MAX_ROW_BYTES >> 20} MiB, the limit for a row and for a cell."
    if dialect.has_quotes(record) and count_lines(record) > 1:
        advice = 'A quote in it may never be closed: mend it, or pass quote="" if quotes are text.'
        return LineError.of(0, what, advice, quote="")
    return LineError.of(0, what, "Check that this is a CSV file, and keep values of that size in files of their own.")


def normalized(data: bytes, dialect: Dialect) -> bytes:
    """The same cells on the same lines, with no padding, escapes or long delimiters: what a plain parser reads."""
    if dialect.escaped:
        data = re.sub(rb'\\(["\\])', lambda match: b'""' if match[1] == b'"' else b"\\", data)
    if len(dialect.delimiter) > 1:
        return _with_short_delimiters(data, dialect)
    spaces = dialect.delimiter == SPACES
    if not data or not (spaces or dialect.padded):
        return data
    array = view(data)
    quotes = find_quotes(data, replace(dialect, escaped=False))
    firsts, lasts = _runs(quotes.outside(np.flatnonzero(byte_table(" \t" if spaces else " ")[array])))
    ends_cell = byte_table("\r\n" if spaces else f"\r\n{dialect.separator}")
    outer = (firsts == 0) | (lasts == len(array) - 1)
    outer |= ends_cell[array[firsts - 1]] | ends_cell[array.take(lasts + 1, mode="clip")]
    if spaces:
        array = array.copy()
        array[firsts] = SPACE
        firsts = firsts + ~outer
    else:
        firsts, lasts = firsts[outer], lasts[outer]
    steps = np.zeros(len(array) + 1, np.int8)
    steps[firsts] += 1
    steps[lasts + 1] -= 1
    return bytes(array[np.cumsum(steps[:-1], dtype=np.int8) == 0])


def _with_short_delimiters(data: bytes, dialect: Dialect) -> bytes:
    delimiter, separator = dialect.delimiter.encode(), dialect.separator.encode()
    bounds = [0, *find_quotes(data, replace(dialect, escaped=False)).edges.tolist(), len(data)]
    parts = [data[start:stop] for start, stop in itertools.pairwise(bounds)]
    parts[::2] = [unquoted.replace(delimiter, separator) for unquoted in parts[::2]]
    return b"".join(parts)


@functools.cache
def _cell_pattern(separator: str, quote: str) -> re.Pattern[str]:
    """A quoted cell or else a bare one, and the delimiter after it."""
    padding = "" if separator == SPACES else " *+"
    separator, quote = re.escape(separator), re.escape(quote)
    return re.compile(rf"(?:{quote}((?:[^{quote}]++|{quote}{quote})*+){quote}{padding}|([^{separator}]*+)){separator}")


def split(record: str, dialect: Dialect) -> list[str]:
    """The cells of one normalized record, up to one more than the limit.

    A cell such as `"Big" Jim`, which only starts with a quote, stays whole.
    """
    quote = dialect.quote
    if not quote or quote not in record:
        return record.split(dialect.separator, MAX_COLUMNS)
    found = itertools.islice(
        _cell_pattern(dialect.separator, quote).finditer(record + dialect.separator), MAX_COLUMNS + 1
    )
    return [cell[2] if cell[1] is None else cell[1].replace(quote * 2, quote) for cell in found]


def join(cells: list[str], dialect: Dialect) -> str:
    """The record that `split` reads as these cells."""
    quote = dialect.quote
    return dialect.separator.join(quote + cell.replace(quote, quote * 2) + quote if quote else cell for cell in cells)
