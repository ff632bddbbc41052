"""What every source promises, checked on each of them."""

import io
import pickle
from collections.abc import Callable
from typing import NamedTuple

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import zarr
from PIL import Image

import dz
from tests import support
from tests.support import everything

ROWS = 20


def part(number, columns):
    """The rows of one file."""
    ids = np.arange(ROWS) + number * ROWS
    known = {
        "x": (ids[:, None, None] + np.arange(24).reshape(6, 4) / 32).astype("f4"),
        "y": ids,
        "z": ids / 4,
        "text": np.array([f"word é{i % 7}" for i in ids], object),
        "items": objects([np.arange(i, i + i % 5) for i in ids]),
        "words": objects([np.array(["é", f"w{i}"][: i % 3], object) for i in ids]),
    }
    if "image" in columns:
        known["image"] = objects([png(i) for i in ids])
    return {name: known[name] for name in columns}


def objects(rows):
    return np.fromiter(rows, object)


def png(grey):
    Image.new("L", (3, 2), int(grey)).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def assert_same_batch(actual, wanted):
    """A list column must be a `Ragged` of the rows in the object array."""
    assert list(actual) == list(wanted)
    for name in wanted.keys() & {"items", "words"}:
        assert isinstance(actual[name], dz.Ragged) and actual[name].dtype == wanted[name][0].dtype
        assert actual[name].tolist() == [row.tolist() for row in wanted[name]]
    others = [name for name in wanted if name not in ("items", "words")]
    support.assert_same_batch({name: actual[name] for name in others}, {name: wanted[name] for name in others})


def expected(numbers, columns):
    return {name: np.concatenate([part(n, columns)[name] for n in numbers]) for name in columns}


def fixed(data):
    return {name: values.astype(str) if values.dtype == object else values for name, values in data.items()}


def save_npy(path, data, order="C"):
    for name, values in data.items():
        np.save(f"{path}_{name}.npy", np.asarray(values, order=order))


def save_hdf5(path, data, **options):
    h5py = pytest.importorskip("h5py")
    with h5py.File(f"{path}.h5", "w") as file:
        for name, values in data.items():
            file.create_dataset(name, data=values, dtype=h5py.string_dtype() if name == "text" else None, **options)


def save_zarr(path, data, version=3, shards=None):
    group = zarr.open_group(f"{path}.zarr", mode="w", zarr_format=version)
    for name, values in data.items():
        chunks, rest = (4, *values.shape[1:]), values.shape[1:]
        dtype = str if name == "text" else values.dtype
        array = group.create_array(name, shape=values.shape, dtype=dtype, chunks=chunks, shards=shards and (8, *rest))
        array[:] = values


def save_files(path, data):
    path.mkdir()
    for row in range(ROWS):
        np.savez(path / f"{row}.npz", **{name: values[row] for name, values in fixed(data).items()})


def save_images(path, data):
    path.mkdir()
    for row, image in enumerate(data["image"]):
        (path / f"{row}.png").write_bytes(image)


def save_pickle(path, data):
    path.with_suffix(".pkl").write_bytes(pickle.dumps(data))


def save_parquet(path, data):
    pd.DataFrame(data).to_parquet(f"{path}.parquet", row_group_size=6)


def save_csv(path, data):
    pd.DataFrame(data).to_csv(f"{path}.csv", index=False)


def save_json(path, data):
    pd.DataFrame(data).to_json(f"{path}.jsonl", orient="records", lines=True)


def save_both(path, data):
    save_npy(path, {"x": data["x"]})
    save_csv(path, {"y": data["y"], "text": data["text"]})


def read_npy(root, **options):
    return dz.read_npy({name: f"{root}/{{part}}_{name}.npy" for name in ("x", "y")}, **options)


def read_both(root, **options):
    return dz.zip(dz.read_npy(f"{root}/*.npy", **options), dz.read_csv(f"{root}/*.csv", **options))


def globbed(read, pattern, **fixed_options):
    return lambda root, **options: read(f"{root}/{pattern}", **fixed_options, **options)


class Case(NamedTuple):
    columns: tuple
    save: Callable | None  # None for data in memory, which `read` is then given.
    read: Callable
    direct: bool = False


