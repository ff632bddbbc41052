import pickle
import zipfile

import numpy as np
import pytest

import dz
from dz.sources import files
from tests.support import assert_same_batch, everything

IMAGES = np.arange(20 * 6, dtype="f4").reshape(20, 1, 2, 3)


@pytest.fixture
def folder(tmp_path):
    """One .npy for each of `IMAGES`."""
    (tmp_path / "in").mkdir()
    for number, image in enumerate(IMAGES):
        np.save(tmp_path / "in" / f"{number}.npy", image)
    return tmp_path / "in"


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_folder_for_each_class_gives_a_label(tmp_path, rows, save):
    for number, label in enumerate(["007", "007", "cat"]):
        (tmp_path / label).mkdir(exist_ok=True)
        save(tmp_path / label / f"{number}.npz", IMAGES[number])
    labels = np.array(["007", "007", "cat"], object)
    assert_same_batch(dz.read_files(tmp_path / "{label}/*.npz").head(), {"arr_0": IMAGES[:3], "label": labels})
    pipeline = dz.read_files(tmp_path / "{label}/*.npz", names=["x"], squeeze=True)
    assert_same_batch(rows(pipeline), {"x": IMAGES[:3, 0], "label": labels})


@pytest.mark.parametrize(
    "dumps", [pickle.dumps, lambda pair: pickle.dumps(list(pair)), lambda pair: b"".join(map(pickle.dumps, pair))]
)
def test_pickled_pairs_are_read_under_any_extension(tmp_path, rows, dumps):
    for number in range(3):
        (tmp_path / f"{number}.sample").write_bytes(dumps((IMAGES[number], number)))
    pipeline = dz.read_files(tmp_path / "*.sample", format="pickle", names=["image", "label"])
    assert_same_batch(rows(pipeline), {"image": IMAGES[:3], "label": np.arange(3)})
    with pytest.raises(dz.SourceError, match=r"0\.sample.*format="):
        dz.read_files(tmp_path / "*.sample").head()
    with pytest.raises(dz.SourceError, match=r"0\.sample.*names="):
        dz.read_files(tmp_path / "*.sample", format="pickle").head()


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
@pytest.mark.parametrize(("name", "comment"), [("x", b""), ("é", b""), ("a/b", b""), ("x", b"a comment")])
def test_archives_from_other_writers_read_as_np_load_does(tmp_path, method, name, comment):
    with zipfile.ZipFile(tmp_path / "a.npz", "w", method) as archive:
        archive.comment = comment
        for key, array in {name: IMAGES[0], "y": np.array(7, ">i4")}.items():
            with archive.open(f"{key}.npy", "w") as member:
                np.save(member, array)
    assert_same_batch(dz.read_files(tmp_path).head(), {name: IMAGES[:1], "y": np.array([7], "i4")})


def test_a_dict_saved_with_np_save_keeps_its_names(tmp_path):
    np.save(tmp_path / "a.npy", {"x": IMAGES[0], "name": "é"})
    assert_same_batch(dz.read_files(tmp_path).head(), {"x": IMAGES[:1], "name": np.array(["é"], object)})


def test_a_function_reads_each_file_and_is_part_of_the_recipe(folder, tmp_path, client):
    def scaled(factor):
        return dz.read_files(folder, read=lambda file: {"total": np.load(file).sum() * factor})

    store = scaled(2).write(tmp_path / "store", client=client)
    assert_same_batch(everything(store["train"]), {"total": IMAGES.sum((1, 2, 3)) * 2})
    assert len(scaled(2).write(tmp_path / "store")["train"]) == 20
    with pytest.raises(dz.StoreError):
        scaled(3).write(tmp_path / "store")
    with pytest.raises(dz.SourceError, match=r"0\.npy: read= raised ZeroDivisionError"):
        dz.read_files(folder, read=lambda file: 1 / 0).head()


