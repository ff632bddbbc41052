"""Measuring statistics: each task summarises its rows, and the summaries are merged in the order of the rows."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from dz.core.rows import Rows
from dz.core.schema import Json
from dz.execute import tasks
from dz.execute.derived import in_pieces
from dz.execute.receipts import Rounds
from dz.steps.statistics import Statistic


def measure(rounds: Rounds, rows: Rows, statistics: Sequence[Statistic]) -> list[Json]:
    """All of them in one pass, and those that ask for it in further ones."""
    results: list[Any] = list(statistics)
    cuts = tasks.spans([len(rows)], [tasks.stream_share(rows)])
    while wanted := {index: each for index, each in enumerate(results) if isinstance(each, Statistic)}:
        current = list(wanted.values())
        # A summary may be large, so few are let wait for their turn.
        parts = rounds.map("Fitting", partial(_summarise, current), tasks.slices([rows], cuts), lambda r: r[0], ahead=8)
        merged = _merged(current, (summaries for _, summaries in parts))
        for index, statistic, summary in zip(wanted, current, merged, strict=True):
            results[index] = statistic.finalise(summary)
    return results


def _merged(statistics: Sequence[Statistic], parts: Iterable[list[Any]]) -> list[Any]:
    total: list[Any] = []
    for part in parts:
        total = [each.merge(a, b) for each, a, b in zip(statistics, total, part, strict=True)] if total else part
    return total


def _summarise(statistics: Sequence[Statistic], rows: Rows) -> tuple[int, list[Any]]:
    columns = list({name: None for each in statistics for name in each.expr.slots()})
    weight = max(each.expr.type.size * 8 for each in statistics)
    pieces = in_pieces(rows, 0, len(rows), columns, max(1, weight))
    parts = ([each.summarise(each.expr.evaluate(table)) for each in statistics] for _, table in pieces)
    return len(rows), _merged(statistics, parts)
