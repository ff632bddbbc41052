import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import dz
from dz.core.schema import Field
from dz.steps.expressions import Slot
from dz.steps.statistics import Quantiles, Statistic
from tests.support import everything


def stored(build, pipeline, split="train"):
    return everything(build(pipeline)[split])


def test_the_bank_data_equals_scikit_learn_fitted_on_the_train_rows(public, build):
    path = public / "uci-bank-marketing" / "bank-additional.csv"
    frame = pd.read_csv(path, sep=";").drop(columns="conversion")
    numbered = dz.zip(dz.read_csv(path), dz.from_numpy({"row": np.arange(len(frame))}))
    store = build(
        numbered.target("conversion", "row")
        .split({"train": 0.8, "val": 0.2})
        .standardize(dz.numeric())
        .one_hot(dz.categorical())
        .shuffle()
        .select(x=[dz.numeric(), dz.features() - dz.numeric()], row="row")
    )
    numbers, text = frame.select_dtypes("number"), frame.select_dtypes(exclude="number")
    train = everything(store["train"])["row"]
    scaler = StandardScaler().fit(numbers.iloc[train])
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False).fit(text.iloc[train])
    expected = np.hstack([scaler.transform(numbers), encoder.transform(text)])
    assert sum(map(len, store.values())) == 4119
    for split in map(everything, store.values()):
        np.testing.assert_allclose(split["x"], expected[split["row"]], atol=1e-6)


def test_steps_learn_from_the_train_split_alone_or_else_from_the_first(build):
    source = dz.from_numpy({"t": np.arange(4), "x": np.array([0.0, 2, 100, np.nan]), "c": np.array(list("abza"))})
    pipeline = source.split_at("t", {"val": 2}).impute("x").rescale("x").encode("c")
    np.testing.assert_equal(stored(build, pipeline, "val"), {"t": [2, 3], "x": [50, 0.5], "c": [2, 0]})
    store = build(dz.from_numpy({"x": np.arange(200.0)}).split({"fit": 0.5, "rest": 0.5}).standardize("x"))
    assert everything(store["fit"])["x"].mean() == pytest.approx(0, abs=1e-12)
    assert everything(store["rest"])["x"].mean() != pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize("steps", [lambda p: p.target("c").encode("c"), lambda p: p.one_hot("c", unknown="error")])
@pytest.mark.parametrize("compact", [False, True])
def test_an_unseen_label_raises_with_its_value_and_row(build, steps, compact):
    source = dz.from_numpy({"t": np.arange(4), "c": np.array(list("abaz"))}).split_at("t", {"val": 2})
    with pytest.raises(dz.StepError, match=r'"c" holds "z".*source row 3 '):
        build(steps(source), compact=compact)


def test_categories_from_different_blocks_share_one_vocabulary(tmp_path, build):
    (tmp_path / "c.csv").write_text("c,n\n" + "a,1\nb,1\nc,1\n" + "b,1\n" * 60)
    store = build(dz.read_csv(tmp_path / "c.csv", block_size=16).one_hot("c"))
    assert store["train"].fields["c"].names == ["c=a", "c=b", "c=c"]
    assert everything(store["train"])["c"].sum(0).tolist() == [1, 61, 1]


def test_too_many_categories_need_max_categories(build):
    source = dz.from_numpy({"id": np.append(np.arange(10_001), [7, 7])})
    with pytest.raises(dz.StepError, match=r'"id" has more than 10,000.*max_categories'):
        build(source.one_hot("id"))
    assert build(source.one_hot("id", max_categories=2))["train"].fields["id"].names == ["id=0", "id=7"]


def test_a_constant_gives_zero_and_a_large_offset_loses_no_digits(build):
    noise = np.random.default_rng(0).normal(size=300_000)
    far32 = (noise + 1e4).astype(np.float32)
    data = {"same": np.full(len(noise), 0.1), "far": noise + 1e9, "far32": far32}
    found = stored(build, dz.from_numpy(data).impute("same").standardize(dz.numeric()))
    assert not found["same"].any()
    np.testing.assert_allclose(found["far"], (noise - noise.mean()) / noise.std(), atol=1e-6)
    assert found["far32"].dtype == np.float32
    np.testing.assert_allclose(
        found["far32"], StandardScaler().fit_transform(far32[:, None].astype(float))[:, 0], atol=1e-6
    )


