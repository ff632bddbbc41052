"""`Head`, the batch that prints as a table, and batches as pandas DataFrames."""

import collections
import functools
import itertools
import math
import re
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from dz.core.display import escape
from dz.core.schema import Schema
from dz.core.units import format_bytes
from dz.errors import printable

if TYPE_CHECKING:
    import pandas

_MOST_ROWS, _MOST_COLUMNS, _MOST_ITEMS = 50, 60, 4
_CELL_CHARS, _LINE_CHARS = 40, 100
_GAP = "  "


class Head(dict[str, Any]):
    """The first rows of a pipeline, as `Pipeline.head` returns them: a dict of arrays that prints as a table.

    Examples
    --------
    >>> head = dz.from_numpy({"age": [20, 31], "city": ["Oslo", "Rome"]}).head()
    >>> head
    age    city
    int64  text
    20     Oslo
    31     Rome
    >>> head["age"]
    array([20, 31])
    """

    _fields: Schema | None = None  # For the names along the columns' last axes.

    def to_pandas(self) -> "pandas.DataFrame":
        """The rows as a DataFrame.

        A vector whose items have names, as from `select` or `one_hot`, gives a column for each. Any other array or
        list stays whole, one in each cell.

        Examples
        --------
        >>> rows = dz.from_numpy({"age": [20, 31], "city": ["Oslo", "Rome"]})
        >>> rows.one_hot("city").select(x=dz.features()).head().to_pandas()
            age  city=Oslo  city=Rome
        0  20.0        1.0        0.0
        1  31.0        0.0        1.0
        """
        return to_data_frame(self, self._fields or {})

    def __repr__(self) -> str:
        columns, note = self._shown()
        blocks = ["\n".join(_lines(block)) for block in _side_by_side(columns)]
        return "\n\n".join(blocks) + (f"\n{note}" if note else "")

    def _repr_html_(self) -> str:
        columns, note = self._shown()
        rows = []
        for number, cells in enumerate(itertools.zip_longest(*columns, fillvalue="")):
            tag = "th" if number < 2 else "td"
            rows.append("<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>")
        table = f"<table><thead>{''.join(rows[:2])}</thead><tbody>{''.join(rows[2:])}</tbody></table>"
        return f"{table}<p>{note}</p>" if note else table

    def _shown(self) -> tuple[list[list[str]], str]:
        """For each column its name, its type and its cells; and a line on what is left out."""
        columns, rows = [], 0
        for name, values in itertools.islice(self.items(), _MOST_COLUMNS):
            if not getattr(values, "shape", None):  # The user has put something else there.
                values = np.atleast_1d(np.array(values, object))
            rows = max(rows, values.shape[0])
            cells = map(format_cell, _rows_of(values[:_MOST_ROWS]))
            columns.append([printable(name), _type_name(values), *cells])
        left_out = {"row": rows - _MOST_ROWS, "column": len(self) - _MOST_COLUMNS}
        counts = [f"{count:,} more {noun}{'s' if count > 1 else ''}" for noun, count in left_out.items() if count > 0]
        return columns, f"and {' and '.join(counts)}" if counts else ""


def as_head(batch: Mapping[str, Any], fields: Schema) -> Head:
    if "jax" in sys.modules:
        _register_with_jax()
    head = Head(batch)
    head._fields = fields
    return head


@functools.cache
def _register_with_jax() -> None:
    """JAX looks into a dict, but takes a subclass of one for a leaf."""
    sys.modules["jax"].tree_util.register_pytree_node(Head, lambda head: ([dict(head)], None), lambda _, one: one[0])


def _is_sparse(values: Any) -> bool:
    return hasattr(values, "indptr")


def _rows_of(values: Any) -> list[Any]:
    return [values[row : row + 1] for row in range(values.shape[0])] if _is_sparse(values) else list(values)


def _type_name(values: Any) -> str:
    name = str(values.dtype)
    if name == "object":
        first = values.flat[0] if isinstance(values, np.ndarray) and values.size else ""
        name = "text" if isinstance(first, str) else type(first).__name__
    return f"{name} {values.shape[1:]}" if values.shape[1:] else name


def format_cell(value: Any) -> str:
    """One row's value in a few characters, safe for a terminal."""
    if _is_sparse(value):
        return f"<{value.nnz:,} of {math.prod(value.shape):,} values>"
    if isinstance(value, bytes):
        return f"<{format_bytes(len(value))}>"
    if isinstance(value, np.ndarray):
        items = ", ".join(map(format_cell, value.flat[:_MOST_ITEMS]))
        return f"[{items}, …]" if value.size > _MOST_ITEMS else f"[{items}]"
    if isinstance(value, np.datetime64):
        return re.sub(r"( 00:00:00)?(\.0+)?$", "", re.sub(r"(?<=\d)T", " ", str(value)), count=1)
    text = str(value) or '""'
    if isinstance(value, np.floating) and len(text) > 9 and not value.is_integer():
        text = f"{value:.6g}"
    return printable(text if len(text) <= _CELL_CHARS else f"{text[: _CELL_CHARS - 1]}…")


def _side_by_side(columns: list[list[str]]) -> Iterator[list[list[str]]]:
    """The columns in blocks that each fit on a line."""
    block: list[list[str]] = []
    chars = 0
    for column in columns:
        width = max(map(len, column))
        if block and chars + width > _LINE_CHARS:
            yield block
            block, chars = [], 0
        block.append(column)
        chars += width + len(_GAP)
    yield block


def _lines(columns: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in columns]
    for cells in itertools.zip_longest(*columns, fillvalue=""):
        yield _GAP.join(map(str.ljust, cells, widths)).rstrip()


def to_data_frame(batch: Mapping[str, Any], fields: Schema) -> "pandas.DataFrame":
    """See `Head.to_pandas`. An item whose name is taken is called `field[name]`."""
    import pandas

    item_names = {
        name: field.names
        for name, field in fields.items()
        if field.names and isinstance(batch.get(name), np.ndarray) and batch[name].shape[1:] == (len(field.names),)
    }
    uses = collections.Counter(item for name in batch for item in item_names.get(name, [name]))
    frames = []
    for name, values in batch.items():
        if name in item_names:
            labels = [item if uses[item] == 1 else f"{name}[{item}]" for item in item_names[name]]
            frames.append(pandas.DataFrame(values, columns=labels))
        elif len(getattr(values, "shape", ())) > 1:
            frames.append(pandas.DataFrame({name: np.fromiter(_rows_of(values), object)}))
        else:
            frames.append(pandas.DataFrame({name: values}))
    return pandas.concat(frames, axis=1) if frames else pandas.DataFrame()
