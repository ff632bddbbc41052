"""What paths say of their rows, for every format alike."""

import os
import pickle

import numpy as np
import pandas as pd
import pytest
import zarr

import dz
from tests.support import assert_same_batch, everything

VALUES = {"007": [1, 2, 3], "cat": [], "dog": [4, 5]}
X, LABELS = np.arange(1, 6), np.array(["007"] * 3 + ["dog"] * 2, object)


def save_hdf5(path, x):
    with pytest.importorskip("h5py").File(path, "w") as file:
        file["x"] = x


FORMATS = {
    "csv": (lambda path, x: pd.DataFrame({"x": x}).to_csv(path, index=False), dz.read_csv),
    "jsonl": (lambda path, x: pd.DataFrame({"x": x}).to_json(path, orient="records", lines=True), dz.read_json),
    "parquet": (lambda path, x: pd.DataFrame({"x": x}).to_parquet(path), dz.read_parquet),
    "npy": (np.save, dz.read_npy),
    "npz": (lambda path, x: np.savez(path, x=x), dz.read_npz),
    "h5": (save_hdf5, dz.read_hdf5),
    "zarr": (lambda path, x: zarr.create_array(path, data=x, chunks=(2,)), dz.read_zarr),
    "pkl": (lambda path, x: path.write_bytes(pickle.dumps(x)), dz.read_pickle),
}


@pytest.fixture
def saved(tmp_path):
    """`saved(suffix, folder, values)` writes a file for each label, and returns the format's reader."""

    def save(suffix, folder="{}", values=VALUES):
        write, read = FORMATS[suffix]
        for label, x in values.items():
            (tmp_path / "d" / folder.format(label)).mkdir(parents=True, exist_ok=True)
            write(tmp_path / "d" / folder.format(label) / f"a.{suffix}", np.array(x, "i8"))
        return lambda pattern, **options: read(f"{tmp_path}/d/{pattern}/*.{suffix}", **options)

    return save


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_placeholder_is_a_column_once_a_step_names_it(saved, suffix, rows, tmp_path):
    pipeline = saved(suffix)("{label}").target("label")
    assert_same_batch(pipeline.head(9), {"x": X, "label": LABELS})
    assert_same_batch(everything(pipeline.write(tmp_path / "store")["train"]), {"x": X, "label": LABELS})
    saved(suffix, values={"ant": [6]})
    batch = everything(pipeline.write(tmp_path / "store", mode="append")["train"])
    assert_same_batch(batch, {"x": np.r_[X, 6], "label": np.append(LABELS, "ant")})


@pytest.mark.parametrize("suffix", FORMATS)
def test_until_then_selectors_miss_it_and_a_warning_tells_of_it(saved, suffix, rows, tmp_path):
    pipeline = saved(suffix)("{label}")
    with pytest.warns(dz.DzWarning, match=r'3 files give "label".*\.drop\("label"\)'):
        store = pipeline.one_hot(dz.categorical()).write(tmp_path / "store")
    assert_same_batch(everything(store["train"]), {"x": X})
    saved(suffix, values={"ant": [6]})
    store = pipeline.one_hot(dz.categorical()).write(tmp_path / "store", mode="append")
    assert_same_batch(everything(store["train"]), {"x": np.r_[X, 6]})
    assert_same_batch(rows(pipeline.drop("label")), {"x": np.r_[X[:3], 6, X[3:]]})


@pytest.mark.parametrize("suffix", [suffix for suffix in FORMATS if suffix != "parquet"])
def test_a_key_value_folder_is_a_text_column_too(saved, suffix, rows):
    read = saved(suffix, "label={}")
    assert_same_batch(rows(read("*").target("label")), {"x": X, "label": LABELS})
    with pytest.warns(dz.DzWarning, match='give "label"'):
        assert list(read("*").head()) == ["x"]
    assert_same_batch(read("label=dog").head(), {"x": X[3:]})
    assert_same_batch(read("label=dog").target("label").head(), {"x": X[3:], "label": LABELS[3:]})


