"""The steps that find tables or cuts, stopped at any write and run again."""

import contextlib
import itertools
import os

import pytest

import dz
from dz.storage import Location
from tests.steps.cases import joins, splits
from tests.steps.contract import COLUMNS
from tests.support import assert_same_store

CASES = joins.CASES | splits.CASES
NAMES = ["join inner on two keys", "target_encode", "fit_map", "split stratify", "split_by"]


class Killed(BaseException):
    """No `except Exception` sees it, as none sees a kill."""


@pytest.mark.parametrize("name", NAMES)
def test_a_build_that_was_stopped_is_finished_with_the_same_rows(name, build, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    # The shuffle frees the scratch files of the stages before it, so a rerun must do without them.
    rows = dz.from_numpy(COLUMNS).filter(lambda batch: batch["id"] >= 0, version=1)
    pipeline = CASES[name].steps(rows).shuffle().select(id="id", last=[dz.numeric() - "id" - "b"])
    expected, put = build(pipeline), Location.put
    for stop_at in itertools.count(7, 7):
        numbers = itertools.count()

        def put_or_stop(self, data, stop_at=stop_at, numbers=numbers, **options):
            if next(numbers) == stop_at:
                raise Killed
            put(self, data, **options)

        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            patch.setattr(Location, "put", put_or_stop)
            pipeline.write(tmp_path / str(stop_at))
            break
        assert_same_store(pipeline.write(tmp_path / str(stop_at)), expected)
    assert stop_at > 7
