import gzip
import logging
import pickle
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dz
from dz.storage import File, Location, remote, transfers
from tests.support import read_across_forks

DATA = np.random.default_rng(0).bytes(700_000)
FAULTS = [408, 429, 500, 502, 503, 504, "cut", "lost_reply", "short"]


@pytest.fixture
def root(bucket):
    return Location.of(bucket.url, bucket.options)


@pytest.fixture
def small_segments(monkeypatch):
    monkeypatch.setattr(transfers, "SEGMENT_BYTES", 256 << 10)


def test_gcsfs_and_dz_read_what_the_other_wrote(bucket, root):
    import gcsfs

    fs = gcsfs.GCSFileSystem(**bucket.options)
    (root / "ours").put(DATA)
    fs.pipe_file(bucket / "theirs", DATA[::-1])
    assert fs.cat_file(bucket / "ours") == DATA
    assert (root / "theirs").read() == DATA[::-1]


def test_an_object_that_another_process_wrote_or_grew_is_seen(bucket, root):
    bucket.put("d/a", b"1")
    assert [entry.size for entry in (root / "d").walk()] == [1]
    bucket.put("d/a", b"123")
    bucket.put("d/b", b"12")
    assert [entry.size for entry in (root / "d").walk()] == [3, 2]
    assert (root / "d/a").read() == b"123"


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("start", "stop"), [(10, 5000), (-100, None)])
def test_a_spoiled_read_is_retried(bucket, root, fault, start, stop):
    bucket.put("a", DATA)
    bucket.fail(fault, 2)
    assert (root / "a").read(start, stop) == DATA[start:stop]
    assert len(bucket.requests()) == 3


@pytest.mark.parametrize("fault", [503, "cut", "short"])
def test_a_read_that_keeps_failing_raises_after_the_set_attempts(bucket, fault):
    location = Location.of(bucket.put("a", DATA), {**bucket.options, "retry_attempts": 3})
    bucket.fail(fault, -1)
    with pytest.raises(dz.StoreError, match=r"Cannot read gs://.*/a: 3 attempts failed") as caught:
        pickle.loads(pickle.dumps(location)).read(0, 1000)
    assert len(bucket.requests()) == 3
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_reply_that_never_comes_is_retried(bucket):
    location = Location.of(bucket.put("a", DATA), {**bucket.options, "requests_timeout": 0.3})
    bucket.fail("stall")
    assert location.read() == DATA


@pytest.mark.parametrize("fault", [*FAULTS, "flip"])
def test_a_spoiled_upload_is_retried(bucket, root, fault):
    bucket.fail(fault, 2)
    (root / "a").put(DATA)
    assert bucket.get("a") == DATA


@pytest.mark.parametrize("fault", [503, "cut", "lost_reply", "short"])
@pytest.mark.parametrize("after", range(4))
def test_an_upload_in_segments_survives_a_fault_at_every_step(bucket, root, small_segments, fault, after):
    bucket.fail(fault, 2, after=after)
    (root / "a").put(DATA)
    assert bucket.get("a") == DATA


@pytest.mark.parametrize("size", [(256 << 10) - 1, 256 << 10, (256 << 10) + 1, 512 << 10])
def test_an_upload_may_end_at_the_edge_of_a_segment(bucket, root, small_segments, size):
    (root / "a").put(DATA[:size])
    assert bucket.get("a") == DATA[:size]


@pytest.mark.parametrize("size", [1000, len(DATA)])
def test_a_damaged_upload_never_replaces_an_object(bucket, root, small_segments, size):
    bucket.put("a", b"old")
    bucket.fail("flip", -1)
    with pytest.raises(dz.StoreError, match=r"damaged|CRC32C"):
        (root / "a").put(DATA[:size])
    assert bucket.get("a") == b"old"


def test_a_put_a_stat_and_a_suffix_take_one_request_each(bucket, root):
    (root / "a").put([DATA[:10], DATA[10:]])
    (root / "a").stat()
    (root / "a").read(-100)
    assert [(request.kind, request.sent) for request in bucket.requests()] == [("write", 0), ("stat", 0), ("read", 100)]


def test_near_ranges_share_a_request_and_far_ones_go_out_together(bucket, root):
    bucket.put("a", DATA)
    bucket.set_latency(0.2)
    (root / "a").read_ranges([(at + near, at + near + 10) for at in (0, 200_000, 400_000) for near in (0, 100)])
    assert [(request.sent, request.concurrent) for request in bucket.requests()] == [(110, 1), (110, 2), (110, 3)]


