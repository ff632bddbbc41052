"""The records that callers pass to kernels, in tables of int64."""

from typing import Any, NamedTuple

import numpy as np

RAW, BLOSC, ROW_LZ4 = range(3)
DONE, DECLINED = 0, -1
SLACK_BYTES = 64  # At the end of a scratch buffer, for the arguments of a system call.


class ChunkCoding(NamedTuple):
    """How the chunks of an array are coded. Decoded rows of `ROW_LZ4` are still its records."""

    codec: int
    chunk_rows: int
    row_bytes: int


class ChunkPlace(NamedTuple):
    """Where a chunk lies, by its shard's index. `path` is the address of the file's name, which ends in NUL."""

    offset: int
    length: int
    checksum: int
    path: int


class Transfer(NamedTuple):
    """Bytes to copy: a run of values from a packed line to an expanded one, or each row from one array to another."""

    target: int
    source: int
    nbytes: int


class Padding(NamedTuple):
    """The lists of one batch, and where they go as `rows` of `width` items, with a bool for each."""

    items: int
    offsets: int
    rows: int
    width: int
    target: int
    mask: int


class SparseEntry(NamedTuple):
    """What a row of CSR may hold in one place: the plain value `source` in `column`, or with -1 that one-hot."""

    source: int
    column: int


def _dtype(names: tuple[str, ...]) -> np.dtype[Any]:
    return np.dtype([(name, np.int64) for name in names])


CODING, CHUNK, TRANSFER = _dtype(ChunkCoding._fields), _dtype(ChunkPlace._fields), _dtype(Transfer._fields)
PADDING, SPARSE_ENTRY = _dtype(Padding._fields), _dtype(SparseEntry._fields)
