"""Sorting rows by several keys, none of whose values is missing. The first key counts most."""

from collections.abc import Iterator, Sequence

import numpy as np

from dz.core import table as tables
from dz.core.arrays import DictionaryArray, Values, code_dtype
from dz.core.keys import KeyArray
from dz.core.schema import Array

_RADIX_BITS = 16  # NumPy sorts integers up to this wide by counting, which is stable.


def sortable(values: Values) -> Array:
    """Numbers that compare and sort as the values do."""
    if not isinstance(values, DictionaryArray):
        return tables.plain(values)
    values = values.trimmed()
    texts = KeyArray.from_text(values.text)
    order = texts.argsort()
    is_new = ~texts.take(order[1:]).equal(texts.take(order[:-1]))
    ranks = np.zeros(len(order), code_dtype(len(order)))
    ranks[order[1:]] = np.cumsum(is_new)
    return ranks.take(values.codes)


def differs_from_previous(values: Values) -> Array:
    """For each row but the first."""
    if not isinstance(values, DictionaryArray):
        return np.asarray(values[1:] != values[:-1])
    differs: Array = values.codes[1:] != values.codes[:-1]
    # A dictionary may hold one text under two codes.
    rows, texts = np.flatnonzero(differs), values.text
    before, after = (KeyArray.from_text(texts.take(values.codes.take(each))) for each in (rows, rows + 1))
    differs[rows] = ~before.equal(after)
    return differs


def is_sorted(keys: Sequence[Values]) -> bool:
    undecided = np.True_
    for key in map(sortable, keys):
        if (undecided & (key[1:] < key[:-1])).any():
            return False
        undecided = undecided & (key[1:] == key[:-1])
    return True


def sort_order(keys: Sequence[Values]) -> Array:
    """The stable order of the rows, as `numpy.lexsort` gives it for the keys in reverse.

    It is a radix sort whose digits are nearly a word wide. Each is sorted with its row's number in the low bits, since
    NumPy sorts plain numbers many times as fast as it finds their order.
    """
    rows = len(keys[0])
    row_bits = rows.bit_length()
    order = None
    for key in map(sortable, reversed(keys)):
        if order is None and is_sorted([key]):  # As the times of a log are.
            continue
        for digits in _digits(key, 64 - row_bits):
            step = _order_of_digits(digits if order is None else digits.take(order), row_bits)
            order = step if order is None else order.take(step)
    return np.arange(rows) if order is None else order


def _digits(key: Array, bits: int) -> Iterator[Array]:
    """Unsigned numbers of at most `bits` bits that together sort as the key does, the least significant first."""
    if key.dtype.kind == "f":
        signed = np.add(key, 0.0, dtype=np.float64).view(np.int64)  # Adding turns -0.0 into 0.0.
        key = signed ^ ((signed >> 63) & np.int64(2**63 - 1))
    elif key.dtype.kind in "mM":
        key = key.view(np.int64)
    least = int(key.min())
    key_bits = (int(key.max()) - least).bit_length()
    dtype = np.dtype(np.uint16 if key_bits <= _RADIX_BITS else np.uint64)
    above_least = key.astype(dtype)
    above_least -= dtype.type(least % 2 ** (8 * dtype.itemsize))
    if key_bits <= bits:
        yield above_least
        return
    for shift in range(0, key_bits, bits):
        yield (above_least >> np.uint64(shift)) & np.uint64(2**bits - 1)


def _order_of_digits(digits: Array, row_bits: int) -> Array:
    """It may change `digits`."""
    if digits.dtype == np.uint16:
        return digits.argsort(kind="stable")
    digits <<= np.uint64(row_bits)
    digits |= np.arange(len(digits), dtype=np.uint64)
    digits.sort()
    digits &= np.uint64(2**row_bits - 1)
    return digits.view(np.int64)


def count_reached(bounds: Sequence[Values], keys: Sequence[Values]) -> Array:
    """For each row of `keys`: how many of the sorted rows of `bounds` sort before it or with it."""
    count = len(bounds[0])
    first = sortable(tables.concat_values([bounds[0], keys[0]]))
    first_bounds, first_key = first[:count], first[count:]
    reached = first_bounds.searchsorted(first_key, "right")
    if count and len(keys) > 1:
        # Only a row whose first key equals a bound's needs the other keys.
        tied = np.flatnonzero(first_bounds.take(reached - 1) == first_key)
        both = [tables.concat_values([bound, key.take(tied, 0)]) for bound, key in zip(bounds, keys, strict=True)]
        order = sort_order(both)
        is_bound = order < count
        reached[tied.take(order[~is_bound] - count)] = np.cumsum(is_bound)[~is_bound]
    return reached
