"""Stacks, cardinalities, clip, log1p and cross."""

import numpy as np
import pytest
from scipy import stats

import dz
from tests.support import assert_same_batch, everything

ROWS = dz.from_numpy(
    {"user": ["c", "a", "b", "a", "c", ""], "item": [5, 5, 5, 9, 7, 7], "age": [1.0, 2, 3, 4, 5, 6], "y": [0, 1] * 3}
)


def test_cardinalities_are_the_sizes_of_embedding_tables_also_after_apply(build):
    coded = ROWS.target("y").cross(["user", "item"], 50).encode("user", min_count=2).hash_encode("item", 2**40)
    names = ["user", "item", "age", "user*item"]
    store = build(coded.bucketize("age", [2, 4]).select(ids=dz.stack(names), user="user", item="item", y="y"))
    expected = {"ids": [3, 2**40, 4, 50], "user": [3], "item": [2**40], "y": None}
    for each in (dz.open(store.path), store.preprocessor(), build(ROWS.apply(store.preprocessor()))):
        assert {name: field.cardinalities for name, field in each.fields.items()} == expected
    batch = everything(store["train"])
    assert store.fields["ids"].names == names and batch["ids"][:, 1].tolist() == batch["item"].tolist()
    assert batch["item"].max() > 2**24 and batch["user"].tolist() == [1, 0, 2, 0, 1, 2]


def test_what_is_no_longer_codes_has_no_cardinalities(build):
    coded = ROWS.encode(["user", "item"])
    fields = build(coded.standardize("item").select(mixed=dz.stack(["user", "y"]), item="item")).fields
    assert [field.cardinalities for field in fields.values()] == [None, None]


@pytest.mark.parametrize(("a", "b", "common"), [("u1", "i1", "i2"), ("?", "?", "?"), ("i8", "f4", "f8")])
def test_a_stack_has_the_common_dtype(a, b, common):
    rows = dz.from_numpy({"a": np.array([1, 0], a), "b": np.array([0, 1], b)})
    stacked = rows.select(x=dz.stack(["a", "b"])).head()["x"]
    np.testing.assert_array_equal(stacked, np.eye(2, dtype=common), strict=True)


def test_a_stack_refuses_what_it_would_change_and_is_only_for_select():
    rows = dz.from_numpy({"a": np.array([2**63], "u8"), "b": [-1], "c": ["x"]})
    with pytest.raises(dz.StepError, match='"a" is uint64'):
        rows.select(x=dz.stack(["a", "b"])).head()
    with pytest.raises(dz.StepError, match=r'"c" is text.*encode'):
        rows.select(x=dz.stack(["b", "c"])).head()
    with pytest.raises(dz.ArgumentError, match="whole field of select"):
        rows.select(x=[dz.stack("a"), "b"])


def test_ids_that_float32_would_round_are_pointed_to_a_stack_which_keeps_them(build):
    rows = dz.from_numpy({"id": [2**24 + 1], "age": [3.0]})
    with pytest.warns(dz.DzWarning, match=r"dz\.stack"):
        build(rows.select(x=["id", "age"]))
    assert build(rows.select(x=["age"], ids=dz.stack(["id"])))["train"][0]["ids"].tolist() == [2**24 + 1]
    hashed = rows.hash_encode("id", 2**30)
    with pytest.raises(dz.StepError, match=r"dz\.stack"):
        hashed.select(x=dz.features()).head()
    assert hashed.select(x=dz.features() - dz.codes(), ids=dz.stack(dz.codes())).head()["ids"].dtype == np.int64


def test_rare_classes_of_a_target_get_the_unknown_code_when_that_was_asked_for():
    assert ROWS.target("item").encode("item", max_categories=1).head(6)["item"].tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(("step", "options"), [("encode", {}), ("one_hot", {}), ("multi_hot", {"separator": "|"})])
def test_a_column_that_min_count_leaves_no_category_is_named_in_a_warning(step, options, build):
    rows = dz.from_numpy({"user": ["a", "b", "c", "a"], "site": ["x", "x", "x", "y"]})

    def coded(min_count):
        return getattr(rows, step)(["user", "site"], min_count=min_count, **options).select(x=["user", "site"])

    with pytest.warns(dz.DzWarning, match=f'^{step}: no value of "user" occurs 3 times'):
        build(coded(3))
    # Neither a lower count nor a look at a sample warns, which here would raise.
    build(coded(2))
    coded(3).head()


@pytest.mark.parametrize("dtype", ["u1", "i2", "i8", "f2", "f4"])
@pytest.mark.parametrize("bounds", [(1, None), (None, 2.5), (-70_000.0, 2), (0, 60_000)])
def test_clip_is_that_of_numpy(dtype, bounds):
    values = np.array([0, 1, 2, 100], dtype)
    with np.errstate(over="ignore"):
        expected = np.clip(values, *bounds)
    clipped = dz.from_numpy({"x": values}).clip("x", min=bounds[0], max=bounds[1]).head()["x"]
    np.testing.assert_array_equal(clipped, expected, strict=True)


