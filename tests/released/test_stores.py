"""Stores that f35487d wrote, of every step and source. Later releases must pass this file and its data unchanged."""

import shutil

import numpy as np
import pytest

import dz
from tests.released import recipes
from tests.released.archives import assert_same
from tests.released.recipes import APPENDED, BUILT, FORMS, SERVED, table

pytestmark = pytest.mark.filterwarnings("ignore::dz.DzWarning")

# For floats that are computed again. Those that are only read must be equal.
ROUNDING = 1e-6

each_step = pytest.mark.parametrize("name", recipes.STEP_NAMES)
each_form = pytest.mark.parametrize("form", FORMS)
each_source = pytest.mark.parametrize("name", recipes.SOURCES)

FITTED, NEW = table(*BUILT), table(*SERVED)
ORACLES = {
    "impute-mean": np.nan_to_num(NEW["size"], nan=np.nanmean(FITTED["size"])),
    "impute-median": np.nan_to_num(NEW["size"], nan=np.nanmedian(FITTED["size"])),
    "impute-constant": np.nan_to_num(NEW["size"], nan=-1),
    "standardize": (NEW["size"] - np.nanmean(FITTED["size"])) / np.nanstd(FITTED["size"]),
    "standardize-channels": (NEW["image"] - FITTED["image"].mean((0, 1))) / FITTED["image"].std((0, 1)),
    "rescale": (NEW["price"] - FITTED["price"].min()) / np.ptp(FITTED["price"]),
    "encode": np.full(len(NEW["id"]), 3),
    "one-hot": NEW["tag"][:, None] == ["a", "b", "é"],
    "one-hot-error": NEW["colour"][:, None] == recipes.COLOURS,
    "bucketize-edges": np.where(np.isnan(NEW["size"]), 3, np.digitize(NEW["size"], [1, 4.5])),
    "map": (NEW["price"] - FITTED["price"].mean()) / FITTED["price"].std(),
    "flat-map": np.repeat(NEW["price"], 2),
}


@each_form
@each_step
def test_a_store_opens_whole_and_serves(name, form, released, recorded):
    store, wanted = dz.open(released / f"steps/{name}-{form}"), recorded["steps"][name, form]
    store.verify()
    assert_same(recipes.contents(store), wanted["built"])
    served = recipes.served(name, store.preprocessor(recipes.FUNCTIONS.get(name)))
    assert_same(served, wanted["served"], tolerance=ROUNDING)
    if name in ORACLES:
        np.testing.assert_allclose(served["batch"]["x"], ORACLES[name], atol=1e-5)


@each_form
@each_step
def test_a_store_takes_an_append(name, form, released, recorded, tmp_path):
    path = shutil.copytree(released / f"steps/{name}-{form}", tmp_path / "store")
    store = recipes.step_pipeline(name, APPENDED, released).write(path, mode="append", compact=FORMS[form])
    store.verify()
    assert_same(recipes.contents(store), recorded["steps"][name, form]["appended"], tolerance=ROUNDING)


@each_step
def test_the_same_recipe_gives_the_same_rows_in_the_same_order(name, released, recorded, tmp_path):
    store = recipes.step_pipeline(name, BUILT, released).write(tmp_path / "store")
    assert_same(recipes.contents(store), recorded["steps"][name, "dense"]["built"], tolerance=ROUNDING)


@pytest.mark.parametrize("mode", ["create", "append"])
def test_a_store_knows_the_rows_that_it_already_holds(mode, released, recorded, tmp_path):
    path = shutil.copytree(released / "steps/tabular-dense", tmp_path / "store")
    store = recipes.step_pipeline("tabular", BUILT, released).write(path, mode=mode)
    assert_same(recipes.contents(store), recorded["steps"]["tabular", "dense"]["built"])


@each_source
def test_a_store_from_files_opens_whole_and_takes_a_new_file(name, released, recorded, tmp_path):
    path, wanted = shutil.copytree(released / "from" / name, tmp_path / "store"), recorded["sources"][name]
    assert_same(recipes.contents(dz.open(path)), wanted["built"])
    store = recipes.source_pipeline(name, released / "sources/later").write(path, mode="append")
    store.verify()
    assert_same(recipes.contents(store), wanted["appended"], tolerance=ROUNDING)


@each_source
def test_a_store_from_files_serves(name, released, recorded):
    train = recorded["sources"][name]["built"]["rows"]["train"]
    prices = FITTED["price"][train["id"]]
    served = dz.open(released / "from" / name).preprocessor()({**train, "price": prices})
    np.testing.assert_allclose(served["price"], (prices - prices.mean()) / prices.std(), atol=ROUNDING)


@each_source
def test_the_same_files_split_and_shuffle_the_same_way(name, released, recorded, tmp_path):
    store = recipes.placed_pipeline(name, released / "sources/first").write(tmp_path / "store")
    assert_same(recipes.contents(store), recorded["sources"][name]["placed"])
