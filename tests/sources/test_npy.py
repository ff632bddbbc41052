import contextlib
import io
import pickle
import zipfile
import zlib

import numpy as np
import pytest

import dz
from dz.sources import archive
from dz.sources.members import SMALL_NPZ_BYTES
from dz.sources.range_checksums import RangeCrc, joined_crc
from tests.support import assert_same_batch, everything

CUBE = np.arange(40 * 5 * 6, dtype="f8").reshape(40, 5, 6)
PADDED = np.dtype(
    {"names": ["a", "b", "t"], "formats": ["u1", (">f8", 2), "U3"], "offsets": [0, 8, 24], "itemsize": 48}
)


def ragged(*items):
    return np.fromiter(items, object)


@pytest.fixture(params=["npy", "npz", "deflated"])
def saved(request, tmp_path):
    """`saved(array)` is a pipeline over the array, in each of NumPy's three kinds of file."""

    def save(array, **options):
        if request.param == "npy":
            np.save(tmp_path / "a.npy", array)
            return dz.read_npy(tmp_path / "a.npy", **options)
        (np.savez if request.param == "npz" else np.savez_compressed)(tmp_path / "a.npz", x=array)
        return dz.read_npz(tmp_path / "a.npz", **options)

    return save


@pytest.mark.parametrize(
    "array",
    [CUBE.astype(">f8"), np.asfortranarray(CUBE.astype(">i2")), CUBE > 7, CUBE[:, 0, 0].astype("M8[s]"), CUBE * 1j],
    ids=["big-endian", "fortran", "bool", "datetime", "complex"],
)
def test_values_are_those_of_np_load_in_native_order(saved, rows, array):
    native = array.astype(array.dtype.newbyteorder("="))
    assert_same_batch(rows(saved(array)), {"x": native})
    assert_same_batch(saved(array).head(3), {"x": native[:3]})


def test_long_rows_in_fortran_order_go_through_tiles(saved, rows, small_tables):
    array = np.asfortranarray(np.arange(20 * 1100, dtype="i4").reshape(20, 11, 25, 4))
    assert_same_batch(rows(saved(array)), {"x": array})
    with pytest.raises(dz.DzError, match="write"):
        saved(array).dataset()


def test_a_padded_structured_array_gives_a_column_for_each_member(saved, rows):
    array = np.array([(1, [0.5, 1.5], "é"), (2, [2.5, 3.5], "abc")], PADDED)
    wanted = {"a": array["a"], "b": array["b"].astype("f8"), "t": array["t"].astype(object)}
    assert_same_batch(rows(saved(array)), wanted)


def test_an_object_array_is_read_if_only_the_first_axes_of_its_rows_differ(saved, rows):
    assert_same_batch(rows(saved(ragged(*CUBE))), {"x": CUBE})
    with pytest.raises(dz.SourceError, match=r"a\.np.*different shapes"):
        rows(saved(ragged(np.zeros((2, 2)), np.zeros((3, 3)))))


def test_an_object_array_runs_no_code_unless_trusted(saved, rows, tmp_path):
    class Marker:
        def __reduce__(self):
            return pickle.loads, (pickle.dumps(7),)

    with pytest.raises(dz.SourceError, match=r"pickle\.loads.*trusted=True"):
        rows(saved(ragged(Marker())))
    assert rows(saved(ragged(Marker()), trusted=True))["x"].tolist() == [7]


@pytest.mark.parametrize(
    ("array", "message"), [(np.float32(1), "single value"), (np.zeros((3, 0)), "no values"), (np.zeros(2, "V4"), "V4")]
)
def test_an_array_with_no_usable_rows_is_refused(saved, array, message):
    with pytest.raises(dz.SourceError, match=message):
        saved(array).head()


@pytest.mark.parametrize("order", "<>")
def test_text_with_a_number_that_is_no_character_is_refused(saved, rows, order):
    damaged = np.array([ord("a"), 0x42006F], f"{order}u4").view(f"{order}U2")
    with pytest.raises(dz.SourceError, match=r"a\.np.*not Unicode"):
        rows(saved(damaged))


