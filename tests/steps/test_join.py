import pickle
import shutil

import numpy as np
import pandas as pd
import pytest

import dz
from dz.execute import collect, split, tasks
from tests.support import assert_same_store, everything

ITEMS = dz.from_numpy({"item": [7, 8, 9], "price": [70, 80, 90], "genre": ["jazz", "folk", "pop"]})


def sales(items):
    return dz.from_numpy({"id": np.arange(len(items)), "item": items})


@pytest.mark.parametrize("how", ["left", "inner"])
@pytest.mark.parametrize("on", [["n"], ["s"], ["s", "t", "n"]], ids="+".join)
def test_a_join_equals_pandas_but_a_missing_key_matches_nothing(how, on, build, monkeypatch, small_shards):
    monkeypatch.setattr(tasks, "_LEAST_TASK_BYTES", 1)
    monkeypatch.setattr(split, "_MOST_BLOCK_ROWS", 100)
    rng = np.random.default_rng(0)

    def keys(rows):
        columns = {
            "n": rng.choice([np.nan, *range(8)], rows),
            "s": rng.choice(["", "a", "b", "ü", "a longer key than one word"], rows),
            "t": rng.choice(np.array(["NaT", "2026-01-01", "1960-05-05"], "M8[s]"), rows),
        }
        return pd.DataFrame(columns)[on]

    left = keys(1500).assign(id=range(1500))
    right = keys(60).drop_duplicates()[2:].assign(x=lambda frame: np.arange(len(frame)) / 2, y="y")
    present = right[(right.notna() & (right != "")).all(axis=1)]
    expected = left.merge(present, how, on).fillna({"y": ""})
    alone = 1500 - len(left.merge(present, "inner", on))
    pipeline = dz.from_pandas(left).join(dz.from_pandas(right.reset_index(drop=True)), on, how=how)
    with pytest.warns(dz.DzWarning, match=f"join: {alone:,} of 1,500 rows"):
        store = build(pipeline)
    pd.testing.assert_frame_equal(store["train"].to_pandas(), expected)


def test_an_inner_join_drops_rows_in_every_split_and_later_steps_see_only_the_rest(build, client):
    pipeline = sales([7, 1, 9, 2, 8, 3]).split_at("id", {"val": 3}).join(ITEMS, "item", how="inner")
    with pytest.warns(dz.DzWarning, match='3 of 6 rows, the first with item="1", .* were dropped'):
        store = build(pipeline.standardize("price").shuffle(), client=client)
    assert sorted(everything(store["train"])["price"]) == [-1, 1]
    assert everything(store["val"])["genre"].tolist() == ["folk"]


@pytest.mark.filterwarnings("ignore:join")
@pytest.mark.parametrize(
    ("ours", "theirs", "partners"),
    [
        (np.array([1, 257, -1], "i8"), np.array([1, 255], "u1"), [0, -1, -1]),
        (np.array([-1, 5], "i1"), np.array([2**64 - 1, 5], "u8"), [-1, 1]),
        (np.array([2**64 - 1, 5], "u8"), np.array([-1, 5], "i8"), [-1, 1]),
        (np.array([2**53 + 1, 2**53], "i8"), np.array([2.0**53]), [-1, 0]),
        (np.array([2.0**53, 1.5, np.nan, np.inf, -0.0, 1]), np.array([2**53 + 1, 1, 0]), [-1, -1, -1, -1, 2, 1]),
        (np.array([0.0, -0.0]), np.array([-0.0]), [0, 0]),
        (np.array([0, 1, 2]), np.array([True, False]), [1, 0, -1]),
        (np.array(["2026-01-01T00", "2026-01-01T12"], "M8[s]"), np.array(["2026-01-01"], "M8[D]"), [0, -1]),
    ],
)
def test_keys_match_by_value_whatever_their_widths(ours, theirs, partners):
    other = dz.from_numpy({"item": theirs, "row": np.arange(len(theirs))})
    assert np.nan_to_num(sales(ours).join(other, "item").head(9)["row"], nan=-1).tolist() == partners


