"""What dz needs of a bucket holds on each service. fsspec's own filesystem is the witness."""

import logging
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dz
from dz.storage import File, Location, transfers
from dz.storage.fence import Fence
from dz.storage.lock import exclusive
from tests.support import read_across_forks

DATA = np.random.default_rng(0).bytes(300_000)
SEGMENT_BYTES = 5 << 20  # The least that S3 takes.
LARGE = np.random.default_rng(1).bytes(SEGMENT_BYTES + 1000)


@pytest.fixture(params=[DATA, LARGE], ids=["one segment", "two segments"])
def data(request, monkeypatch):
    monkeypatch.setattr(transfers, "SEGMENT_BYTES", SEGMENT_BYTES)
    return request.param


def test_each_side_reads_what_the_other_wrote(cloud, data):
    cloud.location("ours").put([data[:10], data[10:]])
    cloud.put("theirs", data[::-1])
    assert cloud.get("ours") == data
    assert cloud.location("theirs").read() == data[::-1]


@pytest.mark.parametrize("content", [b"", b"0123456789"])
def test_a_range_is_short_only_at_the_end(cloud, content):
    location = Location.of(cloud.put("a", content), cloud.options)
    for start, stop in [(0, None), (3, 7), (3, None), (7, 99), (10, 12), (50, None), (-4, None), (-99, None)]:
        assert location.read(start, stop) == content[start:stop], (start, stop)
    assert location.stat().size == len(content)
    with pytest.raises(EOFError):
        location.read_ranges([(5, 11)])


def test_what_is_absent_is_told_from_a_failure(cloud):
    absent = cloud.location("absent")
    assert absent.stat() is None
    assert list(absent.walk()) == list(absent.walk(1)) == []
    absent.delete()
    absent.delete([cloud / "absent/1", cloud / "absent/2"])
    with pytest.raises(FileNotFoundError):
        absent.read()


def test_a_listing_and_a_lookup_agree_on_names_and_versions(cloud):
    names = ["a b+c%20&=#.csv", "d/e", "d/f/g", "d2", "é[1]*"]
    folder = cloud.location("in")
    for name in names:
        (folder / name).put(name.encode())
    entries = sorted(folder.walk())
    assert [folder.name_of(entry.url) for entry in entries] == names
    assert entries == [(folder / name).stat() for name in names]
    assert [(folder / name).read().decode() for name in names] == names
    assert sorted(folder.name_of(entry.url) for entry in folder.walk(2)) == [name for name in names if "f/" not in name]
    assert (folder / "d").stat() is None
    folder.delete_tree()
    assert cloud.names() == []


def test_versions_are_those_that_earlier_releases_stored(cloud):
    url = cloud.put("a", DATA)
    info = cloud.filesystem.info(url)
    assert cloud.location("a").stat().version == (info.get("generation") or info.get("ETag") or info["etag"])


def test_a_read_is_pinned_to_its_version_by_one_request(cloud):
    location = Location.of(cloud.put("a", DATA), cloud.options)
    file = File(location, *location.stat()[1:])
    assert file.read(10, 20) == DATA[10:20]
    cloud.put("a", DATA[::-1])
    with pytest.raises(dz.SourceError, match="changed"):
        file.read(10, 20)
    assert len(cloud.proxy.requests()) == 3


@pytest.mark.parametrize("fault", [429, 500, 503, "down", "cut"])
def test_a_spoiled_read_is_retried(cloud, fault):
    location = Location.of(cloud.put("a", DATA), cloud.options)
    cloud.proxy.fail(fault, 1 if fault == "cut" else 3)
    assert location.read(10, 5000) == DATA[10:5000]


def test_only_dz_retries_so_that_the_set_attempts_hold(cloud):
    cloud.proxy.fail(500, -1)
    for operation in (Location.read, Location.stat, Location.delete, lambda location: location.put(b"1")):
        with pytest.raises(dz.StoreError, match="3 attempts failed"):
            operation(cloud.location("a", retry_attempts=3))
        assert len(cloud.proxy.requests()) == 3


@pytest.mark.parametrize("fault", [503, "lost_reply"])
def test_an_upload_survives_a_fault_at_every_step(cloud, data, fault):
    for after in range(4 if data is LARGE else 1):
        cloud.proxy.heal()
        cloud.proxy.fail(fault, after=after)
        cloud.location(f"{after}").put(data)
        assert cloud.get(f"{after}") == data


def test_a_damaged_upload_never_replaces_an_object(cloud, data):
    cloud.put("a", b"old")
    cloud.proxy.fail("flip", -1)
    with pytest.raises(dz.StoreError):
        cloud.location("a", retry_attempts=2).put(data)
    assert cloud.get("a") == b"old"


def test_deletes_go_in_batches(cloud):
    folder = cloud.location("d")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: (folder / str(number)).put(b"1"), range(40)))
    cloud.put("dd", b"1")
    folder.delete_tree()
    assert cloud.names() == ["dd"]
    assert len(cloud.proxy.requests()) == 40 + 2


def test_deletes_go_singly_where_a_batch_is_refused(cloud):
    if cloud.protocol == "gs":
        pytest.skip("GCS takes batches from anyone")
    urls = [cloud.put(name, b"1") for name in "ab"]
    cloud.proxy.fail(400, -1, methods="POST")
    cloud.location("").delete([cloud / "absent", *urls])
    assert cloud.names() == []


def test_a_move_replaces_its_targets(cloud):
    cloud.put("a", b"old")
    cloud.location("").move([(cloud.put(f"new/{name}", name.encode()), cloud / name) for name in "ab"])
    assert {name: cloud.get(name) for name in cloud.names()} == {"a": b"a", "b": b"b"}


