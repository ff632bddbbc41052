import numpy as np
import pytest

import dz
from tests.support import assert_same_batch

h5py = pytest.importorskip("h5py")

CUBE = np.arange(50 * 6 * 10, dtype="f4").reshape(50, 6, 10)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.h5"


@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": ">f4"}, {"chunks": (3, 6, 10), "compression": "lzf"}, {"chunks": (50, 2, 3), "compression": "gzip"}],
)
def test_every_layout_gives_the_values(path, rows, small_pieces, small_shards, options):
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
        varying = file.create_dataset("varying", (2,), h5py.vlen_dtype("i4"))
        varying[0], varying[1] = [1, 2], [3, 4]
    wanted = {
        "fixed": np.array(["a", "bc"], object),
        "flag": np.array([True, False]),
        "pair.n": np.array([1, 2], "i4"),
        "pair.f": np.array([0.5, 1.5], "f4"),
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


def test_scaled_integers_are_pointed_out(path, rows):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=[1, 2]).attrs["scale_factor"] = 0.1
    with pytest.warns(dz.DzWarning, match="scale_factor"):
        assert rows(dz.read_hdf5(path))["x"].tolist() == [1, 2]


def test_a_cut_or_mislabelled_file_is_named(path):
    with h5py.File(path, "w") as file:
        file["x"] = CUBE
    for data, message in ((path.read_bytes()[:-100], "truncated"), (b"\x93NUMPY" * 9, "read_npy"), (b"", "empty")):
        path.write_bytes(data)
        with pytest.raises(dz.SourceError, match=f"a.h5.*{message}"):
            dz.read_hdf5(path).head()
