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
from dz.loader.kernels.records import SPARSE_ENTRY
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


def to_csr(batches: Sequence[Batch], name: str, expansion: Expansion) -> list[Any]:
    """A packed field of one axis in some batches, each as a `csr_array` with rising indices and no stored zero."""
    packed = {
        part: np.concatenate([batch[packed_key(name, part)][:, 0] for batch in batches])
        for part in packed_schema(expansion)
    }
    values, indices, offsets = _compressed(packed, expansion)
    key, csr_array = packed_key(name, next(iter(packed))), ragged.scipy_sparse().csr_array
    matrices = []
    for start, stop in itertools.pairwise(itertools.accumulate((len(batch[key]) for batch in batches), initial=0)):
        own = slice(offsets.item(start), offsets.item(stop))
        arrays = values[own], indices[own], offsets[start : stop + 1] - offsets[start]
        matrix = csr_array(arrays, shape=(stop - start, expansion.width))
        for number, (_, at, _) in enumerate(expansion.bits):
            matrix += _set_bits(packed[f"bits{number}"][start:stop], at, matrix)
        matrices.append(matrix)
    return matrices


def _compressed(packed: Batch, expansion: Expansion) -> tuple[Array, Array, Array]:
    """The three arrays of CSR, for all but the multi-hots."""
    rows, dtype = len(next(iter(packed.values()))), expansion.type.dtype
    hot, plain = packed.get("hot", np.empty((rows, 0), np.int8)), packed.get("dense", np.empty((rows, 0), dtype))
    for number, (products, _, width) in enumerate(expansion.products):
        plain = np.pad(plain, [(0, 0), (0, width)])
        products.multiply(packed[f"factors{number}"], plain[:, -width:])
    entries = _entries(expansion)
    index_type = ragged.index_dtype(max(expansion.width, rows * len(entries) + 1))
    if (compiled := kernels.loaded()) and (arrays := compiled.compress_rows(plain, hot, entries, index_type)):
        return arrays
    is_hot = entries["column"] < 0
    indices, values = np.empty((rows, len(entries)), index_type), np.ones((rows, len(entries)), dtype)
    indices[:] = entries["column"]
    indices[:, is_hot], values[:, ~is_hot] = hot[:, entries["source"][is_hot]], plain[:, entries["source"][~is_hot]]
    is_stored = (indices >= 0) & (values != 0)
    offsets = np.zeros(rows + 1, index_type)
    np.cumsum(is_stored.sum(1), out=offsets[1:])
    return values[is_stored], indices[is_stored], offsets


@functools.lru_cache(maxsize=256)
def _entries(expansion: Expansion) -> Array:
    """A `SPARSE_ENTRY` for each one-hot and each other column, in the order of the columns. Products follow `dense`."""
    stretches = [(at, width) for at, _, width in expansion.runs] + [(at, width) for _, at, width in expansion.products]
    plain_columns = (at + step for at, width in stretches for step in range(width))
    placed = [(column, source, column) for source, column in enumerate(plain_columns)]
    placed += [(at, source, -1) for source, (_, at) in enumerate(expansion.hot)]
    return np.array([(source, column) for _, source, column in sorted(placed)], SPARSE_ENTRY)


def _set_bits(bits: Array, first_column: int, like: Any) -> Any:
    """A multi-hot as a `csr_array`. Only the bytes that are not zero are unpacked."""
    rows, byte_numbers = np.nonzero(bits)
    owners, bit_numbers = np.nonzero(np.unpackbits(bits[rows, byte_numbers][:, None], 1, bitorder="little"))
    indices = (first_column + 8 * byte_numbers[owners] + bit_numbers).astype(like.indices.dtype)
    offsets = rows[owners].searchsorted(np.arange(len(bits) + 1)).astype(like.indptr.dtype)
    return type(like)((np.ones(len(indices), like.dtype), indices, offsets), shape=like.shape)