ARRAYS, TABLE, KEYS = ("x", "y", "text"), ("y", "z", "text"), {"keys": ["x", "y", "text"]}
LISTS = ("y", "items", "words")
CASES = {
    "csv": Case(TABLE, save_csv, globbed(dz.read_csv, "*.csv")),
    "json": Case(TABLE, save_json, globbed(dz.read_json, "*.jsonl")),
    "json-lists": Case(LISTS, save_json, globbed(dz.read_json, "*.jsonl")),
    "parquet": Case(TABLE, save_parquet, globbed(dz.read_parquet, "*.parquet")),
    "parquet-lists": Case((*LISTS, "image"), save_parquet, globbed(dz.read_parquet, "*.parquet")),
    "images": Case(("image",), save_images, globbed(dz.read_images, "*/*.png")),
    "npy": Case(("x", "y"), save_npy, read_npy, direct=True),
    "npy-fortran": Case(("x", "y"), lambda path, data: save_npy(path, data, "F"), read_npy, direct=True),
    "npz": Case(ARRAYS, lambda path, data: np.savez(path, **fixed(data)), globbed(dz.read_npz, "*.npz"), direct=True),
    "npz-deflated": Case(ARRAYS, lambda p, data: np.savez_compressed(p, **fixed(data)), globbed(dz.read_npz, "*")),
    "npz-objects": Case(ARRAYS, lambda path, data: np.savez(path, **data), globbed(dz.read_npz, "*.npz")),
    "hdf5": Case(ARRAYS, save_hdf5, globbed(dz.read_hdf5, "*.h5", **KEYS)),
    "hdf5-chunked": Case(ARRAYS, lambda p, d: save_hdf5(p, d, compression="gzip"), globbed(dz.read_hdf5, "*", **KEYS)),
    "zarr-2": Case(ARRAYS, lambda p, d: save_zarr(p, d, 2), globbed(dz.read_zarr, "*.zarr", **KEYS), direct=True),
    "zarr-3": Case(ARRAYS, lambda p, d: save_zarr(p, d, 3, True), globbed(dz.read_zarr, "*", **KEYS), direct=True),
    "dz": Case(ARRAYS, lambda p, d: dz.from_numpy(d).write(p), globbed(dz.read_zarr, "*/train"), direct=True),
    "dz-lists": Case(LISTS, lambda p, d: dz.from_numpy(d).write(p), globbed(dz.read_zarr, "*/train"), direct=True),
    "pickle": Case(ARRAYS, save_pickle, globbed(dz.read_pickle, "*.pkl")),
    "files": Case(ARRAYS, save_files, globbed(dz.read_files, "*/*.npz")),
    "zip": Case(ARRAYS, save_both, read_both),
    "numpy": Case(ARRAYS, None, dz.from_numpy, direct=True),
    "pandas": Case(TABLE, None, lambda data: dz.from_pandas(pd.DataFrame(data)), direct=True),
    "dask-frame": Case(TABLE, None, lambda data: dz.from_dask(dd.from_pandas(pd.DataFrame(data), npartitions=3))),
    "dask-arrays": Case(ARRAYS, None, lambda data: dz.from_dask({n: da.from_array(v, 5) for n, v in data.items()})),
}
NUMBERS = (1, 2, 10)  # In natural order, which is not that of their text.

every_source = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
file_sources = pytest.mark.parametrize("case", [pytest.param(c, id=name) for name, c in CASES.items() if c.save])


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.fixture
def pipeline(case, folder):
    if case.save is None:
        return case.read(expected(NUMBERS, case.columns))
    for number in NUMBERS:
        case.save(folder / f"p{number}", part(number, case.columns))
    return case.read(folder)


@every_source
def test_rows_are_the_same_in_small_tasks_and_after_pickling(case, pipeline, rows, small_tables, small_shards):
    again = pickle.loads(pickle.dumps(pipeline))
    assert_same_batch(rows(again, memory="8MB"), expected(NUMBERS, case.columns))


@every_source
def test_rows_are_the_same_on_worker_processes(case, pipeline, rows, client):
    assert_same_batch(rows(pipeline, client=client), expected(NUMBERS, case.columns))


@every_source
def test_head_gives_the_first_rows(case, pipeline):
    for count in (3, ROWS + 5, 1000):
        assert_same_batch(pipeline.head(count), {n: v[:count] for n, v in expected(NUMBERS, case.columns).items()})


@every_source
def test_dataset_reads_in_place_or_points_to_write(case, pipeline):
    if not case.direct:
        with pytest.raises(dz.DzError, match="write"):
            pipeline.dataset()
        return
    dataset = pickle.loads(pickle.dumps(pipeline.dataset()))
    indices = [59, 3, 4, 5, 21, 3, 0, 40]
    assert_same_batch(dataset[indices], {n: v[indices] for n, v in expected(NUMBERS, case.columns).items()})
    assert_same_batch(everything(dataset), expected(NUMBERS, case.columns))


@every_source
def test_append_adds_new_input_once(case, pipeline, folder, tmp_path):
    pipeline.write(tmp_path / "store")
    if case.save is None:
        pipeline = case.read(part(0, case.columns))
    else:
        case.save(folder / "p0", part(0, case.columns))
    for _ in range(2):
        store = pipeline.write(tmp_path / "store", mode="append")
        assert_same_batch(everything(store["train"]), expected([*NUMBERS, 0], case.columns))


@pytest.mark.parametrize("case", [pytest.param(c, id=n) for n, c in CASES.items() if c.save and "y" in c.columns])
def test_append_refuses_a_wider_type_and_names_the_file(case, pipeline, folder, tmp_path):
    pipeline.write(tmp_path / "store")
    data = part(11, case.columns)
    case.save(folder / "p11", {**data, "y": data["y"] + 0.5})
    with pytest.raises(dz.SourceError, match="p11"):
        pipeline.write(tmp_path / "store", mode="append")


@file_sources
def test_rows_are_the_same_from_a_bucket(case, pipeline, folder, rows, bucket):
    remote = case.read(bucket.upload(folder), storage_options=bucket.options)
    assert_same_batch(rows(remote), expected(NUMBERS, case.columns))
    assert_same_batch(remote.head(2), {name: values[:2] for name, values in part(1, case.columns).items()})


@file_sources
def test_a_source_is_lazy_and_its_description_holds_no_path(case, tmp_path):
    pipeline = case.read(tmp_path / "absent")
    assert "absent" not in str(pipeline.source.describe())
    with pytest.raises(dz.SourceError, match="absent"):
        pipeline.head()
