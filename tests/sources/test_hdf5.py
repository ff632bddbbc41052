import numpy as np
import pytest

import dz
from tests.support import assert_same_batch, python

h5py = pytest.importorskip("h5py")

CUBE = np.arange(50 * 6 * 10, dtype="f4").reshape(50, 6, 10)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.h5"


@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": ">f4"}, {"chunks": (3, 6, 10), "compression": "lzf"}, {"chunks": (50, 2, 3), "compression": "gzip"}],
)
def test_every_layout_gives_the_values(path, rows, small_tables, small_shards, options):
    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_dataset("x", data=CUBE, **options)
    assert_same_batch(rows(dz.read_hdf5(path)), {"x": CUBE})
    assert_same_batch(dz.read_hdf5(path).head(4), {"x": CUBE[:4]})


def test_workers_read_while_the_parent_holds_the_file_open(path, rows, client, small_shards):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=CUBE, chunks=(2, 6, 10), compression="gzip")
    with h5py.File(path) as file:
        assert_same_batch(rows(dz.read_hdf5(path), client=client), {"x": file["x"][:]})


def test_groups_are_searched_and_keys_pick_from_them(path):
    with h5py.File(path, "w") as file:
        file["train/x"], file["train/y"], file["test/x"] = CUBE, np.arange(50), CUBE[:5]
        file["train/loop"] = file["train"]
    with pytest.raises(dz.SourceError, match=r'"test/x" has 5, "train/x" has 50.*keys='):
        dz.read_hdf5(path).head()
    assert list(dz.read_hdf5(path, keys=["/train/y", "train/x"]).head()) == ["train/y", "train/x"]
    with pytest.raises(dz.SourceError, match='Did you mean "train/x"'):
        dz.read_hdf5(path, keys="train/xx").head()


def test_text_compound_unwritten_and_variable_length_datasets_are_read(path, rows):
    with h5py.File(path, "w") as file:
        file["fixed"], file["flag"] = np.array([b"a", b"bc"]), [True, False]
        file["pair"] = np.array([(1, 0.5), (2, 1.5)], [("n", "i4"), ("f", "f4")])
        file.create_dataset("unwritten", (2,), "i2", fillvalue=7)
        file.create_dataset("triple", (2,), np.dtype(("f4", (3,))))
        varying = file.create_dataset("varying", (2,), h5py.vlen_dtype("i4"))
        varying[0], varying[1] = [1, 2], [3, 4]
    wanted = {
        "fixed": np.array(["a", "bc"], object),
        "flag": np.array([True, False]),
        "pair.n": np.array([1, 2], "i4"),
        "pair.f": np.array([0.5, 1.5], "f4"),
        "triple": np.zeros((2, 3), "f4"),
        "unwritten": np.array([7, 7], "i2"),
        "varying": np.array([[1, 2], [3, 4]], "i4"),
    }
    assert_same_batch(rows(dz.read_hdf5(path)), wanted)


def test_a_virtual_dataset_never_reads_as_fill_values(path, tmp_path):
    with h5py.File(tmp_path / "real.h5", "w") as file:
        file["x"] = CUBE
    layout = h5py.VirtualLayout(CUBE.shape, "f4")
    layout[:] = h5py.VirtualSource("real.h5", "x", CUBE.shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)
    assert_same_batch(dz.read_hdf5(path).head(50), {"x": CUBE})
    (tmp_path / "real.h5").unlink()
    with pytest.raises(dz.SourceError, match=r"virtual.*real\.h5"):
        dz.read_hdf5(path).head()


def test_a_cut_or_mislabelled_file_is_named(path):
    with h5py.File(path, "w") as file:
        file["x"] = CUBE
    for data, message in ((path.read_bytes()[:-100], "truncated"), (b"\x93NUMPY" * 9, "read_npy"), (b"", "empty")):
        path.write_bytes(data)
        with pytest.raises(dz.SourceError, match=f"a.h5.*{message}"):
            dz.read_hdf5(path).head()


def save_virtual(path, source_file, source_name="x"):
    layout = h5py.VirtualLayout(CUBE.shape, "f4")
    layout[:] = h5py.VirtualSource(source_file, source_name, CUBE.shape)
    with h5py.File(path, "a") as file:
        file.create_virtual_dataset("x", layout)


@pytest.mark.parametrize("loss", ["renamed", "deleted", "emptied", "dangling", "external"])
def test_a_loss_behind_the_source_of_a_virtual_dataset_is_an_error(path, tmp_path, loss):
    real = tmp_path / "deep" / "real.h5"
    real.parent.mkdir()
    with h5py.File(real, "w") as file:
        file["x"] = CUBE
    save_virtual(tmp_path / "deep" / "middle.h5", "real.h5")
    save_virtual(path, "deep/middle.h5")
    assert_same_batch(dz.read_hdf5(path).head(50), {"x": CUBE})
    with h5py.File(real, "a") as file:
        file.move("x", "y")
        if loss == "dangling":
            file["x"] = h5py.ExternalLink("gone.h5", "x")
        if loss == "external":
            (tmp_path / "short.bin").touch()
            file.create_dataset("x", CUBE.shape, "f4", external=[(tmp_path / "short.bin", 0, CUBE.nbytes)])
    if loss == "deleted":
        real.unlink()
    if loss == "emptied":
        real.write_bytes(b"")
    with pytest.raises(dz.SourceError, match=r'a\.h5, dataset "x" (is virtual.*real\.h5|keeps its values)'):
        dz.read_hdf5(path).head()


