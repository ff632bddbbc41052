"""The codec `row-lz4`: Blosc chunks in which every row is an LZ4 block of its own. Any Blosc reader decodes them.

A field of one-hots is nearly all zeros, and where the rest lies is known from its packed rows. So its LZ4 is written
down directly, with no dense matrix and no search for matches. And since rows do not depend on each other, the loader
shuffles them while they are small, and decodes a batch straight into its array.

A *record* is a row as Blosc keeps a block: its length as an int32, and then LZ4 *sequences*. A sequence is a token,
some literal bytes, and a match, which here always repeats the zero byte before it. A length from 15 up goes on after
its half of the token in bytes of 255 and a remainder. A block's last 5 bytes must be literals, and its last match must
begin 12 bytes before its end.
"""

import functools
import struct
from collections.abc import Sequence

import numpy as np
from numcodecs import blosc

from dz.core.kernels.calling import LoadedKernels
from dz.core.kernels.library import KernelLibrary
from dz.core.schema import Array, Batch
from dz.steps.expressions import Expansion
from dz.storage import Buffer
from dz.store import ranges

LIBRARY = KernelLibrary("dz.store.lz4_kernel")
_SPARE_BYTES = 16  # That the kernel may write past the last record.
_HEADER = struct.Struct("<4B3i")
_FLAGS = 0x20 | 0x10  # LZ4, with blocks that are not split into byte planes.
LARGEST_ROW = 16 << 20
_LARGEST_FRAME = 1 << 30
_PIECE_ITEMS = 1 << 17
COMPILED_ITEMS = 2_000_000  # From here on, the kernel saves more time than it takes to load.
_LONE_BYTES = 16
_LONE_ZEROS = 4 + 15 + 255 * (_LONE_BYTES - 6)  # The shortest match whose sequence takes more.


def record_bytes(expansion: Expansion) -> int:
    """The most that a record can take; 0 if the field is not sparse enough for this codec."""
    row, dense = expansion.type.row_bytes, 4 * expansion.dense_width * expansion.depth
    items = expansion.depth * (len(expansion.hot) + len(expansion.runs))
    most = 32 + 8 * items + dense + row // 255
    suits = expansion.hot and not (expansion.products or expansion.bits) and expansion.type.dtype == np.float32
    return most if suits and 3 * most <= row <= LARGEST_ROW else 0


