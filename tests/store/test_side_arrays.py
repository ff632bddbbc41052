"""Format 2: what grows with the data lies beside a small root, checked, and is read only when it is needed."""

import json
import pickle
import shutil

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

import dz
from dz.steps.categories import Decode, EncodeOp
from dz.storage import Location
from dz.store import manifest, side_arrays
from tests.support import everything

WORDS = np.array([f"wörd{number:06}" for number in range(40_000)], object)


def encoded(words):
    return dz.from_numpy({"word": words}).encode("word")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return encoded(WORDS).write(tmp_path_factory.mktemp("side") / "s").path


@pytest.fixture
def path(original, tmp_path):
    return shutil.copytree(original, tmp_path / "s")


def format_of(path):
    return json.loads((path / "zarr.json").read_text())["attributes"]["dz"]["format"]


def test_a_vocabulary_is_stored_once_and_the_root_stays_small(path):
    assert format_of(path) == 2
    assert sum(file.stat().st_size for file in path.rglob("zarr.json")) < 10_000
    assert len(list(path.glob(".tables/*/c"))) == 1
    store = dz.open(path)
    assert type(store.fields["word"].categories) is list and store.fields["word"].categories == WORDS.tolist()
    assert store.preprocessor()({"word": WORDS[77]})["word"] == 77
    store.verify()


def test_zarr_python_alone_reads_a_vocabulary(path):
    reference = zarr.open_array(path / "train/word").attrs["categories"]
    assert zarr.open_array(path / reference["side_array"])[:].tolist() == WORDS.tolist()


def test_opening_and_loading_read_no_vocabulary(path):
    shutil.rmtree(path / ".tables")
    store = dz.open(path)
    dataset = pickle.loads(pickle.dumps(store["train"]))
    assert store.fields["word"].dtype == np.int64 and dataset[5]["word"] == 5
    assert sum(len(batch["word"]) for batch in dataset.loader(4096, shuffle=True)) == len(WORDS)


@pytest.mark.parametrize("damage", [lambda data: None, lambda data: data[:-5], lambda data: data[::-1]])
def test_a_lost_or_damaged_side_array_raises_and_names_the_pickle(path, damage):
    pickled = pickle.dumps(dz.open(path).preprocessor())
    (chunk,) = path.glob(".tables/*/c/0")
    data = damage(chunk.read_bytes())
    chunk.write_bytes(data) if data else chunk.unlink()
    for use in (dz.Store.verify, dz.Store.preprocessor, lambda store: store.fields["word"].categories):
        with pytest.raises(dz.CorruptStoreError, match=r"side array.*pickle store\.preprocessor"):
            use(dz.open(path))
    serve = pickle.loads(pickled)
    assert serve({"word": WORDS[9]})["word"] == 9 and serve.fields["word"].categories[9] == WORDS[9]


@pytest.mark.parametrize("pattern", [".tables/*/zarr.json", "train/zarr.json", "train/word/zarr.json"])
def test_verify_reports_metadata_that_is_nested_too_deeply_to_parse(path, pattern):
    (document,) = path.glob(pattern)
    document.write_text("[" * 100_000)
    with pytest.raises(dz.CorruptStoreError, match="metadata"):
        dz.open(path).verify()


def test_an_append_keeps_either_format_and_an_overwrite_removes_the_side_arrays(path, tmp_path, monkeypatch):
    assert everything(encoded(WORDS[[7]]).write(path, mode="append")["train"])["word"][-2:].tolist() == [39_999, 7]
    dz.open(path).verify()
    assert format_of(path) == 2 and len(list(path.glob(".tables/*/c"))) == 1
    encoded(WORDS[:5]).write(path, mode="overwrite")
    assert format_of(path) == 1 and not (path / ".tables").exists()
    monkeypatch.setattr(manifest, "LARGEST_ROOT_BYTES", 0)
    encoded(WORDS[:3]).write(path, mode="append").verify()
    assert format_of(path) == 1


def test_lists_of_files_and_skipped_rows_go_to_side_arrays_too(place, monkeypatch):
    monkeypatch.setattr(manifest, "LARGEST_ROOT_BYTES", 0)
    monkeypatch.setattr(side_arrays, "LARGEST_INLINE_BYTES", 150)
    monkeypatch.setattr(side_arrays, "_MOST_INLINE_KEYS", 5)
    source = dz.read_csv(place / "in/*.csv", types={"a": "int"}, on_error="skip", storage_options=place.options)
    stores = []
    for numbers in (range(6), range(6, 9)):
        for number in numbers:
            place.put(f"in/{number}.csv", f"a\n{number}\nbad\n".encode())
        with pytest.warns(dz.DzWarning, match="Skipped"):
            source.write(place / "s", mode="append", storage_options=place.options)
        stores.append(dz.open(place / "s", storage_options=place.options))
    assert b".csv" not in place.get("s/zarr.json")
    assert [len(store.skipped) for store in stores] == [6, 9]
    assert everything(stores[1]["train"])["a"].tolist() == list(range(9))
    stores[1].verify()


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(st.characters(), max_size=30)
LISTS = st.one_of(*(st.lists(each, max_size=20) for each in (st.integers(), st.floats(allow_nan=False), st.text())))


@given(st.recursive(SCALARS | LISTS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner)))
def test_any_json_comes_back_as_it_was(tmp_path_factory, value):
    store = Location.of(tmp_path_factory.mktemp("json"))
    with pytest.MonkeyPatch.context() as patch:
        for name, small in (("LARGEST_INLINE_BYTES", 25), ("_MOST_INLINE_KEYS", 2), ("_MOST_CHUNK_ROWS", 3)):
            patch.setattr(side_arrays, name, small)
        writer, text = side_arrays.SideArrayWriter(), json.dumps(value)
        short = writer.shortened(json.loads(text))
        for name, data in writer.objects.items():
            (store / name).put(data, sync=False)
        assert json.dumps(side_arrays.SideArrays(store).resolved(short)) == text


@pytest.mark.parametrize("new", [EncodeOp, Decode])
def test_an_op_or_inverse_that_older_releases_lack_gives_a_small_store_format_2(tmp_path, monkeypatch, new):
    monkeypatch.setattr(new, "since_format", 2)
    encoded(WORDS[:3]).write(tmp_path / "s").verify()
    assert format_of(tmp_path / "s") == 2
