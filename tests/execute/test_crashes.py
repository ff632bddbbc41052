"""Whatever stops a build, the store is old, new or says that it is incomplete, and a rerun finishes it."""

import collections
import contextlib
import errno
import itertools
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
import zarr

import dz
from dz.storage import Location
from dz.storage.local import LocalBackend
from dz.store import layout
from tests.execute import doomed
from tests.gcs import Disk
from tests.processes import started, wait_until
from tests.support import ROOT, assert_same_store, everything, python

MODES = ["create", "append", "overwrite"]


def rows_of(store):
    return {name: {field: v.tolist() for field, v in everything(split).items()} for name, split in store.items()}


class Trial:
    """One build in one mode, to be stopped again and again from the same start."""

    def __init__(self, place, mode, monkeypatch, *, every_stage):
        self.place, self.mode, self.written = place, mode, []
        self.arguments = [place.url, place.options, mode, every_stage]
        for name, size in doomed.SIZES.items():
            monkeypatch.setattr(layout, name, size)
        place.put("in/1.csv", doomed.csv(1))
        self.old = None if mode == "create" else rows_of(doomed.write(place.url, place.options, "create", every_stage))
        self.old_files = self.files()
        # Ahead of the first file, so that no shard of an overwrite equals the old one.
        place.put("in/0.csv", doomed.csv(2))
        self.new, self.new_files = rows_of(self.write()), self.files()
        assert sum(len(split["y"]) for split in self.new.values()) == 40
        assert "s/train/x/c/1/0" in self.new_files
        # No power is cut here, and on a busy disk these hundreds of builds would spend their time in syncing.
        monkeypatch.setattr(os, "fsync", lambda fd: None)
        put = Location.put
        monkeypatch.setattr(Location, "put", lambda at, *a, **k: (self.written.append(at.url), put(at, *a, **k))[1])

    def write(self):
        return doomed.write(*self.arguments)

    def files(self):
        return {name: self.place.get(name) for name in self.place.names("s/")}

    def reset(self):
        Location.of(self.place / "s", self.place.options).delete_tree()
        for name, data in self.old_files.items():
            self.place.put(name, data)

    def state(self):
        try:
            store = dz.open(self.place / "s", storage_options=self.place.options)
        except dz.IncompleteStoreError:
            assert self.mode != "append"
            return "incomplete"
        except dz.StoreError:
            assert self.old is None
            assert self.files() == {}
            return "old"
        store.verify()
        rows = rows_of(store)
        assert rows in (self.old, self.new)
        return "old" if rows == self.old else "new"

    def finish(self):
        """Check what a stopped build left, run it again, and return which state it had left."""
        state, files, shards = self.state(), self.files(), collections.defaultdict(list)
        for name in self.new_files:
            if "/c/" in name:
                shards[name.split("/")[1], name.split("/")[4]].append(name)
        finished = [names for names in shards.values() if all(files.get(n) == self.new_files[n] for n in names)]
        if self.mode == "append":
            # The one shard of each split that holds both old and new rows is always written again.
            finished = [names for names in finished if self.old_files.get(names[0]) in (None, files[names[0]])]
        self.written.clear()
        self.write()
        assert self.files() == self.new_files
        if (self.mode, state) != ("overwrite", "new"):
            assert not {self.place / name for names in finished for name in names} & set(self.written)
        self.reset()
        return state

    def assert_met_every_state(self, states):
        assert set(states) >= ({"old", "new"} if self.mode == "append" else {"incomplete", "new"})


