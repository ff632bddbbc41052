import numpy as np
import pytest
import zarr

import dz
from tests.support import assert_same_store

RNG = np.random.default_rng(0)
ROWS = 900
SOURCE = dz.from_numpy(
    {
        "g": np.arange(ROWS) % 3,
        "a": RNG.normal(size=ROWS),
        "b": RNG.normal(size=ROWS).astype("f4"),
        "c": RNG.choice(["u", "v", "w", ""], ROWS),
        "y": RNG.choice(["no", "yes"], ROWS),
    }
).target("y")

# Each with the shapes of the rows that other readers see.
RECIPES = {
    "one_hot": (lambda p: p.one_hot("c").select(x=dz.features(), y="y"), dict.fromkeys("gabcy", ())),
    "steps between": (
        lambda p: p.one_hot("c").shuffle().drop("g").rename({"b": "d"}).rescale("a").polynomial(["a", "d"]).encode("y"),
        dict.fromkeys("adcy", ()),
    ),
    "a polynomial of a column that then changes": (
        lambda p: p.polynomial(["a", "b"]).standardize("a").select(x=["a", "polynomial"]),
        dict.fromkeys(["a", "a~2", "b"], ()),
    ),
    "window": (
        lambda p: (
            p.one_hot("c")
            .window(["a", "c"], 6, by="g", target="y")
            .encode("target")
            .select(x=["a", "c"], y="target", b="b")
        ),
        dict.fromkeys(["a", "b", "c", "y", "window_start"], ()),
    ),
    "one_hot and polynomial of a window": (
        lambda p: (
            p.window(["a", "b", "c"], 4, stride=3).one_hot("c").polynomial(["a", "b"]).select(x=["c", "polynomial"])
        ),
        dict.fromkeys(["a", "b", "c", "window_start"], ()),
    ),
    "a step on the window ends the run": (
        lambda p: p.window("a", 5).standardize("a").shuffle().select(x=["a"]),
        {"a": (5,)},
    ),
    "a function ends the run": (lambda p: p.one_hot("c").map(lambda b: {"c": b["c"]}).select(x=["c"]), {"c": (3,)}),
}


@pytest.mark.parametrize(("steps", "shapes"), RECIPES.values(), ids=RECIPES)
def test_a_compact_store_holds_the_small_columns_and_gives_the_same_rows(build, small_shards, steps, shapes):
    dense, compact = build(steps(SOURCE)), build(steps(SOURCE), compact=True)
    assert_same_store(dz.open(compact.path), dense)
    assert compact["train"].fields == dense["train"].fields
    assert {name: a.shape[1:] for name, a in zarr.open_group(compact.path, mode="r")["train"].arrays()} == shapes
    compact.verify()


def test_other_readers_find_the_categories_beside_the_codes(build):
    codes = zarr.open_group(build(SOURCE.one_hot("c"), compact=True).path, mode="r")["train/c"]
    assert np.array([*codes.attrs["categories"], ""])[codes[:20]].tolist() == SOURCE.head(20)["c"].tolist()


def test_a_shuffle_after_a_deferred_window_points_to_the_loader(build):
    with pytest.raises(dz.StepError, match=r"loader\(shuffle=True\)"):
        build(SOURCE.window("a", 4).shuffle().select(x=["a"]), compact=True)


def test_a_value_that_the_reader_would_refuse_fails_the_build(build):
    source = dz.from_numpy({"t": np.arange(8), "y": np.array(list("ababaabz"))}).split_at("t", {"val": 4})
    with pytest.raises(dz.StepError, match='holds "z"'):
        build(source.window("t", 2, target="y").encode("target"), compact=True)
