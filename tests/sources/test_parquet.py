import datetime
import decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dz
from tests.support import assert_same_batch

BIG = 1582218195625938945


def text(*values):
    return np.array(values, object)


@pytest.fixture
def saved(tmp_path):
    """`saved(columns, …)` is a pipeline over one file for each mapping."""

    def save(*parts, **options):
        for number, columns in enumerate(parts):
            pq.write_table(pa.table(columns), tmp_path / f"part-{number}.parquet", row_group_size=2)
        return dz.read_parquet(tmp_path / "*.parquet", **options)

    return save


@pytest.mark.parametrize("kind", [pa.null(), pa.float64(), pa.string()])
def test_a_part_whose_column_is_all_null_takes_the_type_of_the_others(saved, rows, kind):
    full = {"t": ["a"], "n": [7], "f": np.ones(1, "f4"), "d": np.array(["2020-01-02"], "M8[ms]")}
    wanted = {"t": text("", "a"), "n": np.array([np.nan, 7]), "f": np.array([np.nan, 1], "f4")}
    batch = rows(saved({name: pa.nulls(1, kind) for name in full}, full))
    assert_same_batch(batch, {**wanted, "d": np.array(["NaT", "2020-01-02"], "M8[ms]")})


@pytest.mark.parametrize("parts", [[[123, None, BIG]], [[123, None], [BIG]], [[123], [None], [BIG]]])
def test_large_ids_with_gaps_keep_their_digits_however_they_are_divided(saved, rows, parts):
    with pytest.warns(dz.DzWarning, match='"id".*as text'):
        assert_same_batch(rows(saved(*({"id": part} for part in parts))), {"id": text("123", "", str(BIG))})


def test_whole_numbers_are_appended_as_text_only_to_such_ids(saved, tmp_path):
    first = {"id": [None, BIG], "name": ["a", "b"]}
    with pytest.warns(dz.DzWarning, match="as text"):
        saved(first).write(tmp_path / "store")
    pq.write_table(pa.table({"id": [7], "name": [8]}), tmp_path / "part-1.parquet")
    with pytest.raises(dz.SourceError, match=r'part-1.*"name": expected text'):
        saved().write(tmp_path / "store", mode="append")
    pq.write_table(pa.table({"id": [7], "name": [None]}), tmp_path / "part-1.parquet")
    batch = saved().write(tmp_path / "store", mode="append")["train"][:]
    assert_same_batch(batch, {"id": text("", str(BIG), "7"), "name": text("a", "b", "")})


def test_arrow_types_become_columns(saved, rows):
    columns = {
        "list": pa.array([[1, 2], [3, 4]], pa.list_(pa.float32())),
        "nested": [[[1], [2]], [[3], [4]]],
        "words": [["a", "b"], ["c", None]],
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(8).reshape(2, 2, 2)),
        "struct": [{"a": 1, "b": "x"}, {"a": 2, "b": None}],
        "coded": pa.array(["u", None]).dictionary_encode(),
        "day": [datetime.date(2020, 1, 2), None],
        "zoned": pa.array([0, 1], pa.timestamp("ms", "Asia/Tokyo")),
        "price": [decimal.Decimal("1.10"), None],
        "flag": [True, False],
    }
    wanted = {
        "list": np.array([[1, 2], [3, 4]], "f4"),
        "nested": np.arange(1, 5).reshape(2, 2, 1),
        "words": text(["a", "b"], ["c", ""]),
        "tensor": np.arange(8).reshape(2, 2, 2),
        "struct.a": np.array([1, 2]),
        "struct.b": text("x", ""),
        "coded": text("u", ""),
        "day": np.array(["2020-01-02", "NaT"], "M8[s]"),
        "zoned": np.array([0, 1], "M8[ms]"),
        "price": np.array([1.1, np.nan]),
        "flag": np.array([True, False]),
    }
    assert_same_batch(rows(saved(columns)), wanted)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([{"a": [[1], [2, 3]]}], 'part-0.*"a".*lists of 1 to 2'),
        ([{"a": [[1], None]}], "missing lists"),
        ([{"a": [[1]]}, {"a": [None]}], "part-1.*only missing"),
        ([{"a": [[1]]}, {"a": [[2, 3]]}], r"part-1.*expected int64 \(1,\)"),
        ([{"a": [1]}, {"a": ["x"]}], "part-1.*expected int64.*found text"),
        ([{"a": [1]}, {"a": [1], "b": [2]}], 'part-1.*adds "b"'),
        ([{"a": [b"\xff"]}], "not UTF-8"),
    ],
)
def test_what_has_no_one_type_is_refused_by_name(saved, rows, parts, message):
    with pytest.raises(dz.SourceError, match=message):
        rows(saved(*parts))


def test_columns_are_matched_by_name_and_can_be_chosen(saved, rows):
    parts = {"a": [1], "b": [2], "bad": [[1, 2]]}, {"a": pa.array([], pa.null()), "b": []}, {"b": [4], "a": [3]}
    assert_same_batch(rows(saved(*parts, columns=["b", "a"])), {"b": np.array([2, 4]), "a": np.array([1, 3])})


def test_an_index_is_kept_as_from_pandas_keeps_it(tmp_path, rows, small_pieces):
    plain = pd.DataFrame({"a": np.arange(300), "key": [f"k{n}" for n in range(300)]})
    dated = plain.set_axis(pd.date_range("2020-01-01", periods=300, unit="us"))
    for frame in (plain, plain[plain.a % 7 < 2], plain.set_index("key"), plain.rename_axis("row")[5:], dated):
        frame.to_parquet(tmp_path / "a.parquet", row_group_size=50)
        assert_same_batch(rows(dz.read_parquet(tmp_path / "a.parquet")), dz.from_pandas(frame).head(300))


def test_repetitive_text_is_the_same_in_every_row_group(tmp_path, rows):
    words = [None if n % 11 == 0 else f"w{n // 700}{n % 3}" for n in range(3000)]
    pq.write_table(pa.table({"w": words, "pair": [[w, w] for w in words]}), tmp_path / "a.parquet", row_group_size=1000)
    wanted = text(*(word or "" for word in words))
    assert_same_batch(rows(dz.read_parquet(tmp_path / "a.parquet")), {"w": wanted, "pair": np.stack([wanted] * 2, 1)})


def test_partition_folders_become_columns(tmp_path, rows):
    frame = pd.DataFrame({"a": [1, 2, 3], "year": [999, 2020, 2020], "city": ["007", "a/b", "c d"]})
    frame.to_parquet(tmp_path / "data", partition_cols=["year", "city"])
    (tmp_path / "data" / "_SUCCESS").touch()
    assert_same_batch(rows(dz.read_parquet(tmp_path / "data")), {name: frame[name].to_numpy() for name in frame})


def test_a_cut_or_mislabelled_file_is_named(saved, tmp_path):
    pipeline, path = saved({"a": [1]}), tmp_path / "part-0.parquet"
    for data, message in ((path.read_bytes()[:-9], "truncated"), (b"a,b\n1,2\n", "not a Parquet file"), (b"", "empty")):
        path.write_bytes(data)
        with pytest.raises(dz.SourceError, match=f"part-0.parquet is {message}"):
            pipeline.head()