def test_a_row_with_no_partner_gets_each_types_missing_value(build):
    columns = {"item": [7], "flag": [True], "count": [3], "vector": np.ones((1, 2), "f4"), "code": ["a"], "hot": ["a"]}
    other = dz.from_numpy({**columns, "day": np.array(["2026-01-01"], "M8[D]")}).encode("code").one_hot("hot")
    with pytest.warns(dz.DzWarning, match="1 of 2 rows"):
        store = build(sales([1, 7]).join(other, "item").drop(["id", "item"]))
    nan = np.nan
    expected = {"flag": [nan, 1], "count": [nan, 3], "vector": [[nan, nan], [1, 1]], "code": [1, 0], "hot": [[0], [1]]}
    np.testing.assert_equal(everything(store["train"]), {**expected, "day": np.array(["NaT", "2026-01-01"], "M8[D]")})
    assert store.fields["hot"].names == ["hot=a"]
    assert store.preprocessor().inverse("code", [0, 1]).tolist() == ["a", ""]


def test_lists_are_joined_and_a_row_with_no_partner_gets_an_empty_one(build):
    lists = {"tags": dz.Ragged.from_rows([["a", ""], ["b"]]), "sizes": dz.Ragged.from_rows([[], [1, 2]])}
    with pytest.warns(dz.DzWarning, match="1 of 3 rows"):
        store = build(sales([8, 1, 7]).join(dz.from_numpy({"item": [7, 8], **lists}), "item").shuffle())
    rows = store["train"].subset(everything(store["train"])["id"].argsort())[:]
    assert (rows["tags"].tolist(), rows["sizes"].tolist()) == ([["b"], [], ["a", ""]], [[1, 2], [], []])


def test_serving_needs_only_the_key_and_a_pickle_needs_no_store(tmp_path):
    items = pd.DataFrame({"item": [f"item{number}" for number in range(20_000)], "price": np.arange(20_000) / 4})
    items.to_csv(tmp_path / "items.csv", index=False)
    sales(["item1"]).join(dz.read_csv(tmp_path / "items.csv"), "item").drop("id").write(tmp_path / "s")
    (tmp_path / "items.csv").unlink()
    assert (tmp_path / "s/zarr.json").stat().st_size < 20_000
    store = dz.open(tmp_path / "s")
    store.verify()
    pickled = pickle.dumps(store.preprocessor())
    shutil.rmtree(tmp_path / "s")
    serve = pickle.loads(pickled)
    assert serve({"item": "item19998"})["price"].tolist() == [4999.5]
    with pytest.warns(dz.DzWarning, match='1 of 2 rows, the first with item="new"'):
        np.testing.assert_equal(serve({"item": ["item4", "new"]})["price"], [1, np.nan])


def test_serving_an_inner_join_drops_no_row_but_apply_does(build):
    serve = build(sales([7]).join(ITEMS, "item", how="inner")).preprocessor()
    with pytest.raises(dz.StepError, match='row 1 has item="1", which the stored table lacks'):
        serve({"id": [0, 1], "item": [8, 1]})
    with pytest.warns(dz.DzWarning, match="1 of 2 rows"):
        assert everything(build(sales([1, 8]).apply(serve))["train"])["price"].tolist() == [80]


def test_labels_may_come_from_the_other_table_and_serving_goes_without_them(build):
    pipeline = sales([7, 8]).join(ITEMS, "item", how="inner").target("genre").encode("genre")
    assert list(build(pipeline.select(x=["id"], y="genre")).preprocessor()({"id": 5})) == ["x"]


def test_a_rerun_and_an_append_need_the_same_table_in_any_order_and_place(tmp_path, build):
    def write(items, table, mode):
        return sales(items).join(dz.from_numpy(table), "item", how="inner").write(tmp_path / "s", mode)

    write([7], {"item": [7, 8], "price": [70, 80]}, "create")
    with pytest.warns(dz.DzWarning, match="1 of 2 rows"):
        store = write([1, 8], {"item": [8, 7], "price": [80, 70]}, "append")
    assert everything(store["train"])["price"].tolist() == [70, 80]
    for mode in ("create", "append"):
        with pytest.raises(dz.StoreError, match=r"step 1 \(join\) has .*table"):
            write([7], {"item": [7, 8], "price": [71, 80]}, mode)


