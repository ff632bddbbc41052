"""What holds the values of a column: the arrays for text and for bytes, and `Values`, which is any kind."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dz.core.ragged import Ragged, SparseRows
from dz.core.text import TextArray

Array: TypeAlias = NDArray[Any]

# Text reaches users as object arrays of `str`. The only other object arrays inside dz are those of a `BytesArray`.
TEXT: np.dtype[Any] = np.dtype(object)

MAX_FILE_BYTES = 256 << 20  # The largest file that is read into one value of a `BytesArray`.

# What Python spends on a `str` besides its characters, and the reference to it.
STRING_OVERHEAD_BYTES = 56
_BYTES_OVERHEAD_BYTES = 40  # As for a `str`.


def objects(items: Iterable[Any]) -> Array:
    """A flat object array, whatever the items are."""
    return np.fromiter(items, object)


def code_dtype(count: int) -> np.dtype[Any]:
    """The smallest signed integer type that holds -1 to `count`."""
    return np.min_scalar_type(-count - 1)


class DictionaryArray:
    """Text as `values[codes]`, so that work is done once for each distinct value. Missing text is `""`.

    The `dictionary` may hold values that no code uses, and may repeat one. It stays as it came: a `TextArray` from a
    file, or a flat object array of `str` from Python. `text` and `values` give it in the one form or the other.
    """

    __slots__ = ("codes", "dictionary")
    dtype = TEXT

    def __init__(self, codes: Array, dictionary: Array | TextArray) -> None:
        self.codes = codes
        self.dictionary = dictionary

    @property
    def values(self) -> Array:
        """The dictionary with a Python object for each value. Code that may meet millions of them uses `text`."""
        return self.dictionary.decode() if isinstance(self.dictionary, TextArray) else self.dictionary

    @values.setter
    def values(self, values: Array) -> None:  # Pickles of release 0.1 set it.
        self.dictionary = values

    @property
    def text(self) -> TextArray:
        dictionary = self.dictionary
        return dictionary if isinstance(dictionary, TextArray) else TextArray.from_strings(dictionary.tolist())

    @staticmethod
    def encode(strings: Array) -> "DictionaryArray":
        """Code an array of `str`, of any shape."""
        seen: dict[str, int] = {}
        codes = [seen.setdefault(string, len(seen)) for string in strings.ravel().tolist()]
        return DictionaryArray(np.array(codes, code_dtype(strings.size)).reshape(strings.shape), objects(seen))

    def decode(self) -> Array:
        return self.values.take(self.codes) if self.codes.size else np.empty(self.codes.shape, TEXT)

    def pruned(self) -> "DictionaryArray":
        """The same text without the values that no code uses."""
        used = np.zeros(len(self.dictionary), bool)
        used[self.codes.ravel().astype(np.intp)] = True  # Narrow indices take a slow path in NumPy.
        if used.all():
            return self
        new_codes = (np.cumsum(used) - 1).astype(self.codes.dtype)
        return DictionaryArray(new_codes.take(self.codes), self.dictionary[used])

    def trimmed(self) -> "DictionaryArray":
        """`pruned`, where it surely pays: a few rows that were cut from many still hold the values of all."""
        return self.pruned() if len(self.dictionary) > self.codes.size else self

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def nbytes(self) -> int:
        """What the rows weigh in memory."""
        dictionary = self.trimmed().dictionary
        size = len(dictionary.data) if isinstance(dictionary, TextArray) else sum(map(len, dictionary.tolist()))
        return self.codes.nbytes + STRING_OVERHEAD_BYTES * len(dictionary) + size

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: Any) -> "DictionaryArray":
        return DictionaryArray(self.codes[index], self.dictionary)

    def take(self, indices: Array, axis: int = 0) -> "DictionaryArray":
        return DictionaryArray(self.codes.take(indices, axis), self.dictionary)


class BytesArray:
    """Encoded files, or other binary values, as an object array of `bytes`. A missing one is `b""`."""

    __slots__ = ("items",)
    dtype = TEXT

    def __init__(self, items: Array) -> None:
        self.items = items

    @property
    def shape(self) -> tuple[int, ...]:
        return self.items.shape

    @property
    def lengths(self) -> Array:
        return np.fromiter(map(len, self.items.ravel().tolist()), np.int64, self.items.size).reshape(self.shape)

    @property
    def nbytes(self) -> int:
        return int(self.lengths.sum()) + _BYTES_OVERHEAD_BYTES * self.items.size

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: Any) -> "BytesArray":
        return BytesArray(self.items[index])

    def take(self, indices: Array, axis: int = 0) -> "BytesArray":
        return BytesArray(self.items.take(indices, axis))


# The values of one column. Every kind has `dtype`, `shape`, `nbytes`, `len`, slicing and `take`, as an array does.
Values: TypeAlias = Array | DictionaryArray | BytesArray | Ragged | SparseRows
