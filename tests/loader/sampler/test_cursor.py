import itertools
import json

import numpy as np
import pytest

import dz
from dz.errors import ArgumentError
from tests.loader.stores import checked_ids, ids, jitter, numbered, series
from tests.support import assert_same_batch


def saved(loader, batches=None):
    return json.loads(json.dumps(loader.state_dict(batches)))


@pytest.fixture(params=["plain", "subset", "balance", "mix", "windows"])
def make(request, numbers, tmp_path):
    """Makes loaders whose epochs have about 1,000 draws."""
    data, fixed = numbers.subset(range(1, 3001, 3)), {}
    if request.param in ("plain", "balance"):
        data, fixed = numbers, {"epoch_size": 1003, "balance": "y" if request.param == "balance" else None}
    elif request.param == "mix":
        data, fixed = dz.mix([numbers, numbered(tmp_path / "b", 400, 5000)], [3, 1]), {"epoch_size": 1003}
    elif request.param == "windows":
        data = series(1400).write(tmp_path / "w", compact=True)["train"]
    return lambda size, **options: data.loader(size, shuffle=True, seed=7, **fixed, **options)


def test_a_state_from_any_step_gives_the_same_batches(make):
    loader = make(90, transform=jitter)
    loader.set_epoch(2)
    states, batches = [saved(loader)], []
    for batch in loader:
        batches.append(batch)
        states.append(saved(loader))
    following = ids(loader)
    for step, state in enumerate(states):
        resumed = make(90, transform=jitter)
        resumed.load_state_dict(state)
        assert saved(resumed) == state
        for found, expected in zip(resumed, batches[step:], strict=True):
            assert_same_batch(found, expected)
        assert ids(resumed) == following


def test_changing_the_ranks_and_the_batch_size_twice_still_gives_each_draw_once(make):
    state, seen = None, []
    for world, size, steps in [(3, 16, 5), (2, 50, 3), (5, 7, None)]:
        states = []
        for rank in range(world):
            loader = make(size, rank=rank, world_size=world)
            if state:
                loader.load_state_dict(state)
            seen += ids(itertools.islice(loader, steps))
            states.append(saved(loader))
        assert states == states[:1] * world
        state = states[0]
    assert sorted(seen) == sorted(ids(make(100)))
    assert len(json.dumps(state)) < 300


def test_a_state_from_after_an_epoch_begins_the_next(numbers):
    loader, resumed = (numbers.loader(500, shuffle=True) for _ in range(2))
    list(loader)
    resumed.load_state_dict(saved(loader))
    assert resumed.epoch == 1 and ids(resumed) == ids(loader)


def test_batches_counts_what_a_framework_really_used(numbers):
    loader, resumed = (numbers.loader(100, shuffle=True) for _ in range(2))
    everything = ids(loader)
    resumed.load_state_dict(saved(loader, 4))
    assert ids(itertools.islice(resumed, 10)) == everything[400:1400]
    loader.load_state_dict(saved(resumed, 6))
    assert checked_ids(loader) == everything[600:]
    with pytest.raises(ArgumentError, match="only 14 batches"):
        resumed.state_dict(batches=15)


def test_setting_the_epoch_of_a_loaded_state_keeps_its_place(numbers):
    loader = numbers.loader(100, shuffle=True)
    everything = ids(loader)
    loader.load_state_dict(saved(loader, 20))
    loader.set_epoch(0)
    assert ids(loader) == everything[2000:]


def test_resuming_reads_only_what_is_left(numbers):
    loader, resumed = (numbers.loader(100, shuffle=True) for _ in range(2))
    list(loader)
    resumed.load_state_dict(saved(loader, 29))
    assert len(ids(resumed)) == 101
    assert resumed.stats.bytes < loader.stats.bytes / 4


def test_a_state_of_another_loader_is_refused(numbers, tmp_path):
    state = saved(numbers.loader(10, shuffle=True))
    others = {
        "another seed": numbers.loader(10, shuffle=True, seed=1),
        "shuffle": numbers.loader(10),
        "another store": numbered(tmp_path / "other", 3001, 1).loader(10, shuffle=True),
        "subset": numbers.subset(np.arange(3000)).loader(10, shuffle=True),
        "balance": numbers.loader(10, shuffle=True, balance="y"),
        "epoch_size": numbers.loader(10, shuffle=True, epoch_size=50),
    }
    for difference, loader in others.items():
        with pytest.raises(ArgumentError, match=difference):
            loader.load_state_dict(state)
    numbered(tmp_path / "copy", 3001).loader(99, shuffle=True, fields="x").load_state_dict(state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "Upgrade dz"),
        ({"epoch": -1}, "not a loader's state"),
        ({"steps": [[1, 0, "keep", 1]]}, "not a loader's state"),
        ({"steps": [[1, 10, "keep", 999]]}, "only 301"),
        ({"steps": None}, "not a loader's state"),
    ],
)
def test_a_damaged_state_is_refused(numbers, change, message):
    loader = numbers.loader(10)
    with pytest.raises(ArgumentError, match=message):
        loader.load_state_dict({**saved(loader), **change})
    with pytest.raises(ArgumentError, match="not a loader's state"):
        loader.load_state_dict([1])
