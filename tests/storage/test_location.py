"""What every filesystem must do alike."""

import errno
import io
import os
import pickle
import stat
import tarfile
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dz
from dz.storage import Capabilities, File, Location, transfers
from tests.support import python

DATA = np.random.default_rng(0).bytes(300_000)


def pinned(location):
    entry = location.stat()
    return File(location, entry.size, entry.version)


@pytest.mark.parametrize(
    ("start", "stop"),
    [(0, None), (5, 17), (7, 7), (299_990, 400_000), (300_000, 300_010), (-16, None), (-400_000, None)],
)
def test_a_read_equals_the_slice(folder, start, stop):
    (folder / "a").put(DATA)
    assert (folder / "a").read(start, stop) == DATA[start:stop]


def test_an_empty_object_reads_as_nothing(folder):
    (folder / "a").put([])
    assert (folder / "a").stat().size == 0
    assert [(folder / "a").read(*span) for span in [(), (-16,), (0, 5)]] == [b""] * 3


def test_ranges_may_overlap_and_come_in_any_order(folder):
    (folder / "a").put(DATA)
    ranges = [(200_000, 300_000), (0, 10), (5, 8), (9, 9), (0, 10)]
    assert [bytes(part) for part in (folder / "a").read_ranges(ranges)] == [DATA[a:b] for a, b in ranges]
    with pytest.raises(EOFError):
        (folder / "a").read_ranges([(0, 10), (299_999, 300_001)])


def test_adjoining_ranges_are_whole_when_the_system_reads_a_little_at_a_time(tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes(DATA)
    ranges = [(at, at + size) for at in range(0, 9000, 6) for size in (0, 6)] + [(5, 4000), (4000, 4000)]
    assert Location.of(tmp_path / "a").read_ranges(ranges) == [DATA[a:b] for a, b in ranges]
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda fd, buffers, at: min(17, preadv(fd, buffers, at)))
    assert Location.of(tmp_path / "a").read_ranges(ranges) == [DATA[a:b] for a, b in ranges]


@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 80)), max_size=12))
def test_coalesced_ranges_fill_every_target_and_stay_small(ranges):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transfers, "MAX_GAP_BYTES", 5)
        patch.setattr(transfers, "MAX_RANGE_BYTES", 32)
        targets = [(start, memoryview(bytearray(size))) for start, size in ranges]
        for span in transfers.coalesce(targets):
            assert 0 < span.stop - span.start <= 32
            span.fill(DATA[span.start : span.stop])
    assert [bytes(buffer) for _, buffer in targets] == [DATA[start : start + size] for start, size in ranges]


def test_what_is_absent_is_told_apart_from_a_failure(folder):
    (folder / "sub/a").put(b"1")
    assert (folder / "b").stat() is None
    assert (folder / "sub").stat() is None
    assert list((folder / "su").walk()) == []
    with pytest.raises(FileNotFoundError):
        (folder / "b").read()
    (folder / "b").delete()
    (folder / "b").delete_tree()


@pytest.mark.parametrize("name", ["a b+c%2F#1?.csv", "größe=1&x", "a[0]*{b}", "x" * 250])
def test_any_name_comes_back_unchanged(folder, name):
    (folder / name).put(b"1")
    (folder / "other").put(b"2")
    assert sorted(entry.url for entry in folder.walk()) == sorted([(folder / name).url, (folder / "other").url])
    assert (folder / name).read() == b"1"
    folder.delete_tree()
    assert list(folder.walk()) == []


def test_a_listing_keeps_to_its_depth_and_agrees_with_stat(folder):
    names = ["a", "s/b", "s/t/c"]
    for name in names:
        (folder / name).put(name.encode())
    Location(folder.url + "-beside/d", folder.options).put(b"")
    for depth in (1, 2, 3, None):
        assert sorted(folder.walk(depth)) == [(folder / name).stat() for name in names[:depth]]


