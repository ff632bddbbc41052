import numpy as np
import pytest
import zarr

import dz
from dz.core import table as tables
from dz.sources import tiles

h5py = pytest.importorskip("h5py")


@pytest.fixture(params=["npz", "hdf5", "zarr"])
def saved(request, tmp_path):
    """`saved(arrays, name)` writes a file of named arrays, and returns a function that reads all such files."""

    def save(arrays, name="a"):
        path = tmp_path / f"{name}.{request.param}"
        if request.param == "npz":
            np.savez(path, **arrays)
        elif request.param == "hdf5":
            with h5py.File(path, "w") as file:
                file.update(arrays)
        else:
            group = zarr.open_group(path, mode="w")
            for key, array in arrays.items():
                group.create_array(key, data=array)
        return lambda **options: getattr(dz, f"read_{request.param}")(tmp_path / f"*.{request.param}", **options)

    return save


def test_a_group_for_each_sample_is_refused_unless_keys_name_them(saved):
    arrays = {f"data/{name}/image": np.ones(4) for name in "abcdefghijkl"}
    read = saved(arrays)
    with pytest.raises(dz.SourceError, match=r"a group for each of 12 samples.*data/a/image.*from_numpy.*keys="):
        read().head()
    assert list(read(keys=list(arrays)).head()) == list(arrays)


@pytest.mark.parametrize("pattern", ["arr_{}", "sample{}/x"])
def test_a_few_numbered_arrays_that_may_be_samples_give_a_warning(saved, pattern):
    read = saved({pattern.format(number): np.ones((2, 2)) for number in range(5)})
    with pytest.warns(dz.DzWarning, match="for each of 5 samples"):
        assert len(read().head()) == 5


def test_numbered_plain_columns_give_no_warning(saved):
    assert len(saved({f"feature_{number}": np.ones(2) for number in range(12)})().head()) == 12


def test_a_store_that_took_groups_for_columns_can_still_be_appended_to(saved, tmp_path, monkeypatch):
    arrays = {f"sensor{number}/v": np.ones(2) for number in range(10)}
    with monkeypatch.context() as released:
        released.setattr("dz.sources.arrays.check_not_samples", lambda *arguments: [])
        saved(arrays)().write(tmp_path / "store")
    arrays = {key: -values for key, values in arrays.items()}
    assert len(saved(arrays, "b")().write(tmp_path / "store", mode="append")["train"]) == 4


@pytest.mark.parametrize("kind", ["hdf5", "zarr"])
def test_long_text_that_begins_late_is_read_in_tables_of_bounded_size(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(tiles, "SCAN_BYTES", 100_000)
    notes = np.array([""] * 3000 + [f"{number:1000}" for number in range(3000)], object)
    if kind == "hdf5":
        with h5py.File(tmp_path / "a", "w") as file:
            file.create_dataset("x", data=notes, dtype=h5py.string_dtype(), chunks=(6000,))
    else:
        zarr.create_array(tmp_path / "a", shape=notes.shape, dtype=str, chunks=(200,))[:] = notes
    source = getattr(dz, f"read_{kind}")(tmp_path / "a").source
    (rows,) = source.arrays(source.list().parts[0]).arrays
    read, sizes = rows.grid.read, []
    rows.grid.read = lambda box: sizes.append(tables.nbytes(table := read(box))) or table
    scanned = [tables.plain(table["x"]) for table in rows.scan(0, len(notes), ["x"])]
    assert np.concatenate(scanned).tolist() == notes.tolist()
    assert max(sum(map(len, texts)) for texts in scanned) <= 100_000
    assert max(sizes) < 1_200_000


BAD_OPTIONS = {
    "storage_options": ["anon", 5],
    "keys": [[], ["a", "a"]],
    "names": [[], ["a", "a"]],
    "trusted": ["yes", None],
    "decode": ["cf", 1],
}


@pytest.mark.parametrize(
    ("read", "options"),
    [
        (dz.read_npy, ["trusted"]),
        (dz.read_npz, ["keys", "trusted"]),
        (dz.read_hdf5, ["keys", "decode"]),
        (dz.read_zarr, ["keys", "decode"]),
        (dz.read_pickle, ["keys", "names", "trusted"]),
    ],
)
def test_every_bad_argument_is_an_argument_error(read, options):
    for paths in (5, None, [], [5], "", {"x": 5}, {}):
        with pytest.raises(dz.ArgumentError):
            read(paths)
    for name in ("storage_options", *options):
        for value in BAD_OPTIONS[name]:
            with pytest.raises(dz.ArgumentError, match=name):
                read("memory://a", **{name: value})


@pytest.mark.parametrize("read", [dz.read_hdf5, dz.read_zarr])
@pytest.mark.parametrize("keys", ["/", ["a", "/a"]])
def test_keys_that_are_no_path_or_the_same_path_are_refused(read, keys):
    with pytest.raises(dz.ArgumentError, match="keys"):
        read("a", keys=keys)
