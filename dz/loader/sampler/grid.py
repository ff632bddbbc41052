"""The sizes that an order is built from. They follow from the stored rows alone.

Saved states rest on every number and every rounding here. `order` explains extents and pools.
"""

from dataclasses import dataclass, replace

from dz.core.schema import Field
from dz.core.units import ceil_div
from dz.moved import renaming_attributes
from dz.store.layout import ROW_STARTS, ArraySpec, Layout, power_of_two
from dz.store.manifest import ArrayRecord, SplitRecord

EXTENT_BYTES = 1 << 20  # As stored: one request.
POOL_EXTENTS = 128
POOL_BYTES = 192 << 20
BUFFER_CHUNKS = 256
BUFFER_BYTES = 64 << 20
BUFFER_ROWS = 1 << 18  # More narrow rows than this mix no better, and take longer to permute.
SOURCE_CHUNK_BYTES = 256 << 10

_FEWEST_DIVIDED = 4  # Extents in the pool of a virtual rank, and chunks in its buffer.
ROW_NUMBER_BYTES = 24  # The numbers that place a row.
_OBJECT_BYTES = 64  # A Python object and its pointer, without its content.


@dataclass(frozen=True)
class Grid:
    """The sizes that suit one dataset.

    Attributes
    ----------
    chunk_rows
        The rows that are decoded together: in a store, those of the shortest chunks.
    extent_chunks
        The chunks in an extent. A power of two.
    pool_extents
        The extents that are read from at one time.
    buffer_rows
        The most rows in a shuffle buffer.
    """

    rows: int
    chunk_rows: int
    extent_chunks: int
    pool_extents: int
    buffer_rows: int

    __setstate__ = renaming_attributes(
        piece_rows="chunk_rows", run_pieces="extent_chunks", pool_runs="pool_extents", window_rows="buffer_rows"
    )

    def divided(self, virtual_ranks: int) -> "Grid":
        """For each of so many ranks, so that one process can read for all of them in about the memory of one."""
        extents = max(self.pool_extents // virtual_ranks, min(self.pool_extents, _FEWEST_DIVIDED))
        rows = max(self.buffer_rows // virtual_ranks, min(self.buffer_rows, _FEWEST_DIVIDED * self.chunk_rows))
        return replace(self, pool_extents=extents, buffer_rows=rows)


def row_bytes_in_memory(field: Field, content_bytes: int = 16) -> int:
    """What a row takes in a batch. `content_bytes` is what its objects hold, if its size varies."""
    return field.row_bytes if field.column_type.fixed_size else field.size * _OBJECT_BYTES + content_bytes


def mean_row_bytes(spec: ArraySpec, record: ArrayRecord, rows: int) -> int:
    """`row_bytes_in_memory` for a stored array, whose content is judged from its stored size."""
    compression = 1 if spec.codec == "raw" else 4
    return row_bytes_in_memory(spec.field, record.nbytes * compression // max(rows, spec.chunk_rows))


def source_grid(rows: int, row_bytes: int, band_rows: int) -> Grid:
    """For rows straight from a source, which decodes `band_rows` of them together."""
    chunk_rows = band_rows * max(1, SOURCE_CHUNK_BYTES // (band_rows * row_bytes))
    buffer_chunks, buffer_rows = _buffer_size(rows, chunk_rows, row_bytes)
    return Grid(rows, chunk_rows, 1, min(POOL_EXTENTS, buffer_chunks), buffer_rows)


def store_grid(layout: Layout, split: SplitRecord, span: int | None) -> Grid:
    """For a split. With a row mapping, each of its rows is made from `span` stored ones."""
    rows, stored_rows = len(split), max(1, split.rows)
    pairs = zip(layout.arrays, split.arrays, strict=True)
    arrays = [(spec, record) for spec, record in pairs if spec.slot != ROW_STARTS]
    stored_bytes = max(1, sum(record.nbytes for _, record in arrays))
    row_bytes = sum(mean_row_bytes(spec, record, stored_rows) for spec, record in arrays)
    chunk_rows = min(spec.chunk_rows for spec, _ in arrays)
    if span:
        chunk_rows = max(chunk_rows, 2 * power_of_two(span))

    def fetched(extent_rows: int) -> int:
        """The bytes that an epoch reads if each extent fetches its own chunks, times the rows in an extent."""
        return sum(max(spec.chunk_rows, extent_rows) * record.nbytes for spec, record in arrays)

    extent_chunks = min(BUFFER_CHUNKS, power_of_two(3 * EXTENT_BYTES * stored_rows // (2 * chunk_rows * stored_bytes)))
    # Longer chunks of narrow arrays are shared by several extents, which may add a tenth to what is read.
    while 10 * fetched(extent_chunks * chunk_rows) > 11 * extent_chunks * chunk_rows * stored_bytes:
        extent_chunks *= 2
    most_extents = max(8, POOL_BYTES * stored_rows // max(1, fetched(chunk_rows)))
    if span:
        # A chunk is then the rows that start in a stored one, and it needs the stored rows to the end of its last.
        starts = max(1, chunk_rows * rows // stored_rows)
        needed_rows = min(chunk_rows + span, starts * span)
        row_bytes, chunk_rows = ceil_div((row_bytes + 8) * needed_rows, starts), starts
    buffer_chunks, buffer_rows = _buffer_size(rows, chunk_rows, row_bytes)
    return Grid(rows, chunk_rows, extent_chunks, min(POOL_EXTENTS, buffer_chunks, most_extents), buffer_rows)


def _buffer_size(rows: int, chunk_rows: int, row_bytes: int) -> tuple[int, int]:
    """The chunks and the rows in a shuffle buffer."""
    if chunk_rows == 1:
        return BUFFER_CHUNKS, BUFFER_CHUNKS  # Such rows are read straight into their batch, so no buffer is held.
    fit = BUFFER_BYTES // (chunk_rows * (row_bytes + ROW_NUMBER_BYTES))
    chunks = min(BUFFER_CHUNKS, fit, max(BUFFER_CHUNKS // 4, BUFFER_ROWS // chunk_rows))
    chunks = max(2, chunks, min(BUFFER_CHUNKS // 8, 2 * fit))
    all_rows_fit = rows <= fit * chunk_rows
    return chunks, max(chunks * chunk_rows, rows if all_rows_fit else 0)