def test_a_move_replaces_its_targets_and_makes_their_folders(folder):
    for name in ("new/a [1]#2", "new/b", "b"):
        (folder / name).put(name.encode())
    folder.move([((folder / f"new/{name}").url, (folder / to).url) for name, to in [("a [1]#2", "c/0/a"), ("b", "b")]])
    moved = {folder.name_of(entry.url): Location(entry.url, folder.options).read() for entry in folder.walk()}
    assert moved == {"c/0/a": b"new/a [1]#2", "b": b"new/b"}
    with pytest.raises(dz.StoreError, match="Cannot move"):
        folder.move([((folder / "new/b").url, (folder / "b").url)])
    assert (folder / "b").read() == b"new/b"


def test_a_supplier_may_reuse_its_buffer(folder, monkeypatch):
    monkeypatch.setattr(transfers, "SEGMENT_BYTES", 256 << 10)

    def parts():
        buffer = bytearray()
        for at in range(0, len(DATA), 70_000):
            buffer[:] = DATA[at : at + 70_000]
            yield buffer

    (folder / "a").put(parts())
    assert (folder / "a").read() == DATA


@pytest.mark.parametrize("error", [ValueError("x"), FileNotFoundError("x"), ConnectionError("x"), KeyboardInterrupt()])
def test_a_suppliers_error_comes_out_as_itself_and_leaves_the_old_object(folder, monkeypatch, error):
    monkeypatch.setattr(transfers, "SEGMENT_BYTES", 256 << 10)

    def parts():
        yield DATA
        raise error

    (folder / "a").put(b"old")
    with pytest.raises(type(error)) as caught:
        (folder / "a").put(parts())
    assert caught.value is error
    assert [(entry.url, entry.size) for entry in folder.walk()] == [((folder / "a").url, 3)]


@pytest.mark.parametrize("change", ["replace", "delete"])
def test_a_file_that_changes_after_its_listing_raises(folder, change):
    location = folder / "a"
    location.put(DATA)
    if location.is_local:
        os.utime(location.url, (1, 1))
    file = pickle.loads(pickle.dumps(pinned(location)))
    with file.open(1000) as reader:
        reader.seek(-10, os.SEEK_END)
        assert reader.read() == DATA[-10:]
    location.put(DATA[::-1]) if change == "replace" else location.delete()
    with pytest.raises(dz.SourceError, match="changed or went away"):
        file.read(0, 10)
    with pytest.raises(dz.SourceError, match="changed or went away"):
        file.read_into([(0, memoryview(bytearray(10)))])


def test_spellings_of_one_place_are_equal(tmp_path):
    assert Location.of("gcs://b/a/") == Location.of("GS://b/a") == Location.of("gs://b") / "a"
    assert Location.of(f"file://{tmp_path}/a/") == Location.of(tmp_path / "a")


@pytest.mark.parametrize(
    ("path", "options"), [("", None), (3, None), ("a\0b", None), ("gs://", None), ("gs://b/a", "anon")]
)
def test_what_is_no_path_is_refused(path, options):
    with pytest.raises(dz.ArgumentError):
        Location.of(path, options)


def test_an_unknown_protocol_is_named():
    with pytest.raises(dz.StoreError, match=r"Protocol not known: gss.*Check the URL"):
        Location.of("gss://b/a").stat()


def test_a_pipe_is_refused_rather_than_read_as_empty(tmp_path):
    os.mkfifo(tmp_path / "rows.csv")
    with pytest.raises(dz.StoreError, match="pipe"):
        Location.of(tmp_path / "rows.csv").stat()


def test_a_put_syncs_the_file_before_its_rename_and_every_new_folder(tmp_path, monkeypatch):
    synced, fsync, target = [], os.fsync, tmp_path / "a" / "b"
    monkeypatch.setattr(os, "fsync", lambda fd: (synced.append((os.fstat(fd).st_ino, target.exists())), fsync(fd)))
    Location.of(target).put(b"1")
    inodes = [path.stat().st_ino for path in (tmp_path, target, target.parent)]
    assert synced == list(zip(inodes, [False, False, True], strict=True))


