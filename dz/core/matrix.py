"""Many scalar columns of a short table as one array.

A table of thousands of columns has few rows, and a NumPy call for each column would cost more than its arithmetic.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dz.core.schema import Array, Field
from dz.core.table import Table

LEAST_COLUMNS = 8
_MOST_ROWS = 2048  # Longer columns repay their own calls, and are not worth copying.


def fits_matrix(field: Field) -> bool:
    return field.shape == () and field.dtype.kind in "biuf"


def as_matrix(table: Table, names: Sequence[str]) -> Array | None:
    """A new array of `(columns, rows)`; None where that would not pay, or if the columns differ in dtype."""
    first = table[names[0]]
    if len(names) < LEAST_COLUMNS or len(first) > _MOST_ROWS:
        return None
    columns: list[Any] = [table[name] for name in names]
    try:
        flat: Array = np.concatenate(columns, dtype=first.dtype, casting="no")
    except TypeError:
        return None
    return flat.reshape(len(names), len(first))
