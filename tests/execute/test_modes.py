"""What `create`, `append` and `overwrite` do with whatever is at the target."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr

import dz
from dz.storage import Location
from tests.support import assert_same_batch, everything

pytestmark = pytest.mark.usefixtures("small_shards")

MODES = ["create", "append", "overwrite"]


def add(place, number, rows=1500):
    lines = (f"{row},{row % 7}.5\n" for row in range(number * 10_000, number * 10_000 + rows))
    place.put(f"in/{number}.csv", ("id,a\n" + "".join(lines)).encode())


def source(place):
    return dz.read_csv(place / "in/*.csv", storage_options=place.options)


def write(place, pipeline=None, **options):
    return (pipeline or source(place)).write(place / "s", storage_options=place.options, **options)


def ids(store):
    return everything(store["train"])["id"].tolist()


def snapshot(place):
    return sorted(Location.of(place.url, place.options).walk())


class Stop(BaseException):
    """Ends a build as Ctrl-C does, and not as an error."""


def stop_at(name, build, error=Stop):
    """Run a build up to its first write of an object whose name ends so."""
    put = Location.put

    def put_or_stop(self, *args, **options):
        if self.url.endswith(name):
            raise error
        put(self, *args, **options)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(error):
        patch.setattr(Location, "put", put_or_stop)
        build()


@pytest.mark.parametrize("mode", ["create", "append"])
def test_a_finished_build_is_not_repeated(place, mode):
    add(place, 1)
    write(place, mode=mode)
    before = snapshot(place)
    assert ids(write(place, mode=mode, memory="200MB")) == list(range(10_000, 11_500))
    assert snapshot(place) == before


CHANGES = {
    "new": lambda place: add(place, 3),
    "has changed": lambda place: add(place, 1, rows=1499),
    "no longer": lambda place: place.delete("in/2.csv"),
    "seed=1, which was": lambda place: source(place).shuffle(seed=1),
    "step 2 is drop": lambda place: source(place).shuffle(seed=0).drop("a"),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("finished", [True, False])
def test_create_refuses_another_recipe_or_input_and_says_what_differs(place, change, finished):
    add(place, 1)
    add(place, 2)
    pipeline = source(place).shuffle(seed=0)
    write(place, pipeline) if finished else stop_at("s/zarr.json", lambda: write(place, pipeline))
    pipeline = CHANGES[change](place) or pipeline
    before = snapshot(place)
    with pytest.raises(dz.StoreError, match=f'{change}.*mode="overwrite"'):
        write(place, pipeline)
    assert snapshot(place) == before
    write(place, pipeline, mode="overwrite").verify()


def test_create_replaces_a_build_that_ended_in_an_error(place):
    add(place, 1, rows=5000)
    stop_at("s/zarr.json", lambda: write(place), error=ValueError)
    assert ids(write(place, source(place).drop("a"))) == list(range(10_000, 15_000))
    assert not place.names("s/train/a/")


def test_data_in_memory_is_the_same_by_content(place):
    write(place, dz.from_numpy({"id": np.arange(5)}))
    assert ids(write(place, dz.from_numpy({"id": np.arange(5)}))) == [0, 1, 2, 3, 4]
    with pytest.raises(dz.StoreError, match="differ"):
        write(place, dz.from_numpy({"id": np.arange(5)[::-1]}))


def defined(code):
    scope = {"np": np, "threading": threading, "__name__": "__main__"}
    exec(code, scope)
    return scope["f"]


@pytest.mark.parametrize(
    "code",
    [
        "def f(b): return {'x': b['x'] * NUMBER}",
        "def f(b, k=NUMBER): return {'x': b['x'] * k}",
        "K = NUMBER\ndef f(b): return {'x': b['x'] * K}",
        "K = np.array([NUMBER])\ndef g(x): return x * K\ndef f(b): return {'x': g(b['x'])}",
        "def make(k): return lambda b: {'x': b['x'] * k}\nf = make(NUMBER)",
        "import functools\nf = functools.partial(lambda k, b: {'x': b['x'] * k}, NUMBER)",
        "class F:\n def __call__(self, b): return {'x': b['x'] * self.k}\nf = F()\nf.k = NUMBER",
    ],
    ids=["constant", "default", "global", "helper", "closure", "partial", "object"],
)
def test_a_change_in_what_a_function_uses_is_noticed(tmp_path, code):
    def run(number, **options):
        function = defined(code.replace("NUMBER", str(number)))
        return (
            dz.from_numpy({"x": np.ones(3)}).map(function, name="f").write(tmp_path / "s", **options)["train"][0]["x"]
        )

    assert (run(2), run(2)) == (2, 2)
    with pytest.raises(dz.StoreError, match="function"):
        run(3)
    assert run(3, mode="overwrite") == 3


def test_a_function_that_cannot_be_identified_counts_as_changed_unless_it_has_a_version(tmp_path):
    function, rows = defined("L = threading.Lock()\ndef f(b):\n with L: return b"), dz.from_numpy({"x": np.ones(3)})
    rows.map(function).write(tmp_path / "a")
    with pytest.raises(dz.StoreError, match="cannot be identified"):
        rows.map(function).write(tmp_path / "a")
    for _ in range(2):
        rows.map(function, version="1").write(tmp_path / "b")
    with pytest.raises(dz.StoreError, match="version"):
        rows.map(function, version="2").write(tmp_path / "b")


def test_an_append_adds_new_files_once_and_keeps_old_rows_and_the_fit(place):
    add(place, 1)
    pipeline = source(place).split({"train": 0.8, "val": 0.2}).standardize("id").shuffle(seed=0)
    old = write(place, pipeline)
    before = {name: everything(split) for name, split in old.items()}
    add(place, 2)
    for _ in range(2):
        new = write(place, pipeline, mode="append")
        assert sum(map(len, new.values())) == 3000
    for name, rows in before.items():
        assert_same_batch(everything(old[name]), rows)
        assert_same_batch(new[name][: len(old[name])], rows)
        assert new[name][len(old[name]) :]["id"].min() > 10
    old.verify()


def test_an_append_refuses_a_changed_file_type_or_recipe_and_leaves_the_store(place):
    add(place, 1)
    write(place)
    place.put("in/2.csv", b"id,a\nseven,1.5\n")
    with pytest.raises(dz.SourceError, match=r"2\.csv.*seven"):
        write(place, mode="append")
    add(place, 2)
    with pytest.raises(dz.StoreError, match="step 1"):
        write(place, source(place).drop("a"), mode="append")
    add(place, 1, rows=3)
    with pytest.raises(dz.SourceError, match=r"1\.csv has changed"):
        write(place, mode="append")
    assert ids(dz.open(place / "s", storage_options=place.options)) == list(range(10_000, 11_500))


@pytest.mark.parametrize("then", ["create", "append", "a smaller append"])
def test_an_append_that_is_given_up_leaves_no_rows_for_any_reader(tmp_path, then):
    pipeline, store = dz.read_npy(tmp_path / "*.npy"), tmp_path / "s"
    np.save(tmp_path / "1.npy", np.arange(100))
    pipeline.write(store)
    np.save(tmp_path / "2.npy", np.arange(9000) + 5)
    stop_at("s/zarr.json", lambda: pipeline.write(store, mode="append"))
    (tmp_path / "2.npy").unlink()
    rows = 100
    if then == "a smaller append":
        np.save(tmp_path / "3.npy", np.arange(100, 110))
        stop_at("x/c/0", lambda: pipeline.write(store, mode="append"))
        np.testing.assert_array_equal(zarr.open_array(store / "train/x", mode="r")[:], np.arange(100))
        rows = 110
    pipeline.write(store, mode="create" if then == "create" else "append").verify()
    np.testing.assert_array_equal(zarr.open_array(store / "train/x", mode="r")[:], np.arange(rows))
    assert [path.name for path in (store / "train/x/c").iterdir()] == ["0"]


def test_overwrite_removes_all_of_the_old_store_and_nothing_else(place):
    add(place, 1, rows=9000)
    write(place, source(place).split({"train": 0.8, "val": 0.2}))
    mine = ["s/notes.txt", "s/train/id/notes.txt", "s/val/notes.txt", "s2/zarr.json"]
    for name in mine:
        place.put(name, b"mine")
    assert ids(write(place, dz.from_numpy({"id": np.arange(3)}), mode="overwrite")) == [0, 1, 2]
    ours = ["s/zarr.json", "s/train/zarr.json", "s/train/id/zarr.json", "s/train/id/c/0"]
    assert place.names("s") == sorted(mine + ours)


def test_an_overwrite_whose_input_is_bad_leaves_the_old_store(place):
    add(place, 1)
    write(place)
    place.put("in/2.csv", b"id,a\n1,2,3,4\n")
    with pytest.raises(dz.SourceError):
        write(place, mode="overwrite")
    assert ids(dz.open(place / "s", storage_options=place.options)) == list(range(10_000, 11_500))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "content", [{"s/photo.jpg": b"1"}, {"s": b"1"}, {"s/zarr.json": b'{"zarr_format": 3}'}, {"s/zarr.json": b"{"}]
)
def test_what_is_not_a_dz_store_is_left_alone(place, mode, content):
    add(place, 1)
    for name, data in content.items():
        place.put(name, data)
    before = snapshot(place)
    with pytest.raises(dz.StoreError):
        write(place, mode=mode)
    assert snapshot(place) == before


@pytest.mark.parametrize("mode", MODES)
def test_a_store_is_not_written_over_its_own_source(place, mode):
    add(place, 1)
    write(place)
    before = snapshot(place)
    with pytest.raises(dz.StoreError, match="source"):
        write(place, dz.read_zarr(place / "s/train", storage_options=place.options), mode=mode)
    with pytest.raises(dz.StoreError, match="source"):
        source(place).write(place / "in", mode=mode, storage_options=place.options)
    assert snapshot(place) == before


def test_a_link_does_not_hide_that_the_target_is_the_source(tmp_path):
    dz.from_numpy({"x": np.arange(5)}).write(tmp_path / "s")
    (tmp_path / "link").symlink_to(tmp_path / "s")
    with pytest.raises(dz.StoreError, match="source"):
        dz.read_zarr(tmp_path / "link/train").write(tmp_path / "s", mode="overwrite")


@pytest.mark.parametrize("mode", ["create", "append"])
def test_writers_that_start_together_add_the_rows_once(place, mode):
    add(place, 1)
    if mode == "append":
        write(place)
    add(place, 2)
    options = place.options and {**place.options, "lease_seconds": 3}
    with ThreadPoolExecutor(3) as pool:
        stores = list(
            pool.map(lambda _: source(place).write(place / "s", mode=mode, storage_options=options), range(3))
        )
    assert [ids(store) for store in stores] == [[*range(10_000, 11_500), *range(20_000, 21_500)]] * 3


def test_scratch_elsewhere_is_emptied_of_dzs_files_only(place):
    add(place, 1)
    place.put("tmp/mine", b"1")
    stop_at("s/zarr.json", lambda: write(place, scratch=place / "tmp"))
    assert len(place.names("tmp/")) > 1
    write(place, scratch=place / "other")
    assert place.names("tmp/") + place.names("other/") + place.names("s/.dz") == ["tmp/mine"]


@pytest.mark.parametrize("lost", ["/data/", "/checkpoints/", "/shards/", "/notes/", "/c/"])
@pytest.mark.parametrize("how", ["deleted", "emptied"])
def test_a_rerun_makes_up_for_working_files_that_were_lost(place, lost, how):
    add(place, 1, rows=5000)
    pipeline = source(place).standardize("a").shuffle(seed=0)
    stop_at("id/c/2", lambda: write(place, pipeline))
    names = [name for name in place.names("s/") if lost in name]
    for name in names:
        place.delete(name) if how == "deleted" else place.put(name, b"")
    store = write(place, pipeline)
    store.verify()
    assert names
    assert sorted(ids(store)) == list(range(10_000, 15_000))


def test_a_shard_that_vanishes_during_the_build_is_not_committed(place, monkeypatch):
    put = Location.put
    with monkeypatch.context() as patch, pytest.raises(dz.StoreError, match="c/1"):
        patch.setattr(Location, "put", lambda at, *a, **k: at.url.endswith("id/c/1") or put(at, *a, **k))
        write(place, dz.from_numpy({"id": np.arange(9000)}))
    assert ids(write(place, dz.from_numpy({"id": np.arange(9000)}))) == list(range(9000))
