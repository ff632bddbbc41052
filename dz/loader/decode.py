"""The fourth stage: from checked chunks to rows of the shuffle buffer.

These are the loops that run for every chunk. They find the processor's cache freshly flushed, so each call counts.
"""

from collections.abc import Sequence

import numpy as np

from dz.core.schema import Array, Field
from dz.loader import kernels, list_rows
from dz.loader.kernels.calls import coding_table
from dz.loader.requests import blocks
from dz.store import shard as shards
from dz.store import sparse
from dz.store.layout import ArraySpec

# NumPy lets go of the GIL for a copy, and to get it back costs more than one of this size does.
_SHORT_COPY_BYTES = 64 << 10


def decode_chunks(spec: ArraySpec, chunks: Sequence[memoryview]) -> Array:
    """All rows of neighbouring chunks, as the shuffle buffer holds them: those in `row-lz4` as their records."""
    if spec.record_bytes:
        if compiled := kernels.loaded():
            records = np.empty((len(chunks) * spec.chunk_rows, spec.record_bytes), np.uint8)
            if compiled.decode_chunks(chunks, coding_table([spec]), records):
                return records
        return sparse.spread(chunks, spec.chunk_rows, spec.record_bytes).reshape(-1, spec.record_bytes)
    if len(chunks) == 1:
        return _decode(chunks[0], spec)
    field = list_rows.held_field(spec.field)
    rows = np.empty((len(chunks), spec.chunk_rows, *field.shape), field.dtype)
    for chunk, out in zip(chunks, rows, strict=True):
        _decode(chunk, spec, out)
    return rows.reshape(len(chunks) * spec.chunk_rows, *field.shape)


def _decode(chunk: memoryview, spec: ArraySpec, out: Array | None = None) -> Array:
    if not spec.field.is_list:
        return shards.decode(chunk, spec, out)
    lists = shards.decode_lists(chunk, spec, _decode_blocks)
    if out is None:
        return list_rows.split(lists)
    out[:] = list_rows.split(lists)
    return out


def _decode_blocks(stored: Sequence[memoryview], field: Field, out: Array) -> None:
    if not ((compiled := kernels.loaded()) and compiled.decode_blocks(stored, out)):
        shards.decode_blocks(stored, field, out)


def decode_into(
    spec: ArraySpec, chunks: Sequence[memoryview], first_chunk: int, rows: Array, rising: bool, out: Array
) -> None:
    """Write `rows` to `out`, decoding only those of the chunks that hold any. `rising` says that the rows do."""
    stretches = [(first_chunk, 0, len(rows))] if len(chunks) == 1 else blocks(rows, spec.chunk_rows)
    for number, start, stop in stretches:
        chunk = chunks[number - first_chunk]
        if is_whole_chunk(spec, stop - start, rising):
            _decode(chunk, spec, out[start:stop])
        else:
            gather_into(_decode(chunk, spec), number * spec.chunk_rows, rows[start:stop], rising, out[start:stop])


def gather_into(values: Array, first_row: int, rows: Array, rising: bool, out: Array) -> None:
    """Write `rows` to `out`, from decoded `values` that begin with the row `first_row`."""
    start, count = rows.item(0) - first_row, len(rows)
    if rising and rows.item(-1) - first_row == start + count - 1:
        if 0 < out.nbytes <= _SHORT_COPY_BYTES and out.dtype.kind in "biuf":
            out.data.cast("B")[:] = values[start : start + count].tobytes()
        else:
            out[...] = values[start : start + count]
    elif values.flags.aligned:
        values.take(rows - first_row, 0, out, "clip")  # Any other mode goes through a buffer.
    else:
        out[...] = values[rows - first_row]  # `take` would first copy all the values.


def is_whole_chunk(spec: ArraySpec, count: int, rising: bool) -> bool:
    """Whether `count` rows of one chunk are all of it, in order."""
    return count == spec.chunk_rows and (rising or count == 1)
