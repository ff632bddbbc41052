"""Telling, from a few rows, whether a user's function treats each row by itself.

A build calls the function on many batches, whose edges depend on block sizes. One that looks at neighbouring rows, as
a shift or a rolling mean does, would be wrong at every edge.
"""

from collections.abc import Callable, Iterable, Mapping

import msgspec
import numpy as np

from dz.core import table as tables
from dz.core.arrays import Values
from dz.core.schema import Array
from dz.core.table import Table
from dz.errors import StepError, listed, quoted


class Trial(msgspec.Struct, frozen=True):
    """What a function did with the first rows.

    Attributes
    ----------
    columns
        Each column that it returned: its name, the name of its dtype, and the shape of a row.
    unchanged
        Those that it returned as it was given them.
    row_bytes
        What one row takes, before and after the call together.
    """

    columns: list[tuple[str, str, tuple[int | None, ...]]]
    unchanged: list[str]
    row_bytes: int
    warnings: list[str]


def check_rows_are_independent(place: str, call: Callable[[Table], Table], table: Table, whole: Table) -> list[str]:
    """Raise if a row's result depends on other rows, and return a warning if it depends on chance or its position.

    `whole` is what `call` gave for `table`.
    """
    rows = tables.length(table)
    if rows < 2:
        return []
    in_parts = [call(part) for part in two_parts(table)]
    if any(tables.schema_of(part) != tables.schema_of(whole) for part in in_parts):
        return []  # The build checks every batch's types, and its message says more.
    suspects = _differing(whole, tables.concat(in_parts), _close)
    if not suspects:
        return []
    random = _differing(whole, call(table), _equal)
    # Some rows stay in their places while their neighbours change.
    stays = np.random.default_rng(0).permutation(rows) < rows // 2
    mixed = call(tables.take(table, np.where(stays, np.arange(rows), (np.arange(rows) + rows // 2) % rows)))
    kept = np.flatnonzero(stays)
    changed_with_neighbours = _differing(tables.take(whole, kept), tables.take(mixed, kept), _equal)
    if dependent := [name for name in suspects if name in changed_with_neighbours and name not in random]:
        raise StepError(
            f"{place} looks across rows: what it gives for {quoted(dependent[0])} depends on which other rows are in "
            "the batch, so it would be wrong at the edge of every block. Make it treat each row by itself. For a "
            "row's neighbours, use window, lag or rolling; for a mean or a scale, use standardize."
        )
    return [
        f"{place} gave other values of {listed(suspects)} when it was given the same {rows:,} rows in two batches, so "
        "the store depends on chance or on block sizes. For noise that is the same in every run, use augment's rng."
    ]


def check_same_rows(place: str, call: Callable[[Table], Iterable[Table]], table: Table) -> list[str]:
    """A warning unless a function that makes any number of rows, in any order, makes the same ones from two parts."""
    if tables.length(table) < 2:
        return []
    whole = list(call(table))
    in_parts = [made for part in two_parts(table) for made in call(part)]
    if not whole or any(tables.schema_of(made) != tables.schema_of(whole[0]) for made in whole + in_parts):
        return []
    if in_parts and not _differing(
        _sorted_values(tables.concat(whole)), _sorted_values(tables.concat(in_parts)), _close
    ):
        return []
    return [
        f"{place} made other rows when it was given the same {tables.length(table):,} rows in two batches, so it is "
        "random or looks across rows. For a row's neighbours, use window, lag or rolling; for noise, use augment's rng."
    ]


def two_parts(table: Table) -> list[Table]:
    """Cut at an odd row, so that a function which pairs rows is cut too."""
    rows = tables.length(table)
    middle = min(rows // 2 | 1, rows - 1)
    return [tables.cut(table, 0, middle), tables.cut(table, middle, rows)]


def _sorted_values(table: Table) -> dict[str, Array]:
    return {name: np.sort(tables.contents(values)[-1], axis=None) for name, values in table.items()}


def _differing(
    first: Mapping[str, Values], second: Mapping[str, Values], same: Callable[[Array, Array], bool]
) -> list[str]:
    """The columns of `first` that are not the `same` in `second`."""
    return [
        name
        for name in first
        if name not in second or not all(map(same, tables.contents(first[name]), tables.contents(second[name])))
    ]


def _equal(first: Array, second: Array) -> bool:
    return first.dtype == second.dtype and np.array_equal(first, second, equal_nan=first.dtype.kind in "fcmM")


def _close(first: Array, second: Array) -> bool:
    """Whether they are equal but for rounding."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if first.dtype.kind not in "fc":
        return np.array_equal(first, second, equal_nan=first.dtype.kind in "mM")
    # A matrix product rounds differently at each batch size, often in a narrower type than it returns.
    finite = first[np.isfinite(first)].astype(np.result_type(first, np.float64))
    precision = float(np.finfo(first.dtype).eps)
    with np.errstate(all="ignore"):
        spread = float(np.abs(finite - finite[0]).max()) if finite.size else 0.0
        return bool(np.allclose(first, second, rtol=8 * precision, atol=1e-3 * spread, equal_nan=True))
