"""A function that looks across rows is refused before it can be wrong at a block's edge."""

import numpy as np
import pandas as pd
import pytest

import dz
from tests.support import everything

VALUES = np.random.default_rng(0).normal(1e9, 5, 2000)
SOURCE = dz.from_numpy({"v": VALUES})

ACROSS_ROWS = {
    "shift": lambda v: pd.Series(v).shift(1).to_numpy(),
    "lead": lambda v: pd.Series(v).shift(-24).to_numpy(),
    "roll": lambda v: np.roll(v, 2),
    "rolling mean": lambda v: pd.Series(v).rolling(7, min_periods=1).mean().to_numpy(),
    "cumsum": np.cumsum,
    "centring": lambda v: v - v.mean(),
}


@pytest.mark.parametrize("function", ACROSS_ROWS.values(), ids=ACROSS_ROWS)
@pytest.mark.parametrize("run", ["write", "head", "dataset"])
def test_a_map_that_looks_across_rows_is_refused(build, function, run):
    pipeline = SOURCE.map(lambda batch: {**batch, "p": function(batch["v"])}, name="f")
    with pytest.raises(dz.StepError, match=r'"f" looks across rows.*"p".*use window'):
        build(pipeline) if run == "write" else getattr(pipeline, run)()


def test_so_is_a_filter_and_a_flat_map_is_warned_of(build):
    with pytest.raises(dz.StepError, match="looks across rows"):
        build(
            SOURCE.filter(lambda batch: np.diff(batch["v"], prepend=0).cumsum() > np.maximum.accumulate(batch["v"]) - 1)
        )
    with pytest.warns(dz.DzWarning, match="looks across rows"):
        build(SOURCE.flat_map(lambda batch: {"step": np.diff(batch["v"])}))


@pytest.mark.parametrize("seed", [None, 0])
def test_a_random_function_works_with_a_warning(build, seed):
    def noisy(batch):
        return {"v": batch["v"] + np.random.default_rng(seed).random(len(batch["v"]))}

    with pytest.warns(dz.DzWarning, match='other values of "v".*augment'):
        assert np.abs(everything(build(SOURCE.map(noisy))["train"])["v"] - VALUES - 0.5).max() <= 0.5


def test_rounding_that_differs_with_the_batch_size_is_no_fault(build):
    weights = np.random.default_rng(0).normal(size=(300, 20)).astype("f4")
    rows = np.random.default_rng(1).normal(size=(500, 300)).astype("f4")

    def embed(batch):
        step = 7 if len(batch["x"]) % 2 else 300
        return {"x": sum(batch["x"][:, at : at + step] @ weights[at : at + step] for at in range(0, 300, step))}

    found = everything(build(dz.from_numpy({"x": rows}).map(embed))["train"])["x"]
    np.testing.assert_allclose(found, rows @ weights, atol=1e-3)
