"""The table that every step is tried on, and what a case of the contract suite is."""

from typing import NamedTuple

import numpy as np
import pandas as pd

ROWS = 600


def make_frame():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "id": np.arange(ROWS),
            "a": rng.normal(50, 7, ROWS).round(3),
            "b": np.where(rng.random(ROWS) < 0.1, np.nan, rng.exponential(2, ROWS).round(2)),
            "k": rng.integers(0, 5, ROWS),
            "c": rng.choice(["red", "green", "blue", "ünï", ""], ROWS, p=[0.5, 0.3, 0.1, 0.02, 0.08]),
            "t": np.datetime64("2025-12-20", "us") + np.arange(ROWS) * np.timedelta64(5, "h"),
        }
    )


FRAME = make_frame()
COLUMNS = {name: FRAME[name].to_numpy() for name in FRAME}


class Case(NamedTuple):
    steps: object
    expected: object
    served: bool = True  # Whether the preprocessor gives the stored rows.