def test_a_file_for_each_sample_gets_its_key_value_folder(saved, rows, tmp_path):
    saved("npy", "label={}", {"a": [1], "b": [2, 2], "c": [3]})
    pipeline = dz.read_files(tmp_path / "d", on_error="skip").target("label")
    wanted = {"x": np.array([[1], [3]]), "label": np.array(["a", "c"], object)}
    assert_same_batch(pipeline.head(), wanted)
    with pytest.warns(dz.DzWarning, match="Skipped 1"):
        assert_same_batch(rows(pipeline), wanted)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_columns_may_name_it(saved, suffix, rows, tmp_path):
    read = saved(suffix)
    assert_same_batch(read("{label}", columns=["label", "x"]).head(), {"label": LABELS, "x": X})
    assert_same_batch(rows(read("{label}", columns=["label"])), {"label": LABELS})
    assert_same_batch(rows(read("{label}", columns=["x"])), {"x": X})
    read("{label}", columns=["label"]).write(tmp_path / "store")
    saved(suffix, values={"ant": [6]})
    store = read("{label}", columns=["label"]).write(tmp_path / "store", mode="append")
    assert_same_batch(everything(store["train"]), {"label": np.append(LABELS, "ant")})


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_column_of_the_files_own_comes_first(saved, suffix, rows):
    read = saved(suffix)
    for pipeline in (read("{x}"), read("{x}").target("x"), read("{x}", columns=["x"])):
        assert_same_batch(rows(pipeline), {"x": X})


@pytest.mark.parametrize("suffix", ["npy", "zarr"])
def test_a_dataset_in_place_has_it(saved, suffix):
    dataset = pickle.loads(pickle.dumps(saved(suffix)("{label}").target("label").dataset()))
    assert_same_batch(dataset[[4, 0, 3, 2]], {"x": X[[4, 0, 3, 2]], "label": LABELS[[4, 0, 3, 2]]})


def test_every_row_keeps_its_label_through_a_shuffle_in_small_shards(saved, rows, small_shards):
    read = saved("parquet", values={str(label): [label] * (700 * label) for label in range(5)})
    batch = rows(read("{label}").target("label").shuffle(seed=0), memory="1MB")
    assert len(batch["x"]) == 7000
    assert batch["label"].tolist() == [str(x) for x in batch["x"]]


def test_a_file_whose_path_lacks_the_column_is_named(saved, rows):
    saved("npy", "k={}", {"a": [1]})
    with pytest.raises(dz.SourceError, match=r'other/a\.npy: no placeholder.*"k"'):
        rows(saved("npy", values={"other": [2]})("*").target("k"))


def test_a_column_of_the_paths_is_served_like_any_other(saved, build):
    store = build(saved("csv")("{label}").one_hot("label").select(x=["x", "label"]))
    assert store.preprocessor()({"x": [9], "label": ["dog"]})["x"].tolist() == [[9, 0, 1]]


def test_zipped_sources_give_a_column_of_their_paths_once(saved, rows):
    data, others = saved("parquet")("{label}"), saved("npy")("{label}").rename({"x": "y"})
    both = dz.zip(data, others).target("label")
    for batch in (both.head(9), rows(both)):
        assert_same_batch(batch, {"x": X, "label": LABELS, "y": X})
    assert_same_batch(rows(dz.zip(data, dz.from_numpy({"label": -X})).target("label")), {"x": X, "label": -X})


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_file_that_is_listed_twice_gives_a_warning(saved, suffix, rows, tmp_path):
    saved(suffix)
    read, folder = FORMATS[suffix][1], tmp_path / "d"
    with pytest.warns(dz.DzWarning, match=rf"dog/a\.{suffix} is listed more than once, .*4 inputs, 1 repeat"):
        assert rows(read([f"{folder}/dog/a.{suffix}", f"{folder}/*/*.{suffix}"]))["x"].tolist() == [4, 5, *X]


def test_a_link_is_the_same_file_and_a_copy_is_another(saved, tmp_path):
    read = saved("parquet", values={"a": [1], "b": [1]})
    for name in "ab":
        os.utime(tmp_path / "d" / name / "a.parquet", ns=(0, 0))
    assert read("*").head()["x"].tolist() == [1, 1]
    (tmp_path / "d" / "latest").symlink_to("b")
    with pytest.warns(dz.DzWarning, match=r"b/a\.parquet is listed more than once \(also as \S*latest/a\.parquet\)"):
        read("*").head()
