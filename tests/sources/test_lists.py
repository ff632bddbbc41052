"""Every source that can hold lists, bytes or sparse rows gives them as they were saved, wherever its blocks end."""

import decimal
import pickle
import uuid

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dz
from dz.core.arrays import objects
from tests.store.test_lists import zarr_rows

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")

# The rows of each file.
LISTS = {
    "uneven": [[[1, 2], [], [3]], [[4], [5, 6]]],
    "even at first": [[[1, 2], [3, 4]], [[5], [6, 7]]],
    "empty at first": [[[], []], [[1], [], [2, 3]]],
}


def arrays(rows):
    return objects(np.array(row, "i4") for row in rows)


def save_hdf5(path, rows):
    h5py = pytest.importorskip("h5py")
    with h5py.File(f"{path}.h5", "w") as file:
        dataset = file.create_dataset("x", (len(rows),), h5py.vlen_dtype("i4"))
        for number, row in enumerate(rows):
            dataset[number] = row


def save_files(path, rows):
    for number, row in enumerate(arrays(rows)):
        np.save(f"{path}_{number}.npy", row)


def save_parquet(path, rows, kind=None, **options):
    pq.write_table(pa.table({"x": pa.array(rows, kind)}), f"{path}.parquet", **options)


FORMATS = {
    "parquet": (save_parquet, dz.read_parquet),
    "npy": (lambda path, rows: np.save(path, arrays(rows)), dz.read_npy),
    "npz": (lambda path, rows: np.savez(path, x=arrays(rows)), dz.read_npz),
    "hdf5": (save_hdf5, dz.read_hdf5),
    "pickle": (lambda path, rows: path.with_suffix(".pkl").write_bytes(pickle.dumps({"x": rows})), dz.read_pickle),
    "files": (save_files, dz.read_files),
}


def stored(pipeline, path, name="x", **options):
    pipeline.write(path, **options)
    return zarr_rows(path, "train", name)


@pytest.mark.parametrize("files", LISTS.values(), ids=LISTS)
@pytest.mark.parametrize(("save", "read"), FORMATS.values(), ids=FORMATS)
def test_files_give_their_lists_and_take_an_append_of_even_ones(tmp_path, save, read, files):
    (folder := tmp_path / "in").mkdir()
    for number, rows in enumerate(files):
        save(folder / f"p{number}", rows)
    expected = [row for rows in files for row in rows]
    assert read(folder).head(9)["x"].tolist() == expected == stored(read(folder), tmp_path / "s")
    assert dz.open(tmp_path / "s").fields["x"].dtype.kind == "i"
    save(folder / "p9", [[7, 8, 9]])
    assert stored(read(folder), tmp_path / "s", mode="append") == [*expected, [7, 8, 9]]


@pytest.mark.parametrize(("save", "read"), FORMATS.values(), ids=FORMATS)
def test_lists_of_one_length_stay_dense_in_format_1(tmp_path, save, read):
    (folder := tmp_path / "in").mkdir()
    save(folder / "p", [[1, 2], [3, 4], [5, 6]])
    store = read(folder).write(tmp_path / "s")
    assert (store.fields["x"].shape, store.manifest.format) == ((2,), 1)


@pytest.mark.parametrize("files", [*LISTS.values(), [[[1], [2]], [[3, 4], [5, 6]]]])
def test_frames_give_their_lists(tmp_path, files):
    expected = [row for rows in files for row in rows]
    frames = [pd.DataFrame({"x": objects(rows)}) for rows in files]
    assert stored(dz.from_pandas(pd.concat(frames, ignore_index=True)), tmp_path / "a") == expected
    with dask.config.set({"dataframe.convert-string": False}):
        partitions = dd.from_map(lambda frame: frame, frames, meta=frames[0])
    assert stored(dz.from_dask(partitions), tmp_path / "b") == expected


STRUCT = pa.struct({"a": pa.int8(), "b": pa.struct({"c": pa.string()})})
PARQUET = {
    "missing": (pa.list_(pa.int64()), [[2**60 + 1], None, None], {"x": [[2**60 + 1], [], []]}),
    "one length in each group": (pa.large_list(pa.bool_()), [[True], [False, True]], {"x": [[True], [False, True]]}),
    "text": (pa.list_(pa.string()), [["a", None], [], ["é"]], {"x": [["a", ""], [], ["é"]]}),
    "structs": (
        pa.list_(STRUCT),
        [[{"a": 1, "b": {"c": "u"}}, {"a": 2, "b": None}], None, []],
        {"x.a": [[1, 2], [], []], "x.b.c": [["u", ""], [], []]},
    ),
    "map": (
        pa.map_(pa.string(), pa.float32()),
        [[("a", 1), ("b", 2)], None, [("c", 3)]],
        {"x.key": [["a", "b"], [], ["c"]], "x.value": [[1, 2], [], [3]]},
    ),
    "decimals": (pa.list_(pa.decimal128(5, 2)), [[decimal.Decimal("1.10")], []], {"x": [[1.1], []]}),
    "binary": (pa.binary(), [b"text", None, b"\xff\0"], {"x": [b"text", b"", b"\xff\0"]}),
    "lists of binary": (pa.list_(pa.binary()), [[b"a"], [b"\xff", b""]], {"x": [[b"a"], [b"\xff", b""]]}),
    "pairs": (pa.list_(pa.list_(pa.int8())), [[], [[1, 2]], [[3, 4]] * 2], {"x": [[], [[1, 2]], [[3, 4]] * 2]}),
    "uuids": (pa.list_(pa.uuid()), None, {"x": [[str(uuid.UUID(int=1))], []]}),
}


