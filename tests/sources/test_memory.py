import datetime

import numpy as np
import pandas as pd
import pytest

import dz
from dz.sources import memory
from tests.support import assert_same_batch


def text(*values):
    return np.array(values, object)


def test_arrays_and_lists_become_columns(rows):
    data = {"a": np.arange(4, dtype=">i2")[::2], 0: [1.5, None], "\0t": np.array([b"x", b"y"])}
    wanted = {"a": np.array([0, 2], "i2"), "0": np.array([1.5, np.nan]), "\\x00t": text("x", "y")}
    assert_same_batch(rows(dz.from_numpy(data)), wanted)
    assert_same_batch(dz.from_numpy(np.eye(2)).head(), {"x": np.eye(2)})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"a": [1], "b": [1, 2]}, '"a" has 1, "b" has 2'),
        ({"a": 1}, "single value"),
        ({"a": [1, "b"]}, "int, str"),
        ({1: [1], "1": [2]}, "more than one column"),
        ({"a": np.ma.array([1], mask=[True])}, "masked"),
        ({}, "empty"),
        ([1], "list"),
    ],
)
def test_what_is_not_columns_of_one_length_is_refused(data, message):
    with pytest.raises(dz.DzError, match=message):
        dz.from_numpy(data)


@pytest.mark.parametrize("values", [np.arange(5), text("a", "b", "ab", "", "a")])
def test_data_is_identified_by_content(tmp_path, values):
    values = values.copy()
    dz.from_numpy({"a": values}).write(tmp_path / "store")
    assert len(dz.from_numpy({"a": values.copy()}).write(tmp_path / "store")["train"]) == 5
    values[-1] = values[1]
    with pytest.raises(dz.StoreError):
        dz.from_numpy({"a": values}).write(tmp_path / "store")


def test_long_text_keeps_the_name_that_released_stores_know_it_by(monkeypatch):
    monkeypatch.setattr(memory, "SCAN_BYTES", 1 << 20)
    data = {"t": text("", "é", 'a"b')[np.arange(600_000) % 3], "n": np.arange(600_000)}
    assert dz.from_numpy(data).source.list().parts[0].name == "memory:c89d47b7cf2ec8e08e8aca4aa2d8cde7"


def test_the_types_of_pandas_follow_the_rules_of_csv(rows):
    columns = {
        0: pd.array([1, 2], "Int16"),
        "gaps": pd.array([1, None]),
        "objects": pd.Series([1, None], dtype=object),
        "text": pd.Series(["NA", pd.NA], dtype=object),
        "category": pd.Categorical(["b", None], ["z", "b"]),
        "numbered": pd.Categorical([20, 10]),
        "zoned": pd.to_datetime(["2020-01-01 09:00", None]).as_unit("s").tz_localize("Asia/Tokyo"),
        "day": [datetime.date(2020, 1, 2), None],
        "sparse": pd.arrays.SparseArray([0.0, 1.5]),
        "vector": list(np.eye(2)),
    }
    wanted = {
        "0": np.array([1, 2], "i2"),
        "gaps": np.array([1, np.nan]),
        "objects": np.array([1, np.nan]),
        "text": text("NA", ""),
        "category": text("b", ""),
        "numbered": np.array([20, 10]),
        "zoned": np.array(["2020-01-01", "NaT"], "M8[s]"),
        "day": np.array(["2020-01-02", "NaT"], "M8[D]"),
        "sparse": np.array([0, 1.5]),
        "vector": np.eye(2),
    }
    assert_same_batch(rows(dz.from_pandas(pd.DataFrame(columns))), wanted)


@pytest.mark.parametrize("dtype", ["Int64", object])
def test_large_ids_with_missing_values_keep_their_digits(rows, dtype):
    frame = pd.DataFrame({"id": pd.Series([123, None, 1582218195625938945], dtype=dtype)})
    with pytest.warns(dz.DzWarning, match="as text"):
        assert_same_batch(rows(dz.from_pandas(frame)), {"id": text("123", "", "1582218195625938945")})


def test_an_index_is_kept_unless_it_only_numbers_the_rows():
    frame = pd.DataFrame({"key": ["p", "q"], "a": [1, 2]})
    for data, names in (
        (frame.iloc[[1, 0]], ["key", "a"]),
        (frame.set_index("a"), ["a", "key"]),
        (frame.set_index("a", drop=False), ["key", "a"]),
        (frame.rename_axis("a"), ["a_index", "key", "a"]),
        (frame.set_axis(pd.date_range("2020", periods=2)), ["index", "key", "a"]),
        (frame.groupby("key").agg({"a": ["min", "max"]}), ["key", "a.min", "a.max"]),
    ):
        assert list(dz.from_pandas(data).head()) == names