def test_a_virtual_dataset_whose_source_in_the_same_file_was_renamed_is_an_error(path):
    with h5py.File(path, "w") as file:
        file["real"] = CUBE
    save_virtual(path, ".", "real")
    assert_same_batch(dz.read_hdf5(path, keys="x").head(50), {"x": CUBE})
    with h5py.File(path, "a") as file:
        file.move("real", "other")
    with pytest.raises(dz.SourceError, match=r'virtual.*"real"'):
        dz.read_hdf5(path, keys="x").head()


@pytest.mark.parametrize("stop", [4, h5py.h5s.UNLIMITED])
def test_a_virtual_dataset_whose_source_has_shrunk_gives_no_fill_values(path, stop):
    layout = h5py.VirtualLayout((4,), "i8", maxshape=(None,))
    with h5py.File(path, "w") as file:
        real = file.create_dataset("real", data=[1, 2, 3, 4, 5], maxshape=(None,), chunks=(1,))
        layout[:stop] = h5py.VirtualSource(real)[:stop]
        file.create_virtual_dataset("x", layout)
    assert dz.read_hdf5(path, keys="x").head(4)["x"].tolist() == [1, 2, 3, 4]
    with h5py.File(path, "a") as file:
        file["real"].resize((2,))
    if stop == 4:
        with pytest.raises(dz.SourceError, match="does not hold them"):
            dz.read_hdf5(path, keys="x").head()
    else:
        assert dz.read_hdf5(path, keys="x").head()["x"].tolist() == [1, 2]


def test_links_to_other_files_are_refused(path, tmp_path):
    with h5py.File(tmp_path / "real.h5", "w") as file:
        file["x"] = CUBE
    with h5py.File(path, "w") as file:
        file["x"] = h5py.ExternalLink("real.h5", "x")
    with pytest.raises(dz.SourceError, match="link to another file"):
        dz.read_hdf5(path).head()
    (tmp_path / "real.h5").unlink()
    with pytest.raises(dz.SourceError, match="leads nowhere"):
        dz.read_hdf5(path, keys="x").head()


READ_IN_NEW_PROCESS = """
import sys, dz
if sys.argv[2] == "without":
    sys.modules["hdf5plugin"] = None
try:
    print(dz.read_hdf5(sys.argv[1]).head(50)["x"].astype(int).sum())
except dz.SourceError as error:
    print(error)
"""


def test_blosc_is_read_if_hdf5plugin_is_installed_and_otherwise_names_it(path):
    hdf5plugin = pytest.importorskip("hdf5plugin")
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=CUBE, **hdf5plugin.Blosc())
    assert int(python(READ_IN_NEW_PROCESS, path, "with")) == CUBE.astype(int).sum()
    message = python(READ_IN_NEW_PROCESS, path, "without")
    assert "blosc" in message and "pip install hdf5plugin" in message and "damaged" not in message


@pytest.mark.parametrize(
    "arrays",
    [
        {"axis0": [b"a", b"b"], "axis1": [0, 1], "block0_items": [b"a", b"b"], "block0_values": np.ones((2, 2))},
        {"table": np.zeros(2, "i8, (2,)f8"), "_i_table/index/abounds": np.zeros(0)},
    ],
    ids=["fixed", "table"],
)
def test_a_frame_from_to_hdf_is_named_with_what_reads_it(path, arrays):
    with h5py.File(path, "w") as file:
        file.create_group("df").attrs["pandas_type"] = np.bytes_("frame")
        file["df"].update(arrays)
    with pytest.raises(dz.SourceError, match=r'to_hdf.*from_pandas\(pandas.read_hdf\(path, "/df"\)\)'):
        dz.read_hdf5(path).head()


def test_a_series_from_to_hdf_is_read_with_a_warning(path):
    with h5py.File(path, "w") as file:
        file.create_group("s").attrs["pandas_type"] = np.bytes_("series")
        file["s"].update(index=[0, 1], values=[4, 5])
    with pytest.warns(dz.DzWarning, match="to_hdf"):
        assert dz.read_hdf5(path).head()["s/values"].tolist() == [4, 5]


@pytest.mark.parametrize(("start", "reader"), [(b"CDF\1", "xarray"), (b"MATLAB 5.0 MAT-file", "loadmat")])
def test_older_netcdf_and_matlab_files_are_named_with_what_reads_them(path, start, reader):
    path.write_bytes(start.ljust(200))
    with pytest.raises(dz.SourceError, match=reader):
        dz.read_hdf5(path).head()
