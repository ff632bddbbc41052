"""The sizes that an order is built from. They follow from the stored rows alone, and saved states rest on them."""

from dz.core.schema import Field, row_bytes
from dz.loader.order import Grid
from dz.store.layout import ArraySpec, power_of_two
from dz.store.manifest import WINDOW_START, ArrayRecord
from dz.store.reader import Projection, Reader, SourceReader, StoreReader

RUN_BYTES = 1 << 20  # Stored: one request.
POOL_RUNS = 128
POOL_BYTES = 192 << 20
WINDOW_PIECES = 256
WINDOW_BYTES = 64 << 20
WINDOW_ROWS = 1 << 18  # More narrow rows than this mix no better, and take longer to permute.
SOURCE_PIECE_BYTES = 256 << 10

_INDEX_BYTES = 24  # What the numbers that place a row weigh.
_TEXT_BYTES = 64  # A Python string and its pointer, without the characters.


def weight(field: Field, stored_characters: int = 16) -> int:
    """What a row weighs in memory."""
    return field.size * _TEXT_BYTES + stored_characters if field.is_text else field.row_bytes


def stored_weight(spec: ArraySpec, record: ArrayRecord, rows: int) -> int:
    """What a row of a stored array weighs in memory. Text is judged from its stored size."""
    return weight(spec.field, record.nbytes * (1 if spec.codec == "raw" else 4) // max(rows, spec.chunk_rows))


def grid_of(reader: Reader) -> Grid:
    if isinstance(reader, StoreReader):
        return _store_grid(reader)
    row = row_bytes({slot: reader.stored[slot] for slot in Projection.of(reader.reading, reader.fields).stored})
    band = reader.rows.band_rows() if isinstance(reader, SourceReader) else 1
    piece = band * max(1, SOURCE_PIECE_BYTES // (band * row))
    pieces, window = _window(len(reader), piece, row)
    return Grid(len(reader), piece, 1, min(POOL_RUNS, pieces), window)


def _store_grid(reader: StoreReader) -> Grid:
    rows, windows = max(1, reader.split.rows), reader.reading.windows
    arrays = [a for a in zip(reader.layout.arrays, reader.split.arrays, strict=True) if a[0].slot != WINDOW_START]
    stored = max(1, sum(record.nbytes for _, record in arrays))
    row = sum(stored_weight(spec, record, rows) for spec, record in arrays)
    piece = min(spec.chunk_rows for spec, _ in arrays)
    if windows:
        piece = max(piece, 2 * power_of_two(windows.span))

    def fetched(run_rows: int) -> int:
        """The bytes that an epoch reads if each run fetches its own chunks, times the rows in a run."""
        return sum(max(spec.chunk_rows, run_rows) * record.nbytes for spec, record in arrays)

    run = min(WINDOW_PIECES, power_of_two(3 * RUN_BYTES * rows // (2 * piece * stored)))
    while 10 * fetched(run * piece) > 11 * run * piece * stored:
        run *= 2
    most_runs = max(8, POOL_BYTES * rows // max(1, fetched(piece)))
    if windows:
        # A piece is the windows that begin in one, and needs the rows up to the end of its last.
        each = max(1, piece * len(reader) // rows)
        row, piece = -(-(row + 8) * min(piece + windows.span, each * windows.span) // each), each
    pieces, window = _window(len(reader), piece, row)
    return Grid(len(reader), piece, run, min(POOL_RUNS, pieces, most_runs), window)


def _window(rows: int, piece_rows: int, row: int) -> tuple[int, int]:
    """The pieces and the rows in a window."""
    if piece_rows == 1:
        return WINDOW_PIECES, WINDOW_PIECES  # Such rows are read straight into their batch, so no window is held.
    fit = WINDOW_BYTES // (piece_rows * (row + _INDEX_BYTES))
    pieces = min(WINDOW_PIECES, fit, max(WINDOW_PIECES // 4, WINDOW_ROWS // piece_rows))
    pieces = max(2, pieces, min(WINDOW_PIECES // 8, 2 * fit))
    return pieces, max(pieces * piece_rows, rows if rows <= fit * piece_rows else 0)