def test_files_are_paired_by_name_and_the_more_specific_pattern_wins(tmp_path, rows):
    for number in (1, 2, 10):
        np.save(tmp_path / f"p{number}.npy", np.full(2, number))
        np.save(tmp_path / f"p{number}_labels.npy", np.full(2, -number))
    for wild in ("{part}", "*"):
        batch = rows(dz.read_npy({"x": tmp_path / f"{wild}.npy", "y": tmp_path / f"{wild}_labels.npy"}))
        assert batch["x"].tolist() == [1, 1, 2, 2, 10, 10] == (-batch["y"]).tolist()
    pipeline = dz.read_npy({"x": tmp_path / "{part}.npy", "y": tmp_path / "{part}_labels.npy"})
    np.save(tmp_path / "p1_labels.npy", np.zeros(3, int))
    with pytest.raises(dz.SourceError, match=r'p1_labels.npy.*"x" has 2, "y" has 3'):
        pipeline.head()
    (tmp_path / "p2_labels.npy").unlink()
    with pytest.raises(dz.SourceError, match=r"p2\.npy has no partner"):
        pipeline.head()


def test_single_files_and_lists_are_paired_as_given(tmp_path, rows):
    for name, value in {"a": 1, "b": 2, "c": 3, "d": 4}.items():
        np.save(tmp_path / name, [value])
    a, b, c, d = (tmp_path / f"{name}.npy" for name in "abcd")
    assert_same_batch(rows(dz.read_npy({"x": [b, a], "y": [c, d]})), {"x": np.array([2, 1]), "y": np.array([3, 4])})
    assert_same_batch(dz.read_npy({"image": a}).head(), {"image": np.array([1])})


def test_types_widen_across_files_only_without_loss(tmp_path, rows):
    np.save(tmp_path / "a.npy", np.array([0.5], "f4"))
    np.save(tmp_path / "b.npy", np.array([2**40]))
    np.save(tmp_path / "c.npy", np.array([]))
    assert_same_batch(rows(dz.read_npy(tmp_path / "*.npy")), {"x": np.array([0.5, 2**40])})
    np.save(tmp_path / "b.npy", np.array([2**60 + 1]))
    with pytest.raises(dz.SourceError, match=r"b\.npy.*cannot hold 1152921504606846977"):
        rows(dz.read_npy(tmp_path / "*.npy"))
    np.save(tmp_path / "b.npy", np.zeros((1, 2), "f4"))
    with pytest.raises(dz.SourceError, match=r"b\.npy.*expected float32, as in .*a\.npy, found float32 \(2,\)"):
        rows(dz.read_npy(tmp_path / "*.npy"))


def test_an_appended_file_may_have_a_narrower_type(tmp_path):
    np.save(tmp_path / "a.npy", np.array([300], "i4"))
    pipeline = dz.read_npy(tmp_path / "*.npy")
    pipeline.write(tmp_path / "store")
    np.save(tmp_path / "b.npy", np.array([7], "u1"))
    store = pipeline.write(tmp_path / "store", mode="append")
    assert_same_batch(everything(store["train"]), {"x": np.array([300, 7], "i4")})


def test_a_second_array_in_one_file_is_not_dropped_in_silence(tmp_path, rows):
    with open(tmp_path / "a.npy", "wb") as file:
        np.save(file, [1])
        np.save(file, [2])
    with pytest.warns(dz.DzWarning, match="136 bytes after its array"):
        assert rows(dz.read_npy(tmp_path / "a.npy"))["x"].tolist() == [1]