@pytest.fixture(scope="module")
def kill_at(new_bucket):
    """`kill_at(n, function, *arguments)` runs a build that dies in its n-th write or delete. False if it had fewer."""
    command = [sys.executable, "-m", "tests.execute.doomed"]
    with started(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:

        def run(*arguments):
            print(json.dumps(arguments), file=program.stdin, flush=True)
            status = int(program.stdout.readline())
            assert status in (0, -signal.SIGKILL)
            return bool(status)

        yield run


@pytest.mark.parametrize("mode", MODES)
def test_a_kill_in_any_write_or_delete_is_survived(place, mode, kill_at, monkeypatch):
    trial, states = Trial(place, mode, monkeypatch, every_stage=True), []
    trial.reset()
    # In a bucket a kill leaves no half-written object, so there a few in each stage are enough.
    for number in itertools.count(0, 1 if isinstance(place, Disk) else 4):
        if not kill_at(number, "write", *trial.arguments):
            break
        if "s/.dz/lock" in place.names():
            place.delete("s/.dz/lock")  # Rather than wait for it to lapse.
        states.append(trial.finish())
    assert len(states) > 5
    assert len(set(states)) > 1 or mode == "append"


def test_a_killed_build_with_a_join_series_steps_and_target_encoding_is_finished(kill_at, tmp_path, monkeypatch):
    for name, size in doomed.SIZES.items():
        monkeypatch.setattr(layout, name, size)
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    rows = np.arange(80)
    sales = pd.DataFrame({"shop": rows % 4, "day": rows // 4, "price": np.where(rows % 7 == 5, np.nan, rows)})
    shops = pd.DataFrame({"shop": [0, 1, 2], "town": ["a", "b", "a"]})
    sales = sales.assign(sold=rows % 5).sample(frac=1, random_state=0)
    sales.to_csv(tmp_path / "sales.csv", index=False)
    shops.to_csv(tmp_path / "shops.csv", index=False)
    frame = sales.merge(shops).sort_values(["shop", "day"])
    frame["price"] = frame.groupby("shop")["price"].ffill()
    frame["price_lag1"] = frame.groupby("shop")["price"].shift()
    frame["price_mean3"] = frame.groupby("shop")["price"].rolling(3).mean().droplevel(0)
    train, val = frame.query("day < 15"), frame.query("day >= 15")
    sold = train.groupby("town")["sold"]
    val = val.assign(town_target=val["town"].map((sold.sum() + 20 * train["sold"].mean()) / (sold.count() + 20)))
    for _ in range(3):  # Each run goes on from the last, and dies in a later stage.
        assert kill_at(35, "write_with_tables", str(tmp_path), "killed")
    store = doomed.write_with_tables(tmp_path, "killed")
    pd.testing.assert_frame_equal(store["val"].to_pandas(), val.reset_index(drop=True), check_dtype=False)
    assert_same_store(store, doomed.write_with_tables(tmp_path, "whole"))


@contextlib.contextmanager
def failing(place, number):
    """Fail the `number`-th storage operation. Yields a list that is not empty afterwards if there was one."""
    hits = []
    if not isinstance(place, Disk):
        place.requests()
        place.fail(403, after=number)
        yield hits
        place.heal()
        hits += place.requests()[number:]
        if "s/.dz/lock" in place.names():
            place.delete("s/.dz/lock")
        return
    numbers = itertools.count()

    def spoiled(method):
        def call(*args):
            if next(numbers) == number:
                hits.append(method)
                raise OSError(errno.EIO, "Input/output error")
            return method(*args)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("stat", "walk", "read", "read_into", "put", "delete", "delete_tree"):
            patch.setattr(LocalBackend, name, spoiled(getattr(LocalBackend, name)))
        yield hits


@pytest.mark.parametrize("mode", MODES)
def test_a_failure_of_any_storage_operation_is_survived(place, mode, monkeypatch):
    trial, states = Trial(place, mode, monkeypatch, every_stage=False), []
    trial.reset()
    for number in itertools.count():
        error = None
        with failing(place, number) as hits:
            try:
                trial.write()
            except dz.DzError as caught:
                error = caught
        if not hits:
            break
        states.append(trial.finish())
        assert states[-1] == "new" if error is None else "403" in str(error) or "Input/output error" in str(error)
    trial.assert_met_every_state(states)


SLOW_BUILD = """
import json, pathlib, signal, sys, time
import numpy as np
import dz
from dz.store import layout

signal.signal(signal.SIGINT, signal.default_int_handler)
layout.CHUNK_BYTES, layout.SHARD_BYTES = 1024, 16384
url, options, folder = sys.argv[1], json.loads(sys.argv[2]), pathlib.Path(sys.argv[3])

def slow(batch):
    if batch["x"][0] > 25_000 and not (folder / "go").exists():
        (folder / "waiting").touch()
        while not (folder / "go").exists():
            time.sleep(0.01)
    return batch

pipeline = dz.from_numpy({"x": np.arange(50_000)}).map(slow, version="1")
print(len(pipeline.write(url, storage_options=options, progress=False)["train"]))
"""


def slow_build(place, folder):
    """A build that stands still half-way until the file `go` exists."""
    settings = place.options and {**place.options, "lease_seconds": 1.5}
    command = [sys.executable, "-c", SLOW_BUILD, place / "s", json.dumps(settings), folder]
    return started(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def versions(place):
    return {entry.url: entry.version for entry in Location.of(place / "s/train/x/c", place.options).walk()}


def assert_counts_up(place):
    store = dz.open(place / "s", storage_options=place.options)
    np.testing.assert_array_equal(everything(store["train"])["x"], np.arange(50_000))
    assert place.names("s/.dz") == []


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "SIGKILL"])
def test_a_waiting_writer_finishes_the_build_of_one_that_is_stopped(place, tmp_path, stop):
    with slow_build(place, tmp_path) as first:
        wait_until((tmp_path / "waiting").exists)
        with slow_build(place, tmp_path) as second:
            with pytest.raises(dz.IncompleteStoreError, match="same write again"):
                dz.open(place / "s", storage_options=place.options)
            before = {url: version for url, version in versions(place).items() if "/." not in url}
            first.send_signal(stop)
            time.sleep(0.1)
            (tmp_path / "go").touch()
            assert first.wait() == -stop
            assert second.communicate()[0] == "50000\n"
    assert len(before) > 5
    assert before.items() < versions(place).items()
    assert_counts_up(place)


def test_a_writer_that_was_frozen_past_its_lease_does_not_commit(bucket, tmp_path):
    with slow_build(bucket, tmp_path) as frozen:
        wait_until((tmp_path / "waiting").exists)
        frozen.send_signal(signal.SIGSTOP)
        bucket.put("s/.dz/lock", b"another writer's")
        time.sleep(0.8)
        (tmp_path / "go").touch()
        frozen.send_signal(signal.SIGCONT)
        assert "Another writer took over" in frozen.communicate()[1]
    assert "s/zarr.json" not in bucket.names()
    assert bucket.get("s/.dz/lock") == b"another writer's"


FULL_DISK = """
import resource, sys
import dz
from dz.store import layout

layout.CHUNK_BYTES, layout.SHARD_BYTES = 1024, 16384
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
try:
    dz.read_npy(sys.argv[1]).write(sys.argv[2], mode=sys.argv[3], progress=False)
except dz.StoreError as error:
    print(error)
"""


@pytest.mark.parametrize("mode", MODES)
def test_a_full_disk_says_so_and_a_rerun_finishes(tmp_path, small_shards, mode):
    values, pipeline = np.random.default_rng(0).random(9000), dz.read_npy(tmp_path / "*.npy")
    np.save(tmp_path / "1.npy", values[:1000])
    if mode != "create":
        pipeline.write(tmp_path / "s")
    np.save(tmp_path / "2.npy", values[1000:])
    assert "disk is full" in python(FULL_DISK, tmp_path / "*.npy", tmp_path / "s", mode)
    if mode != "create":
        np.testing.assert_array_equal(everything(dz.open(tmp_path / "s")["train"])["x"], values[:1000])
    else:
        with pytest.raises(dz.IncompleteStoreError):
            dz.open(tmp_path / "s")
        with pytest.raises(FileNotFoundError):
            zarr.open_group(tmp_path / "s", mode="r")
    np.testing.assert_array_equal(everything(pipeline.write(tmp_path / "s", mode=mode)["train"])["x"], values)


def test_a_worker_that_is_killed_in_mid_task_costs_only_that_task(client, place, tmp_path, small_shards):
    def die_once(batch):
        if batch["x"][0] > 10_000:
            with contextlib.suppress(FileExistsError):
                (tmp_path / "died").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
        return batch

    pipeline = dz.from_numpy({"x": np.arange(20_000)})
    store = pipeline.map(die_once).write(place / "s", client=client, storage_options=place.options)
    client.wait_for_workers(2)
    assert (tmp_path / "died").exists()
    assert_same_store(store, pipeline.write(tmp_path / "clean"))
