"""Wide tables, whose like columns are fitted and transformed together."""

import numpy as np
import pytest
from sklearn import impute, preprocessing

import dz
from dz.core import matrix
from dz.steps.fusion import FusedOp, fused
from tests.support import everything

ROWS = 300


def wide_table():
    """Columns of three dtypes in turn, some far from zero, and one that is constant."""
    rng = np.random.default_rng(0)
    table = {}
    for index in range(36):
        values = rng.normal(10.0 ** (index % 5), 3, ROWS)
        if index % 3 < 2:
            values[rng.random(ROWS) < 0.2] = np.nan
        table[f"g{index}"] = values.astype(["f8", "f4", "i4"][index % 3])
    return table | {"constant": np.full(ROWS, 0.1)}


def recipe(scale):
    pipeline = getattr(dz.from_numpy(wide_table()).impute(dz.numeric()), scale)(dz.numeric())
    return pipeline.cast(dz.numeric(), "float32").select(x=dz.features())


@pytest.mark.parametrize(
    ("scale", "oracle"), [("standardize", preprocessing.scale), ("rescale", preprocessing.minmax_scale)]
)
def test_columns_together_equal_the_oracle_and_each_column_alone(scale, oracle, build, monkeypatch):
    store = build(recipe(scale))
    assert sum(isinstance(op, FusedOp) for op in fused(store.manifest.fitted_program().ops)) >= 6
    together = everything(store["train"])["x"]
    filled = impute.SimpleImputer().fit_transform(np.column_stack(list(wide_table().values())))
    np.testing.assert_allclose(together, oracle(filled), atol=1e-4)
    monkeypatch.setattr(matrix, "LEAST_COLUMNS", 1000)
    np.testing.assert_array_equal(everything(build(recipe(scale))["train"])["x"], together)


def test_a_refused_value_among_many_columns_is_named_by_its_column_and_row(build):
    table = {f"g{index}": np.zeros(50) for index in range(20)}
    table["g13"][41] = 1e6
    with pytest.raises(dz.StepError, match=r'"g13" holds.*row 41 '):
        build(dz.from_numpy(table).cast(dz.numeric(), "int16"))


def test_a_nan_among_many_joined_columns_is_reported(build):
    table = {f"g{index}": np.zeros(50) for index in range(20)}
    table["g7"][3] = np.nan
    with pytest.warns(dz.DzWarning, match=r'NaN .* the column "g7" \(1 value\)'):
        build(dz.from_numpy(table).select(x=dz.features()))