def test_a_full_disk_says_so_and_leaves_nothing(tmp_path):
    code = """
import resource, sys, dz
from dz.storage import Location
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
try:
    Location.of(sys.argv[1]).put(bytes(5000))
except dz.StoreError as error:
    print(error)
"""
    said = python(code, tmp_path / "a")
    assert "disk is full" in said
    assert "resumes" in said
    assert list(tmp_path.iterdir()) == []


def test_files_inside_an_archive_are_listed_and_read(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("d/one", DATA)
    (entry,) = Location.of(f"zip://d::{tmp_path}/a.zip").walk()
    assert File(Location(entry.url), entry.size, entry.version).read(5, 50) == DATA[5:50]


def write_archive(path, members):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in members.items():
                archive.writestr(name, data)
        return
    with tarfile.open(path, "w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), len(data)
            archive.addfile(member, io.BytesIO(data))


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_the_folder_of_a_wildcard_in_an_archive_lists_its_members(tmp_path, kind):
    members = {"a.csv": b"1", "d/b.csv": b"22"}
    write_archive(tmp_path / f"all.{kind}", members)
    pattern = Location.of(f"{kind}://*.csv::{tmp_path}/all.{kind}")
    root = pattern.with_path(pattern.path.rpartition("/")[0])
    assert {root.name_of(entry.url): Location(entry.url).read() for entry in root.walk()} == members
    assert list(root.walk(1)) == [(root / "a.csv").stat()]
    assert [(root / "d").name_of(entry.url) for entry in (root / "d").walk()] == ["b.csv"]


def test_an_archive_in_a_bucket_is_listed(tmp_path, bucket):
    write_archive(tmp_path / "all.zip", {"a.csv": DATA})
    root = Location.of(f"zip://::{bucket.upload(tmp_path / 'all.zip')}", {"gs": bucket.options})
    assert [(root.name_of(entry.url), entry.size) for entry in root.walk()] == [("a.csv", len(DATA))]
    assert (root / "a.csv").read(5, 50) == DATA[5:50]


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_an_archive_that_was_replaced_is_opened_again(tmp_path, kind):
    path = tmp_path / f"all.{kind}"
    write_archive(path, {"a": b"old"})
    here, on_a_worker = (Location.of(f"{kind}://a::{path}", {"retry_attempts": count}) for count in (1, 2))
    old = pinned(here)
    assert File(on_a_worker, old.size, old.version).read() == b"old"
    path.unlink()
    write_archive(path, {"a": b"newer"})
    new = pinned(here)
    assert new.read() == File(on_a_worker, new.size, new.version).read() == b"newer"
    with pytest.raises(dz.SourceError, match="changed"):
        old.read()


def test_a_filesystem_says_what_it_can_do_without_a_request(tmp_path, bucket):
    remote = Location.of(bucket.url, bucket.options)
    assert remote.capabilities == Capabilities(32, pinned_reads=True, conditional_puts=True, checksummed_uploads=True)
    assert bucket.requests() == []
    assert Location.of(tmp_path).concurrency == Location.of("memory://a").concurrency == 1


@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOTSUP, errno.EACCES, errno.EIO])
def test_a_mount_that_cannot_sync_a_folder_is_written_to_but_a_failing_disk_is_not(tmp_path, monkeypatch, number):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fsync)
    pipeline = dz.from_numpy({"x": np.arange(5)})
    if number == errno.EIO:
        with pytest.raises(dz.StoreError, match="Input/output error"):
            pipeline.write(tmp_path / "new" / "s")
    else:
        assert pipeline.write(tmp_path / "new" / "s")["train"][:]["x"].tolist() == [0, 1, 2, 3, 4]