@pytest.mark.parametrize("files", [1, 3])
@pytest.mark.parametrize(("kind", "rows", "expected"), PARQUET.values(), ids=PARQUET)
def test_parquet_types(tmp_path, kind, rows, expected, files):
    if rows is None:
        column = pa.ListArray.from_arrays([0, 1, 1], pa.array([uuid.UUID(int=1).bytes], pa.uuid()))
    else:
        column = pa.array(rows, kind)
    for number, start in enumerate(range(len(column)) if files > 1 else [0]):
        pq.write_table(pa.table({"x": column.slice(start, 1 if files > 1 else None)}), tmp_path / f"{number}.parquet")
    store = dz.read_parquet(tmp_path / "*.parquet").write(tmp_path / "s")
    assert {name: zarr_rows(store.path, "train", name) for name in store.fields} == expected


def test_missing_items_among_whole_numbers_make_floats(tmp_path):
    save_parquet(tmp_path / "a", [[1], [2, 3]])
    save_parquet(tmp_path / "b", [[4, None], []])
    np.testing.assert_equal(dz.read_parquet(tmp_path).head()["x"].values, [1, 2, 3, 4, np.nan])


def test_lists_of_uneven_lists_are_refused_by_name_and_can_be_dropped(tmp_path):
    pq.write_table(pa.table({"deep": [[[1], [2, 3]]], "y": [1]}), tmp_path / "a.parquet")
    with pytest.raises(dz.SourceError, match=r"column \"deep\".*flattened"):
        dz.read_parquet(tmp_path).head()
    assert list(dz.read_parquet(tmp_path).drop("deep").head()) == ["y"]


def test_a_selector_of_numbers_does_not_drop_a_list(tmp_path):
    pq.write_table(pa.table({"x": [[1], [2, 3]], "y": [1, 2]}), tmp_path / "a.parquet")
    assert list(dz.read_parquet(tmp_path).drop(dz.numeric()).head()) == ["x"]


def test_files_give_bytes_and_skip_an_odd_shape_only_among_even_ones(tmp_path):
    save_files(tmp_path / "a", [[1], [2], [3, 4], [5]])
    assert dz.read_files(tmp_path, on_error="skip").head()["x"].tolist() == [[1], [2], [5]]
    save_files(tmp_path / "a", [[1], [2, 3], [], [5, 6, 7]])
    assert dz.read_files(tmp_path, on_error="skip").head()["x"].lengths.tolist() == [1, 2, 0, 3]
    files = dz.read_files(tmp_path / "*.npy", read=lambda file: file.read())
    assert stored(files, tmp_path / "s") == [path.read_bytes() for path in sorted(tmp_path.glob("*.npy"))]


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "bsr", "dia"])
def test_scipy_files_give_a_sparse_column(tmp_path, monkeypatch, kind):
    sparse = pytest.importorskip("scipy.sparse")
    monkeypatch.setattr("dz.sources.scipy_npz.SCAN_BYTES", 300)
    matrix = sparse.random_array((30, 20), density=0.1, rng=1).tocsr()
    sparse.save_npz(tmp_path / "a.npz", matrix[:20].astype("f4").asformat(kind))
    sparse.save_npz(tmp_path / "b.npz", sparse.csr_matrix(matrix[20:]).asformat(kind), compressed=False)
    expected = sparse.vstack([matrix[:20].astype("f4"), matrix[20:]]).tolil()
    rows = dz.read_npz(tmp_path / "*.npz")
    assert (rows.head(25)["x"].toarray() == expected[:25].toarray()).all()
    assert stored(rows, tmp_path / "s", "x.values") == expected.data.tolist()
    assert zarr_rows(tmp_path / "s", "train", "x.indices") == expected.rows.tolist()


@pytest.mark.parametrize(("indices", "indptr"), [([0, 9], [0, 1, 2]), ([0, 1], [0, 2, 1]), ([0, 1], [0, 1, 5])])
def test_a_scipy_file_whose_members_disagree_is_refused(tmp_path, indices, indptr):
    pytest.importorskip("scipy")
    np.savez(tmp_path / "a.npz", format=b"csr", shape=[2, 3], data=[1.0, 2.0], indices=indices, indptr=indptr)
    with pytest.raises(dz.SourceError, match=r"a\.npz is .*[Ss]ave it again"):
        dz.read_npz(tmp_path).write(tmp_path / "s")
