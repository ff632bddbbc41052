"""A sparse column as two lists, which is how a store holds it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, cast

from dz.core.ragged import Ragged, SparseRows, index_dtype
from dz.core.schema import Field
from dz.core.table import Table
from dz.steps.expressions import Expr, Slot


@dataclass(frozen=True)
class Csr(Expr, kind="csr", stored="indices values width", since_format=2):
    """Sparse rows of `width`, from the lists of their indices and of their values."""

    indices: Slot
    values: Slot
    width: int

    @property
    def type(self) -> Field:
        return Field(self.values.field.dtype, (self.width,), is_sparse=True)

    def leaves(self) -> Iterator[Slot]:
        yield from (self.indices, self.values)

    def evaluate(self, table: Table) -> SparseRows:
        return SparseRows(cast(Ragged, table[self.indices.name]), cast(Ragged, table[self.values.name]), self.width)

    def rebased(self, replace: Callable[[Slot], Slot], new_axes: tuple[int, ...] = ()) -> Expr:
        return Csr(replace(self.indices), replace(self.values), self.width)


@dataclass(frozen=True)
class CsrPart(Expr):
    """One of the two lists of a sparse column. Only a build evaluates it, so it is never stored."""

    rows: Expr
    part: Literal["indices", "values"]

    @property
    def type(self) -> Field:
        field = self.rows.type
        return Field(index_dtype(field.size) if self.part == "indices" else field.dtype, (None,))

    @property
    def share(self) -> float:
        """Of the column's bytes."""
        field = self.rows.type
        return float(self.type.dtype.itemsize / (index_dtype(field.size).itemsize + field.dtype.itemsize))

    def leaves(self) -> Iterator[Slot]:
        return self.rows.leaves()

    def evaluate(self, table: Table) -> Ragged:
        rows = cast(SparseRows, self.rows.evaluate(table))
        return rows.indices if self.part == "indices" else rows.values

    def rebased(self, replace: Callable[[Slot], Slot], new_axes: tuple[int, ...] = ()) -> Expr:
        return CsrPart(self.rows.rebased(replace, new_axes), self.part)
