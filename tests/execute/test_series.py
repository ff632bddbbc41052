"""The passes of the steps on series, when a build stops and is run again."""

import itertools

import pytest

import dz
from dz.execute.checkpoints import CheckpointedRunner
from tests.steps.series import sensors
from tests.support import assert_same_store

KEYS = {"by": "g", "order": "t"}


class StoppedError(BaseException):
    """As a kill, it is not taken for a fault of the build."""


@pytest.mark.parametrize("appending", [False, True])
def test_a_build_that_stops_after_every_pass_goes_on_from_there(tmp_path, monkeypatch, appending):
    frame = sensors(0)
    rows = dz.read_csv(tmp_path / "*.csv").split_at("t", {"val": 300}).impute("v", "forward", **KEYS)
    rows = rows.rolling("v", 3, **KEYS).window("v_mean3", 4, stride=2, target="x", pad=True, lookback=True, **KEYS)

    def write(name):
        return rows.write(tmp_path / name, mode="append", compact=True)

    frame[:160].to_csv(tmp_path / "1.csv", index=False)
    if appending:
        write("unbroken"), write("broken")
    frame[160:].to_csv(tmp_path / "2.csv", index=False)
    expected, run, passes = write("unbroken"), CheckpointedRunner.run, []

    def stop_after_new_pass(runner, label, *arguments, **options):
        outputs = run(runner, label, *arguments, **options)
        if next(numbers) == len(passes):
            passes.append(label)
            raise StoppedError
        return outputs

    monkeypatch.setattr(CheckpointedRunner, "run", stop_after_new_pass)
    store = None
    while store is None:
        numbers = itertools.count()
        try:
            store = write("broken")
        except StoppedError:
            continue
    assert {"Sorting", "Filling", "Finding groups", "Padding", "Finding segments", "Finding windows"} <= set(passes)
    assert_same_store(store, expected)
    store.verify()