def test_a_large_range_is_split(bucket, root, monkeypatch):
    monkeypatch.setattr(transfers, "MAX_RANGE_BYTES", 100_000)
    bucket.put("a", DATA)
    assert (root / "a").read_ranges([(0, len(DATA))])[0] == DATA
    assert [request.sent for request in bucket.requests()] == [100_000] * 7


def test_many_threads_share_one_filesystem(bucket, root):
    bucket.put("a", DATA)

    def read(at):
        location = pickle.loads(pickle.dumps(root / "a"))
        return location.read(at, at + 1000), location.backend

    with ThreadPoolExecutor(32) as pool:
        parts, backends = zip(*pool.map(read, range(0, 200_000, 1000)), strict=True)
    assert b"".join(parts) == DATA[:200_000]
    assert set(backends) == {root.backend}


def test_a_long_listing_is_paged_and_deleted_in_batches(bucket, root):
    for number in range(1050):
        bucket.put(f"d/{number}", b"")
    bucket.put("dd", b"")
    assert len(list((root / "d").walk(1))) == 1050
    bucket.requests()
    (root / "d").delete_tree()
    assert bucket.names() == ["dd"]
    assert len(bucket.requests()) == 2 + 11


@pytest.mark.parametrize("fault", ["short", "lost_reply", "cut"])
def test_a_batch_that_partly_fails_is_finished(bucket, root, fault):
    urls = [bucket.put(str(number), b"") for number in range(6)]
    bucket.fail(fault)
    root.delete(urls)
    assert bucket.names() == []


@pytest.mark.parametrize("fault", [503, "lost_reply", "cut"])
def test_a_spoiled_move_is_finished_and_downloads_nothing(bucket, root, fault):
    pairs = [(bucket.put(f"new/{name}", name.encode()), bucket / name) for name in "ab"]
    bucket.fail(fault, 2)
    root.move(pairs)
    assert {name: bucket.get(name) for name in bucket.names()} == {"a": b"a", "b": b"b"}
    assert {request.kind for request in bucket.requests()} == {"write", "delete"}


def test_folder_placeholders_are_no_files(bucket, root):
    for name in ("d", "d/", "d/s/", "d/s_$folder$"):
        bucket.put(name, b"")
    bucket.put("d/s/a", b"1")
    assert (root / "d").stat() is None
    assert [entry.url for entry in (root / "d").walk()] == [bucket / "d/s/a"]
    (root / "d").delete_tree()
    assert bucket.names() == ["d"]


def test_an_object_uploaded_with_compression_gives_its_stored_bytes(bucket, root):
    stored = gzip.compress(DATA)
    bucket.put("a", stored, encoding="gzip")
    assert (root / "a").read(100, 200) == stored[100:200]


OPERATIONS = {
    "stat": Location.stat,
    "read": Location.read,
    "walk": lambda location: list(location.walk()),
    "put": lambda location: location.put(b"1"),
    "delete": lambda location: location.delete([f"{location.url}/1", f"{location.url}/2"]),
}


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_says_to_check_credentials_and_is_not_retried(bucket, root, operation, status):
    bucket.fail(status, -1)
    with pytest.raises(dz.StoreError, match=rf"without credentials.*{status}.*GOOGLE_APPLICATION_CREDENTIALS"):
        OPERATIONS[operation](root / "a")
    assert len(bucket.requests()) == 1


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_missing_bucket_is_named(bucket, operation):
    bucket.heal()
    with pytest.raises(dz.StoreError, match='the bucket "no-such-bucket" does not exist'):
        OPERATIONS[operation](Location.of("gs://no-such-bucket/a", bucket.options))


def test_a_denied_account_is_told_which_role_it_lacks(bucket):
    from google.oauth2.credentials import Credentials

    bucket.fail(403)
    file = File(Location.of(bucket / "a", {**bucket.options, "token": Credentials("s3cr3t")}), 10, "1")
    with pytest.raises(dz.SourceError, match=r"permission was denied.*objectViewer"):
        file.read()


@pytest.mark.parametrize("token", ["s3cr3t-t0ken", {"private_key": "s3cr3t-t0ken"}])
def test_a_token_is_in_no_error_repr_or_log(bucket, caplog, token):
    caplog.set_level(logging.DEBUG)
    bucket.fail(401, -1)
    location = Location.of(bucket / "a", {**bucket.options, "token": token})
    with pytest.raises(dz.StoreError, match="credentials") as caught:
        location.read()
    assert "s3cr3t" not in "".join([*traceback.format_exception(caught.value), repr(location), caplog.text])


