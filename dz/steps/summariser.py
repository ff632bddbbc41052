"""Summarising tables for many statistics at once, like columns together."""

from collections.abc import Hashable, Sequence
from typing import Any

from dz.core.matrix import as_matrix, fits_matrix
from dz.core.table import Table
from dz.steps.expressions import Slot
from dz.steps.statistics import Statistic


class Summariser:
    """Keeps, for each of `statistics`, the merged summary of the tables that it has been given."""

    def __init__(self, statistics: Sequence[Statistic]) -> None:
        self.statistics = statistics
        self.summaries: list[Any] = [None] * len(statistics)
        self._groups: dict[Hashable, tuple[list[int], list[str]]] = {}  # Positions, and the slots if they are alike.
        for position, statistic in enumerate(statistics):
            expr = statistic.expr
            if isinstance(expr, Slot) and fits_matrix(expr.field) and hasattr(statistic, "summarise_matrix"):
                positions, slots = self._groups.setdefault((type(statistic), expr.field.dtype), ([], []))
                positions.append(position)
                slots.append(expr.name)
            else:
                self._groups[position] = ([position], [])

    def add(self, table: Table) -> None:
        for positions, slots in self._groups.values():
            statistics: list[Any] = [self.statistics[position] for position in positions]
            matrix = as_matrix(table, slots) if slots else None
            if matrix is None:
                new = [statistic.summarise_table(table) for statistic in statistics]
            else:
                new = statistics[0].summarise_matrix(matrix)
            for position, statistic, summary in zip(positions, statistics, new, strict=True):
                earlier = self.summaries[position]
                self.summaries[position] = summary if earlier is None else statistic.merge(earlier, summary)