def test_the_other_pipeline_may_have_steps_a_join_and_a_key_from_its_paths(tmp_path, build):
    for item in ("a", "b"):
        (tmp_path / f"{item}.csv").write_text(f"maker,old\n{ord(item)},0\n0,1\n")
    makers = dz.from_numpy({"maker": [97, 98], "land": ["no", "it"]})
    items = dz.read_csv(f"{tmp_path}/{{item}}.csv").filter(lambda batch: batch["old"] == 0).join(makers, "maker")
    assert everything(build(sales(["b", "a"]).join(items, "item"))["train"])["land"].tolist() == ["it", "no"]


def test_a_compact_store_keeps_a_wide_column_once(build):
    rng = np.random.default_rng(0)
    other = dz.from_numpy({"item": np.arange(20), "vector": rng.random((20, 200), "f4"), "small": np.ones(20, "f4")})
    joined = sales(rng.integers(0, 20, 2000)).join(other, "item").join(ITEMS, "item", how="inner")
    later = joined.target_encode("item", "id").standardize("vector").shuffle()
    pipeline = later.select(x=["vector", "small", "item_target"], v="vector")
    with pytest.warns(dz.DzWarning, match="were dropped"):
        plain, compact = build(pipeline), build(pipeline, compact=True)
    assert_same_store(compact, plain)
    np.testing.assert_equal(next(iter(compact["train"].loader(2000))), everything(plain["train"]))
    assert max(array.field.row_bytes for array in compact.manifest.layout.arrays) <= 8


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"item": ["7"], "x": [1]}, 'key "item" is int64 here and text in the other table'),
        ({"item": [7, 8, 7], "x": [1, 2, 3]}, 'more than once, such as item="7" in its rows 0 and 2'),
        ({"item": [7], "id": [1]}, 'both sides have the column "id"'),
        ({"iten": [7], "x": [1]}, 'other table: there is no column "item". Did you mean "iten"'),
        ({"item": [np.nan], "x": [1]}, "no row with a value"),
        ({"item": [7], "x": [2**53 + 1]}, "would change 9007199254740993"),
        ({"item": [[7, 8]], "x": [1]}, "a key is one value a row"),
    ],
)
def test_tables_that_cannot_be_joined_say_why(other, message, build):
    with pytest.raises(dz.StepError, match=message):
        build(sales([7]).join(dz.from_numpy(other), "item"))


def test_a_key_that_was_scaled_or_encoded_is_refused_on_either_side():
    rows = sales([7, 8])
    for pipeline in (rows.encode("item").join(ITEMS, "item"), rows.join(ITEMS.standardize(dz.numeric()), "item")):
        with pytest.raises(dz.StepError, match="scaled or encoded"):
            pipeline.head()


def test_an_inner_join_with_no_partners_says_so(build):
    with pytest.raises(dz.StepError, match="None of its rows has a partner"):
        build(sales([1]).join(ITEMS, "item", how="inner"))


@pytest.mark.parametrize("limit", [1000, 120_000], ids=["by a sample", "while it is read"])
def test_a_table_past_the_limit_is_refused_before_anything_is_written(limit, tmp_path, monkeypatch):
    monkeypatch.setattr(collect, "MAX_TABLE_BYTES", limit)
    other = dz.from_numpy({"item": np.arange(10_000), "x": np.arange(10_000)})
    with pytest.raises(dz.StepError, match=r"holds more than .* kB"):
        sales([7]).join(other, "item").write(tmp_path / "s")
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"other": pd.DataFrame()}, "dz.from_pandas"),
        ({"other": ITEMS.kfold(2, 0)}, "has a kfold step"),
        ({"on": []}, "must be text"),
        ({"on": 3}, "must be text"),
        ({"on": ["item", "item"]}, "twice"),
        ({"how": "outer"}, '"left", "inner"'),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, message):
    with pytest.raises(dz.ArgumentError, match=message):
        sales([7]).join(**{"other": ITEMS, "on": "item", **arguments})
