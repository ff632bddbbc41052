"""Running like ops on many columns as one, so that a wide table costs by its cells and not by its columns.

This is only a way to run a program: no store keeps it, and the results are those of the ops themselves.
"""

from collections.abc import Hashable, Iterable, Sequence

from dz.core.matrix import LEAST_COLUMNS, as_matrix, fits_matrix
from dz.core.schema import Schema
from dz.core.table import Table
from dz.errors import BadRowError
from dz.steps.expressions import Slot
from dz.steps.op import AnyOp, ColumnOp, RowOp


class FusedOp(RowOp):
    """Ops with the same `fusion_key`, each from one scalar slot to another."""

    def __init__(self, ops: Sequence[ColumnOp]) -> None:
        self.ops = ops
        self.sources = [name for op in ops for name in op.reads()]
        self.targets = {op.target.name: op.target.field for op in ops}
        self.compute = ops[0].fused_compute(ops)

    def reads(self) -> Iterable[str]:
        return self.sources

    def writes(self) -> Schema:
        return self.targets

    def apply(self, table: Table) -> Table:
        matrix = as_matrix(table, self.sources)
        if matrix is not None:
            try:
                return dict(zip(self.targets, self.compute(matrix), strict=True))
            except BadRowError:
                pass  # The column's own op raises it again, with the right column and row.
        return {op.target.name: op.compute(table[source]) for op, source in zip(self.ops, self.sources, strict=True)}


def fused(ops: Sequence[AnyOp]) -> list[AnyOp | FusedOp]:
    """The same program, with a `FusedOp` in place of each large group of like ops that do not depend on each other."""
    result: list[AnyOp | FusedOp] = []
    groups: dict[Hashable, list[ColumnOp]] = {}
    pending_slots: set[str] = set()

    def close_groups() -> None:
        for group in groups.values():
            result.extend([FusedOp(group)] if len(group) >= LEAST_COLUMNS else group)  # type: ignore[arg-type]
        groups.clear()
        pending_slots.clear()

    for op in ops:
        if not isinstance(op, RowOp) or not pending_slots.isdisjoint(op.reads()):
            close_groups()
        if isinstance(op, ColumnOp) and (key := _group_of(op)) is not None:
            groups.setdefault(key, []).append(op)
            pending_slots.add(op.target.name)
        else:
            result.append(op)
    close_groups()
    return result


def _group_of(op: ColumnOp) -> Hashable | None:
    source = op.source
    if not isinstance(source, Slot) or not fits_matrix(source.field) or not fits_matrix(op.target.field):
        return None
    key = op.fusion_key()
    return None if key is None else (type(op), source.field.dtype, op.target.field.dtype, key)
