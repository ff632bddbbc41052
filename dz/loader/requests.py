"""The second stage: from rows to read requests. No I/O."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dz.core.schema import Array
from dz.core.units import ceil_div
from dz.loader import list_rows
from dz.loader.sampler import grid as grids
from dz.loader.sampler.grid import Grid
from dz.store import layout as layouts
from dz.store import ranges
from dz.store.layout import ROW_STARTS, Layout, power_of_two
from dz.store.manifest import SplitRecord

# Enough that the calls around a read cost little. It stays in the processor's cache, and is under two usual chunks.
_LOCAL_REQUEST_BYTES = 360 << 10
_SMALL_ARRAY_BYTES = 16 << 20
_CHUNK_OVERHEAD_BYTES = 200  # What holding a chunk costs besides its bytes.


class ReadRequest(NamedTuple):
    """The chunks from `first` up to `last` of the array that holds `slot`."""

    slot: str
    first: int
    last: int


@dataclass(frozen=True)
class ArrayCosts:
    """What the rows of one stored array take, by which its requests are sized.

    Attributes
    ----------
    number
        Its place in the layout.
    row_bytes
        Of a row in a shuffle buffer; where rows vary, of the longest that the layout allows for.
    stored_bytes
        Of a chunk in storage.
    is_shared
        Whether a chunk serves several shuffle buffers, since it is longer than the shortest array's.
    decode_early
        Whether chunks are decoded as they arrive, and held so: those that are shared, and those in `row-lz4`, whose
        rows stay compressed one by one.
    block_chunks
        The chunks in a request if memory is ample, and in an entry of the disk cache. A power of two.
    """

    number: int
    slot: str
    rows: int
    chunk_rows: int
    row_bytes: int
    stored_bytes: int
    is_shared: bool
    decode_early: bool
    block_chunks: int

    @property
    def chunks(self) -> int:
        return ceil_div(self.rows, self.chunk_rows)

    @property
    def decoded_bytes(self) -> int:
        return self.chunk_rows * self.row_bytes

    @property
    def held_bytes(self) -> int:
        """Of a chunk that an epoch holds between its request and its use."""
        return self.reply_bytes(self.decode_early)

    def reply_bytes(self, decoded: bool) -> int:
        return _CHUNK_OVERHEAD_BYTES + (self.decoded_bytes if decoded else self.stored_bytes)


def array_costs(layout: Layout, split: SplitRecord, grid: Grid) -> Iterator[ArrayCosts]:
    shortest = min(spec.chunk_rows for spec in layout.arrays if spec.slot != ROW_STARTS)
    split_bytes = sum(record.nbytes for record in split.arrays)
    varying_arrays = sum(not spec.field.column_type.fixed_size for spec in layout.arrays)
    for number, (spec, record) in enumerate(zip(layout.arrays, split.arrays, strict=True)):
        row_bytes = spec.record_bytes or grids.mean_row_bytes(spec, record, split.rows)
        if not spec.field.column_type.fixed_size:
            # The mean says nothing of a stretch of long rows, but chunks were sized for those: the shortest chunks
            # of all arrays together to about CHUNK_BYTES, and a longer one to a quarter of it.
            chunk_bytes = max(3 * layouts.CHUNK_BYTES // (2 * varying_arrays), layouts.CHUNK_BYTES // 4)
            row_bytes = max(row_bytes, grids.row_bytes_in_memory(spec.field, chunk_bytes // spec.chunk_rows))
            row_bytes += list_rows.ROW_OVERHEAD_BYTES if spec.field.is_list else 0
        stored_bytes = record.nbytes // max(1, ceil_div(split.rows, spec.chunk_rows))
        is_shared = spec.chunk_rows > shortest
        decode_early = is_shared or bool(spec.record_bytes)
        extent_chunks = max(1, shortest * grid.extent_chunks // spec.chunk_rows)
        costs = ArrayCosts(
            number,
            spec.slot,
            split.rows,
            spec.chunk_rows,
            row_bytes,
            stored_bytes,
            is_shared,
            decode_early,
            extent_chunks,
        )
        # Requests need not stop where extents do if all of the array can be kept, as a label beside wide features
        # can, or if all of it is needed at once, since the store is a single pool.
        is_small = costs.held_bytes * costs.chunks <= _SMALL_ARRAY_BYTES and 32 * record.nbytes <= split_bytes
        if is_small or 2 * split_bytes <= 3 * grids.POOL_EXTENTS * grids.EXTENT_BYTES:
            full_request = power_of_two(3 * grids.EXTENT_BYTES // (2 * costs.held_bytes))
            costs = replace(costs, block_chunks=max(extent_chunks, full_request))
        yield costs


def request_chunks(arrays: Sequence[ArrayCosts], pool_extents: int, cache_bytes: int, local: bool) -> dict[str, int]:
    """The chunks in a request for each array: so few that one request for every extent of a pool can be kept."""
    most_bytes = _LOCAL_REQUEST_BYTES if local else max(array.block_chunks * array.held_bytes for array in arrays)
    while True:
        sizes = {array.slot: min(array.block_chunks, power_of_two(most_bytes // array.held_bytes)) for array in arrays}
        if pool_bytes(arrays, sizes, pool_extents) <= cache_bytes or max(sizes.values()) == 1:
            return sizes
        most_bytes //= 2


def pool_bytes(arrays: Sequence[ArrayCosts], sizes: Mapping[str, int], pool_extents: int) -> int:
    """What the replies for one pool take, if requests have these sizes; but for those that are used up at once."""
    kept = (array for array in arrays if sizes[array.slot] > 1 or array.decode_early)
    return sum(min(pool_extents * sizes[array.slot], array.chunks) * array.held_bytes for array in kept)


def task_slices(rows: Array, chunk_rows: int, chunks: int) -> list[slice]:
    """`rows` cut into stretches that each touch this many chunks, at most."""
    numbers = rows // chunk_rows
    edges = (np.flatnonzero(numbers[1:] != numbers[:-1]) + 1)[chunks - 1 :: chunks]
    return [slice(start, stop) for start, stop in itertools.pairwise([0, *edges.tolist(), len(rows)])]


def blocks(rows: Array, block_rows: int) -> list[tuple[int, int, int]]:
    """For each stretch of rows in one aligned block: the block's number, and where the stretch starts and stops."""
    # `block_rows` is a power of two, and dividing is several times as slow.
    return list(ranges.groups(rows >> (block_rows.bit_length() - 1)))


def aligned_requests(
    array: ArrayCosts, stretches: Sequence[tuple[int, int, int]], chunks: int
) -> list[tuple[ReadRequest, int, int]]:
    """Requests for whole `blocks` of this many chunks, whose other rows an epoch needs soon; each with its stretch."""
    slot, end = array.slot, array.chunks
    return [
        (ReadRequest(slot, block * chunks, min((block + 1) * chunks, end)), start, stop)
        for block, start, stop in stretches
    ]


def exact_requests(array: ArrayCosts, rows: Array, most_chunks: int) -> list[tuple[ReadRequest, int, int]]:
    """Requests for only the chunks of these rising rows, neighbours together; each with its stretch of `rows`."""
    found: list[tuple[ReadRequest, int, int]] = []
    for chunk, start, stop in blocks(rows, array.chunk_rows):
        first = chunk
        if found and found[-1][0].last == chunk and chunk % max(1, most_chunks):
            (_, first, _), start, _ = found.pop()
        found.append((ReadRequest(array.slot, first, chunk + 1), start, stop))
    return found
