import datetime
import decimal
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dz
from tests.support import assert_same_batch, everything, python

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
def test_large_ids_with_missing_values_keep_their_digits_however_they_are_divided(saved, rows, parts):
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
        ([{"a": [[[1], [2, 3]]]}], 'part-0.*"a".*differ in length'),
        ([{"a": [[[1], None]]}], "lists that are missing"),
        ([{"a": [[1]]}, {"a": [1]}], r"part-1.*expected int64 \(None,\), as.*found int64\."),
        ([{"a": [[[1]]]}, {"a": [[[2, 3]]]}], r"part-1.*expected int64 \(1, 1\)"),
        ([{"a": [1]}, {"a": ["x"]}], "part-1.*expected int64.*found text"),
        ([{"a": [1]}, {"a": [1], "b": [2]}], 'part-1.*adds "b"'),
        ([{"a": [1]}, {"a": [b"\xff"]}], "part-1.*expected int64.*found bytes"),
    ],
)
def test_what_has_no_one_type_is_refused_by_name(saved, rows, parts, message):
    with pytest.raises(dz.SourceError, match=message):
        rows(saved(*parts))


def test_columns_are_matched_by_name_and_can_be_chosen(saved, rows):
    parts = {"a": [1], "b": [2], "bad": [[1, 2]]}, {"a": pa.array([], pa.null()), "b": []}, {"b": [4], "a": [3]}
    assert_same_batch(rows(saved(*parts, columns=["b", "a"])), {"b": np.array([2, 4]), "a": np.array([1, 3])})


def test_an_index_is_kept_as_from_pandas_keeps_it(tmp_path, rows, small_tables):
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


def test_int96_times_keep_their_dates_and_their_nanoseconds(tmp_path, rows):
    far = np.array(["2020-01-02T03:04:05.000006", "NaT", "9999-12-31", "0001-01-01", "1999-01-01"], "M8[us]")
    near = np.arange(5).astype("M8[ns]")
    table = pa.table({"far": far, "near": near, "nested": pa.StructArray.from_arrays([far], ["t"])})
    for number, part in enumerate([table[:2], table[2:]]):
        pq.write_table(part, tmp_path / f"{number}.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    pipeline = dz.read_parquet(tmp_path / "*.parquet")
    assert_same_batch(pipeline.head(), {"far": far, "near": near, "nested.t": far})
    pipeline.write(tmp_path / "store")
    pq.write_table(table[:1], tmp_path / "2.parquet", use_deprecated_int96_timestamps=True)
    batch = everything(pipeline.write(tmp_path / "store", mode="append")["train"])
    assert_same_batch({"far": batch["far"]}, {"far": np.append(far, far[0])})


@pytest.mark.parametrize("group_rows", [1, 2])
def test_nanoseconds_beside_a_far_int96_time_are_refused(tmp_path, rows, group_rows):
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False, "compression": None}
    times = pa.table({"t": np.array(["9999-12-31", "1970-01-01T00:00:07"], "M8[us]")})
    pq.write_table(times, tmp_path / "a.parquet", row_group_size=group_rows, **options)
    seconds, finer = (count.to_bytes(8, "little") for count in (7 * 10**9, 7 * 10**9 + 1))
    (tmp_path / "a.parquet").write_bytes((tmp_path / "a.parquet").read_bytes().replace(seconds, finer))
    with pytest.raises(dz.SourceError, match=r'a\.parquet, column "t"'):
        rows(dz.read_parquet(tmp_path / "a.parquet"))


@pytest.mark.parametrize("encoding", ["DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY", "PLAIN"])
def test_text_is_read_in_any_encoding_and_beside_coded_text(tmp_path, rows, small_tables, encoding):
    words = text(*(f"wörd {number}" * (number % 5) for number in range(900)))
    table = {"words": words, "n": np.arange(900), "coded": text(*"abc" * 300)}
    options = {"use_dictionary": ["coded"], "column_encoding": {"words": encoding}, "row_group_size": 400}
    pq.write_table(pa.table(table), tmp_path / "a.parquet", **options)
    assert_same_batch(rows(dz.read_parquet(tmp_path / "a.parquet")), table)


def test_uuid_and_json_columns_are_text(saved, rows):
    key = uuid.UUID(int=255)
    columns = {"id": pa.array([key.bytes, None], pa.uuid()), "doc": pa.array(['{"a": 1}', None], pa.json_())}
    assert_same_batch(rows(saved(columns)), {"id": text(str(key), ""), "doc": text('{"a": 1}', "")})
    assert_same_batch(dz.from_pandas(pd.DataFrame({"id": [key, None]})).head(), {"id": text(str(key), "")})


UNUSABLE = {
    "map": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8())),
    "ragged": [["a"], ["b", "c"]],
    "image": [b"\xff\xd8", b"\x89PNG"],
    "records": [[{"a": 1}], []],
}