def test_truncated_and_mislabelled_files_are_refused_by_name(tmp_path):
    np.save(tmp_path / "a.npy", CUBE)
    np.savez(tmp_path / "a.npz", x=CUBE)
    with pytest.raises(dz.SourceError, match=r"a\.npz is not a \.npy.*read_npz"):
        dz.read_npy(tmp_path / "a.npz").head()
    with pytest.raises(dz.SourceError, match=r"a\.npy is not an \.npz.*read_npy"):
        dz.read_npz(tmp_path / "a.npy").head()
    with zipfile.ZipFile(tmp_path / "b.npz", "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr("x.npy", (tmp_path / "a.npy").read_bytes()[:-8])
    for name, read in {"a.npy": dz.read_npy, "a.npz": dz.read_npz, "b.npz": dz.read_npz}.items():
        if name != "b.npz":
            (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-30])
        with pytest.raises(dz.SourceError, match=f"{name}.* truncated"):
            read(tmp_path / name).head()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_any_damaged_byte_of_an_archive_gives_rows_or_a_source_error(tmp_path, save):
    stream = io.BytesIO()
    save(stream, x=np.arange(4))
    for position in range(stream.tell()):
        data = bytearray(stream.getvalue())
        data[position] ^= 0x89
        (tmp_path / "a.npz").write_bytes(data)
        for source in (dz.read_npz(tmp_path / "a.npz").source, dz.read_files(tmp_path / "a.npz").source):
            with contextlib.suppress(dz.SourceError):
                (values,) = source.sample(source.list().parts, 5).table.values()
                assert values.ravel().tolist() == [0, 1, 2, 3]


def test_a_deflated_member_that_fails_its_checksum_is_refused(tmp_path, rows):
    zipped = zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=0)
    with zipped, zipped.open("x.npy", "w") as member:
        np.save(member, np.zeros(100_000))
    data = bytearray((tmp_path / "a.npz").read_bytes())
    data[400_000] = 1
    (tmp_path / "a.npz").write_bytes(data)
    with pytest.raises(dz.SourceError, match=r"a\.npz.*damaged.*CRC"):
        rows(dz.read_npz(tmp_path / "a.npz"))


