"""Other forms that a field of a batch may be asked for in: lists as a padded array, and one-hots as CSR."""

import functools
from typing import Any

import numpy as np

from dz.core import ragged
from dz.core.ragged import Ragged
from dz.core.schema import Array, Batch
from dz.core.units import ceil_div
from dz.loader import buffers, kernels
from dz.loader.collate import packed_key, packed_schema
from dz.steps.expressions import Expansion

_BOOL = np.dtype(bool)
_fill_value = functools.lru_cache(maxsize=64, typed=True)(ragged.fill_value)


def pad_lists(
    rows: Ragged, value: Any, multiple: int = 1, new_array: buffers.NewArray = buffers.empty
) -> tuple[Array, Array]:
    """The rows filled with `value` to the longest's length, rounded up to `multiple`; and where they are real."""
    lengths, items = rows.lengths, rows.values
    width = ceil_div(lengths.item(lengths.argmax()) if len(lengths) else 0, multiple) * multiple
    # Each batch has another width. In powers of two, it finds memory that an earlier one has let go of.
    count = len(lengths) * width
    room = 1 << (count - 1).bit_length()
    padded = new_array((room, *items.shape[1:]), items.dtype)[:count].reshape(len(lengths), width, *items.shape[1:])
    mask = new_array((room,), _BOOL)[:count].reshape(len(lengths), width)
    filler = _fill_value(value, items.dtype)
    if (compiled := kernels.loaded()) and compiled.pad_rows(rows, filler, padded, mask):
        return padded, mask
    places = np.arange(width, dtype=np.min_scalar_type(width))  # Narrow numbers are compared many at a time.
    np.less(places, lengths.astype(places.dtype)[:, None], out=mask)
    padded[...] = filler
    padded[mask] = items
    return padded, mask


def to_csr(batch: Batch, name: str, expansion: Expansion) -> Any:
    """A packed field of one axis as a `csr_array`, with rising indices and no stored zero."""
    packed = {part: batch[packed_key(name, part)][:, 0] for part in packed_schema(expansion)}
    rows = len(next(iter(packed.values())))
    # A row has an entry for each one-hot, and for each other column. They are laid out by their first index.
    starts = [at for _, at in expansion.hot]
    others = [(at, packed["dense"][:, first : first + width]) for at, first, width in expansion.runs]
    for number, (products, at, width) in enumerate(expansion.products):
        others.append((at, np.empty((rows, width), expansion.type.dtype)))
        products.multiply(packed[f"factors{number}"], others[-1][1])
    columns = np.sort(np.concatenate([np.array(starts, int), *(at + np.arange(part.shape[1]) for at, part in others)]))
    index_type = ragged.index_dtype(max(expansion.width, rows * len(columns) + 1))
    indices, values = np.empty((rows, len(columns)), index_type), np.ones((rows, len(columns)), expansion.type.dtype)
    indices[:] = columns
    if starts:
        indices[:, columns.searchsorted(starts)] = packed["hot"]
    for at, part in others:
        first = columns.searchsorted(at)
        values[:, first : first + part.shape[1]] = part
    is_stored = (indices >= 0) & (values != 0)
    offsets = np.zeros(rows + 1, index_type)
    np.cumsum(is_stored.sum(1), out=offsets[1:])
    arrays = values[is_stored], indices[is_stored], offsets
    matrix = ragged.scipy_sparse().csr_array(arrays, shape=(rows, expansion.width))
    for number, (_, at, _) in enumerate(expansion.bits):
        matrix += _set_bits(packed[f"bits{number}"], at, matrix)
    return matrix


def _set_bits(bits: Array, first_column: int, like: Any) -> Any:
    """A multi-hot as a `csr_array`. Only the bytes that are not zero are unpacked."""
    rows, byte_numbers = np.nonzero(bits)
    owners, bit_numbers = np.nonzero(np.unpackbits(bits[rows, byte_numbers][:, None], 1, bitorder="little"))
    indices = (first_column + 8 * byte_numbers[owners] + bit_numbers).astype(like.indices.dtype)
    offsets = rows[owners].searchsorted(np.arange(len(bits) + 1)).astype(like.indptr.dtype)
    return type(like)((np.ones(len(indices), like.dtype), indices, offsets), shape=like.shape)
