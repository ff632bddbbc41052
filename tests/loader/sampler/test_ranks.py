import itertools
import pickle

import numpy as np
import pytest

import dz
from dz.errors import ArgumentError
from tests.loader.stores import checked_ids, ids, jitter
from tests.support import assert_same_batch


def join_job(monkeypatch, rank, world_size):
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setenv("WORLD_SIZE", str(world_size))


@pytest.mark.parametrize("options", [{}, {"world_size": 3}, {"rank": 2}, {"virtual_ranks": 6}], ids=str)
def test_a_loader_may_be_made_and_given_a_state_before_its_job_starts(numbers, monkeypatch, options):
    reference = numbers.loader(100, shuffle=True, **{**options, "rank": 2, "world_size": 3})
    expected = ids(reference)
    loader = numbers.loader(100, shuffle=True, **options)
    assert "of 100, shuffled" in repr(loader)
    loader.load_state_dict(reference.state_dict(batches=4))
    join_job(monkeypatch, 2, 3)
    assert (loader.rank, loader.world_size, len(loader)) == (2, 3, 11)
    assert ids(loader) == expected[400:]


def test_an_epoch_cannot_begin_with_half_of_a_rank(numbers):
    with pytest.raises(ArgumentError, match="both rank and world_size"):
        iter(numbers.loader(8, world_size=2))


def test_a_state_counts_the_steps_of_the_job_that_took_them(numbers, monkeypatch):
    loader, reference = numbers.loader(100, shuffle=True), numbers.loader(100, shuffle=True, rank=1, world_size=2)
    with monkeypatch.context() as patch:
        join_job(patch, 1, 2)
        assert ids(itertools.islice(loader, 3)) == ids(itertools.islice(reference, 3))
    assert loader.state_dict() == reference.state_dict()


def global_steps(data, world_size, state=None, **options):
    """Each step's batches of all ranks, as one, for 96 rows a step among 12 virtual ranks."""
    loaders = [
        data.loader(96 // world_size, rank=rank, world_size=world_size, virtual_ranks=12, **options)
        for rank in range(world_size)
    ]
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    steps = zip(*loaders, strict=True)
    return [{name: np.concatenate([batch[name] for batch in step]) for name in step[0]} for step in steps]


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (965, {"shuffle": True}),  # So few are left over that the last two steps are evened out.
        (1000, {"shuffle": True, "transform": jitter}),
        (965, {"shuffle": True, "transform": jitter, "last_batch": "pad"}),
        (1000, {"last_batch": "drop"}),
        (1000, {"shuffle": True, "balance": "y", "transform": jitter}),
    ],
)
def test_virtual_ranks_give_the_same_steps_at_any_world_size(numbers, rows, options):
    data = numbers.subset(range(rows))
    expected = global_steps(data, 12, **options)
    for world_size in (1, 3):
        for found, wanted in zip(global_steps(data, world_size, **options), expected, strict=True):
            assert_same_batch(found, wanted)
    if options.keys() <= {"shuffle", "transform"}:
        assert sorted(checked_ids(expected)) == list(range(rows))


def test_with_virtual_ranks_a_run_resumes_on_other_hardware_with_the_same_batches(numbers):
    options = {"shuffle": True, "transform": jitter}
    loader = pickle.loads(pickle.dumps(numbers.loader(24, rank=3, world_size=4, virtual_ranks=12, **options)))
    list(itertools.islice(loader, 25))
    state, unbroken = loader.state_dict(), global_steps(numbers, 1, **options)
    for found, wanted in zip(global_steps(numbers, 2, state, **options), unbroken[25:], strict=True):
        assert_same_batch(found, wanted)
    with pytest.raises(ArgumentError, match="virtual_ranks"):
        numbers.loader(96, **options).load_state_dict(state)


def test_padding_with_virtual_ranks_leaves_every_row_once(numbers):
    batches = list(numbers.loader(96, virtual_ranks=12, last_batch="pad", shuffle=True))
    assert {len(batch["id"]) for batch in batches} == {96}
    assert sorted(np.concatenate([batch["id"][batch["mask"]] for batch in batches])) == list(range(3001))


def test_virtual_ranks_fetch_a_store_about_once(noise):
    plain, virtual = (dz.open(noise)["train"].loader(64, shuffle=True, virtual_ranks=count) for count in (None, 8))
    assert sorted(ids(plain)) == sorted(ids(virtual))
    assert virtual.stats.bytes < 2.2 * plain.stats.bytes


@pytest.mark.parametrize(("batch_size", "world_size", "virtual_ranks"), [(8, 3, 4), (6, 1, 4), (8, 1, 0)])
def test_virtual_ranks_that_do_not_fit_the_job_are_refused(numbers, batch_size, world_size, virtual_ranks):
    with pytest.raises(ArgumentError, match="virtual_ranks"):
        numbers.loader(batch_size, rank=0, world_size=world_size, virtual_ranks=virtual_ranks)


def test_a_transform_whose_shapes_differ_among_virtual_ranks_is_named(numbers):
    loader = numbers.loader(8, virtual_ranks=2, transform=lambda batch, rng: {"x": batch["x"][:, : batch["id"][0] + 1]})
    with pytest.raises(ArgumentError, match=r'"x".*fixed shape'):
        list(loader)
