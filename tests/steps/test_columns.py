import numpy as np
import pytest

import dz
from tests.support import everything

DATA = {
    "user": np.arange(40) // 2,
    "age": np.arange(40.0),
    "age2": np.arange(40) % 7,
    "city": np.array(["a", "b"] * 20),
    "flag": np.arange(40) % 3 == 0,
    "when": np.arange(40).astype("M8[D]"),
    "label": np.arange(40) % 2,
}
SOURCE = dz.from_numpy(DATA)
MARKED = SOURCE.target("label").split({"train": 0.6, "val": 0.4}, by="user")


@pytest.mark.parametrize(
    ("cols", "matched"),
    [
        (dz.numeric(), ["age", "age2"]),
        (dz.categorical(), ["city", "flag"]),
        (dz.temporal(), ["when"]),
        (dz.features(), ["age", "age2", "city", "flag", "when"]),
        (dz.matching("age"), ["age"]),
        (dz.matching(".*e.*"), ["age", "age2", "when"]),
        (dz.temporal() | dz.numeric(), ["age", "age2", "when"]),
        (dz.numeric() & dz.matching(r".*\d"), ["age2"]),
        (dz.features() - "age" - ["city", "when"], ["age2", "flag"]),
        (dz.temporal() | "user", ["user", "when"]),
    ],
    ids=repr,
)
def test_selectors_match_by_type_and_never_a_target_or_key(cols, matched):
    assert list(MARKED.drop(cols).head()) == [name for name in DATA if name not in matched]


def test_a_target_or_key_that_is_declared_later_is_not_matched_either():
    batch = SOURCE.standardize(dz.numeric()).rename({"label": "y"}).target("y").window("age", 2, by="user").head(20)
    np.testing.assert_array_equal(batch["y"], np.ones(20, int), strict=True)
    np.testing.assert_array_equal(batch["user"], np.arange(20), strict=True)


def test_the_target_mark_follows_a_column_and_codes_are_not_numeric(build):
    pipeline = SOURCE.drop("when").target("label").rename({"label": "y"}).cast("y", "int8").map(lambda b: b)
    store = build(
        pipeline.encode("city").one_hot("flag").select(x=dz.numeric(), rest=dz.features() - dz.numeric(), y="y")
    )
    fields = store["train"].fields
    assert fields["x"].names == ["user", "age", "age2"]
    assert fields["rest"].names == ["city", "flag=False", "flag=True"]
    assert (fields["y"].dtype, fields["y"].shape) == (np.int8, ())


def test_encoded_fields_list_their_categories_and_expanded_ones_their_names(build):
    pipeline = SOURCE.encode("city").polynomial(["age", "age2"]).time_features("when", parts=["hour"])
    fields = build(pipeline)["train"].fields
    assert fields["city"].categories == ["a", "b"]
    assert fields["polynomial"].names == ["age*age", "age*age2", "age2*age2"]
    assert fields["when"].names == ["when.hour_sin", "when.hour_cos"]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (lambda p: p.standardize("aeg"), 'no column "aeg". Did you mean "age"'),
        (lambda p: p.drop(dz.numeric() - "Age"), 'Did you mean "age"'),
        (lambda p: p.standardize("city"), '"city" is text.*one_hot'),
        (lambda p: p.impute("city"), "text, which has no mean"),
        (lambda p: p.select(x=["age", "city"]), '"city" is text'),
        (lambda p: p.select(x=["age", "when"]), '"when" is datetime64.*time_features'),
        (lambda p: p.select(x=dz.numeric(), y="label"), r'matches column "label".*\.target\("label"\)'),
        (lambda p: p.select(x=dz.matching("zzz")), "no column matches"),
        (lambda p: p.window("age", 3).select(x=["age", "age2"]), "do not join"),
        (lambda p: p.rename({"age": "city"}), 'two columns would be called "city"'),
        (lambda p: p.drop(dz.features()), "no column would be left"),
        (lambda p: p.one_hot("city", unknown="ignore"), '"zeros", "bucket", "error"'),
        (lambda p: p.impute("age", value=3), 'strategy="constant"'),
        (lambda p: p.split({"train": 0.5, "val": 0.3}), "add up to 1"),
        (lambda p: p.standardize(dz.numeric), "Call the selector"),
        (lambda p: p.cast("age", "decimal"), "no type"),
        (lambda p: p.window("age", 0), "size must be a whole number of 1 or more"),
    ],
)
def test_a_mistake_is_named_with_the_way_out(steps, message, build):
    with pytest.raises(dz.DzError, match=message):
        build(steps(SOURCE))


@pytest.mark.parametrize("compact", [False, True])
def test_nan_in_a_join_warns_naming_the_column(build, compact):
    source = dz.from_numpy({"fine": np.ones(3), "holey": np.array([1, np.nan, 3])})
    with pytest.warns(dz.DzWarning, match='column "holey"'):
        store = build(source.standardize("holey").select(x=dz.numeric()), compact=compact)
    np.testing.assert_array_equal(everything(store["train"])["x"], [[1, -1], [1, np.nan], [1, 1]])


def test_a_pipeline_is_immutable():
    cols = ["age"]
    dropped = SOURCE.drop(cols)
    cols.append("city")
    assert list(SOURCE.head()) == list(DATA)
    assert "city" in dropped.head()