@pytest.mark.parametrize(
    "steps",
    [
        lambda pipeline: pipeline.drop([*UNUSABLE]).rename({"a": "x"}),
        lambda pipeline: pipeline.select(x="a"),
        lambda pipeline: pipeline.shuffle(seed=0).select(x=dz.numeric()),
        lambda pipeline: pipeline.rename({"map": "m", "a": "x"}).drop(dz.features() - "x"),
        lambda pipeline: dz.zip(pipeline.drop("map"), dz.from_numpy({"y": [0, 0]})).select(x="a"),
    ],
)
def test_a_column_that_no_step_needs_is_never_read(saved, rows, steps):
    pipeline = steps(saved({**UNUSABLE, "a": [1.5, 2.5]}))
    for batch in (pipeline.head(), rows(pipeline)):
        assert list(batch) == ["x"]
        assert sorted(batch["x"].ravel()) == [1.5, 2.5]


def test_files_are_appended_to_a_store_that_left_columns_unread(saved, tmp_path):
    saved({"note": ["a", "b"], "a": [1, 2], **UNUSABLE}).select(x="a").write(tmp_path / "store")
    pq.write_table(pa.table({"A": [3, 4], "Note": [0.5, 1], **UNUSABLE}), tmp_path / "part-1.parquet")
    store = saved().select(x="a").write(tmp_path / "store", mode="append")
    assert_same_batch(everything(store["train"]), {"x": np.arange(1, 5)})


def test_a_column_is_read_if_a_selector_may_pick_it_by_what_it_turns_out_to_be(saved, rows):
    first = {"flag": [True, None], "late": pa.nulls(2, pa.string()), "note": ["a", "b"]}
    batch = rows(
        saved(first, {"flag": [False], "late": [7], "note": ["c"]})
        .select(x=dz.numeric())
        .impute("x", "constant", value=-1)
    )
    assert batch["x"].tolist() == [[1, -1], [-1, -1], [0, 7]]


def test_a_column_that_turns_to_text_in_an_append_is_refused_and_not_left_unread(saved, tmp_path):
    saved({"a": [1], "b": [2], "note": ["n"]}).select(x=dz.numeric()).write(tmp_path / "store")
    pq.write_table(pa.table({"a": [1], "b": ["two"], "note": ["n"]}), tmp_path / "part-1.parquet")
    with pytest.raises(dz.SourceError, match=r'part-1.*"b": expected int64'):
        saved().select(x=dz.numeric()).write(tmp_path / "store", mode="append")


def test_names_are_matched_across_case(saved, rows):
    parts = {"airport_fee": [1], "b": [0]}, {"b": [0], "Airport_fee": [None]}, {"B": [0], "AIRPORT_FEE": [3]}
    wanted = {"airport_fee": np.array([1, np.nan, 3])}
    for pipeline in (saved(*parts).drop("b"), saved(columns="airport_fee"), saved().select(airport_fee="airport_fee")):
        assert_same_batch(rows(pipeline), wanted)
        assert_same_batch(pipeline.head(), wanted)


def test_names_that_differ_by_case_within_a_file_stay_apart(saved, rows):
    assert_same_batch(rows(saved({"a": [1], "A": [2]}, {"A": [4], "a": [3]})), {"a": np.r_[1, 3], "A": np.r_[2, 4]})


PEAK_OF_STAGING = """
import sys, tracemalloc, pyarrow as pa, dz
from dz.sources.parquet_file import ParquetOptions, ParquetReader
from dz.sources.staging import stage_tables
from dz.storage import Location

(part,) = dz.read_parquet(sys.argv[1]).source.list().parts
tracemalloc.start()
tables = ParquetReader(part.files[0], {}, ParquetOptions()).read()
result = stage_tables(Location.of(sys.argv[2]), ((0, table) for table in tables))
print(result.rows, tracemalloc.get_traced_memory()[1] + pa.default_memory_pool().max_memory())
"""


@pytest.mark.parametrize(("empty", "notes", "note_bytes"), [(300_000, 20_000, 10_000), (64, 2_000, 100_000)])
def test_long_notes_that_begin_late_in_one_row_group_are_read_a_few_at_a_time(tmp_path, empty, notes, note_bytes):
    column = pa.array([""] * empty + [f"{number:0{note_bytes}}" for number in range(notes)])
    pq.write_table(pa.table({"note": column}), tmp_path / "a.parquet", write_batch_size=16)
    count, peak = map(int, python(PEAK_OF_STAGING, tmp_path / "a.parquet", tmp_path / "staged").split())
    assert count == empty + notes
    assert peak < 128e6  # Half of the default `memory`. Held at once, the notes would take 200 MB three times.
