"""Stores and loader states as format 1 wrote them. Later releases must pass this file and its data unchanged.

The stores in `format-1/` are `RECIPES` on `table(0, 120)`, with chunks of 256 bytes and shards of 2 kB; `appended` then
got `table(120, 150)`. `states.json` has, for each, a loader's state after two batches and the rows that followed.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import dz

HERE = Path(__file__).parent / "format-1"
STATES = json.loads((HERE / "states.json").read_text())
COLOURS = ["blue", "green", "red"]


def table(start, stop):
    row = np.arange(start, stop)
    return {
        "id": row,
        "user": np.char.add("u", (row % 12).astype(str)),
        "size": np.where(row % 10 == 3, np.nan, row % 7),
        "colour": np.array(COLOURS)[row % 3],
        "day": np.datetime64("2026-01-01") + row,
    }


def tabular(source):
    pipeline = source.target("id").split({"train": 0.7, "val": 0.3}, by="user").impute("size").standardize("size")
    return pipeline.one_hot("colour").shuffle(seed=1).select(x=["size", "colour"], id="id", user="user", day="day")


def windowed(source):
    pipeline = source.one_hot("colour").window(["id", "colour"], 3, by="user", order="day", target="id")
    return pipeline.select(x=["id", "colour"], id="target")


RECIPES = {"dense": tabular, "compact": tabular, "windows": windowed, "appended": tabular}


def expected(ids):
    whole = table(0, 200)
    fitted = whole["size"][:120][np.isin(whole["user"][:120], STATES["train users"])]
    mean = np.nanmean(fitted)
    size = (np.nan_to_num(whole["size"], nan=mean) - mean) / np.nan_to_num(fitted, nan=mean).std()
    x = np.column_stack([size, np.eye(3)[whole["id"] % 3]])
    return {"x": x[ids], "id": ids, "user": whole["user"][ids], "day": whole["day"][ids]}


def check_table(store, rows):
    store.verify()
    batches = {split: dataset[:] for split, dataset in store.items()}
    assert sorted(np.concatenate([batch["id"] for batch in batches.values()])) == list(range(rows))
    assert sorted(set(batches["train"]["user"])) == STATES["train users"]
    for batch in batches.values():
        wanted = expected(batch["id"])
        np.testing.assert_allclose(batch.pop("x"), wanted.pop("x"), atol=1e-6)
        np.testing.assert_equal(batch, wanted)


def check_windows(store, rows):
    store.verify()
    batch = store["train"][:]
    assert sorted(batch["id"]) == list(range(36, rows))
    ids = batch["id"][:, None] - [36, 24, 12]
    np.testing.assert_array_equal(batch["x"], np.concatenate([ids[..., None], np.eye(3)[ids % 3]], axis=2))


@pytest.mark.parametrize("name", RECIPES)
def test_it_opens_whole_and_takes_an_append(name, tmp_path):
    check, rows = check_windows if name == "windows" else check_table, 150 if name == "appended" else 120
    check(dz.open(HERE / name), rows)
    shutil.copytree(HERE / name, tmp_path / name)
    check(RECIPES[name](dz.from_numpy(table(rows, 200))).write(tmp_path / name, mode="append"), 200)


@pytest.mark.parametrize("name", RECIPES)
def test_a_saved_loader_state_goes_on_with_the_same_rows(name):
    loader = dz.open(HERE / name)["train"].loader(8, shuffle=True, seed=5)
    loader.load_state_dict(STATES[name]["state"])
    assert [batch["id"].tolist() for batch in loader] == STATES[name]["rest"]


@pytest.mark.parametrize("name", ["dense", "compact"])
def test_its_preprocessor_still_serves(name):
    served = dz.open(HERE / name).preprocessor()(table(150, 160))
    np.testing.assert_allclose(served["x"], expected(np.arange(150, 160))["x"], atol=1e-6)


def test_the_same_recipe_still_splits_and_shuffles_the_same_way(tmp_path):
    store = tabular(dz.from_numpy(table(0, 120))).write(tmp_path / "new")
    for split, dataset in dz.open(HERE / "dense").items():
        assert store[split][:]["id"].tolist() == dataset[:]["id"].tolist()


def test_a_wide_one_hot_is_read_by_index_and_by_the_loader():
    """`wide` is `one_hot("id")` of `table(0, 120)`, joined with nothing else, beside `day`."""
    dataset = dz.open(HERE / "wide")["train"]
    np.testing.assert_array_equal(dataset[:]["x"], np.eye(120))
    (batch,) = dataset.loader(120, shuffle=True)
    np.testing.assert_array_equal(batch["x"], np.eye(120)[(batch["day"] - table(0, 1)["day"]).astype(int)])