@pytest.mark.parametrize("setting", [{"retry_attempts": 0}, {"retry_delay": "soon"}, {"lease_seconds": float("nan")}])
def test_a_setting_that_cannot_work_is_refused(bucket, setting):
    with pytest.raises(dz.DzError, match="expected a number above 0"):
        Location.of(bucket / "a", {**bucket.options, **setting}).stat()


def test_parent_and_child_both_read_after_a_fork_and_exit_quietly(bucket):
    assert read_across_forks(bucket, timeout=50) == "xxxx"


@pytest.fixture
def login(bucket, monkeypatch):
    """Stands in for `gcloud auth application-default login`: once called, gcsfs finds credentials of project "mine"."""
    import google.auth
    from gcsfs.credentials import GoogleCredentials
    from google.oauth2.credentials import Credentials

    tokens = []

    def default(**options):
        if not tokens:
            raise google.auth.exceptions.DefaultCredentialsError
        return Credentials(tokens[-1]), "mine"

    bucket.heal()
    monkeypatch.setattr(google.auth, "default", default)
    monkeypatch.setattr(GoogleCredentials, "tokens", {})
    monkeypatch.setattr(remote, "_backends", {})
    del bucket.options["token"]
    return tokens.append


def test_a_login_after_a_refusal_counts_in_the_same_process(bucket, login):
    location = Location.of(bucket.put("a", b"1"), bucket.options)
    bucket.require(token="first")
    with pytest.raises(dz.StoreError, match=r"without credentials.*gcloud auth"):
        location.read()
    login("first")
    assert location.read() == b"1"
    bucket.require(token="second")
    login("second")
    assert location.read_ranges([(0, 1)]) == [b"1"]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_one_401_is_survived_and_a_second_is_final(bucket, login, operation):
    login("token")
    location = Location.of(bucket.put("a", b"1"), bucket.options)
    bucket.fail(401)
    OPERATIONS[operation](location)
    assert len(bucket.requests()) == 2
    bucket.fail(401, -1)
    with pytest.raises(dz.StoreError, match="credentials were not accepted"):
        OPERATIONS[operation](location)
    assert len(bucket.requests()) == 2


def test_credentials_that_cannot_be_refreshed_fail_at_once(bucket):
    from google.auth.credentials import Credentials
    from google.auth.exceptions import RefreshError

    class Revoked(Credentials):
        def refresh(self, request):
            raise RefreshError("s3cr3t")

    with pytest.raises(dz.StoreError, match="expired or were revoked") as caught:
        Location.of(bucket / "a", {**bucket.options, "token": Revoked()}).read()
    assert "s3cr3t" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(("requester_pays", "payer"), [("other", "other"), (True, "mine")])
def test_every_request_names_the_project_that_pays(bucket, login, small_segments, requester_pays, payer):
    login("token")
    bucket.require(token="token", payer=payer)
    with pytest.raises(dz.StoreError, match=r'reader pays.*\{"requester_pays": "PROJECT"\}'):
        Location.of(bucket / "d/a", bucket.options).stat()
    folder = Location.of(bucket / "d", {**bucket.options, "requester_pays": requester_pays})
    (folder / "a").put(DATA)
    (folder / "b").put(b"1")
    assert (folder / "a").read() == DATA
    folder.delete_tree()
    assert bucket.names() == []


def test_a_project_that_makes_gcsfs_drop_the_credentials_is_named_as_the_cause(bucket, login):
    login("token")
    bucket.require(token="token", payer="other")
    with pytest.raises(dz.StoreError, match=r'drops your credentials if "project".*\{"requester_pays": "PROJECT"\}'):
        Location.of(bucket / "a", {**bucket.options, "project": "other", "requester_pays": True}).stat()


def test_the_address_of_an_upload_is_in_no_log(bucket, root, small_segments, caplog):
    caplog.set_level(logging.DEBUG)
    bucket.fail(503, after=2)
    (root / "a").put(DATA)
    assert "Trying gs://" in caplog.text
    assert "upload_id" not in caplog.text


def test_a_long_range_takes_in_a_wider_gap(bucket, root):
    bucket.put("a", DATA)
    ranges = [(0, 200_000), (350_000, 350_010), (690_000, 690_010)]
    assert (root / "a").read_ranges(ranges) == [DATA[start:stop] for start, stop in ranges]
    assert sorted(request.sent for request in bucket.requests()) == [10, 350_010]