@pytest.mark.parametrize(
    "step",
    [
        lambda p: p.clip("age"),
        lambda p: p.clip("age", min="0"),
        lambda p: p.clip("age", min=np.nan),
        lambda p: p.clip("age", min=2, max=1),
        lambda p: p.encode("user", min_count=0),
        lambda p: p.encode("user", max_categories=1.5),
        lambda p: p.cross(["user", "item"], 0),
        lambda p: p.cross(["user", "item"], 5, name=3),
    ],
)
def test_bad_arguments_raise_at_once(step):
    with pytest.raises(dz.ArgumentError):
        step(ROWS)


def test_log1p_refuses_minus_one_with_its_row_and_is_undone(build):
    rows = dz.from_numpy({"n": [3.0, np.nan, -1.0, 40.0]})
    with pytest.raises(dz.StepError, match=r'"n" holds "?-1.*clip'):
        build(rows.log1p("n"))
    store = build(rows.impute("n", "constant", value=0).clip("n", min=0).log1p("n").standardize("n").select(x=["n"]))
    undone = store.preprocessor().inverse("x", everything(store["train"])["x"])
    np.testing.assert_allclose(undone[:, 0], [3, 0, 0, 40], atol=1e-4)


def test_a_missing_whole_number_is_served_through_clip_and_stack_as_it_is_alone(build):
    rows = dz.from_numpy({"a": [1, 4, 3], "b": [1, 4, 3]}).impute(["a", "b"]).clip("b", min=0)
    served = build(rows.select(a="a", both=dz.stack(["a", "b"]))).preprocessor()({"a": None, "b": None})
    assert served["both"].tolist() == [[3, 3]] and served["a"].tolist() == [3]


def test_crossed_codes_are_pinned_uniform_and_blind_to_how_a_column_was_read():
    a, b = np.divmod(np.arange(10_000), 100)
    crossed = dz.from_numpy({"a": a, "b": b}).cross(["a", "b"], 2**62).head(10_000)["a*b"]
    assert len(set(crossed.tolist())) == 10_000 and stats.chisquare(np.bincount(crossed % 50)).pvalue > 0.001
    other_types = dz.from_numpy({"a": a.astype(str), "b": b.astype(float)}).cross(["a", "b"], 2**62, name="ab")
    assert other_types.head(10_000)["ab"].tolist() == crossed.tolist()
    assert crossed[[1, 100]].tolist() == [3130436042231946449, 2822617180333773374]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda p: p.cross("user", 5), "two columns or more"),
        (lambda p: p.cross(["user", "item"], 5, name="age"), 'column "age" already'),
        (lambda p: p.one_hot("user").cross(["user", "item"], 5), "one shape"),
    ],
)
def test_a_cross_that_cannot_be_made_says_why(step, message):
    with pytest.raises(dz.StepError, match=message):
        step(ROWS).head()


def test_lists_are_encoded_item_by_item(build):
    rows = dz.from_numpy({"tags": dz.Ragged.from_rows([["b", "a"], [], ["b", "c", "a"]])})
    store = build(rows.encode("tags", min_count=2))
    assert everything(store["train"])["tags"].tolist() == [[1, 0], [], [1, 2, 0]]
    assert store.fields["tags"].cardinalities == [3]
    flat = dz.from_numpy({"tags": ["b", "a", "b", "c", "a"]}).hash_encode("tags", 99).head()["tags"]
    assert rows.hash_encode("tags", 99).head()["tags"].values.tolist() == flat.tolist()


def test_one_row_of_plain_values_is_served_as_it_is_in_a_batch(tmp_path, build):
    lines = "".join(f"{row},{row / 4 if row % 5 else ''},u{row % 40},{'é' * (row % 3)}\n" for row in range(100))
    (tmp_path / "rows.csv").write_text(f"n,x,user,note\n{lines}", "utf-8")
    rows = dz.read_csv(tmp_path / "rows.csv").impute("x").impute("note", "constant", value="none").encode("user")
    store = build(rows)
    assert everything(store["train"])["note"][:3].tolist() == ["none", "é", "éé"]
    serve = store.preprocessor()
    for row in ([7, 2.5, "u3", "é"], [-(2**63), None, None, None], [0, 2**60 + 1, "", " "], [True, 1, "new", "nan"]):
        one = dict(zip(serve.columns, row, strict=True))
        assert_same_batch(serve(one), serve({name: [value] for name, value in one.items()}))
    with pytest.raises(dz.StepError, match="cannot be read as int64"):
        serve({**one, "n": 2**63})


def test_whole_numbers_that_a_stack_with_floats_rounds_are_counted_in_a_warning(build):
    rows = dz.from_numpy({"id": [2**53 + 1, 2**30 + 1], "share": [0.5, 0.5]})
    with pytest.warns(dz.DzWarning, match=r'stacked with floats.*"id" \(1 value\)'):
        build(rows.select(x=dz.stack(["id", "share"])))
