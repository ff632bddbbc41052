"""How often each distinct value occurs, in arrays. Text and numbers alike are keys that sort as the values do."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dz.core.arrays import DictionaryArray
from dz.core.keys import KeyArray
from dz.core.packed import Items, mostly_used
from dz.core.schema import Array

_SIGN = np.uint64(1 << 63)
_SMALL_INTEGERS = 1 << 16  # Below this, an array with a count for every integer beats sorting.


def to_sortable(numbers: Array) -> Array:
    """A uint64 for each number, in the same order."""
    if numbers.dtype.kind == "f":
        bits = numbers.astype(np.float64, copy=False).view(np.int64)
        return np.asarray((bits ^ ((bits >> 63) | np.int64(-(2**63)))).view(np.uint64))
    return numbers.astype(np.uint64) if numbers.dtype.kind in "ub" else numbers.astype(np.uint64) ^ _SIGN


def from_sortable(keys: Array, kind: str) -> Array:
    """The numbers that `to_sortable` was given, in the widest dtype of NumPy's `kind`."""
    if kind == "f":
        return np.where(keys & _SIGN, keys ^ _SIGN, ~keys).view(np.float64)
    return keys if kind in "ub" else (keys ^ _SIGN).view(np.int64)


class Tally(NamedTuple):
    """Keys, and a count for each. A key may be there several times, until the tally is `merged`."""

    keys: KeyArray
    counts: Array

    @staticmethod
    def of_text(text: DictionaryArray) -> "Tally":
        """Empty text is missing, and is not counted."""
        text = mostly_used(text)
        dictionary = text.text
        keys = dictionary.derived("keys", lambda: KeyArray.from_text(dictionary))
        tally = Tally(keys, np.bincount(text.codes.reshape(-1), minlength=len(keys)))
        return tally.where((tally.counts > 0) & (keys.lengths > 0))

    @staticmethod
    def of_numbers(numbers: Array) -> "Tally":
        """The numbers are flat, and none is missing."""
        if numbers.dtype.kind in "iu" and len(numbers) and 0 <= numbers.min() <= numbers.max() < _SMALL_INTEGERS:
            counts = np.bincount(numbers.astype(np.intp, copy=False))
            distinct = np.flatnonzero(counts).astype(numbers.dtype)
            counts = counts.take(distinct.astype(np.intp))
        else:
            distinct, counts = np.unique(numbers, return_counts=True)
        if distinct.dtype.kind == "f":
            distinct += 0.0  # Both zeros are one value.
        return Tally(KeyArray.from_integers(to_sortable(distinct)), counts)

    @staticmethod
    def concat(parts: Sequence["Tally"]) -> "Tally":
        if len(parts) == 1:
            return parts[0]
        counts = np.concatenate([part.counts for part in parts], dtype=np.int64)
        return Tally(KeyArray.concat([part.keys for part in parts]), counts)

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.counts.nbytes

    def merged(self) -> "Tally":
        """Each key once, with the sum of its counts, in the order of the keys' hashes."""
        return Tally(*self.keys.totals(self.counts)) if len(self.keys) else self

    def take(self, indices: Array) -> "Tally":
        return Tally(self.keys.take(indices), self.counts.take(indices))

    def where(self, mask: Array) -> "Tally":
        return self if mask.all() else self.take(np.flatnonzero(mask))

    def most_frequent(self, count: int) -> "Tally":
        """Of a merged tally. Among equally frequent keys, those that sort first are kept."""
        if len(self.keys) <= count:
            return self
        least = np.partition(self.counts, -count)[-count]
        above, ties = np.flatnonzero(self.counts > least), np.flatnonzero(self.counts == least)
        first_ties = self.keys.take(ties).argsort()[: count - len(above)]
        return self.take(np.concatenate([above, ties.take(first_ties)]))


def sorted_values(keys: KeyArray, dtype: np.dtype[Any]) -> Items:
    """What the keys of a tally stand for, given the dtype of the column that was counted. Times are their integers."""
    if dtype.kind == "O":
        return keys.take(keys.argsort())
    integers = keys.to_integers()
    integers.sort()
    values = from_sortable(integers, dtype.kind)
    return values.astype(bool) if dtype.kind == "b" else values
