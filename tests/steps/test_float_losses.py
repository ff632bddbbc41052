"""What a join into float32 would change is refused or told."""

import numpy as np
import pytest

import dz
from tests.support import everything


def test_codes_that_float32_would_change_are_refused_and_the_way_out_keeps_them(build):
    source = dz.from_numpy({"u": np.arange(300), "v": np.ones(300)})
    with pytest.raises(dz.StepError, match=r'"u" holds codes up to 39,999,999.*field of its own'):
        build(source.hash_encode("u", 40_000_000).select(x=["u", "v"]))
    codes = everything(build(source.hash_encode("u", 40_000_000).select(x=["v"], ids="u"))["train"])["ids"]
    assert (codes != codes.astype("f4")).any()
    build(source.hash_encode("u", 2**24 + 1).select(x=["u", "v"]))


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, 2**24, 2**24 + 1], r'Whole numbers changed.*"a" \(1 value\).*field of its own'),
        ([1_767_225_601.0, 1_767_225_602.0, 5.5], r'Whole numbers changed.*"a" \(2 values\)'),
        ([1.0, -1e39, 1e39], r'too large for float32.*"a" \(2 values\).*field of its own'),
        ([1.0, 2.0, -np.inf], r'Infinity was joined.*"a" \(1 value\)'),
        ([1.0, np.nan, np.nan], r'NaN was joined.*"a" \(2 values\)'),
    ],
)
def test_values_that_a_join_spoils_are_counted_by_column(build, values, message, compact):
    source = dz.from_numpy({"a": np.array(values), "b": np.ones(3)})
    with pytest.warns(dz.DzWarning, match=message) as caught:
        build(source.select(x=["a", "b"]), compact=compact)
    assert len(caught) == 1
    np.testing.assert_array_equal(everything(build(source.select(x=["b"], a="a"))["train"])["a"], values)


def test_large_measurements_and_exact_whole_numbers_give_no_warning(build):
    source = dz.from_numpy({"sales": [123_456_789.37, 987_654_321.12, 555_555_555.0], "bytes": [2**30, 2**40, 0]})
    assert build(source.select(x=dz.features())).fields["x"].shape == (2,)


def test_infinity_only_in_val_warns_after_standardize(build):
    source = dz.from_numpy({"t": np.arange(4), "a": [1, 2, 3, np.inf]}).split_at("t", {"val": 3})
    with pytest.warns(dz.DzWarning, match='Infinity.*"a"'):
        build(source.standardize("a").select(x=["a"]))


def test_a_product_that_overflows_warns(build):
    with pytest.warns(dz.DzWarning, match='too large.*"a"'):
        build(dz.from_numpy({"a": np.array([1, 1e20], "f4")}).polynomial(["a"]))


@pytest.mark.parametrize("cast_after", [False, True])
def test_a_compact_window_is_checked_though_it_is_not_stored(build, cast_after):
    windows = dz.from_numpy({"a": np.ones(3), "id": [0, 1, 2**24 + 1]}).window("a", 2)
    with pytest.warns(dz.DzWarning, match='Whole numbers changed.*"id"'):
        build((windows.cast("id", "int32") if cast_after else windows).select(a="a", x=["id"]), compact=True)


def test_serving_appending_and_dataset_warn_too(tmp_path):
    small, large = (dz.from_numpy({"id": [value]}).select(x=["id"]) for value in (1, 2**24 + 1))
    serve = small.write(tmp_path / "s").preprocessor()
    for use in (lambda: serve({"id": 2**24 + 1}), lambda: large.write(tmp_path / "s", mode="append"), large.dataset):
        with pytest.warns(dz.DzWarning, match="Whole numbers changed"):
            use()
