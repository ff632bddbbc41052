"""Where there are very many shards, a task writes a run of them. The store is the same."""

import numpy as np
import pytest

import dz
from dz.execute import write
from dz.execute.shard_writer import ShardWriter
from tests.support import files_in


def test_a_build_an_append_and_a_rerun_in_runs_give_the_same_files(tmp_path, small_shards, monkeypatch):
    def write_day(day, store):
        pipeline = dz.from_numpy({"x": np.arange(15_000) + day}).split({"train": 0.7, "val": 0.3})
        pipeline.write(tmp_path / store, mode="append")

    def fail_at_the_third(writer, job):
        if job.shard == 2:
            raise dz.StoreError("stopped")
        return write_shard(writer, job)

    write_day(0, "singly")
    write_day(1, "singly")
    write_shard = ShardWriter.__call__
    monkeypatch.setattr(write, "ENOUGH_TASKS", 1)
    with monkeypatch.context() as patch, pytest.raises(dz.StoreError, match="stopped"):
        patch.setattr(ShardWriter, "__call__", fail_at_the_third)
        write_day(0, "in runs")
    write_day(0, "in runs")
    write_day(1, "in runs")
    assert files_in(tmp_path / "in runs") == files_in(tmp_path / "singly")
