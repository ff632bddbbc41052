"""`Dataset`: rows of known length, by number or through a loader."""

import html
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dz.errors import ArgumentError, UnknownNameError, printable, quoted
from dz.rows import Rows
from dz.schema import Array, Field, Schema, row_bytes
from dz.steps.expand import Expr
from dz.storage import Location
from dz.store.manifest import Manifest
from dz.store.reader import Reader, SourceReader, StoreReader
from dz.units import format_bytes

_SCAN_BYTES = 8 << 20
_SHOWN_FIELDS = 30


class Dataset:
    """The rows of one split of a store, or of a source.

    `dataset[i]` is a row, and `dataset[a:b]` and `dataset[indices]` are batches. A dataset pickles, and works as a
    map-style PyTorch dataset with any sampler; `loader` is the fast way to read all of it.
    """

    def __init__(self, reader: Reader, members: Array | None = None) -> None:
        self._reader, self._members = reader, members

    @staticmethod
    def of_store(store: Location, manifest: Manifest, split: str) -> "Dataset":
        return Dataset(StoreReader(store, manifest, split))

    @staticmethod
    def of_rows(rows: Rows, fields: Schema, exprs: dict[str, Expr], identity: str) -> "Dataset":
        return Dataset(SourceReader(rows, fields, exprs, identity))

    @property
    def fields(self) -> Schema:
        """Each field's `dtype`, the `shape` of a row, the `names` of joined columns, and `categories`."""
        return dict(self._reader.fields)

    def __len__(self) -> int:
        return len(self._reader if self._members is None else self._members)

    def __getitem__(self, index: Any) -> dict[str, Any]:
        if isinstance(index, int | np.integer | np.ndarray) and np.ndim(index) == 0:
            return self.__getitems__([index])[0]
        if hasattr(index, "__index__") and getattr(index, "ndim", 0) == 0:
            return self[operator.index(index)]
        return self._reader.take(self._rows(index), self._reader.fields)

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Several rows by one read, as PyTorch's `DataLoader` asks for them."""
        batch = self._reader.take(self._rows(indices), self._reader.fields)
        return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        step = max(1, min(4096, _SCAN_BYTES // row_bytes(self._reader.fields)))
        for start in range(0, len(self), step):
            yield from self.__getitems__(range(start, min(start + step, len(self))))

    def subset(self, indices_or_mask: Any) -> "Dataset":
        """Some rows, as a dataset. Nothing is read or copied.

        Parameters
        ----------
        indices_or_mask
            Row numbers, in any order and with any repeats; a slice; or a bool for each row.
        """
        return Dataset(self._reader, self._rows(indices_or_mask))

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

    def __repr__(self) -> str:
        lines = self._lines()
        widths = [max(len(line[column]) for line in lines) for column in range(3)]
        body = ("  " + "  ".join([*map(str.ljust, line, widths), line[3]]).rstrip() for line in lines)
        return "\n".join([self._title(), *body])

    def _repr_html_(self) -> str:
        head = "".join(f"<th>{title}</th>" for title in ("Field", "Type", "Shape of a row", "Holds"))
        rows = ("".join(f"<td>{html.escape(cell)}</td>" for cell in line) for line in self._lines())
        body = "".join(f"<tr>{row}</tr>" for row in rows)
        return f"<div><p>{html.escape(self._title())}</p><table><tr>{head}</tr>{body}</table></div>"

    def _title(self) -> str:
        size = format_bytes(len(self) * row_bytes(self._reader.fields))
        kind = "" if self._members is None else "a subset, "
        return f"Dataset of {len(self):,} rows, {size} as batches ({kind}{printable(self._reader.label)})"

    def _lines(self) -> list[tuple[str, str, str, str]]:
        fields = list(self._reader.fields.items())
        lines = [(printable(name), f.type_name, str(f.shape), _holds(f)) for name, f in fields[:_SHOWN_FIELDS]]
        rest = len(fields) - len(lines)
        return [*lines, (f"and {rest:,} more", "", "", "")] if rest else lines


def _holds(field: Field) -> str:
    items = field.names or field.categories or []
    shown = ", ".join(quoted(item, 24) for item in items[:4]) + (", …" if len(items) > 4 else "")
    return f"{len(items):,} {'columns' if field.names else 'categories'}: {shown}" if items else ""
