"""An append adds a file once, under whatever name it comes again."""

import os
import shutil

import numpy as np
import pytest

import dz
from dz.execute import new_parts
from tests.support import everything


def put(path, first):
    """Ten ids. All these files have the same size, so that size alone tells nothing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("id\n" + "".join(f"{first + row}\n" for row in range(10)))


def append(paths, store):
    return dz.read_csv(paths).split({"train": 0.6, "val": 0.4}).write(store, mode="append")


def ids(store):
    return sorted(value for split in store.values() for value in everything(split)["id"].tolist())


@pytest.fixture(params=[1000, 0], ids=["with fingerprints", "without"])
def store(tmp_path, request, monkeypatch):
    """The ids 100 to 119, from `p/data`."""
    monkeypatch.setattr(new_parts, "MOST_FINGERPRINTS", request.param)
    for number, name in enumerate("ab"):
        put(tmp_path / f"p/data/{name}.csv", 100 + 10 * number)
        os.utime(tmp_path / f"p/data/{name}.csv", (number + 0.5, number + 0.5))
    append(tmp_path / "p/data", tmp_path / "s")
    return tmp_path / "s"


def test_after_a_folder_is_moved_only_its_new_file_is_added(store, tmp_path):
    (tmp_path / "p").rename(tmp_path / "q")
    put(tmp_path / "q/data/c.csv", 120)
    for _ in range(2):
        assert ids(append(tmp_path / "q/data", store)) == list(range(100, 130))


def test_a_file_that_changed_in_a_moved_folder_is_refused(store, tmp_path):
    (tmp_path / "p").rename(tmp_path / "q")
    (tmp_path / "q/data/b.csv").write_text("id\n7\n")
    with pytest.raises(dz.SourceError, match=r"b\.csv has changed"):
        append(tmp_path / "q/data", store)


@pytest.mark.parametrize("new_name", [os.rename, os.link, os.symlink])
def test_a_held_file_is_not_added_under_a_new_name(store, tmp_path, new_name):
    new_name(tmp_path / "p/data/a.csv", tmp_path / "z.csv")
    put(tmp_path / "c.csv", 120)
    assert ids(append([tmp_path / "z.csv", tmp_path / "c.csv"], store)) == list(range(100, 130))


def test_a_copied_folder_adds_only_its_new_file_and_says_so(store, tmp_path):
    shutil.copytree(tmp_path / "p", tmp_path / "q", copy_function=shutil.copy)
    put(tmp_path / "q/data/c.csv", 120)
    with pytest.warns(dz.DzWarning, match='2 of the inputs .*"a.csv".* were left out'):
        assert ids(append(tmp_path / "q/data", store)) == list(range(100, 130))


def test_the_same_bytes_under_another_file_name_are_added_with_a_warning(store, tmp_path):
    shutil.copy2(tmp_path / "p/data/a.csv", tmp_path / "p/data/c.csv")
    with pytest.warns(dz.DzWarning, match="same bytes under other names"):
        assert len(ids(append(tmp_path / "p/data", store))) == 30


def test_a_copy_whose_original_is_gone_is_refused_and_the_way_out_works(place):
    def write(pattern):
        source = dz.read_csv(place / pattern, storage_options=place.options)
        return source.write(place / "s", mode="append", storage_options=place.options)

    place.put("p/a.csv", b"id\n1\n")
    write("p")
    place.put("q/b.csv", b"id\n2\n")
    place.put("q/a.csv", b"id\n1\n")
    place.delete("p/a.csv")
    if not place.options:
        os.utime(place / "q/a.csv", (5, 5))
    with pytest.raises(dz.SourceError, match=r"q/a\.csv looks like .*p/a\.csv.*only the files that are new"):
        write("q")
    assert ids(write("q/b.csv")) == [1, 2]


@pytest.mark.parametrize("january_is_kept", [True, False])
def test_another_months_file_of_the_same_name_size_and_time_is_new(tmp_path, january_is_kept):
    for month, first in (("jan", 100), ("feb", 110)):
        put(tmp_path / month / "d.csv", first)
        os.utime(tmp_path / month / "d.csv", (0, 0))
    append(tmp_path / "jan/d.csv", tmp_path / "s")
    if not january_is_kept:
        shutil.rmtree(tmp_path / "jan")
    assert ids(append(tmp_path / "feb/d.csv", tmp_path / "s")) == list(range(100, 120))


def test_equal_samples_with_other_labels_are_both_kept(tmp_path):
    pipeline = dz.read_files(tmp_path / "in/{label}/*.npy")
    for label in ("cat", "dog"):
        (tmp_path / "in" / label).mkdir(parents=True)
        np.save(tmp_path / "in" / label / "0.npy", np.zeros(3))
        store = pipeline.write(tmp_path / "s", mode="append")
    assert everything(store["train"])["label"].tolist() == ["cat", "dog"]


def test_a_file_from_an_archive_that_cannot_be_told_from_a_lost_one_is_left_out_with_a_warning(tmp_path):
    def write(name, first):
        np.save(tmp_path / name, np.append(first, np.zeros(5000)))
        os.utime(tmp_path / name, (0, 0))
        return dz.read_npy(tmp_path / name).write(tmp_path / "s", mode="append")

    write("a.npy", 1)
    (tmp_path / "a.npy").unlink()
    with pytest.warns(dz.DzWarning, match="left out, since they have the sizes and times"):
        write("b.npy", 2)
