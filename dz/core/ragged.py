"""Rows of varying length: `Ragged`, and sparse rows as two of them."""

import importlib
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dz.core.arguments import check_int
from dz.core.exact import TOO_LARGE, exact_array
from dz.errors import ArgumentError, DzError

# From this many values in the average row, one copy for each row beats an index for each value.
_LONG_ROW_VALUES = 64


class Ragged:
    """A list column in a batch: rows of any length, end to end in one array.

    Row `i` is `values[offsets[i]:offsets[i + 1]]`. An integer index gives that array; a slice, a mask or an array of
    row numbers gives a `Ragged`.

    Parameters
    ----------
    values
        The items of all rows. Text is an object array of `str`.
    offsets
        Where each row starts, and where the last one ends: from 0 up to `len(values)`.

    Examples
    --------
    >>> tokens = dz.Ragged([7, 8, 9, 4], [0, 3, 3, 4])
    >>> tokens.tolist(), tokens.lengths, tokens[0]
    ([[7, 8, 9], [], [4]], array([3, 0, 1]), array([7, 8, 9]))
    >>> tokens[tokens.lengths > 0]
    dz.Ragged([[7, 8, 9], [4]], dtype=int64)
    """

    __slots__ = ("offsets", "values")

    values: Any  # In a table, it may be of any column type that is not a list itself.
    offsets: NDArray[np.int64]

    def __init__(self, values: ArrayLike, offsets: ArrayLike) -> None:
        try:
            items, bounds = _item_array(values), np.asarray(offsets)
        except OverflowError:
            raise ArgumentError(f"The values hold {TOO_LARGE}.") from None
        except ValueError:
            raise ArgumentError("Ragged takes one array of values and one of offsets. See Ragged.from_rows.") from None
        if not items.ndim or bounds.ndim != 1 or not bounds.size or bounds.dtype.kind not in "iu":
            raise ArgumentError(
                "Ragged takes an array of values, and offsets that are whole numbers, one more than the rows."
            )
        if bounds[0] != 0 or bounds[-1] != len(items) or (bounds[1:] < bounds[:-1]).any():
            raise ArgumentError(
                f"Ragged: offsets must rise from 0 to the number of values, {len(items):,}, and never fall. These go "
                f"from {bounds[0]:,} to {bounds[-1]:,}."
            )
        self.values, self.offsets = items, bounds.astype(np.int64, copy=False)

    @classmethod
    def from_rows(cls, rows: Iterable[ArrayLike | None]) -> "Ragged":
        """Join a list or an array for each row. None is an empty row.

        Examples
        --------
        >>> dz.Ragged.from_rows([[1, 2], None, [3]]).offsets
        array([0, 2, 2, 3])
        """
        try:
            arrays = [_item_array(() if row is None else row) for row in rows]
            lengths = [len(array) for array in arrays]
            # An empty list has no say in the type.
            typed = [array for array in arrays if len(array)] or arrays[:1] or [np.empty(0)]
            values = np.concatenate(typed)
            if values.dtype == np.float64 and any(array.dtype.kind in "iu" for array in typed):
                values = exact_array(list(itertools.chain.from_iterable(typed)))
            return of_lengths(values, lengths)
        except OverflowError:
            raise ArgumentError(f"The rows hold {TOO_LARGE}.") from None
        except (ValueError, TypeError):
            raise ArgumentError(
                "Ragged.from_rows takes a list or an array for each row, and only their first axes may differ."
            ) from None

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The length of each row.

        Examples
        --------
        >>> dz.Ragged.from_rows([[1, 2], [3]]).lengths
        array([2, 1])
        """
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of `values`.

        Examples
        --------
        >>> dz.Ragged.from_rows([[0.5], []]).dtype
        dtype('float64')
        """
        dtype: np.dtype[Any] = self.values.dtype
        return dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        """The number of rows, None, and then the shape of an item.

        Examples
        --------
        >>> dz.Ragged.from_rows([np.zeros((5, 3)), np.zeros((2, 3))]).shape
        (2, None, 3)
        """
        return (len(self), None, *self.values.shape[1:])

    @property
    def nbytes(self) -> int:
        """The bytes of `values` and `offsets`.

        Examples
        --------
        >>> dz.Ragged(np.zeros(4, "uint8"), [0, 4]).nbytes
        20
        """
        return int(self.values.nbytes + self.offsets.nbytes)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Any]:
        bounds = self.offsets.tolist()
        return map(self.values.__getitem__, map(slice, bounds, bounds[1:]))

    @overload
    def __getitem__(self, index: int | np.integer[Any]) -> NDArray[Any]: ...

    @overload
    def __getitem__(self, index: slice | NDArray[Any] | Sequence[int]) -> "Ragged": ...

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice) and index.step in (None, 1):
            start, stop, _ = index.indices(len(self))
            bounds = self.offsets[start : max(start, stop) + 1]
            return unchecked(self.values[bounds[0] : bounds[-1]], bounds - bounds[0])
        if isinstance(index, tuple):
            raise IndexError("A Ragged is indexed by row alone. Use rows[i][j], or pad it first.")
        if isinstance(index, slice) or np.ndim(index):
            return self.take(np.arange(len(self))[index])
        row = range(len(self))[operator.index(index)]
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def __repr__(self) -> str:
        rows = [np.array2string(np.asarray(row), separator=", ", threshold=8) for row in self[:4]]
        if len(self) > len(rows):
            rows.append(f"… {len(self):,} rows in all")
        return f"dz.Ragged([{', '.join(rows)}], dtype={self.dtype})"

    def take(self, indices: ArrayLike, axis: int = 0) -> "Ragged":
        """The rows with these numbers, in new arrays.

        Examples
        --------
        >>> dz.Ragged.from_rows([[1, 2], [3]]).take([1, 1, 0]).tolist()
        [[3], [3], [1, 2]]
        """
        rows = np.asarray(indices)
        if axis != 0 or rows.ndim != 1:
            raise IndexError("A Ragged takes rows by a flat array of their numbers.")
        rows = rows if rows.size else rows.astype(np.intp)
        starts = self.offsets[:-1].take(rows)
        return gather(self.values, starts, self.offsets[1:].take(rows) - starts)

    def copy(self) -> "Ragged":
        """The same rows in new arrays.

        Examples
        --------
        >>> dz.Ragged.from_rows([[1, 2], [3]]).copy().tolist()
        [[1, 2], [3]]
        """
        return unchecked(self.values.copy(), self.offsets.copy())

    def with_values(self, values: Any) -> "Ragged":
        """Rows of the same lengths, with other items.

        Examples
        --------
        >>> rows = dz.Ragged.from_rows([[1, 2], [3]])
        >>> rows.with_values(rows.values * 10).tolist()
        [[10, 20], [30]]
        """
        if len(values) != len(self.values):
            raise ArgumentError(f"with_values takes {len(self.values):,} values, but was given {len(values):,}.")
        return unchecked(values if hasattr(values, "take") else _item_array(values), self.offsets)

    def tolist(self) -> list[list[Any]]:
        """The rows as Python lists.

        Examples
        --------
        >>> dz.Ragged(["a", "b", "c"], [0, 2, 3]).tolist()
        [['a', 'b'], ['c']]
        """
        return [row.tolist() for row in self]

    def pad(self, length: int | None = None, value: Any = 0) -> NDArray[Any]:
        """The rows as one array, each cut or filled at its end.

        Parameters
        ----------
        length
            By default, that of the longest row.
        value
            What fills a short row. For text, the default stands for `""`.

        Examples
        --------
        >>> dz.Ragged.from_rows([[1, 2, 3], [4]]).pad(value=-1)
        array([[ 1,  2,  3],
               [ 4, -1, -1]])
        """
        width = int(self.lengths.max(initial=0)) if length is None else check_int(length, "length", 0)
        rows = truncated(self, width)
        out = np.full((len(self), width, *self.values.shape[1:]), fill_value(value, self.dtype), self.dtype)
        out[np.arange(width) < rows.lengths[:, None]] = rows.values
        return out


