"""A task that outlives its build, as Dask's may, cannot write over what a later build has committed."""

import numpy as np
import pytest

import dz
from dz.execute.shard_writer import ShardWriter
from dz.storage import Location, local
from dz.storage.fence import Fence
from tests.support import everything


def test_a_task_that_runs_after_a_later_commit_leaves_the_store_whole(place, monkeypatch):
    abandoned = []

    def abandon(writer, job):
        abandoned.append((writer, job))
        raise KeyboardInterrupt

    options = {"storage_options": place.options}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ShardWriter, "__call__", abandon)
        dz.from_numpy({"x": np.arange(100)}).write(place / "s", **options)
    dz.from_numpy({"x": -np.arange(100)}).write(place / "s", mode="overwrite", **options)
    ((writer, job),) = abandoned
    with pytest.raises(dz.StoreError, match="Another writer took over"):
        writer(job)
    np.testing.assert_array_equal(everything(dz.open(place / "s", **options)["train"])["x"], -np.arange(100))


def test_nor_does_one_that_stalls_on_disk_between_its_check_and_its_rename(tmp_path):
    pipeline, store = dz.from_numpy({"x": np.arange(100)}), Location.of(tmp_path / "s")
    pipeline.write(tmp_path / "s")
    earlier = Fence.move_to_new_run(store / ".dz/run")

    def check_and_stall():
        earlier.check()
        assert list(tmp_path.rglob(f"*{local.PARTIAL}"))
        pipeline.write(tmp_path / "s", mode="overwrite")

    with pytest.raises(dz.StoreError):
        (store / "train/x/c/0").put(b"stale", check_fence=check_and_stall)
    dz.open(tmp_path / "s").verify()
