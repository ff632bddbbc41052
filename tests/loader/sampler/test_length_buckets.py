import itertools

import numpy as np
import pytest

import dz
from dz.errors import ArgumentError
from dz.loader.sampler.length_buckets import length_keys
from tests.loader.conftest import shrink
from tests.loader.stores import ids

ROWS = 4001
LENGTHS = np.random.default_rng(0).lognormal(2, 0.9, ROWS).astype(int)


def lists(first=0):
    """Each row's items are its id, and a tenth of the rows are of class 1."""
    numbers = np.arange(first, first + ROWS)
    tokens = dz.Ragged(np.repeat(numbers, LENGTHS).astype("i4"), np.cumsum([0, *LENGTHS]))
    return dz.from_numpy({"id": numbers, "tokens": tokens, "y": (numbers % 10 == 0).astype("i1")})


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A store that fits one shuffle buffer."""
    return lists().write(tmp_path_factory.mktemp("lengths") / "whole")["train"]


@pytest.fixture(scope="module")
def _chunked(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch)
        return lists().write(tmp_path_factory.mktemp("lengths") / "chunked")["train"]


@pytest.fixture
def chunked(_chunked, small):
    """A store of many shuffle buffers."""
    return _chunked


def steps(loader, count=None):
    """The ids of each batch, once its lists are known to belong to them."""
    found = []
    for batch in itertools.islice(loader, count):
        np.testing.assert_array_equal(batch["tokens"].values, np.repeat(batch["id"], LENGTHS[batch["id"] % ROWS]))
        found.append(batch["id"].tolist())
    return found


def flat(batches):
    return [row for batch in batches for row in batch]


def padding(batches):
    lengths = [LENGTHS[np.array(batch) % ROWS] for batch in batches]
    return 1 - sum(map(sum, lengths)) / sum(len(each) * each.max() for each in lengths)


@pytest.mark.parametrize("options", [{"shuffle": True}, {}, {"shuffle": True, "virtual_ranks": 2}], ids=str)
def test_batches_hold_rows_of_like_length_and_every_row_once(whole, options):
    batches = steps(whole.loader(32, bucket_by="tokens", **options))
    assert sorted(flat(batches)) == list(range(ROWS))
    assert padding(batches) < 0.15 and padding(steps(whole.loader(32, **options))) > 0.7


def test_each_epoch_has_other_batches_and_long_ones_are_spread_through_it(whole):
    loader = whole.loader(32, shuffle=True, bucket_by="tokens")
    first, second = steps(loader), steps(loader)
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < len(first) / 4
    quarters = [LENGTHS[flat(first[start : start + 31])].mean() for start in range(0, 124, 31)]
    assert max(quarters) < 1.3 * min(quarters)


def test_ranks_have_like_lengths_at_the_same_step(whole):
    ranks = [steps(whole.loader(16, shuffle=True, bucket_by="tokens", rank=rank, world_size=2)) for rank in range(2)]
    assert padding([first + second for first, second in zip(*ranks, strict=True)]) < 0.15


def test_the_order_is_the_same_with_other_fields_memory_and_threads(chunked):
    expected = flat(steps(chunked.loader(16, shuffle=True, bucket_by="tokens")))
    assert ids(chunked.loader(16, shuffle=True, bucket_by="tokens", fields="id", memory="150kB", threads=1)) == expected


def test_a_source_and_a_subset_are_bucketed_too():
    odd = lists().dataset().subset(range(1, ROWS, 2))
    batches = steps(odd.loader(16, shuffle=True, bucket_by="tokens"))
    assert sorted(flat(batches)) == list(range(1, ROWS, 2)) and padding(batches) < 0.15


def test_lengths_come_from_a_store_without_its_lists(tmp_path):
    tokens = dz.Ragged(np.random.default_rng(0).integers(0, 2**31, 50 * LENGTHS.sum()), np.cumsum([0, *50 * LENGTHS]))
    loader = dz.from_numpy({"tokens": tokens}).write(tmp_path / "s")["train"].loader(16, bucket_by="tokens")
    assert 0 < loader.stats.bytes < tokens.nbytes / 100


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_state_gives_the_same_batches(chunked, shuffle):
    loader, resumed = (chunked.loader(16, shuffle=shuffle, bucket_by="tokens", rank=1, world_size=3) for _ in range(2))
    loader.set_epoch(1)
    expected = steps(loader)
    resumed.load_state_dict(loader.state_dict(batches=37))
    assert steps(resumed) == expected[37:]
    with pytest.raises(ArgumentError, match="bucket_by"):
        chunked.loader(16, shuffle=shuffle).load_state_dict(loader.state_dict())


def test_changing_the_ranks_and_the_batch_size_twice_still_gives_each_row_once(chunked):
    state, seen = None, []
    for world_size, batch_size, count in [(3, 16, 21), (2, 50, 9), (5, 7, None)]:
        for rank in range(world_size):
            loader = chunked.loader(batch_size, shuffle=True, bucket_by="tokens", rank=rank, world_size=world_size)
            if state:
                loader.load_state_dict(state)
            seen += steps(loader, count)
        state = loader.state_dict()
    assert sorted(flat(seen)) == list(range(ROWS)) and padding(seen[-100:]) < 0.35


def test_virtual_ranks_give_the_same_steps_at_any_world_size(chunked):
    options = {"shuffle": True, "bucket_by": "tokens", "virtual_ranks": 4}
    ranks = [steps(chunked.loader(24, rank=rank, world_size=2, **options)) for rank in range(2)]
    assert steps(chunked.loader(48, **options)) == [first + second for first, second in zip(*ranks, strict=True)]


def test_balanced_batches_keep_their_weights_and_repeat_no_row_early(whole):
    batches = steps(whole.loader(32, shuffle=True, bucket_by="tokens", balance="y"))
    assert {sum(row % 10 == 0 for row in batch) for batch in batches[:-1]} == {16}
    rare = [row for row in flat(batches) if row % 10 == 0]
    assert sorted(rare[:401]) == sorted(rare[401:802]) == list(range(0, ROWS, 10))


def test_a_mix_is_bucketed_by_the_lengths_of_each_dataset(whole):
    mixed = dz.mix([whole, lists(ROWS).dataset()], [3, 1])
    batches = steps(mixed.loader(32, shuffle=True, bucket_by="tokens", epoch_size=4096))
    assert {sum(row >= ROWS for row in batch) for batch in batches} == {8} and padding(batches) < 0.25


def test_keys_sort_as_lengths_do():
    assert (np.diff(length_keys(np.arange(2049)).astype(int)) > 0).all()
    assert (np.diff(length_keys(2 ** np.arange(40)).astype(int)) >= 0).all()


def test_only_a_field_with_a_length_can_be_bucketed_by(whole):
    for name in ("id", 3, "token"):
        with pytest.raises(dz.DzError, match=r"bucket_by|no field"):
            whole.loader(8, bucket_by=name)
    even = dz.from_numpy({"id": np.arange(5), "tokens": np.ones((5, 3))}).dataset()
    assert ids(even.loader(2, bucket_by="tokens")) == list(range(5))
