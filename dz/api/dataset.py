"""`Dataset`: rows of known length, by number or through a loader."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from dz.api.wrong_calls import LeadsToLoader
from dz.core.arguments import check_int
from dz.core.display import Shown, field_rows
from dz.core.hashing import digest
from dz.core.head import to_data_frame
from dz.core.rows import SCAN_BYTES, Rows
from dz.core.schema import Array, Schema, row_bytes
from dz.core.units import format_bytes
from dz.errors import ArgumentError, UnknownNameError, quoted
from dz.loader.loader import Loader, Options
from dz.loader.mixing import WeightedRows
from dz.loader.options import check_weight
from dz.loader.reader import Reader, SourceReader, StoreReader
from dz.steps.expressions import Expr
from dz.storage import Location
from dz.store.manifest import Manifest

if TYPE_CHECKING:
    import pandas

_DASK_BYTES = 64 << 20


class Dataset(Shown, LeadsToLoader):
    """The rows of one split of a store, or of a source.

    `dataset[i]` is a row, and `dataset[a:b]` and `dataset[indices]` are batches. A dataset pickles, and works as a
    map-style PyTorch dataset with any sampler; `loader` is the fast way to read all of it.

    Examples
    --------
    >>> dataset = dz.from_numpy({"x": np.arange(6)}).write("numbers.zarr")["train"]
    >>> len(dataset), int(dataset[4]["x"])
    (6, 4)
    >>> dataset[[5, 0]]
    {'x': array([5, 0])}
    """

    _way_to_loader = "dataset.loader(batch_size)"

    def __init__(self, reader: Reader, members: Array | None = None) -> None:
        self._reader, self._members = reader, members

    @staticmethod
    def of_store(store: Location, manifest: Manifest, split: str) -> "Dataset":
        """One split of a store. Users get it from `dz.open`."""
        return Dataset(StoreReader(store, manifest, split))

    @staticmethod
    def of_rows(
        rows: Rows, fields: Schema, exprs: dict[str, Expr], identity: str, content_key: str | None = None
    ) -> "Dataset":
        """Rows straight from a source. See `Reader` for the keys; with no `content_key` the rows are like no others."""
        return Dataset(SourceReader(rows, fields, exprs, identity, content_key))

    @property
    def fields(self) -> Schema:
        """Each field's `dtype`, the `shape` of a row, the `names` of joined columns, and `categories`.

        Examples
        --------
        >>> dz.from_numpy({"x": np.zeros((6, 3), "float32")}).dataset().fields["x"].shape
        (3,)
        """
        return dict(self._reader.fields)

    def __len__(self) -> int:
        return len(self._reader if self._members is None else self._members)

    def __getitem__(self, index: Any) -> dict[str, Any]:
        if hasattr(index, "__index__") and getattr(index, "ndim", 0) == 0:
            return self.__getitems__([check_int(index, "index")])[0]
        return self._reader.take(self._rows(index), self._reader.fields)

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Several rows by one read, as PyTorch's `DataLoader` asks for them."""
        batch = self._reader.take(self._rows(indices), self._reader.fields)
        return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        step = max(1, min(4096, SCAN_BYTES // self._reader.row_bytes(self._reader.fields)))
        for start in range(0, len(self), step):
            yield from self.__getitems__(range(start, min(start + step, len(self))))

    def subset(self, indices_or_mask: Any) -> "Dataset":
        """Some rows, as a dataset. Nothing is read or copied.

        Parameters
        ----------
        indices_or_mask
            Row numbers, in any order and with any repeats; a slice; or a bool for each row.

        Examples
        --------
        >>> dataset = dz.from_numpy({"x": np.arange(6)}).dataset()
        >>> dataset.subset(dataset[:]["x"] % 2 == 1)[:]
        {'x': array([1, 3, 5])}
        """
        return Dataset(self._reader, self._rows(indices_or_mask))

    def loader(self, batch_size: int, **options: Unpack[Options]) -> Loader:
        """Batches of rows, read ahead by threads.

        Parameters
        ----------
        batch_size
            Rows in a batch, for each rank.
        **options
            `shuffle`, `seed`, `fields`, `last_batch`, `rank`, `world_size`, `virtual_ranks`, `balance`, `epoch_size`,
            `bucket_by`, `pad`, `pad_multiple`, `sparse`, `transform`, `memory`, `cache`, `cache_size` and `threads`:
            see `dz.Loader`.

        Examples
        --------
        >>> dataset = dz.from_numpy({"x": np.arange(6)}).dataset()
        >>> [batch["x"].tolist() for batch in dataset.loader(4)]
        [[0, 1, 2, 3], [4, 5]]
        """
        return Loader([WeightedRows(self._reader, self._members)], batch_size, **options)

    def to_pandas(self) -> "pandas.DataFrame":
        """All rows as a DataFrame, in memory. To look at a few, take a `subset` first.

        A vector whose items have names, as from `select` or `one_hot`, gives a column for each. Any other array or
        list stays whole, one in each cell.

        Examples
        --------
        >>> dataset = dz.from_numpy({"x": np.arange(6)}).dataset()
        >>> dataset.subset(slice(2)).to_pandas()
           x
        0  0
        1  1
        """
        return to_data_frame(self[:], self.fields)

    def to_dask(self) -> dict[str, Any]:
        """Each field as a lazy Dask array. Its reads are checked, and the fields of a compact store are expanded.

        Examples
        --------
        >>> dataset = dz.from_numpy({"x": np.arange(6)}).dataset()
        >>> int(dataset.to_dask()["x"].sum().compute())
        15
        """
        import dask.array

        arrays, chunk_rows = {}, self._reader.grid().chunk_rows
        identity = digest(
            [self._reader.label, self._reader.content_key, WeightedRows(self._reader, self._members).identity()]
        )
        for name, field in self._reader.fields.items():
            if field.is_list or field.is_sparse:
                raise ArgumentError(
                    f"to_dask: field {quoted(name)} is {field}, which no Dask array holds. Pad it or drop it first, as "
                    "in dz.read_zarr(path).drop(name).dataset()."
                )
            rows = max(1, _DASK_BYTES // self._reader.row_bytes([name]))
            arrays[name] = dask.array.from_array(
                _FieldArray(self, name),
                chunks=(rows // chunk_rows * chunk_rows or rows, *field.shape),
                name=f"dz-{digest([identity, name])}",
                fancy=False,
                meta=np.empty((0,) * (1 + len(field.shape)), field.dtype),
            )
        return arrays

    def _rows(self, index: Any) -> Array:
        """The reader's numbers for these rows, in a new array."""
        count = len(self)
        if isinstance(index, slice):
            rows = np.arange(*index.indices(count))
            return rows if self._members is None else self._members[rows]
        if isinstance(index, str):
            raise UnknownNameError(
                f"A dataset is indexed by row, and {quoted(index)} is text. Write dataset[a:b][{quoted(index)}]."
            )
        rows = np.asarray(index)
        if rows.ndim != 1 or isinstance(index, tuple) or (len(rows) and rows.dtype.kind not in "biu"):
            if rows.ndim == 1 and rows.dtype.kind in "Of" and all(isinstance(item, int) for item in index):
                raise IndexError(f"Row {max(index, key=abs):,} is out of range: the dataset has {count:,} rows.")
            found = "a tuple" if isinstance(index, tuple) else f"{rows.dtype} of shape {rows.shape}"
            raise ArgumentError(f"Expected a row number, a slice, a list of row numbers or a mask, found {found}.")
        if rows.dtype.kind == "b":
            if len(rows) != count:
                raise IndexError(f"The mask has {len(rows):,} values, and the dataset has {count:,} rows.")
            rows = np.flatnonzero(rows)
        for row in (int(rows.min()), int(rows.max())) if len(rows) else ():
            if not -count <= row < count:
                raise IndexError(f"Row {row:,} is out of range: the dataset has {count:,} rows.")
        rows = rows.astype(np.int64)
        rows[rows < 0] += count
        return rows if self._members is None else self._members[rows]

    def summary(self) -> tuple[str, list[tuple[str, str]]]:
        size = format_bytes(len(self) * row_bytes(self._reader.fields))
        kind = "Dataset" if self._members is None else "Subset"
        return f"{kind} of {len(self):,} rows, {size} as batches: {self._reader.label}", field_rows(self.fields)


class _FieldArray:
    """One field, as the array that Dask slices."""

    def __init__(self, dataset: Dataset, name: str) -> None:
        field = dataset.fields[name]
        self.dataset, self.name = dataset, name
        self.dtype, self.shape, self.ndim = field.dtype, (len(dataset), *field.shape), 1 + len(field.shape)

    def __getitem__(self, index: Any) -> Any:
        first, *rest = index if isinstance(index, tuple) else (index,)
        rows = self.dataset._rows(first if isinstance(first, slice) else [first])
        values = self.dataset._reader.take(rows, [self.name])[self.name]
        return values[(slice(None) if isinstance(first, slice) else 0, *rest)]


class Mix(LeadsToLoader):
    """Several datasets, drawn from by weight. Made by `dz.mix`.

    Examples
    --------
    >>> zeros, ones = (dz.from_numpy({"x": np.full(100, value)}).dataset() for value in (0, 1))
    >>> dz.mix([zeros, ones], weights=[3, 1])
    <Mix: 75.0% from 100 rows, 25.0% from 100 rows>
    """

    _way_to_loader = "mix.loader(batch_size)"

    def __init__(self, shares: Sequence[WeightedRows]) -> None:
        self._shares = shares

    def __len__(self) -> int:
        """The rows of all datasets that are drawn from, which is the default `epoch_size`."""
        return sum(share.rows for share in self._shares)

    def __repr__(self) -> str:
        total = sum(share.weight for share in self._shares)
        return f"<Mix: {', '.join(f'{s.weight / total:.1%} from {s.rows:,} rows' for s in self._shares)}>"

    def loader(self, batch_size: int, **options: Unpack[Options]) -> Loader:
        """Batches that each meet the weights. The options are those of `dz.Loader`.

        Examples
        --------
        >>> zeros, ones = (dz.from_numpy({"x": np.full(100, value)}).dataset() for value in (0, 1))
        >>> len(dz.mix([zeros, ones]).loader(10, epoch_size=50))
        5
        """
        return Loader(self._shares, batch_size, **options)


def mix(datasets: Sequence[Dataset], weights: Sequence[float] | None = None) -> Mix:
    """Draw from several datasets at once. Each runs through all its rows, across epochs, before it repeats one.

    Parameters
    ----------
    datasets
        Their fields must have the same types, columns and categories.
    weights
        Each dataset's share of the draws; by default all are equal. One with a weight of 0 is left out.

    Returns
    -------
    Mix
        Its `loader` gives the batches.

    Examples
    --------
    >>> zeros, ones = (dz.from_numpy({"x": np.full(100, value)}).dataset() for value in (0, 1))
    >>> batch = next(iter(dz.mix([zeros, ones], weights=[3, 1]).loader(8, shuffle=True)))
    >>> np.bincount(batch["x"]).tolist()
    [6, 2]
    """
    if not isinstance(datasets, list | tuple) or not datasets or not all(isinstance(d, Dataset) for d in datasets):
        raise ArgumentError('mix: expected a list of datasets, as in dz.mix([a["train"], b["train"]]).')
    weights = [1.0] * len(datasets) if weights is None else weights
    if np.shape(weights) != (len(datasets),):
        raise ArgumentError(f"mix: expected a weight for each of the {len(datasets)} datasets, found {weights!r}.")
    shares = [
        WeightedRows(d._reader, d._members, check_weight(w, "mix")) for d, w in zip(datasets, weights, strict=True)
    ]
    for number, share in enumerate(shares):
        if share.weight and not share.rows:
            raise ArgumentError(f"mix: dataset {number} has no rows to draw. Leave it out, or give it a weight of 0.")
    if not any(share.weight for share in shares):
        raise ArgumentError("mix: every weight is 0. Give at least one dataset a weight above that.")
    return Mix([share for share in shares if share.weight])