class Encoder:
    """A row is *items* with zeros between them: its start, each run of plain values, each 1.0, and its end.

    Most sequences hold a *lone* 1.0, and depend only on the zeros after it, so they are looked up. The others are
    worked out. `rows` is the size of the whole job.
    """

    def __init__(self, expansion: Expansion, rows: int = 0) -> None:
        self.row, self.runs = expansion.type.row_bytes, expansion.runs
        # 1.0 is the bytes 00 00 80 3F, of which the last two are the item.
        line = [(4 * at + 2, 2) for _, at in expansion.hot] + [(4 * at, 4 * width) for at, _, width in self.runs]
        lines = 4 * expansion.width * np.arange(expansion.depth)[:, None]
        starts = lines + [start for start, _ in line]
        order = starts.argsort(axis=None)
        start = [0] if starts.min() else []  # A run that begins the row is its start too.
        self.starts = np.array([*start, *starts.flat[order], self.row], np.int32)
        self.lengths = np.array([*start, *np.tile([length for _, length in line], len(lines))[order], 0], np.int32)
        items = (order.argsort() + len(start)).reshape(starts.shape)
        self.hot_items, self.run_items = items[:, : len(expansion.hot)].ravel(), items[:, len(expansion.hot) :]
        self.hot_offsets = np.repeat(lines.ravel() + 2, len(expansion.hot)).astype(np.int32)
        self.most = record_bytes(expansion)
        self.kernels = LIBRARY.load_if_compiled() if rows * len(self.starts) >= COMPILED_ITEMS else None
        self.piece_rows = max(1, min(_PIECE_ITEMS // len(self.starts), (16 << 20) // self.most))

    def encode(self, packed: Batch) -> tuple[Array, Array]:
        """The records of up to `piece_rows` packed rows, end to end, and the length of each."""
        return self._by_kernel(self.kernels, packed) if self.kernels else self._by_numpy(packed)

    @functools.cached_property
    def _items(self) -> Array:
        items = np.zeros((len(self.starts), 4), np.int32)
        items[:, 0], items[:, 1] = self.starts, self.lengths
        items[self.hot_items, 2], items[self.hot_items, 3] = np.arange(len(self.hot_items)), self.hot_offsets
        lengths = self.lengths[runs := self.run_items.ravel()]
        items[runs, 2] = np.cumsum(lengths) - lengths
        return items

    def _by_kernel(self, kernels: LoadedKernels, packed: Batch) -> tuple[Array, Array]:
        rows = len(packed["hot"])
        hot = packed["hot"].reshape(rows, -1).astype(np.int32, "C")
        dense = np.ascontiguousarray(packed.get("dense", ()), np.float32).reshape(rows, -1).view(np.uint8)
        out, sizes = np.empty(rows * self.most + _SPARE_BYTES, np.uint8), np.empty(rows, np.int64)
        return out[: kernels["encode"](self._items, hot, dense, np.empty_like(self.starts), out, sizes)], sizes

    def _by_numpy(self, packed: Batch) -> tuple[Array, Array]:
        rows, row, items = len(packed["hot"]), self.row, len(self.starts)
        hot = packed["hot"].reshape(rows, -1).astype(np.int32)
        known = hot >= 0 if hot.min() < 0 else None
        hot *= 4
        hot += self.hot_offsets
        starts, ones = np.tile(self.starts, (rows, 1)), np.tile(self.lengths == 2, (rows, 1))
        if known is not None:
            hot, ones[:, self.hot_items] = np.where(known, hot, self.starts[self.hot_items]), known
        starts[:, self.hot_items] = hot

        # Literals end one zero after an item, if the zeros up to the next item are enough for a match.
        stops = starts + (self.lengths + 1)
        stops[:, -1] = row
        begins, stops, ones = np.minimum(starts, row - 5).ravel(), stops.ravel(), ones.ravel()
        zeros = np.zeros(len(stops), np.int32)
        np.subtract(begins[1:], stops[:-1], out=zeros[:-1])
        closes = (stops <= row - 12) & (zeros >= 4)
        closes[items - 1 :: items] = True
        lone = ones & closes & (zeros < _LONE_ZEROS)
        lone[1:] &= closes[:-1]
        others = np.flatnonzero(~lone)

        closes = closes.take(others)
        closing = np.flatnonzero(closes)
        firsts, lasts = others.take(np.concatenate([[0], closing[:-1] + 1])), others.take(closing)
        begin, stop = begins.take(firsts), stops.take(lasts)
        inner = stop != row
        literals, match = stop - begin, (zeros.take(lasts) - 4) * inner
        literal_more, match_more = (literals + 240) // 255, (match + 240) // 255
        after = (match_more + 2) * inner

        words, word_sizes = _lone_sequences()
        kinds = (zeros * lone).astype(np.intp)
        sizes = word_sizes.take(kinds)
        sizes[lasts] = literal_more + literals + after + (begin == 0) * np.int32(4) + 1
        ends = np.cumsum(sizes)
        out = np.zeros(ends[-1] + words.itemsize, np.uint8)
        # They are written in order, so each covers the padding of the one before.
        _windows(out, words.itemsize)[ends - sizes] = words.take(kinds)

        # A row's last sequence has no match: what is written for one falls on the next row's length, which comes last.
        offsets = ends.take(lasts) - after
        literal_at = offsets - literals
        tokens = literal_at - (literal_more + 1)
        out[tokens] = (np.minimum(literals, 15) << 4 | np.minimum(match, 15)).astype(np.uint8)
        out[offsets] = 1
        _write_more(out, tokens + 1, literals, literal_more)
        _write_more(out, offsets + 2, match, match_more)
        places = sizes  # Its memory serves again.
        places[others] = np.repeat(literal_at - begin, np.diff(closing, prepend=-1)) + starts.take(others)
        ones = places.take(np.flatnonzero(ones & ~lone))
        out[ones] = 0x80
        out[1:][ones] = 0x3F
        for run, (_, first, width) in zip(self.run_items.T, self.runs, strict=True):
            values = np.ascontiguousarray(packed["dense"][:, :, first : first + width]).view(f"V{4 * width}")
            _windows(out, 4 * width)[places.reshape(rows, items)[:, run].ravel()] = values.ravel()
        row_ends = ends[items - 1 :: items]
        sizes = np.diff(row_ends, prepend=0)
        _windows(out, 4)[row_ends - sizes] = (sizes - 4).astype("<i4").view("V4")
        return out[: ends[-1]], sizes

    def zeros(self, rows: int) -> tuple[Array, Array]:
        """The records that pad a last chunk."""
        shape = (1, len(self.run_items))
        dense = np.zeros((*shape, sum(width for *_, width in self.runs)), np.float32)
        data, sizes = self.encode({"hot": np.full((1, len(self.hot_items)), -1), "dense": dense})
        return np.tile(data, rows), np.tile(sizes, rows)


@functools.cache
def _lone_sequences() -> tuple[Array, Array]:
    """By the zeros that its match makes: a lone 1.0's sequence, padded, and its size. Below 4 it is empty."""
    match = np.arange(_LONE_ZEROS) - 4
    more, words = (match + 240) // 255, np.zeros((_LONE_ZEROS, _LONE_BYTES), np.uint8)
    words[4:, 0], words[4:, 1:6] = 3 << 4 | np.minimum(match[4:], 15), (0x80, 0x3F, 0, 1, 0)
    _write_more(words.reshape(-1), np.arange(6, words.size, _LONE_BYTES), match, more)
    return words.view(f"V{_LONE_BYTES}").ravel(), (6 + more) * (match >= 0)


def _write_more(out: Array, at: Array, lengths: Array, counts: Array) -> None:
    """The bytes that carry on each length from 15 up."""
    some = np.flatnonzero(counts > 0)
    at, full = at.take(some), counts.take(some) - 1
    out[at + full] = (lengths.take(some) - 15 - 255 * full).astype(np.uint8)
    if len(long := np.flatnonzero(full > 0)):
        out[ranges.expand(at.take(long), full.take(long))] = 255


def _header(rows: int, row_bytes: int, size: int) -> bytes:
    return _HEADER.pack(2, 1, _FLAGS, 4, rows * row_bytes, row_bytes, size)


def chunks(data: Array, sizes: Array, rows: int, row_bytes: int) -> list[bytes]:
    """Records as chunks of `rows` each, less their checksums."""
    sizes, head = sizes.reshape(-1, rows), _HEADER.size + 4 * rows
    ends = np.cumsum(sizes, axis=1)
    tables, view, at, made = (ends - sizes + head).astype("<i4"), data.data, 0, []
    for table, size in zip(tables, ends[:, -1].tolist(), strict=True):
        made.append(b"".join([_header(rows, row_bytes, head + size), table, view[at : at + size]]))
        at += size
    return made


def first_records(chunk: Buffer, rows: int) -> tuple[Array, Array]:
    """As `encode` gave them, for fewer rows than the chunk has."""
    starts = np.frombuffer(chunk, "<i4", rows + 1, _HEADER.size)
    return np.frombuffer(chunk, np.uint8)[starts[0] : starts[-1]], np.diff(starts).astype(np.intp)


def spread(found: Sequence[Buffer], rows: int, width: int) -> Array:
    """The records of checked chunks in an array of `(chunks, rows, width)`. What follows a record does not matter."""
    data = np.frombuffer(b"".join([*found, bytes(width)]), np.uint8)
    bases = np.cumsum([0, *map(len, found[:-1])])
    starts = _windows(data, 4 * rows)[bases + _HEADER.size].view("<i4").reshape(-1, rows) + bases[:, None]
    records: Array = _windows(data, width)[starts.ravel()].view(np.uint8).reshape(-1, rows, width)
    return records


def _windows(data: Array, width: int) -> Array:
    """An item of `width` bytes at every offset, so that one index moves them all."""
    return np.ndarray(len(data) - width + 1, f"V{width}", data, 0, (1,))


def inflate(records: Array, picks: Array, out: Array) -> None:
    """Decode these rows of `records` into the contiguous `out`, as one Blosc frame."""
    width, row_bytes = records.shape[1], out[:1].nbytes
    for start in range(0, len(picks), step := max(1, _LARGEST_FRAME // max(1, row_bytes))):
        rows = len(some := picks[start : start + step])
        head = _HEADER.size + 4 * rows
        frame = np.empty(head + rows * width, np.uint8)
        frame.data[: _HEADER.size] = _header(rows, row_bytes, len(frame))
        frame[_HEADER.size : head].view("<i4")[:] = np.arange(head, len(frame), width)
        records.take(some, 0, frame[head:].reshape(rows, width), "clip")
        blosc.decompress(frame, out[start : start + rows].reshape(-1).view(np.uint8))