def _item_array(values: Any) -> NDArray[Any]:
    array = exact_array(values)
    # Through the objects themselves, since NumPy cuts NULs off the end of a string and turns numbers into text.
    return np.array(values, object) if array.dtype.kind in "UST" else array


def fill_value(value: Any, dtype: np.dtype[Any]) -> Any:
    """`value` as `dtype`, which must hold it unchanged, but for the rounding of a float."""
    if dtype.kind == "O":
        if isinstance(value, str | bytes):
            return value
        if isinstance(value, int) and value == 0:
            return ""
    elif not isinstance(value, str | bytes | None):
        try:
            with np.errstate(all="raise"):
                cast = np.array(value, dtype)
            if not cast.ndim and (dtype.kind in "fcmM" or cast == value):
                return cast
        except (ValueError, TypeError, ArithmeticError):
            pass
    type_name = "text" if dtype.kind == "O" else dtype
    raise ArgumentError(f"Lists of {type_name} cannot be padded with {value!r}. Choose a value of that type.")


def unchecked(values: Any, offsets: NDArray[np.int64]) -> Ragged:
    """A `Ragged` of parts that are known to fit."""
    rows = Ragged.__new__(Ragged)
    rows.values, rows.offsets = values, offsets
    return rows


def of_lengths(values: Any, lengths: ArrayLike) -> Ragged:
    """`values` in rows of these lengths, which are known to add up."""
    counts = np.asarray(lengths, np.int64)
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return unchecked(values, offsets)


