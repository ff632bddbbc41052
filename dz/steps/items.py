"""The items of list columns: splitting text into them, and steps that treat each by itself."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, cast

from dz.core import ragged
from dz.core.arrays import DictionaryArray, Values, objects
from dz.core.ragged import Ragged
from dz.core.schema import TEXT, Field
from dz.core.table import Table
from dz.errors import BadRowError
from dz.steps.expressions import Expr, Slot


def split_cells(text: DictionaryArray, separator: str | None) -> Ragged:
    """Each cell as `str.split` cuts it. An empty one has no items."""
    text = text.pruned()
    cells: list[list[str]] = [cell.split(separator) if cell else [] for cell in text.values.tolist()]
    items = DictionaryArray.encode(objects(chain.from_iterable(cells)))
    return ragged.of_lengths(items, [len(cell) for cell in cells]).take(text.codes)


def item_by_item(function: Callable[[Any], Values], rows: Ragged) -> Ragged:
    """Rows of what `function` makes of the items. An item that it refuses is blamed on its row."""
    try:
        return rows.with_values(function(rows.values))
    except BadRowError as error:
        raise BadRowError(str(error), ragged.row_of_item(rows, error.row), hint=error.hint) from error.__cause__


@dataclass(frozen=True)
class Items(Expr):
    """The items of all rows of a list, or of text that `separator` cuts. Only a statistic reads it."""

    rows: Expr
    separator: str | None = None

    @property
    def type(self) -> Field:
        return Field(TEXT) if self.separator else self.rows.type.item

    def leaves(self) -> Iterator[Slot]:
        return self.rows.leaves()

    def evaluate(self, table: Table) -> Values:
        values = self.rows.evaluate(table)
        rows = split_cells(cast(DictionaryArray, values), self.separator) if self.separator else cast(Ragged, values)
        items: Values = rows.values
        return items

    def rebased(self, replace: Callable[[Slot], Slot], new_axes: tuple[int, ...] = ()) -> Expr:
        return Items(self.rows.rebased(replace, new_axes), self.separator)
