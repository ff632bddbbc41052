"""A function that seems to have changed can be vouched for, as the error says."""

import numpy as np
import pytest

import dz
from tests.support import everything


def double(batch):
    return {"x": np.multiply(batch["x"], 2)}


def load(file):
    return {"x": np.load(file)[0] * 2}


def mapped(folder, **version):
    return dz.read_npy(folder / "*.npy").map(double, **version)


def read_by_function(folder, **version):
    return dz.read_files(folder / "*.npy", read=load, **version)


def applied(folder, **version):
    fitted = dz.from_numpy({"x": np.ones(1)}).map(double, version=1).write(folder / "fitted")
    return dz.read_npy(folder / "*.npy").apply(fitted.preprocessor({"double": double}), **version)


@pytest.mark.parametrize("pipeline", [mapped, read_by_function, applied])
def test_a_version_lets_an_append_go_on_after_numpy_is_upgraded(tmp_path, monkeypatch, pipeline):
    np.save(tmp_path / "1.npy", [1.0])
    pipeline(tmp_path).write(tmp_path / "s")
    np.save(tmp_path / "2.npy", [2.0])
    monkeypatch.setattr(np, "__version__", np.__version__ + ".post1")
    with pytest.raises(dz.StoreError, match="pass version="):
        pipeline(tmp_path).write(tmp_path / "s", mode="append")
    with pytest.warns(dz.DzWarning, match="had no version"):
        pipeline(tmp_path, version=1).write(tmp_path / "s", mode="append")
    np.save(tmp_path / "3.npy", [3.0])
    store = pipeline(tmp_path, version=1).write(tmp_path / "s", mode="append")
    assert everything(store["train"])["x"].tolist() == [2, 4, 6]
    with pytest.raises(dz.StoreError, match="version=2, which was 1"):
        pipeline(tmp_path, version=2).write(tmp_path / "s", mode="append")


def test_a_version_vouches_for_nothing_but_its_function(tmp_path):
    source = dz.from_numpy({"x": np.ones(3)})
    source.augment(lambda row, copy, rng: row, 2).write(tmp_path / "s")
    with pytest.raises(dz.StoreError, match="copies=3"):
        source.augment(lambda row, copy, rng: row, 3, version=1).write(tmp_path / "s")


def test_serving_warns_of_another_function_than_the_builds(build):
    store = build(dz.from_numpy({"x": np.ones(3)}).map(double))
    assert store.preprocessor({"double": double})({"x": 4})["x"] == 8
    with pytest.warns(dz.DzWarning, match='"double" is not the one that'):
        store.preprocessor({"double": lambda batch: batch})


@pytest.mark.parametrize("mode", ["create", "append"])
@pytest.mark.parametrize("zipped", [False, True])
def test_a_change_in_the_files_that_a_dask_graph_reads_is_noticed(tmp_path, mode, zipped):
    import dask.array

    def write(values):
        np.save(tmp_path / "x.npy", values)
        loaded = dask.delayed(np.load, pure=True)(str(tmp_path / "x.npy"))
        source = dz.from_dask(dask.array.from_delayed(loaded, (2,), float))
        return (dz.zip(source, dz.from_numpy({"y": [0, 1]})) if zipped else source).write(tmp_path / "s", mode=mode)

    write([1.0, 2.0])
    with pytest.raises(dz.DzError, match="changed"):
        write([3.0, 4.0])
