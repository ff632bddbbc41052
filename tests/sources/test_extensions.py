import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dz
from tests.support import assert_same_batch, python

VECTOR = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)
SPARSE = [{"type": 0, "size": 4, "indices": at, "values": [7.0, 8.0]} for at in ([0, 3], [1, 2])]
DENSE = {"type": 1, "size": None, "indices": None, "values": [1.0, 2.0, 3.0, 4.0]}
MONTHS = pd.PeriodIndex(["2020-01", None, "1969-12"], freq="M")
STARTS = np.array(["2020-01-01", "NaT", "1969-12-01"], "M8[s]")

READERS = {
    "parquet": dz.read_parquet,
    "pandas": lambda path, **options: dz.from_pandas(pd.read_parquet(path), **options),
    "pandas-arrow": lambda path, **options: dz.from_pandas(pd.read_parquet(path, dtype_backend="pyarrow"), **options),
    "dask": lambda path, **options: dz.from_dask(dd.read_parquet(path, dtype_backend="pyarrow"), **options),
}
every_reader = pytest.mark.parametrize("read", READERS.values(), ids=READERS)


@pytest.fixture
def saved(tmp_path):
    def save(array, metadata=None):
        schema = pa.schema([pa.field("v", array.type, metadata=metadata)])
        pq.write_table(pa.table([array], schema=schema), tmp_path / "a.parquet")
        return tmp_path / "a.parquet"

    return save


@every_reader
def test_spark_vectors_come_as_stored_with_a_warning(saved, rows, read):
    pipeline = read(saved(pa.array(SPARSE, VECTOR)))
    for look in (rows, lambda pipeline: pipeline.head()):
        with pytest.warns(dz.DzWarning, match=r'"v" \(Spark vectors.*decode=True') as caught:
            assert look(pipeline)["v.values"].tolist() == [[7, 8], [7, 8]]
        assert caught[0].message.hint == {"decode": True}
    assert "decode" not in pipeline.source.describe()


@every_reader
def test_decode_makes_spark_vectors_dense(saved, rows, small_tables, read):
    path = saved(pa.array([*SPARSE, None, DENSE] * 20, VECTOR))
    wanted = np.tile([[7, 0, 0, 8], [0, 7, 8, 0], [np.nan] * 4, [1, 2, 3, 4]], (20, 1))
    assert_same_batch(rows(read(path, decode=True)), {"v": wanted})
    assert read(path, decode=True).source.describe()["decode"] is True
    with pytest.raises(dz.SourceError, match="decode=True"):
        read(path).head()


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"size": 5}, "one size"),
        ({"size": 2**30}, "one size"),
        ({"indices": [0, 4]}, "indices"),
        ({"indices": [0]}, "indices"),
    ],
)
def test_vectors_that_do_not_fit_are_refused(saved, odd, message):
    with pytest.raises(dz.SourceError, match=f'"v".*{message}'):
        dz.read_parquet(saved(pa.array([SPARSE[0], SPARSE[1] | odd], VECTOR)), decode=True).head()


def test_periods_are_counts_with_a_warning_or_their_starts(tmp_path, rows):
    for name in ("a", "b"):
        pd.DataFrame({"month": MONTHS, "n": 0}).to_parquet(tmp_path / f"{name}.parquet")
    with pytest.warns(dz.DzWarning, match=r'a\.parquet.*"month" \(pandas periods of M.*2 inputs') as caught:
        np.testing.assert_array_equal(rows(dz.read_parquet(tmp_path / "*.parquet"))["month"], [600, np.nan, -1] * 2)
    assert len(caught) == 1
    np.testing.assert_array_equal(rows(dz.read_parquet(tmp_path / "a.parquet", decode=True))["month"], STARTS)
    assert list(rows(dz.read_parquet(tmp_path / "a.parquet").drop("month"))) == ["n"]


def test_periods_read_the_same_where_pandas_has_not_registered_their_type(tmp_path):
    pd.DataFrame({"month": MONTHS}).to_parquet(tmp_path / "a.parquet")
    code = "import dz, sys; print(*dz.read_parquet(sys.argv[1], decode=True).head()['month'].astype('M8[D]'))"
    assert python(code, tmp_path / "a.parquet").split() == ["2020-01-01", "NaT", "1969-12-01"]


def test_an_unknown_extension_type_is_named_in_a_warning(saved, rows):
    path = saved(pa.array([5]), {"ARROW:extension:name": "acme.cents", "ARROW:extension:metadata": ""})
    with pytest.warns(dz.DzWarning, match=r'"v" \(acme\.cents\)'):
        assert rows(dz.read_parquet(path))["v"].tolist() == [5]


def test_types_with_one_meaning_need_no_option(saved, rows):
    flags = pa.ExtensionArray.from_storage(pa.bool8(), pa.array([0, 5], pa.int8()))
    assert_same_batch(rows(dz.read_parquet(saved(flags))), {"v": np.array([False, True])})
    tensors = np.arange(48).reshape(2, 2, 3, 4).transpose(0, 3, 1, 2)
    kind = pa.fixed_shape_tensor(pa.int64(), [2, 3, 4], permutation=[2, 0, 1])
    stored = pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(np.arange(48), 24))
    assert_same_batch(rows(dz.read_parquet(saved(stored))), {"v": tensors})
    spans = pd.DataFrame({"v": pd.interval_range(0, 2)})
    assert_same_batch(dz.from_pandas(spans).head(), {"v.left": np.arange(2), "v.right": np.arange(1, 3)})