@pytest.mark.parametrize(("axis", "others"), [(None, (0, 1, 2, 3)), (-1, (0, 1, 2)), (0, (0, 2, 3))])
def test_an_array_column_has_one_set_of_statistics_or_one_for_each_channel(build, axis, others):
    images = np.random.default_rng(0).integers(0, 200, (30, 2, 4, 3)).astype(np.uint8) + np.uint8([0, 20, 50])
    source = dz.from_numpy({"a": images, "b": images})
    store = build(source.standardize("a", channel_axis=axis).rescale("b", channel_axis=axis))
    found, low = everything(store["train"]), images.min(others, keepdims=True)
    expected = (images - images.mean(others, keepdims=True)) / images.std(others, keepdims=True)
    np.testing.assert_allclose(found["a"], expected.astype(np.float32), atol=1e-6, strict=True)
    np.testing.assert_allclose(found["b"], (images - low) / np.ptp(images, others, keepdims=True), atol=1e-6)
    np.testing.assert_allclose(store.preprocessor().inverse("a", found["a"]), images, atol=1e-4)


def test_array_columns_are_imputed_bucketized_and_gain_a_one_hot_axis(build):
    codes = np.array([[0, 2], [5, 2]])
    source = dz.from_numpy({"i": codes, "f": np.array([[1, np.nan], [3, 8]], "f4"), "g": [[1, np.nan], [3, 8]]})
    found = stored(build, source.one_hot("i").impute("f", strategy="median").bucketize("g", [2, 8]))
    np.testing.assert_array_equal(found["i"], np.eye(3, dtype="f4")[[[0, 1], [2, 1]]], strict=True)
    np.testing.assert_array_equal(found["f"], np.array([[1, 3], [3, 8]], "f4"), strict=True)
    assert found["g"].tolist() == [[0, 3], [1, 2]]


@pytest.mark.parametrize("strategy", ["mean", "median", "most_frequent"])
def test_times_are_imputed(build, strategy):
    times = np.array(["2026-01-01", "NaT", "2026-01-02", "2026-01-02", "2026-01-03"], "M8[s]")
    assert stored(build, dz.from_numpy({"t": times}).impute("t", strategy=strategy))["t"][1] == times[2]


@pytest.mark.parametrize(
    ("values", "message"), [([np.nan, np.nan], "has no values in the train split"), ([1, np.inf], "holds infinity")]
)
@pytest.mark.parametrize("step", ["impute", "standardize", "rescale"])
def test_what_cannot_be_fitted_raises(build, step, values, message):
    with pytest.raises(dz.StepError, match=f'{step}: column "x" {message}'):
        build(getattr(dz.from_numpy({"x": np.array(values)}), step)("x"))


def quantiles(values, shares, pieces):
    result, passes = Quantiles(Slot("x", Field(values.dtype)), "", shares), 0
    while isinstance(result, Statistic):
        summary, *rest = map(result.summarise, np.array_split(values, pieces))
        for other in rest:
            summary = result.merge(summary, other)
        result, passes = result.finalise(summary), passes + 1
    return result, passes


@given(
    arrays.arrays(np.float64, st.integers(1, 60), elements=st.floats(-1e300, 1e300))
    | arrays.arrays(np.int32, st.integers(1, 60), elements=st.integers(-1000, 1000))
    | arrays.arrays(np.uint8, st.integers(1, 60)),
    st.integers(1, 5),
)
def test_quantiles_equal_numpy_on_any_values(values, pieces):
    shares = (0.1, 0.5, 0.75)
    assert quantiles(values, shares, pieces)[0] == np.quantile(values.astype(float), shares).tolist()


def test_quantiles_stay_exact_when_they_take_several_passes():
    rng = np.random.default_rng(0)
    values = np.concatenate([rng.normal(size=150_000) * 1e6, 1 + rng.random(150_000) * 1e-9, np.zeros(20_000)])
    shares = tuple(np.arange(1, 10) / 10)
    found, passes = quantiles(rng.permutation(values), shares, 7)
    assert passes > 2
    assert found == np.quantile(values, shares).tolist()


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1, 300], "uint8"),
        ([1, -1], "uint64"),
        ([1, np.nan], "int32"),
        ([1, 2.0**63], "int64"),
        ([1, 1e9], "float16"),
        (["1", "x"], "float"),
    ],
)
def test_a_cast_that_would_change_a_value_raises(build, values, dtype):
    with pytest.raises(dz.StepError, match=r'cast: column "x" holds .*source row 1 '):
        build(dz.from_numpy({"x": np.array(values)}).cast("x", dtype))