@pytest.mark.parametrize("number", [0, 17])
@pytest.mark.parametrize(("odd", "found"), [(np.zeros(5, "f4"), r"float32 \(5,\)"), (np.zeros((1, 2, 3)), "float64")])
def test_a_file_of_another_shape_or_dtype_is_named(folder, rows, small_tables, number, odd, found):
    np.save(folder / f"{number}.npy", odd)
    with pytest.raises(dz.SourceError, match=rf"^\S*/{number}\.npy.*expected float32 \(1, 2, 3\).*found {found}.*skip"):
        rows(dz.read_files(folder))


def test_skipped_files_are_counted_and_listed(folder, build, small_tables):
    np.save(folder / "0.npy", np.zeros(5))
    (folder / "9.npy").write_bytes((folder / "9.npy").read_bytes()[:-1])
    (folder / "19.npy").write_bytes(b"")
    with pytest.warns(dz.DzWarning, match="3"):
        store = build(dz.read_files(folder, on_error="skip"))
    assert [entry["file"] for entry in store.skipped] == [str(folder / f"{n}.npy") for n in (0, 9, 19)]
    assert "truncated" in store.skipped[1]["reason"]
    assert_same_batch(everything(store["train"]), {"x": np.delete(IMAGES, [0, 9, 19], 0)})


def test_skipping_every_file_is_an_error(folder):
    with pytest.raises(dz.SourceError, match="None of the 20 files"):
        dz.read_files(folder, format="pickle", on_error="skip").head()


def test_a_bucket_is_listed_once_and_its_files_are_read_at_once(folder, bucket, rows):
    pipeline = dz.read_files(bucket.upload(folder) + "/*.npy", storage_options=bucket.options)
    bucket.set_latency(0.05)
    assert_same_batch(rows(pipeline), {"x": IMAGES})
    requests = bucket.requests()
    assert sum(request.kind == "list" for request in requests) == 1
    assert max(request.concurrent for request in requests) > 4


def test_a_file_that_cannot_be_fetched_is_never_skipped(folder, bucket, rows):
    pipeline = dz.read_files(bucket.upload(folder), on_error="skip", storage_options=bucket.options)
    bucket.fail(403, -1, match=r"17\.npy")
    with pytest.raises(dz.SourceError, match=r"17\.npy"):
        rows(pipeline)


def test_a_version_stands_for_the_code_of_the_function(folder, tmp_path):
    def scaled(factor, version):
        return dz.read_files(folder, read=lambda file: {"total": np.load(file).sum() * factor}, version=version)

    scaled(2, 1).write(tmp_path / "store")
    np.save(folder / "20.npy", np.ones(3, "f4"))
    assert scaled(2.0, 1).write(tmp_path / "store", mode="append")["train"][20]["total"] == 6
    with pytest.raises(dz.StoreError, match="version"):
        scaled(2, 2).write(tmp_path / "store")


def test_a_version_may_be_added_later_as_the_error_advises(folder, tmp_path):
    dz.read_files(folder, read=lambda file: np.load(file).sum()).write(tmp_path / "store")
    np.save(folder / "20.npy", np.ones(3, "f4"))
    with pytest.raises(dz.StoreError, match="version="):
        dz.read_files(folder, read=lambda file: np.sum(np.load(file))).write(tmp_path / "store", mode="append")
    vouched = dz.read_files(folder, read=lambda file: np.sum(np.load(file)), version=1)
    with pytest.warns(dz.DzWarning, match="version"):
        assert vouched.write(tmp_path / "store", mode="append")["train"][20]["x"] == 3


def test_names_are_matched_across_case(tmp_path, rows):
    for number, name in enumerate(["label", "label", "Label"]):
        np.savez(tmp_path / f"{number}.npz", **{name: number})
    assert_same_batch(rows(dz.read_files(tmp_path / "*.npz")), {"label": np.arange(3)})


def test_a_sample_of_long_text_is_bounded_by_its_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SAMPLE_BYTES", 250_000)
    for number in range(10):
        (tmp_path / f"{number}.txt").write_text(str(number) * 100_000)
    source = dz.read_files(tmp_path, read=lambda file: {"text": file.read().decode()}).source
    assert len(source.sample(source.list().parts, 10).table["text"]) == 3
