"""Series to try steps on, and the ways to build them that must not show in the result."""

import contextlib
from unittest import mock

import numpy as np
import pandas as pd

from dz.execute import series, series_columns


def sensors(seed, rows=240, groups=3):
    """Interleaved groups of uneven length, in order of `t`, with runs of missing values and some gaps in time."""
    rng = np.random.default_rng(seed)
    is_missing = np.repeat(rng.random(rows) < 0.3, rng.choice([1, 1, 2, 40], rows, p=[0.4, 0.4, 0.17, 0.03]))[:rows]
    return pd.DataFrame(
        {
            "g": rng.choice([f"s{number}" for number in range(groups)], rows, p=rng.dirichlet(np.full(groups, 2))),
            "t": np.cumsum(rng.choice([1, 1, 1, 1, 1, 1, 1, 1, 1, 30], rows)),
            "x": rng.normal(1000, 3, rows).round(2),
            "n": rng.integers(1, 9, rows),
            "v": np.where(is_missing, np.nan, rng.normal(size=rows).round(2)),
            "c": np.where(np.roll(is_missing, 7), "", rng.choice(["a", "b", "c"], rows)),
        }
    )


@contextlib.contextmanager
def tiny_blocks():
    with mock.patch.object(series, "BLOCK_ROWS", 16), mock.patch.object(series_columns, "_MOST_SEED_ROWS", 8):
        yield