def damage(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("array", [CUBE, np.asfortranarray(CUBE), CUBE.astype(object)], ids=["C", "F", "objects"])
def test_a_stored_member_that_fails_its_checksum_is_refused_wherever_all_of_it_is_read(tmp_path, rows, array):
    np.savez(tmp_path / "a.npz", x=array)
    damage(tmp_path / "a.npz", 9000)
    pipeline = dz.read_npz(tmp_path / "a.npz")
    reads = [lambda: pipeline.head(40), lambda: rows(pipeline)]
    if array.dtype != object:
        reads.append(lambda: pipeline.dataset()[np.arange(40)[::-1]])
    for read in reads:
        with pytest.raises(dz.SourceError, match=r"a\.npz.*damaged.*CRC.*x\.npy"):
            read()


def test_a_stored_member_is_checked_by_reads_that_follow_one_another(tmp_path):
    np.savez(tmp_path / "a.npz", x=CUBE)
    damage(tmp_path / "a.npz", 5000)
    dataset = dz.read_npz(tmp_path / "a.npz").dataset()
    assert len(dataset[0:20]["x"]) == len(dataset[10:30]["x"]) == 20
    for _ in range(2):
        with pytest.raises(dz.SourceError, match="CRC"):
            dataset[30:40]


@pytest.mark.parametrize("damaged", ["small.npz", "large.npz"])
def test_a_stored_member_that_several_workers_share_is_checked(tmp_path, rows, client, small_shards, damaged):
    for name, nbytes in {"small.npz": SMALL_NPZ_BYTES - 1000, "large.npz": 2 * SMALL_NPZ_BYTES}.items():
        np.savez(tmp_path / name, x=np.ones((nbytes // 32, 4)))
    damage(tmp_path / damaged, 50_000)
    with pytest.raises(dz.SourceError, match=f"{damaged}.*CRC"):
        rows(dz.read_npz(tmp_path / "*.npz"), client=client)


@pytest.mark.parametrize("order", "CF")
def test_a_remote_member_that_several_workers_share_is_checked_and_spares_the_old_store(
    tmp_path, bucket, client, small_shards, order
):
    array = np.random.default_rng(0).random((4000, 4)).copy(order)
    for name in ("good.npz", "bad.npz"):
        np.savez(tmp_path / name, x=array)
    damage(tmp_path / "bad.npz", 50_000)

    def write(name):
        source = dz.read_npz(bucket.link(tmp_path / name), storage_options=bucket.options)
        source.write(tmp_path / "store", client=client, mode="overwrite")

    write("good.npz")
    with pytest.raises(dz.SourceError, match=r"bad\.npz.*CRC"):
        write("bad.npz")
    np.testing.assert_array_equal(dz.open(tmp_path / "store")["train"][:]["x"], array)


def test_the_checksums_of_ranges_join_to_that_of_the_whole():
    data = np.random.default_rng(0).bytes(100_003)
    cuts = [(0, 1), (1, 777), (500, 900), (777, 65_536), (65_536, len(data))]
    ranges = [RangeCrc(start, stop, zlib.crc32(data[start:stop])) for start, stop in cuts]
    assert joined_crc(ranges[::-1], len(data)) == zlib.crc32(data)
    assert joined_crc(ranges[:3] + ranges[4:], len(data)) is None


@pytest.mark.parametrize("read", [dz.read_npz, dz.read_files])
@pytest.mark.parametrize("position", [32, 46 + 4], ids=["comment length", "name"])
def test_damage_to_the_directory_hides_no_member(tmp_path, read, position):
    np.savez(tmp_path / "a.npz", x=[1], y=[2])
    data = bytearray((tmp_path / "a.npz").read_bytes())
    data[data.index(b"PK\1\2") + position] = 100
    (tmp_path / "a.npz").write_bytes(data)
    with pytest.raises(dz.SourceError, match=r"a\.npz.*damaged"):
        read(tmp_path / "a.npz").head()


def test_a_member_that_compresses_beyond_deflate_is_read_but_such_a_promise_is_not_believed(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_BZIP2) as zipped, zipped.open("x.npy", "w") as member:
        np.save(member, np.zeros((2, 1 << 18)))
    assert dz.read_npz(tmp_path / "a.npz").head()["x"].shape == (2, 1 << 18)
    damage(tmp_path / "a.npz", (tmp_path / "a.npz").read_bytes().index(b"PK\1\2") + 27)
    with pytest.raises(dz.SourceError, match=r"x\.npy ends early"):
        dz.read_npz(tmp_path / "a.npz").head()


def test_a_member_that_is_shorter_than_the_directory_says_is_refused(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=[1])
    damage(tmp_path / "a.npz", (tmp_path / "a.npz").read_bytes().index(b"PK\1\2") + 25)
    with pytest.raises(dz.SourceError, match=r"x\.npy ends early"):
        dz.read_npz(tmp_path / "a.npz").head()


def test_an_archive_that_needs_a_password_is_not_called_damaged(tmp_path):
    np.savez(tmp_path / "a.npz", x=[1])
    damage(tmp_path / "a.npz", (tmp_path / "a.npz").read_bytes().index(b"PK\1\2") + 8)
    with pytest.raises(dz.SourceError, match=r"a\.npz needs a password"):
        dz.read_npz(tmp_path / "a.npz").head()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_the_short_way_through_a_small_archive_gives_what_zipfile_gives(save):
    save(stream := io.BytesIO(), x=CUBE, label=3)
    with zipfile.ZipFile(stream) as zipped:
        wanted = {name: zipped.read(f"{name}.npy") for name in ("x", "label")}
    assert archive._unpack_plain(stream.getvalue()) == wanted


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(3000,), (1500, 3), (3, 7, 900), (60, 5, 6)])
def test_a_deflated_member_of_many_tiles_has_its_values_in_place(tmp_path, rows, small_tables, shape, order):
    array = np.arange(np.prod(shape), dtype="i4").reshape(shape, order=order)
    np.savez_compressed(tmp_path / "a.npz", x=array)
    assert_same_batch(rows(dz.read_npz(tmp_path / "a.npz")), {"x": array})


def test_single_values_are_left_out_with_a_warning_and_keys_pick_members(tmp_path, rows):
    np.savez(tmp_path / "a.npz", x=CUBE, version=3)
    with pytest.warns(dz.DzWarning, match='left out "version"'):
        assert list(rows(dz.read_npz(tmp_path / "a.npz"))) == ["x"]
    assert list(rows(dz.read_npz(tmp_path / "a.npz", keys="x"))) == ["x"]
    with pytest.raises(dz.SourceError, match='Did you mean "version"'):
        dz.read_npz(tmp_path / "a.npz", keys=["versoin"]).head()


@pytest.mark.parametrize("name", ["a.npy", "stored.npz", "deflated.npz"])
def test_a_conversion_downloads_a_file_once(tmp_path, bucket, rows, name):
    array = np.random.default_rng(0).random((3000, 1000), "f4")
    save = {"a.npy": np.save, "stored.npz": np.savez, "deflated.npz": np.savez_compressed}[name]
    save(tmp_path / name, array)
    read = dz.read_npy if name == "a.npy" else dz.read_npz
    (values,) = rows(read(bucket.link(tmp_path / name), storage_options=bucket.options)).values()
    np.testing.assert_array_equal(values, array)
    assert sum(request.sent for request in bucket.requests()) <= 1.05 * (tmp_path / name).stat().st_size


def test_headers_in_a_bucket_are_read_at_once(tmp_path, bucket):
    np.save(tmp_path / "a.npy", CUBE)
    for number in range(12):
        bucket.link(tmp_path / "a.npy", f"d/{number}.npy")
    bucket.set_latency(0.1)
    assert len(dz.read_npy(bucket / "d", storage_options=bucket.options).dataset()) == 12 * len(CUBE)
    assert max(request.concurrent for request in bucket.requests()) > 4


def test_rows_of_several_files_are_gathered_into_one_aligned_array(tmp_path):
    np.save(tmp_path / "a.npy", CUBE[:15])
    np.save(tmp_path / "b.npy", CUBE[15:])
    source = dz.read_npy(tmp_path).source
    indices = np.array([39, 14, 15, 16, 2, 2, 3])
    taken = source.direct(source.list().parts).rows.take(indices, ["x"])["x"]
    np.testing.assert_array_equal(taken, CUBE[indices])
    assert taken.ctypes.data % 64 == 0


def test_a_task_is_sent_only_its_own_files(tmp_path):
    for number in range(200):
        np.save(tmp_path / f"{number}.npy", CUBE[:1])
    source = dz.read_npy(tmp_path).source
    assert len(pickle.dumps(source.direct(source.list().parts).rows.slice(50, 52))) < 3000


@pytest.mark.filterwarnings("ignore:Reading `.npy`")
@pytest.mark.parametrize(
    "name",
    [
        "numpy/python3.npy",
        "numpy/win64python2.npy",
        "scipy/rel_breitwigner_pdf_sample_data_ROOT.npy",
        "scipy/stable-loc-scale-sample-data.npy",
    ],
)
def test_public_arrays_read_as_np_load_does(public, rows, name):
    array = np.load(public / name)
    wanted = {member: array[member] for member in array.dtype.names} if array.dtype.names else {"x": array}
    assert_same_batch(rows(dz.read_npy(public / name)), wanted)


def test_public_object_arrays_get_a_clear_refusal(public, rows):
    paths = sorted(public.glob("numpy/*objarr*"))
    assert len(paths) == 5
    for path in paths:
        read = dz.read_npy if path.suffix == ".npy" else dz.read_npz
        with pytest.raises(dz.SourceError, match=f"{path.name}.*range.*trusted=True"):
            rows(read(path))
        with pytest.raises(dz.SourceError, match=f"{path.name}.*Python objects"):
            rows(read(path, trusted=True))


@pytest.mark.parametrize(
    ("name", "lengths", "keys"),
    [
        ("AFIRO.npz", '"c" has 32, "A_ub" has 19', ["A_ub", "b_ub"]),
        ("carex_19_data.npz", '"R" has 2, "Q" has 60', ["A", "B", "Q"]),
        ("test.npz", '"x5" has 64, "x7" has 256', ["x5", "y5"]),
    ],
)
def test_public_archives_name_their_lengths_and_read_with_keys(public, rows, name, lengths, keys):
    path = public / "scipy" / name
    with pytest.raises(dz.SourceError, match=f"{lengths}.*keys="):
        rows(dz.read_npz(path))
    with np.load(path) as loaded:
        assert_same_batch(rows(dz.read_npz(path, keys=keys)), {key: loaded[key] for key in keys})
        sample = dz.read_files(path).head()
        for key in loaded:
            np.testing.assert_array_equal(sample[key][0], loaded[key].astype(sample[key].dtype.char.replace("O", "U")))
