import shlex

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from dz.cli import main


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # Which also undoes what a pipeline file adds.


@pytest.fixture
def run():
    """`run("build a.csv b.zarr", *more, status=0)` runs the command in this process."""

    def run(line, *more, status=0):
        result = CliRunner().invoke(main, [*shlex.split(line), *map(str, more)], catch_exceptions=False)
        assert result.exit_code == status, result.output
        assert "Traceback" not in result.output
        return result

    return run


@pytest.fixture
def sales():
    """sales.csv, with what real tables hold, and the frame that it was saved from."""
    rng, rows = np.random.default_rng(0), 400
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 365, rows), "D")
    frame = pd.DataFrame(
        {
            "order_id": rng.permutation(rows) + 1000,
            "price": np.where(rng.random(rows) < 0.1, np.nan, rng.normal(50, 10, rows).round(2)),
            "count": rng.integers(1, 9, rows),
            "shop": rng.choice(["north", "south", "west", ""], rows),
            "member": rng.random(rows) < 0.5,
            "day": days.where(rng.random(rows) > 0.1),
            "unused": np.nan,
            "remark": [f"the customer said thing {n}" for n in range(rows)],
            "churn": rng.choice(["no", "yes"], rows, p=[0.75, 0.25]),
        }
    )
    frame.to_csv("sales.csv", index=False)
    return frame