def gather(values: Any, starts: NDArray[Any], lengths: NDArray[Any]) -> Ragged:
    """The rows `values[start : start + length]`, in a new array."""
    rows = of_lengths(values, lengths)
    total = int(rows.offsets[-1])
    if isinstance(values, np.ndarray) and total > _LONG_ROW_VALUES * len(starts):
        spans = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
        rows.values = np.concatenate([values[start:stop] for start, stop in spans])
    else:
        rows.values = values.take(np.repeat(starts - rows.offsets[:-1], lengths) + np.arange(total), 0)
    return rows


def truncated(rows: Ragged, length: int, *, keep_end: bool = False) -> Ragged:
    """The first `length` items of each row, or its last."""
    lengths = rows.lengths
    if lengths.max(initial=0) <= length:
        return rows
    kept = np.minimum(lengths, length)
    return gather(rows.values, rows.offsets[1:] - kept if keep_end else rows.offsets[:-1], kept)


def row_of_item(rows: Ragged, item: int) -> int:
    """The row that holds `rows.values[item]`."""
    return int(rows.offsets.searchsorted(item, "right")) - 1


def row_sums(rows: Ragged, per_item: NDArray[Any]) -> NDArray[np.int64]:
    """For each row, the sum of a whole number that each of its items has."""
    totals = np.zeros(len(per_item) + 1, np.int64)
    np.cumsum(per_item, out=totals[1:])
    return np.diff(totals[rows.offsets])


class SparseRows:
    """A sparse column in a table: each row's `indices`, which rise and are below `width`, and the `values` there."""

    __slots__ = ("indices", "values", "width")

    def __init__(self, indices: Ragged, values: Ragged, width: int) -> None:
        self.indices, self.values, self.width = indices, values, width

    @staticmethod
    def from_scipy(matrix: Any) -> "SparseRows":
        """From any of SciPy's sparse arrays or matrices that has two axes. Repeated entries are added up."""
        csr = matrix.tocsr()
        if not csr.has_canonical_format:
            csr = csr.copy()
            csr.sum_duplicates()
        width, offsets = int(csr.shape[1]), csr.indptr.astype(np.int64)
        indices = csr.indices[: offsets[-1]].astype(index_dtype(width), copy=False)
        return SparseRows(unchecked(indices, offsets), unchecked(csr.data[: offsets[-1]], offsets), width)

    def to_scipy(self) -> Any:
        """A `csr_array`, which may share these arrays."""
        offsets = self.indices.offsets
        # SciPy gives both arrays one type, and would sooner widen the indices than narrow the offsets.
        offsets = offsets.astype(np.promote_types(self.indices.dtype, index_dtype(int(offsets[-1]) + 1)))
        return scipy_sparse().csr_array((self.values.values, self.indices.values, offsets), shape=self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), self.width)

    @property
    def nbytes(self) -> int:
        return self.indices.nbytes + self.values.nbytes

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> "SparseRows":
        return SparseRows(self.indices[index], self.values[index], self.width)

    def take(self, indices: NDArray[Any], axis: int = 0) -> "SparseRows":
        return SparseRows(self.indices.take(indices, axis), self.values.take(indices, axis), self.width)


def index_dtype(width: int) -> np.dtype[Any]:
    """The type of the indices of a sparse column."""
    return np.dtype(np.int32 if width < 2**31 else np.int64)


def scipy_sparse() -> Any:
    """The module `scipy.sparse`."""
    try:
        return importlib.import_module("scipy.sparse")
    except ImportError:
        raise DzError("Sparse columns need SciPy, which is dz's extra `sparse`. Run: pip install scipy") from None
