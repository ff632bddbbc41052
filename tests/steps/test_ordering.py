import bisect

import numpy as np
import pytest

from dz.core.arrays import DictionaryArray, objects
from dz.core.table import as_values
from dz.steps.ordering import count_reached, differs_from_previous, is_sorted, sort_order

POOLS = [
    np.array([False, True]),
    np.array([-128, -1, 0, 127], "i1"),
    np.array([-40_000, -3, 0, 25_535, 25_536], "i4"),
    np.array([-(2**63), -1, 0, 5, 2**63 - 1]),
    np.array([0, 1, 2**63, 2**64 - 1], "u8"),
    np.array([2**64 - 3, 2**64 - 1], "u8"),
    np.array([-np.inf, -2.5, -0.0, 0.0, 1e-300, 3, np.inf]),
    np.array([-2.5, 0, 3], "f2"),
    np.array(["1901-01-01", "2024-01-01", "2024-01-01T00:00:00.000000001"], "M8[ns]"),
    np.array(["b", "a", "é", "ab", "B"]),
    np.array([7]),
]


def draw(rng, pools, rows):
    return [rng.choice(pool, rows) for pool in pools]


def as_rows(keys):
    return list(zip(*(key.tolist() for key in keys), strict=True))


@pytest.mark.parametrize("seed", range(60))
def test_rows_sort_and_fall_between_bounds_as_python_tuples_do(seed):
    rng = np.random.default_rng(seed)
    pools = [POOLS[index] for index in rng.integers(len(POOLS), size=rng.integers(1, 4))]
    keys, bounds = draw(rng, pools, rng.choice([0, 1, 200, 200])), draw(rng, pools, rng.integers(6))
    if seed % 3 == 0:
        keys[-1].sort()
    rows, values = as_rows(keys), list(map(as_values, keys))
    order = sort_order(values)
    assert order.tolist() == sorted(range(len(rows)), key=rows.__getitem__)
    assert is_sorted(values) == (rows == sorted(rows))
    assert is_sorted([each.take(order, 0) for each in values])
    bounds = [bound[np.lexsort(bounds[::-1])] for bound in bounds]
    reached = count_reached(list(map(as_values, bounds)), values)
    assert reached.tolist() == [bisect.bisect_right(as_rows(bounds), row) for row in rows]


def test_one_text_under_two_codes_is_one_key():
    values = DictionaryArray(np.array([0, 2, 2, 1, 0], "i1"), objects(["a longer text", "b", "a longer text"]))
    assert differs_from_previous(values).tolist() == [False, False, True, True]
    assert sort_order([values]).tolist() == [0, 1, 2, 4, 3]
    assert differs_from_previous(values[:1]).tolist() == []
