import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import dz
from dz.storage import Location
from dz.storage.lock import exclusive

LEASE = 0.6


def never():
    raise AssertionError("there was nobody to wait for")


@pytest.fixture
def remote(bucket):
    # A real bucket takes one write a second to an object.
    lease = 12 if "DZ_TEST_BUCKET" in os.environ else LEASE
    return Location.of(bucket / "s", {**bucket.options, "lease_seconds": lease})


@pytest.fixture(params=["disk", "bucket"])
def store(request, tmp_path):
    return Location.of(tmp_path / "new" / "s") if request.param == "disk" else request.getfixturevalue("remote")


def test_writers_take_turns_and_leave_nothing(store):
    inside, most = [], []

    def write(_):
        with exclusive(store, lambda: None) as hold:
            inside.append(1)
            time.sleep(0.02)
            hold.check()
            most.append(len(inside))
            inside.pop()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(write, range(12)))
    assert most == [1] * 12
    assert list(store.walk()) == []


def test_a_live_writer_is_waited_for_longer_than_a_lease(store):
    events = []

    def second():
        with exclusive(store, lambda: events.append("waits")):
            events.append("second")

    with ThreadPoolExecutor(1) as pool, exclusive(store, never) as hold:
        waiter = pool.submit(second)
        time.sleep(2.5 * LEASE)
        hold.check()
        events.append("first")
    waiter.result()
    assert events == ["waits", "first", "second"]


def test_a_killed_writers_claim_lapses_though_its_forked_child_lives(store):
    code = """
import json, os, sys
from dz.storage import Location
from dz.storage.lock import exclusive
with exclusive(Location.of(sys.argv[1], json.loads(sys.argv[2])), print):
    if not os.fork():
        print("held", flush=True)
    sys.stdin.read()
"""
    command = [sys.executable, "-c", code, store.url, json.dumps(store.options)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline() == b"held\n"
        writer.send_signal(signal.SIGKILL)
        writer.wait()
        waited = threading.Event()
        with exclusive(store, waited.set) as hold:
            hold.check()
        assert waited.is_set() == (not store.is_local)


def test_only_empty_folders_that_the_lock_made_are_removed(tmp_path):
    (tmp_path / "old").mkdir()
    for path in ("old", "new/s"):
        with contextlib.suppress(KeyError), exclusive(Location.of(tmp_path / path), never):
            raise KeyError
    with exclusive(Location.of(tmp_path / "used"), never):
        (tmp_path / "used" / "a").touch()
    assert sorted(os.listdir(tmp_path)) == ["old", "used"]


def test_a_folder_that_was_replaced_is_noticed(tmp_path):
    with exclusive(Location.of(tmp_path / "s"), never) as hold:
        shutil.move(tmp_path / "s", tmp_path / "t")
        (tmp_path / "s").mkdir()
        with pytest.raises(dz.StoreError, match="moved or deleted"):
            hold.check()


def test_a_file_in_the_way_is_refused(tmp_path):
    (tmp_path / "s").write_text("mine")
    with pytest.raises(dz.StoreError, match="is a file"), exclusive(Location.of(tmp_path / "s"), never):
        pass
    assert (tmp_path / "s").read_text() == "mine"


def test_a_writer_that_was_taken_over_stops_and_leaves_the_new_lease(bucket, remote):
    with exclusive(remote, never) as hold:
        bucket.put("s/.dz/lock", b"another writer's")
        time.sleep(remote.options["lease_seconds"] / 2)
        with pytest.raises(dz.StoreError, match="took over"):
            hold.check()
    assert bucket.get("s/.dz/lock") == b"another writer's"


def test_a_writer_that_cannot_renew_stops_trusting_its_lease_until_it_can(bucket, remote):
    with exclusive(remote, never) as hold:
        bucket.fail(403, -1)
        time.sleep(LEASE * 0.6)
        with pytest.raises(dz.StoreError, match="Cannot renew the lock"):
            hold.check()
        bucket.heal()
        hold.check()


@pytest.mark.parametrize("after", [0, 1])
def test_a_lost_reply_does_not_lock_a_writer_out(bucket, remote, after):
    bucket.fail("lost_reply", method="POST", after=after)
    with exclusive(remote, never) as hold:
        time.sleep(LEASE * 0.6)
        hold.check()
    assert bucket.names() == []


def test_an_undisputed_lease_takes_two_requests_however_often_it_is_checked(bucket):
    with exclusive(Location.of(bucket / "s", bucket.options), never) as hold:
        for _ in range(100):
            hold.check()
    assert [request.kind for request in bucket.requests()] == ["write", "delete"]


def test_a_filesystem_without_atomic_create_warns():
    with pytest.warns(dz.DzWarning, match="second writer is not kept out"), exclusive(Location.of("memory://s"), never):
        pass
