"""Other forms that a field of a batch may be asked for in: lists as a padded array, and one-hots as CSR."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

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


class PaddedLists(NamedTuple):
    values: Array
    mask: Array  # Where the values are real.


def pad_lists(
    batches: Sequence[Ragged], value: Any, multiple: int = 1, new_array: buffers.NewArray = buffers.empty
) -> list[PaddedLists]:
    """One field of some batches. The rows of each are filled with `value` to its longest, rounded up to `multiple`."""
    dtype, item_shape = batches[0].values.dtype, batches[0].values.shape[1:]
    shapes = [(len(rows), ceil_div(int(rows.lengths.max(initial=0)), multiple) * multiple) for rows in batches]
    aligned_counts = (ceil_div(count * width, buffers.ALIGNMENT) * buffers.ALIGNMENT for count, width in shapes)
    *starts, total = itertools.accumulate(aligned_counts, initial=0)
    # The widths differ each time. In powers of two, they find memory that earlier batches have let go of.
    room = 1 << (total - 1).bit_length()
    all_values, all_masks = new_array((room, *item_shape), dtype), new_array((room,), _BOOL)
    padded = []
    for start, (count, width) in zip(starts, shapes, strict=True):
        own = slice(start, start + count * width)
        padded.append(
            PaddedLists(all_values[own].reshape(count, width, *item_shape), all_masks[own].reshape(count, width))
        )
    filler = _fill_value(value, dtype)
    if not ((compiled := kernels.loaded()) and compiled.pad_rows(batches, filler, padded)):
        for rows, out in zip(batches, padded, strict=True):
            _pad_rows(rows, filler, out)
    return padded


def _pad_rows(rows: Ragged, filler: Array, out: PaddedLists) -> None:
    width = out.mask.shape[1]
    places = np.arange(width, dtype=np.min_scalar_type(width))  # Narrow numbers are compared many at a time.
    np.less(places, rows.lengths.astype(places.dtype)[:, None], out=out.mask)
    out.values[...] = filler
    out.values[out.mask] = rows.values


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