def test_a_run_that_is_shut_out_cannot_replace_an_object(cloud, data):
    earlier, later = Fence.move_to_new_run(cloud.location("run")), Fence.move_to_new_run(cloud.location("run"))
    shard = cloud.location("shard")
    shard.put(data[::-1], check_fence=earlier.check)
    shard.put(data, check_fence=later.check)
    with pytest.raises(dz.StoreError, match="Another writer took over"):
        shard.put(data[::-1], check_fence=earlier.check)
    assert cloud.get("shard") == data


def test_nor_can_one_that_is_shut_out_just_after_it_has_checked(cloud, data):
    earlier = Fence.move_to_new_run(cloud.location("run"))

    def check_and_stall():
        earlier.check()
        Fence.move_to_new_run(cloud.location("run"))
        cloud.put("shard", b"committed")

    cloud.put("shard", b"old")
    with pytest.raises(dz.StoreError, match="Another writer took over"):
        cloud.location("shard").put(data, check_fence=check_and_stall)
    assert cloud.get("shard") == b"committed"


def test_writers_take_turns_and_leave_nothing(cloud):
    inside, most = [], []

    def write(_):
        with exclusive(cloud.location("s", lease_seconds=6 if cloud.options else 12), lambda: None):
            inside.append(1)
            time.sleep(0.02)
            most.append(len(inside))
            inside.pop()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(8)))
    assert most == [1] * 8
    assert cloud.names() == []


def test_each_renewal_gives_the_lease_a_new_version(cloud):
    store = cloud.location("s", lease_seconds=0.6 if cloud.options else 12)
    with exclusive(store, lambda: None):
        first, deadline = (store / ".dz/lock").stat().version, time.monotonic() + 60
        while (store / ".dz/lock").stat().version == first:
            assert time.monotonic() < deadline
            time.sleep(0.05)


@pytest.mark.parametrize("fault", ["ignore_conditions", "no_conditions"])
def test_a_server_without_conditional_puts_is_noticed(cloud, fault):
    if cloud.protocol == "gs" or (cloud.protocol, fault) == ("az", "no_conditions"):
        pytest.skip("no such server is known")
    cloud.proxy.fail(fault, -1)
    with pytest.warns(dz.DzWarning, match="second writer is not kept out"):
        store = dz.from_numpy({"x": np.arange(9)}).write(cloud / "s", storage_options=cloud.options)
    assert store["train"][0:9]["x"].tolist() == list(range(9))
    assert cloud.names("s/.dz") == []


def test_a_busy_server_slows_requests_down_until_it_recovers(cloud):
    location = Location.of(cloud.put("a", b"1"), {**cloud.options, "retry_delay": 0.02, "retry_attempts": 6})
    cloud.proxy.limit_rate(40)
    cloud.proxy.fail(503, 4, after=40)  # On a slow machine the rate alone may never be reached.
    with ThreadPoolExecutor(16) as pool:
        reads = list(pool.map(lambda _: (location.read(), location.backend.throttle.spacing), range(80)))
    assert {data for data, _ in reads} == {b"1"}
    assert any(spacing for _, spacing in reads)
    cloud.proxy.heal()
    for _ in range(80):
        location.read()
    assert location.backend.throttle.spacing == 0


def failure_of(call, caplog):
    """The message of the `DzError` that comes of a few requests. Neither it nor dz's log holds a secret."""
    caplog.set_level(logging.DEBUG, "dz")
    with pytest.raises(dz.DzError) as caught:
        call()
    shown = "".join([*traceback.format_exception(caught.value), caplog.text])
    assert "s3cr3t" not in shown and "sig=" not in shown
    return str(caught.value)


def test_wrong_credentials_are_named(cloud, caplog):
    options = {"storage_options": cloud.server.options(cloud.proxy.port, "wrong")}
    calls = [
        lambda: dz.read_csv(cloud / "*.csv", **options).head(),
        lambda: dz.from_numpy({"x": [1]}).write(cloud / "s", **options),
        lambda: dz.open(cloud / "s", **options),
    ]
    for call in calls:
        assert "credentials were not accepted" in failure_of(call, caplog)
    assert len(cloud.proxy.requests()) <= 4 * len(calls)


def test_a_missing_bucket_is_named(cloud, caplog):
    url, options = f"{cloud.protocol}://no-such-bucket", {"storage_options": cloud.server.options(cloud.proxy.port)}
    calls = [
        lambda: dz.read_csv(f"{url}/*.csv", **options).head(),
        lambda: dz.read_csv(f"{url}/a.csv", **options).head(),
        lambda: dz.from_numpy({"x": [1]}).write(f"{url}/s", **options),
        lambda: dz.open(f"{url}/s", **options),
    ]
    for call in calls:
        assert '"no-such-bucket" does not exist' in failure_of(call, caplog)


def test_a_missing_permission_is_named_and_a_reader_gets_a_finished_store(cloud, caplog):
    reader, pipeline = cloud.server.options(cloud.proxy.port, "reader"), dz.from_numpy({"x": [1]})
    assert "permission was denied" in failure_of(lambda: pipeline.write(cloud / "s", storage_options=reader), caplog)
    pipeline.write(cloud / "s", storage_options=cloud.options)
    assert len(pipeline.write(cloud / "s", storage_options=reader)["train"]) == 1


def test_parent_and_child_both_read_after_a_fork_and_exit_quietly(cloud):
    assert read_across_forks(cloud, timeout=100) == "xxxx"
