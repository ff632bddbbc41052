"""`python -m benchmarks.gpu`, small, and on the CPU device where there is no GPU."""

import importlib.util

import pytest

import dz
from benchmarks import gpu
from tests.loader.stores import numbered
from tests.support import python


@pytest.mark.parametrize("framework", gpu.FRAMEWORKS)
def test_the_benchmark_checks_the_rows_and_reports_every_figure(framework):
    if not importlib.util.find_spec(framework):
        pytest.skip(f"{framework} is not installed")
    command = "import runpy; runpy.run_module('benchmarks.gpu', run_name='__main__', alter_sys=True)"
    table = python(command, framework, "--scale", 0.0002)
    assert table.count("every row is right") == 1
    assert table.count("times the pinned copy") == 13
    assert table.count("time waited") == 3


def test_the_benchmark_stops_at_one_wrong_value(tmp_path):
    pytest.importorskip("torch")

    class Faulty(gpu.Torch):
        def batches(self, loader):
            for step, x in enumerate(super().batches(loader)):
                x[0, 3] += step == 4
                yield x

    numbered(store := tmp_path / "store", 100)
    stored = gpu.stored_checksums(store)
    assert len(stored) == len(dz.open(store)["train"])
    gpu.require_right_rows(gpu.Torch(), store, 10, stored, delay=list)
    with pytest.raises(SystemExit, match="not the stored rows"):
        gpu.require_right_rows(Faulty(), store, 10, stored, delay=list)
