"""A shuffle or a sort whose pieces stay in scratch gives the rows of one whose pieces the client holds."""

import numpy as np
import pytest

import dz
from dz.execute import pieces, shuffle
from dz.storage import Location
from tests.support import assert_same_store

ROWS = dz.from_numpy({"x": np.arange(3000), "time": np.random.default_rng(0).permutation(3000)})
PIPELINES = {
    "shuffle": ROWS.split({"train": 0.8, "val": 0.2}).shuffle(),
    "sort": ROWS.window("x", 3, order="time"),
}


@pytest.fixture
def listed(monkeypatch):
    """Call it to have every level list its pieces in scratch. It returns a list that grows as they are read."""

    def turn_on():
        scans, scan = [], pieces.ListedPieces.scan
        monkeypatch.setattr(pieces, "MOST_PIECES_ON_CLIENT", 0)
        monkeypatch.setattr(shuffle, "FAN_OUT", 4)
        monkeypatch.setattr(pieces.ListedPieces, "scan", lambda *arguments: scans.append(1) or scan(*arguments))
        return scans

    return turn_on


@pytest.mark.parametrize("name", PIPELINES)
def test_listed_pieces_give_the_same_store(build, listed, name):
    expected, scans = build(PIPELINES[name]), listed()
    assert_same_store(build(PIPELINES[name], memory="48kB"), expected)
    assert len(scans) > 16


@pytest.mark.parametrize("victim", ["/0", "/0-pieces"])
def test_a_scratch_file_that_is_damaged_during_a_build_is_made_again(build, listed, monkeypatch, victim):
    expected, put, damaged = build(PIPELINES["shuffle"]), Location.put, []
    listed()

    def put_zeros_once(location, data, **options):
        put(location, data, **options)
        if "/data/" in location.url and location.url.endswith(victim) and not damaged:
            damaged.append(location.url)
            put(location, bytes(location.stat().size))

    monkeypatch.setattr(Location, "put", put_zeros_once)
    assert_same_store(build(PIPELINES["shuffle"], memory="100kB"), expected)
    assert damaged
