import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import zarr

import dz
from tests.support import assert_same_batch

CUBE = np.arange(100 * 4 * 6).reshape(100, 4, 6)


def test_uneven_chunks_on_every_axis_give_the_array(rows, small_shards):
    pipeline = dz.from_dask(da.from_array(CUBE, ((7, 0, 60, 33), (1, 3), (4, 2))))
    assert_same_batch(rows(pipeline), {"x": CUBE})
    assert_same_batch(pipeline.head(9), {"x": CUBE[:9]})


def test_unknown_chunks_line_up_with_known_ones(rows, small_shards):
    array, keep = da.from_array(CUBE, (13, 2, 6)), CUBE[:, 0, 0] > 500
    pipeline = dz.from_dask({"x": array[array[:, 0, 0] > 500], "y": np.flatnonzero(keep)})
    assert_same_batch(rows(pipeline), {"x": CUBE[keep], "y": np.flatnonzero(keep)})
    assert_same_batch(pipeline.head(2), {"x": CUBE[keep][:2], "y": np.flatnonzero(keep)[:2]})
    with pytest.raises(dz.SourceError, match='"x" has 79, "y" has 100'):
        rows(dz.from_dask({"x": array[array[:, 0, 0] > 500], "y": array}))


def test_what_a_chunk_holds_counts_and_not_what_was_declared(rows):
    array = da.arange(10, chunks=5).map_blocks(lambda chunk: np.repeat(chunk, 2) / 4, dtype=int)
    assert_same_batch(rows(dz.from_dask(array)), {"x": np.repeat(np.arange(10), 2) / 4})


def test_a_graph_that_columns_share_is_computed_once(rows):
    calls = []

    def make(number):
        calls.append(number)
        return CUBE[number * 20 : number * 20 + 20]

    array = da.concatenate([da.from_delayed(dask.delayed(make)(n), (20, 4, 6), int) for n in range(5)])
    batch = rows(dz.from_dask({"x": array + 1, "y": array.sum((1, 2))}).standardize("x").shuffle(seed=0))
    assert sorted(batch["y"]) == CUBE.sum((1, 2)).tolist()
    assert sorted(calls) == [0, 1, 2, 3, 4]


def test_partitions_are_unified_to_one_type(rows):
    parts = [{"n": [1, 2], "t": [None, None]}, {"n": [], "t": []}, {"n": [2.5], "t": ["a"]}]
    frames = [dask.delayed(pd.DataFrame)(part) for part in parts]
    with dask.config.set({"dataframe.convert-string": False}):
        frame = dd.from_delayed(frames, meta={"n": int, "t": object}, verify_meta=False)
    wanted = {"n": np.array([1, 2, 2.5]), "t": np.array(["", "", "a"], object)}
    assert_same_batch(rows(dz.from_dask(frame)), wanted)


def test_a_collection_is_identified_by_its_graph(tmp_path):
    dz.from_dask(da.arange(10, chunks=5) * 2).write(tmp_path / "store")
    assert len(dz.from_dask(da.arange(10, chunks=5) * 2).write(tmp_path / "store")["train"]) == 10
    with pytest.raises(dz.StoreError):
        dz.from_dask(da.arange(10, chunks=5) * 3).write(tmp_path / "store")


def from_zarr(path, values):
    zarr.create_array(path, data=values, overwrite=True)
    return da.from_zarr(path)


def from_a_function(path, values):
    np.savetxt(path, values, "%d")
    return da.from_delayed(dask.delayed(lambda: np.loadtxt(path, int), pure=True)(), (4,), int)


def from_a_map(path, values):
    np.savetxt(path, values, "%d")
    return dd.from_map(pd.read_csv, [str(path)], names=["x"], meta={"x": int})


def from_delayed_frames(path, values):
    np.savetxt(path, values, "%d")
    return dd.from_delayed([dask.delayed(pd.read_csv, pure=True)(path, names=["x"])], meta={"x": int})[["x"]]


@pytest.mark.parametrize("collection", [from_zarr, from_a_function, from_a_map, from_delayed_frames])
def test_a_change_in_the_files_that_a_graph_reads_is_noticed(tmp_path, collection):
    pipeline = dz.from_dask(collection(tmp_path / "input", np.arange(4)))
    for mode in ("create", "create", "append"):
        assert pipeline.write(tmp_path / "store", mode)["train"][:]["x"].tolist() == [0, 1, 2, 3]
    pipeline = dz.from_dask(collection(tmp_path / "input", np.arange(4) + 10))
    for mode in ("create", "append"):
        with pytest.raises(dz.DzError, match="changed"):
            pipeline.write(tmp_path / "store", mode)
    assert pipeline.write(tmp_path / "store", "overwrite")["train"][:]["x"].tolist() == [10, 11, 12, 13]


def test_other_objects_are_refused():
    with pytest.raises(dz.DzError, match="found DataFrame"):
        dz.from_dask(pd.DataFrame({"a": [1]}))
